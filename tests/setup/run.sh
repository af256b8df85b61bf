# shellcheck shell=bash disable=SC2016
# `ferroce run` and `ferroce env`, on the host. $WORK is an empty folder and $BUILD is cargo's.

tests/need ibverbs-utils rdmacm-utils librdmacm-dev gdb strace valgrind
repo=$PWD
GUID=02fe770ce0000001

# The command and its libraries, alone in a folder whose name no list of paths can hold.
folder="$WORK/it's: a földer"
mkdir "$folder" "$WORK"/{bin,home,tmp}
cp "$BUILD"/release/{ferroce,libferroce.so,libferroce_preload.so} "$folder"
cp "$BUILD"/guest/{provider_file,forbid,announce_listen.so} "$repo/tests/setup/hello.c" "$WORK"
ln -s "$folder/ferroce" "$WORK/bin"
export PATH=$WORK/bin:/usr/bin:/bin HOME=$WORK/home TMPDIR=$WORK/tmp
unset "${!XDG_@}" "${!FERROCE_@}" RDMAV_DRIVERS
cd "$WORK" || exit

# Runs a function as `nobody`, or as the user who runs the tests.
unprivileged() {
    local as_nobody=()
    if ((EUID == 0)); then
        chown -R nobody "$WORK"
        as_nobody=(setpriv --reuid=nobody --regid=nogroup --clear-groups)
    fi
    "${as_nobody[@]}" bash -Eeuo pipefail -c "$(declare -p GUID folder; declare -f; trap -p ERR)
        trap 'jobs -pr | xargs -r kill || true' EXIT; ulimit -l 64; $1"
}

# Hides the devices of a machine that has some.
if [[ -d /dev/infiniband ]]; then export FERROCE_DIRECT=1; fi

await() { timeout 60 bash -c "until $1; do sleep 0.05; done" || fail "never: $1"; }

# listen PORT [OPTION]: starts an rping server in a run of its own, and sets $server.
listen() {
    LD_PRELOAD=$WORK/announce_listen.so ferroce run "${@:2}" -- rping -s -p "$1" -C 3 -V &
    server=$!
    await 'rm listening 2>/dev/null'
}

# The device processes that this copy of the command has become.
devices() {
    local process
    for process in /proc/[0-9]*; do
        if [[ $process/exe -ef $folder/ferroce ]] && grep -qs direct-device "$process/cmdline"; then echo "${process#/proc/}"; fi
    done
}

await_no_device() {
    for _ in {1..1200}; do
        [[ -n $(devices) ]] || return 0
        sleep 0.05
    done
    fail 'the device is left'
}

separate_runs_meet() {
    port=$((RANDOM + 1024))
    listen $port
    exits 255 ferroce run --private -- rping -c -a 127.0.0.1 -p $port -C 3
    said REJECTED
    # The port is free on a private device.
    first=$server
    listen $port --private
    kill $server
    exits 0 ferroce run -- rping -c -a 127.0.0.1 -p $port -C 3 -V -v
    said 'rdma-ping-2'
    wait $first
}

the_choice_is_named_on_a_terminal() {
    exits 0 ferroce run -- ibv_devinfo
    said 'hca_id:.rxe0' PORT_ACTIVE 'active_mtu:.*4096' Ethernet
    never_said 'ferroce:|Warning'
    [[ $(ferroce run ./provider_file rxe0) == */libferroce-rdmav* ]]
    same "$(script -qec 'ferroce run --direct true' /dev/null)" ''
    if [[ ! -d /dev/infiniband ]]; then
        same "$(script -qec 'ferroce run ferroce run true' /dev/null | grep -c 'the direct device')" 1
        exits 125 ferroce run --kernel -- true
        said 'the kernel has no RDMA device' 'ferroce sandbox'
        exits 125 ferroce run -- ferroce run --kernel -- true
    fi
    FERROCE_DIRECT=yes exits 0 ferroce run -- true
    said 'FERROCE_DIRECT is "yes", not 0 or 1'
    FERROCE_DIRECT=$'1\r' exits 0 script -qec 'ferroce run ibv_devices' /dev/null
    said $GUID
    never_said ferroce:
    exits 2 ferroce run --kernel --private -- true
}

streams_signals_and_status() {
    same "$(echo in | ferroce run -- sh -c 'cat; echo err >&2; echo three >&3' 2>err 3>three)" in
    same "$(cat err three)" $'err\nthree'
    exits 42 ferroce run -- sh -c 'exit 42'
    exits 127 ferroce run -- no-such-program
    exits 126 ferroce run -- ./hello.c
    listen 7 --private
    kill -TERM $server
    exits 143 wait $server
    state() { "$@" grep -E '^Sig(Blk|Ign)' /proc/self/status; }
    same "$(trap '' HUP PIPE; state ferroce run --)" "$(trap '' HUP PIPE; state)"
    same "$(state ferroce run --)" "$(state)"
}

children_and_nested_runs() {
    [[ $(RDMAV_DRIVERS='/a b/libother' ferroce run printenv RDMAV_DRIVERS) == /*/libferroce:'/a b/libother' ]]
    export LD_PRELOAD=$WORK/announce_listen.so
    exits 0 ferroce run --private -- sh -c 'cd / && env sh -c "ibv_devices; echo $LD_PRELOAD"'
    said $GUID 'preload.so:.*/announce_listen.so$'
    exits 0 ferroce run --private -- bash -ec '
        [[ $(ferroce run -- env | sort) == $(env | sort | sed "s|^_=.*|_=$(type -P ferroce)|") ]]
        [[ $(ferroce run --private printenv FERROCE_DIRECT_JOB) != "$FERROCE_DIRECT_JOB" ]]'
}

env_serves_a_shell() {
    variables=$(ferroce env --private)
    eval "$variables"
    exits 0 ibv_devices
    said $GUID
    listen 7
    rping -c -a 127.0.0.1 -p 7 -C 3 -V
    wait $server
    before=$(env)
    eval "$(ferroce env)"
    same "$(env)" "$before"
    # shellcheck disable=SC2046 # no line has a space
    env -i $(ferroce env --plain --private) ibv_devices | grep $GUID
    env -i dash -c "$variables"$'\nibv_devices' | grep $GUID
}

sysfs_is_there() {
    exits 0 ferroce run --private -- bash -ec '
        ls -l /dev/infiniband /sys/class/infiniband
        test -c /dev/infiniband/uverbs0 -a -c /dev/infiniband/rdma_cm
        cat /sys/class/infiniband/*/ports/1/{state,gids/1}
        for gid in /sys/class/infiniband/rxe0/ports/1/gids/*; do
            ibv_devinfo -v | grep -q "GID\[ *${gid##*/}\]"
        done
        realpath /sys/class/infiniband/rxe0/node_guid | xargs cat'
    said '^c.* 231, 192 .*uverbs0' '4: ACTIVE' ':ffff:7f00:0001$' '^02fe:770c:e000:0001$'
}

any_home_will_do() {
    mkdir 'a home' closed
    chmod 555 closed
    for home in "$WORK/a home" "$WORK/closed" /nonexistent; do
        HOME=$home ferroce run -- ibv_devices | grep $GUID
    done
    for _ in {1..8}; do FERROCE_CACHE=$WORK/raced ferroce run -- ibv_devices & done >found
    wait
    same "$(grep -c $GUID found) $(find raced -mindepth 1 -maxdepth 1 | wc -l)" '8 1'
    rm "$folder/libferroce_preload.so"
    exits 125 ferroce run -- true
    said 'cannot find .*libferroce_preload.so'
}

nothing_is_left() {
    ferroce run -- true
    same "$(devices)" ''
    files() { find "$HOME" "$TMPDIR" /dev/shm -user "$(id -u)" \( -path "$WORK/*" -o -name '*ferroce*' \) | sort; }
    before=$(files)
    listen 7 --private 9>held
    device=$(devices)
    # It holds nothing of the program that started it.
    same "$(readlink "/proc/$device/cwd") $(readlink "/proc/$device"/fd/{0,1,2} | sort -u)" '/ /dev/null'
    [[ $(readlink "/proc/$device"/fd/*) != *held* && -z $(cat "/proc/$server"/task/*/children) ]]
    kill -KILL $server
    await_no_device
    listen 7 --private
    kill -KILL "$(devices)"
    wait $server && fail 'the server did not notice'
    same "$(files)" "$before"

    # The cache forgets a command that is gone.
    cp -r "$folder" other
    other/ferroce run -- true
    rm -r other
    cp -r "$folder" another
    another/ferroce run -- true
    same "$(find "$HOME/.cache/ferroce" -name ferroce -type l | wc -l)" 2
}

status_and_doctor() {
    exits 0 ferroce run -- ferroce status
    said '^rxe0 +direct +lo +active +127.0.0.1 +1 +4096 .*ferroce \('
    exits 0 ferroce run -- ferroce status --json
    same "$(json '[it["direct"][key] for key in ("name", "gid_index", "provider")]')" "['rxe0', 1, 'ferroce']"
    for doctor in 'doctor --direct' 'run -- ferroce doctor'; do
        # shellcheck disable=SC2086
        exits 0 ferroce $doctor
        said 'ok +direct: .*gives programs rxe0' 'direct: .* arrived whole' '^problems: 0'
    done
}

policy_is_explained() {
    for call in memfd_create bind; do
        exits 125 ./forbid $call -- ferroce run -- true
        said 'the direct device needs (memfd_create|abstract Unix sockets)' 'ferroce sandbox'
        exits 1 ./forbid $call -- ferroce doctor --direct
        said 'PROBLEM +direct: the direct device needs' 'ferroce sandbox'
    done
    exits 1 ./forbid timerfd_create -- ferroce doctor --direct
    said 'it does not open: .*Operation not permitted' 'ferroce sandbox'
    exits 0 ./forbid process_vm_readv process_vm_writev -- ferroce doctor --direct
    said 'arrived whole' 'warning +direct: process_vm_readv'
    # What a container's default filter refuses.
    cc -o hello hello.c -lrdmacm -libverbs -lpthread
    exits 0 ./forbid unshare userfaultfd io_uring_setup pidfd_getfd ptrace -- ferroce run --private ./hello 127.0.0.1
    said 'hello over rxe0'
}

# under CFLAGS TOOL...: data moves in a program that runs under the tool.
under() {
    cc -g "$1" -o hello hello.c -lrdmacm -libverbs -lpthread
    exits 0 ferroce run --private -- "${@:2}" ./hello 127.0.0.1
    said 'hello over rxe0'
}

under_gdb() {
    under -O0 gdb -batch -return-child-result -ex run --args
    never_said 'Detaching|SIG'
    exits 0 gdb -batch -return-child-result -ex run --args ferroce run --private ./hello 127.0.0.1
    said 'hello over rxe0'
}

under_strace() {
    under -O0 strace -f -o trace
    exits 0 strace -f -o trace ferroce run --private ./hello 127.0.0.1
    said 'hello over rxe0'
}

under_valgrind() {
    under -O0 valgrind --error-exitcode=9
    same "$(grep -c 'ERROR SUMMARY' said)" 1
}

under_address_sanitizer() {
    ASAN_OPTIONS=detect_leaks=0 under -fsanitize=address
}

libibverbs_by_dlopen() {
    exits 0 ferroce run --private -- python3 -Sc 'from ctypes import *
verbs = CDLL("libibverbs.so.1", RTLD_LOCAL)
verbs.ibv_get_device_list.restype = POINTER(c_void_p)
verbs.ibv_open_device.restype = verbs.ibv_alloc_pd.restype = c_void_p
context = verbs.ibv_open_device(c_void_p(verbs.ibv_get_device_list(None)[0]))
assert verbs.ibv_alloc_pd(c_void_p(context))
print(open("/proc/self/maps").read())'
    said 'libferroce.so'
}

# A process that never opens the device loads one small library, and that is all.
bystanders_see_nothing() {
    ferroce run -- strace -f -o trace true
    if grep -E ' (clone3?|v?fork|socket|rt_sigaction|prctl)\(' trace; then fail 'the preload is at work'; fi
    same "$(ferroce run -- ls /proc/self/fd)" "$(ls /proc/self/fd)"
    same "$(readelf -d "$folder/libferroce_preload.so" | awk '/NEEDED/ && !/ld-linux|libdl|libpthread/ { print $NF }')" '[libc.so.6]'
}
