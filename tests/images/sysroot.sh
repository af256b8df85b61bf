# shellcheck shell=bash
# `cc`, which compiles and links against a release's libraries instead of the host's.
bootstrap --variant=extract --include=libc6-dev,libgcc-12-dev,libibverbs-dev,librdmacm-dev
find "$TREE" -type l -lname '/*' -printf '%l %p\n' | while read -r target link; do
    ln -sfnr "$TREE$target" "$link"
done
mv "$TREE" "$OUT/tree"

cat >"$OUT/cc" <<'EOF'
#!/bin/sh
tree=$(dirname "$0")/tree
libraries=$tree/usr/lib/x86_64-linux-gnu
exec cc --sysroot="$tree" -B"$libraries" -L"$libraries" -L"$tree/usr/lib/gcc/x86_64-linux-gnu/12" "$@"
EOF
chmod +x "$OUT/cc"
