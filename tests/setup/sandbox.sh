# shellcheck shell=bash
# `ferroce sandbox`, on the host. $WORK is an empty folder and $BUILD is cargo's.

tests/need "qemu-system-$(uname -m | sed 's/x86_64/x86/; s/aarch64/arm/')" python3 python3-pip kmod file iproute2 librdmacm-dev
as_root=$PWD/tests/as-root
hello=$PWD/tests/setup/hello.c
words=$PWD/docs/check/words.c
ferroce=$BUILD/release/ferroce
export TMPDIR=$WORK/tmp
mkdir "$TMPDIR" "$WORK/it's, a földer"
cd "$WORK/it's, a földer" || exit

# QEMU's and virtme-ng's command lines name the folder.
nothing_is_left() {
    [[ -z $(ls "$TMPDIR") ]] || fail "files are left in $TMPDIR"
    if grep -lsFf <(echo "$TMPDIR") /proc/[0-9]*/cmdline; then fail 'a process is left'; fi
}

ci_job() {
    cc -Wall -Wextra -Werror -o hello "$hello" -lrdmacm -libverbs -lpthread
    head -c 300000 /dev/urandom >input
    echo earlier >output
    # The original virtme, which has none of the options that the sandbox gives.
    mkdir old
    printf '#!/bin/sh\nexit 2\n' | install /dev/stdin old/virtme-run
    status=0
    # shellcheck disable=SC2016
    PATH=$PWD/old:$PATH FERROCE_DIRECT=1 FERROCE_LOG=info WORD='a "b" $c' setsid --wait "$ferroce" sandbox -- sh -c \
        './hello "$(hostname)" >result; printenv FI_MR_CACHE_MAX_COUNT >>result; echo "$WORD $1" >/dev/stderr; cat; : >../elsewhere; sleep 999 & exit 42' - "it's" \
        <input >>output 2>said || status=$?
    cat said
    same $status 42
    same "$(<result)" $'hello over rxe0\n0'
    said 'served by ferroce-rxe' '^a "b" [$]c it.s$'
    cat <(echo earlier) input | cmp - output
    [[ ! -e ../elsewhere ]]
    nothing_is_left
}

# The trace is kept even outside the working folder, and the check works inside the guest.
traced() {
    cc -g -o words "$words" -lrdmacm -libverbs
    # shellcheck disable=SC2016
    exits 1 "$ferroce" sandbox --trace ../trace.json -- sh -c './words 192.0.2.1 && "$0" check -- ./words 192.0.2.1' "$ferroce"
    said 'buffer-changed' 'posted at .*words.c:19'
    python3 -m json.tool ../trace.json >listed
    same "$(grep -c '"name": "SEND 16 B"' listed)" 6
    same "$(ls ..)" $'it\'s, a földer\ntmp\ntrace.json'
    nothing_is_left
}

# pack NAME DEPENDS: puts an empty package in the archive.
pack() {
    mkdir -p "$WORK/$1/DEBIAN"
    printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\nDepends: %s\n' "$@" >"$WORK/$1/DEBIAN/control"
    dpkg-deb --build "$WORK/$1" "$WORK/archive/$1.deb" >/dev/null
    cat "$WORK/$1/DEBIAN/control"
    printf 'Filename: ./%s.deb\nSize: %s\nSHA256: %.64s\n\n' "$1" "$(stat -c %s "$WORK/archive/$1.deb")" "$(sha256sum "$WORK/archive/$1.deb")"
}

# As Ubuntu 22.04's kernel and module packages do.
packages_that_depend_on_each_other() {
    mkdir "$WORK"/{archive,empty}
    {
        for name in generic amd64 arm64; do pack "linux-image-$name" linux-image-5.15; done
        pack linux-image-5.15 'kmod, linux-modules-5.15'
        pack linux-modules-5.15 'linux-image-5.15 | linux-image-unsigned-5.15'
    } >"$WORK/archive/Packages"
    echo "deb [trusted=yes] copy:$WORK/archive ./" >"$WORK/sources.list"
    printf 'Dir::%s "%s";\n' Etc::SourceList "$WORK/sources.list" Etc::SourceParts "$WORK/empty" Etc::Parts "$WORK/empty" \
        State::Lists "$WORK/empty" Cache "$WORK/empty" >"$WORK/apt.conf"
    run=(env APT_CONFIG="$WORK/apt.conf" FERROCE_CACHE="$WORK/cache" timeout 100 "$ferroce" sandbox -- true)
    if [[ -d /lib/modules ]]; then
        # Hides the host's own kernels, which the sandbox would prefer.
        run=("$as_root" unshare --mount sh -c 'mount -t tmpfs none /lib/modules && exec "$@"' -
            setpriv --reuid="$(id -u)" "${run[@]}")
    fi
    exits 125 "${run[@]}"
    said 'holds no kernel'
    same "$(grep -c unpacking said)" 3
}

# stopped_by SIGNAL STATUS
stopped_by() {
    "$ferroce" sandbox -- sh -c 'touch running; sleep 999' &
    until [[ -e running ]]; do kill -0 $! && sleep 0.1; done
    kill -"$1" $!
    exits "$2" wait $!
    rm running
}

interrupt() {
    stopped_by INT 130
    nothing_is_left
}

kill_outright() {
    stopped_by KILL 137
    while grep -qsFf <(echo "$TMPDIR") /proc/[0-9]*/cmdline; do sleep 0.1; done
}

failures() {
    exits 127 "$ferroce" sandbox -- no-such-program
    said 'cannot run no-such-program'
    exits 125 "$ferroce" sandbox --kernel /no/such/kernel -- true
    said 'cannot open /no/such/kernel'
    nothing_is_left
}

# A QEMU that aborts as often as there are files named abort.*.
aborted_boot() {
    qemu=qemu-system-$(uname -m)
    mkdir bin
    # shellcheck disable=SC2016
    printf '#!/bin/bash\n[[ $* == *agent* ]] && for file in "$WORK"/abort.*; do rm "$file" && echo oops && exit 134; done\nexec %s "$@"\n' \
        "$(type -P "$qemu")" | install /dev/stdin "bin/$qemu"
    touch "$WORK"/abort.{1,2,3}
    PATH=$PWD/bin:$PATH exits 125 "$ferroce" sandbox -- true
    said 'did not start' oops
    PATH=$PWD/bin:$PATH exits 0 "$ferroce" sandbox -- cat - /proc/cmdline /proc/sys/kernel/softlockup_panic <<<input
    # A lockup ends a boot too, but not the program.
    said 'once more' '^input$' softlockup_panic=1 '^0$'
    nothing_is_left
}

direct_device() {
    cc -o hello "$hello" -lrdmacm -libverbs -lpthread
    exits 0 "$ferroce" sandbox --direct -- sh -c 'ibv_devices && ./hello 192.0.2.1 && ./hello 127.0.0.1'
    said 'rxe0.*02fe770ce0000001' 'hello over rxe0'
    nothing_is_left
}

both_types() {
    cc -o hello "$hello" -lrdmacm -libverbs -lpthread
    exits 0 "$ferroce" sandbox --type rxe,siw -- sh -c "./hello 192.0.2.1 && ./hello 198.51.100.1 && '$ferroce' doctor"
    said 'hello over rxe0' 'hello over siw0' 'siw0: ferroce serves it'
    never_said 'does not apply'
}
