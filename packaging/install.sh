#!/bin/sh
# Installs or uninstalls ferroce. packaging.mk sets PREFIX, LIBDIR, DESTDIR and BUILD.
set -eu
umask 022
etc=$(dirname "$0")/../etc
: "${PREFIX:?}" "${DESTDIR=}"
prefix=$DESTDIR$PREFIX
providers=$DESTDIR$LIBDIR/libibverbs
units=$prefix/lib/systemd/system
rules=$prefix/lib/udev/rules.d
manuals=$prefix/share/man/man1
completions="bash:bash-completion/completions/ferroce fish:fish/vendor_completions.d/ferroce.fish
    zsh:zsh/${ZSH_FOLDER:-site-functions}/_ferroce"

on_this_system() { [ -z "$DESTDIR" ] && [ "$(id -u)" = 0 ]; }

reload_systemd() {
    if on_this_system && [ -d /run/systemd/system ]; then systemctl daemon-reload; fi
}

install_files() {
    if [ ! -x "$BUILD/ferroce" ]; then
        echo "nothing is built: run make first, without sudo" >&2
        exit 1
    fi
    install -D "$BUILD/ferroce" "$prefix/bin/ferroce"
    ln -sf ferroce "$prefix/bin/rxe_cfg"
    install -D -m 644 -t "$providers" "$BUILD/libferroce.so" "$BUILD/libferroce_preload.so" "$BUILD/libferroce_check.so"
    links=$("$BUILD/ferroce" link-names)
    for link in $links; do ln -sf libferroce.so "$providers/$link"; done

    mkdir -p "$units/multi-user.target.wants"
    # The path lands in a sed replacement and then in a unit file; each has its special characters.
    command=$(printf '%s' "$PREFIX/bin/ferroce" | sed 's/[\\"]/\\&/g; s/%/%%/g; s/.*[ \\].*/"&"/; s/[\\&|]/\\&/g')
    for unit in ferroce.service ferroce@.service; do
        sed "s|/usr/bin/ferroce|$command|" "$etc/systemd/$unit" >"$units/$unit"
    done
    ln -sf ../ferroce.service "$units/multi-user.target.wants/ferroce.service"
    install -D -m 644 -t "$rules" "$etc/udev/90-ferroce.rules"

    "$BUILD/ferroce" man-pages "$manuals"
    for completion in $completions; do
        "$BUILD/ferroce" completions "${completion%%:*}" |
            install -D -m 644 /dev/stdin "$prefix/share/${completion#*:}"
    done
}

uninstall_files() {
    rm -f "$prefix/bin/ferroce" "$prefix/bin/rxe_cfg" "$providers"/libferroce*.so \
        "$units/ferroce.service" "$units/ferroce@.service" "$units/multi-user.target.wants/ferroce.service" \
        "$rules/90-ferroce.rules" "$manuals/ferroce.1" "$manuals"/ferroce-*.1 "$manuals"/rxe_cfg*.1
    for completion in $completions; do rm -f "$prefix/share/${completion#*:}"; done
}

if [ "$1" = install ]; then
    install_files
    if on_this_system && { [ "$PREFIX" = /usr ] || [ "$PREFIX" = /usr/local ]; }; then
        "$prefix/bin/ferroce" enable
    elif [ -z "$DESTDIR" ]; then
        echo "Installed. To make it the machine's provider: sudo $prefix/bin/ferroce enable"
    fi
else
    # Lines that name a library that is gone would make every program print a warning.
    if [ -z "$DESTDIR" ] && grep -qsF "$providers/libferroce" /etc/libibverbs.d/ferroce.driver; then
        "$prefix/bin/ferroce" disable --by-package
    fi
    uninstall_files
fi
reload_systemd
