# shellcheck shell=bash
# vmlinuz, initrd and lib/modules of a release's kernel.
bootstrap --variant=extract --include=linux-image-amd64,tiny-initramfs,busybox-static

modules=$(find "$TREE" -type d -path '*/lib/modules/*-amd64' -prune)
version=${modules##*/}
find "$TREE" -type f -name 'vmlinuz*' -exec cp {} "$OUT/vmlinuz" \;
rm -rf "$modules"/kernel/{sound,drivers/{gpu,media,staging,iio,usb,net/{wireless,ethernet}}}
mkdir -p "$OUT/lib/modules"
mv "$modules" "$OUT/lib/modules"
depmod -b "$OUT" "$version"

initramfs=$TREE/initramfs
mkdir -p "$initramfs"/{modules,dev,root}
find "$TREE" -type f -path '*/bin/busybox' -exec cp {} "$initramfs" \;
install initramfs-init "$initramfs/init"
number=10
modprobe -d "$OUT" -S "$version" -C /dev/null --show-depends -a \
    virtio_pci virtio_blk virtio_console 9pnet_virtio 9p ext4 |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
    while read -r module; do
        xz -dcf "$module" >"$initramfs/modules/$number.ko"
        number=$((number + 1))
    done
(cd "$initramfs" && find . | cpio --quiet -o -H newc) >"$OUT/initrd"
