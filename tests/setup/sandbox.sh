# shellcheck shell=bash
# `ferroce sandbox`, on the host. $WORK is an empty folder and $BUILD is cargo's.

tests/need "qemu-system-$(uname -m | sed 's/x86_64/x86/; s/aarch64/arm/')" python3 python3-pip kmod file iproute2 librdmacm-dev
hello=$PWD/tests/setup/hello.c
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
    status=0
    # shellcheck disable=SC2016
    FERROCE_LOG=info WORD='a "b" $c' setsid --wait "$ferroce" sandbox -- sh -c \
        './hello 192.0.2.1 >result; echo "$WORD $1" >/dev/stderr; cat; : >../elsewhere; sleep 999 & exit 42' - "it's" \
        <input >>output 2>said || status=$?
    cat said
    same $status 42
    same "$(<result)" 'hello over rxe0'
    said 'registered with libibverbs' '^a "b" [$]c it.s$'
    cat <(echo earlier) input | cmp - output
    [[ ! -e ../elsewhere ]]
    nothing_is_left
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

both_types() {
    cc -o hello "$hello" -lrdmacm -libverbs -lpthread
    exits 0 "$ferroce" sandbox --type rxe,siw -- sh -c "./hello 192.0.2.1 && ./hello 198.51.100.1 && '$ferroce' doctor"
    said 'hello over rxe0' 'hello over siw0' 'siw0: ferroce serves it'
}
