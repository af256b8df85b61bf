# shellcheck shell=bash
# root.img: a release's programs, without a kernel.
packages=$(sed 's/#.*//' packages.common "${PACKAGE_LIST:-packages.$SUITE}" | xargs)
bootstrap --variant=essential --include="$packages" --dpkgopt=force-unsafe-io

tests=/usr/share/doc/rdma-core/tests
find "$TREE$tests" -name '*.gz' -exec gunzip {} +
chroot "$TREE" python3 -m compileall -q $tests
chroot "$TREE" useradd --create-home --uid 1000 --shell /bin/bash tester
echo guest >"$TREE/etc/hostname"
printf '%s\n' '127.0.0.1 localhost guest' '10.0.0.1 first' '10.0.0.2 second' >"$TREE/etc/hosts"
: >"$TREE/etc/resolv.conf"
mkdir -p "$TREE"/{share,repo,build,lib/modules}
mke2fs -q -t ext4 -O ^has_journal,^metadata_csum -d "$TREE" "$OUT/root.img" 4G
