# shellcheck shell=bash
# The benchmark's commands for programs that have a server and a client. Each prints one figure.
port=18601
WORK=$(mktemp -d)
export WORK
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -r "$WORK"' EXIT
announcer=$(dirname "$(command -v verbs-bench)")/announce_listen.so

# Starts a server, and waits until it listens.
serve() {
    LD_PRELOAD="${LD_PRELOAD-} $announcer" "$@" >&2 &
    until rm "$WORK/listening" 2>/dev/null; do
        kill -0 $!
        sleep 0.02
    done
}

# The given column of the line that has the figures.
column() { awk -v column="$1" '$1 ~ /^[0-9]+$/ { print $column }'; }

# perftest COLUMN PROGRAM OPTION...: with --mmap, each end gets a file of its own.
perftest() {
    local command=("${@:2}" -d "$DEV" -x "$GID" -p "$port" -F) files=
    if [[ $* == *--mmap* ]]; then
        files=$(mktemp -d -p /dev/shm)
        truncate -s 64M "$files"/{server,client}
    fi
    serve "${command[@]/--mmap/--mmap=$files/server}"
    "${command[@]/--mmap/--mmap=$files/client}" "$ADDR" | column "$1"
    wait $!
    [[ -z $files ]] || rm -r "$files"
}

# on_one_core COMMAND...
on_one_core() {
    taskset -cp 0 $$ >/dev/null
    "$@"
}

# crowd COMMAND...: the sum of the figures of as many pairs as there are cores, all at once.
crowd() {
    for ((pair = 0; pair < $(nproc); pair++)); do
        (mkdir "$WORK/$pair" && WORK=$WORK/$pair port=$((port + pair)) "$@") &
    done | awk -v pairs="$(nproc)" '{ sum += $1 } END { if (NR == pairs) print sum }'
}

# Without a terminal, Debian's build expects to have been started by mpirun.
ucx_on_terminal() { ucx_perftest "$@" </dev/ptmx; }

# ucx COLUMN OPTION...: UCX's shared-memory transport.
ucx() {
    export UCX_TLS=sm
    serve ucx_on_terminal -p $port
    ucx_on_terminal -p $port -f "${@:2}" "$ADDR" | column "$1"
    wait $!
}

# each COUNT COMMAND...: the microseconds that the command takes, divided by the count.
each() {
    local start=${EPOCHREALTIME/[.,]/}
    "${@:2}" >&2
    awk "BEGIN { print $((${EPOCHREALTIME/[.,]/} - start)) / $1 }"
}

# rping_round COUNT OPTION...: for each ping, starting and connecting included.
rping_round() {
    serve rping -s -p $port -C "$@"
    each "$1" rping -c -a "$ADDR" -p $port -C "$@" -V
    wait $!
}

# connections COUNT: for making and ending each connection through librdmacm, its QP included.
connections() {
    serve ucmatose -p $port -c "$1" -C 0
    each "$1" ucmatose -s "$ADDR" -p $port -c "$1" -C 0
    wait $!
}
