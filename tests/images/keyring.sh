# shellcheck shell=bash
# Debian's current archive keys.
bootstrap --variant=extract --include=debian-archive-keyring
cp -L "$TREE/usr/share/keyrings/debian-archive-keyring.gpg" "$OUT"
