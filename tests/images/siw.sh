# shellcheck shell=bash
# A copy of a kernel with siw.ko added, which Debian does not build.
version=$(basename "$BASE"/lib/modules/*)
series=$(grep -oE '^[0-9]+\.[0-9]+' <<<"$version")
bootstrap --variant=essential --include="linux-headers-$version,linux-source-$series,make" --dpkgopt=force-unsafe-io

mkdir "$TREE/siw"
tar -x -I 'xz -T0' -f "$TREE/usr/src/linux-source-$series.tar.xz" -C "$TREE/siw" \
    --strip-components=5 "linux-source-$series/drivers/infiniband/sw/siw"
# siw_accept replies before it starts to read the socket, and a first message that arrives in
# between is never delivered. On a busy host that hangs one connection in ten, on stock too.
sed -i '/siw_dbg_cep(.*send mpa reply, /i if (!wait_for_peer_rts) siw_qp_socket_assoc(cep, qp);' "$TREE/siw/siw_cm.c"
# A newer objtool wants to read where its stack is, and only to explain a crash. No mount is needed.
mkdir "$TREE/proc/self" && cat /proc/self/maps >"$TREE/proc/self/maps"
chroot "$TREE" make -j"$(nproc)" -C "/usr/src/linux-headers-$version" M=/siw \
    CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS=-g0 modules

cp -al "$BASE"/. "$OUT"
install -D "$TREE/siw/siw.ko" "$OUT/lib/modules/$version/extra/siw.ko"
depmod -b "$OUT" "$version"
