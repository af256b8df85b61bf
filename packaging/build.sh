#!/bin/sh
# Writes the deb and the rpm into the folder named. packaging.mk sets BUILD.
set -eu
umask 022
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
dist=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
version=$("$BUILD/ferroce" --version | cut -d' ' -f2)

# stage ROOT LIBDIR
stage() {
    DESTDIR=$1 PREFIX=/usr LIBDIR=$2 "$here/install.sh" install
    strip --remove-section=.comment --strip-unneeded "$1/usr/bin/ferroce" "$1$2"/libibverbs/libferroce.so "$1$2"/libibverbs/libferroce_*.so
    gzip -9n "$1"/usr/share/man/man1/*
    install -D -m 644 -t "$1/usr/share/doc/ferroce" "$here"/../docs/*.md
}

build_deb() {
    root=$work/debian/ferroce
    architecture=$(dpkg --print-architecture)
    ZSH_FOLDER=vendor-completions stage "$root" "/usr/lib/$(uname -m)-linux-gnu"
    cat "$here/deb/copyright" "$here/../LICENSE-MIT" >"$root/usr/share/doc/ferroce/copyright"
    printf 'ferroce (%s) unstable; urgency=medium\n\n  * Release %s.\n\n -- %s  %s\n' "$version" "$version" \
        "$(sed -n 's/^Maintainer: //p' "$here/deb/control")" "$(date -R -r "$BUILD/ferroce")" |
        gzip -9n >"$root/usr/share/doc/ferroce/changelog.gz"

    install -D -t "$root/DEBIAN" "$here/deb/postinst" "$here/deb/prerm" "$here/deb/postrm"
    install -m 644 -t "$root/DEBIAN" "$here/deb/triggers"
    touch "$work/debian/control"
    libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/ferroce" "$root"/usr/lib/*/libibverbs/libferroce.so \
        "$root"/usr/lib/*/libibverbs/libferroce_*.so)
    size=$(du -sk --apparent-size "$root" | cut -f1)
    sed "s/@VERSION@/$version/; s/@ARCH@/$architecture/; s/@SIZE@/$size/; s/@LIBRARIES@/${libraries#*=}/" \
        "$here/deb/control" >"$root/DEBIAN/control"
    (cd "$root" && find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)
    dpkg-deb --root-owner-group -Zxz --build "$root" "$dist/ferroce_${version}_$architecture.deb" >/dev/null
}

build_rpm() {
    stage "$work/rpm" /usr/lib64
    install -D -m 644 -t "$work/rpm/usr/share/licenses/ferroce" "$here"/../LICENSE-*
    rpmbuild --quiet -bb "$here/rpm/ferroce.spec" --define "_topdir $work/rpmbuild" --define "_dbpath $work/rpmdb" \
        --define "_rpmdir $work/rpms" --define "ferroce_version $version" --define "staged $work/rpm"
    mv "$work"/rpms/*/*.rpm "$dist"
}

build_deb
build_rpm
ls "$dist"/ferroce[_-]"$version"[_-]*
