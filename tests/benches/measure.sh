# shellcheck shell=bash
# The benchmark's commands for programs that have a server and a client. Each prints one figure.
port=18601

# Starts a server, and waits until it listens on the port.
serve() {
    "$@" >&2 &
    trap 'kill $! 2>/dev/null && wait $! || true' EXIT
    until [[ -n $(ss -Hltn "sport = $port") || $(rdma resource show cm_id) == *LISTEN*:$port* ]]; do
        kill -0 $!
        sleep 0.02
    done
}

# perftest COLUMN PROGRAM OPTION...
perftest() {
    local column=$1 command=("${@:2}" -d "$DEV" -x "$GID" -p "$port" -F)
    serve "${command[@]}"
    "${command[@]}" "$ADDR" | awk -v column="$column" '$1 ~ /^[0-9]+$/ { print $column }'
    wait $!
}

# Without a terminal, Debian's build expects to have been started by mpirun.
ucx_on_terminal() { ucx_perftest "$@" </dev/ptmx; }

# ucx COLUMN OPTION...: UCX's shared-memory transport.
ucx() {
    export UCX_TLS=sm
    serve ucx_on_terminal -p $port
    ucx_on_terminal -p $port -f "${@:2}" "$ADDR" | awk -v column="$1" '$1 ~ /^[0-9]+$/ { print $column }'
    wait $!
}

# rping_round COUNT OPTION...: microseconds for each ping, connecting included.
rping_round() {
    serve rping -s -p $port -C "$@"
    local start=${EPOCHREALTIME/[.,]/}
    rping -c -a "$ADDR" -p $port -C "$@" -V
    echo $(((${EPOCHREALTIME/[.,]/} - start) / $1))
    wait $!
}
