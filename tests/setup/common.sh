# shellcheck shell=bash
# What the set-up cases share. Each case is a function in one of this folder's scripts.

# A guest's prelude has this already. The host has not.
declare -F fail >/dev/null || fail() { echo "$*" >&2 && exit 1; }

# Puts a bare guest back as it booted, with a copy of the build that is quick to start.
fresh() {
    [[ -d /opt/built ]] || { mkdir /opt/built && cp /build/release/{ferroce,libferroce.so,libferroce_preload.so} /opt/built && ln -s ferroce /opt/built/rxe_cfg; }
    PATH=$PATH:/opt/built
    # The default since Linux 5.16. Before, it was 64 KiB, which the doctor reports.
    ulimit -l 8192
    /opt/built/ferroce remove --no-save all >/dev/null
    /opt/built/ferroce disable --by-package
    rm -rf /etc/ferroce /var/lib/rxe /usr/local/lib/libibverbs /usr/local/etc/libibverbs.d
    ip link delete group 7 2>/dev/null || true
}

# dummy NAME [ADDRESS]: an interface that is up, and that `fresh` deletes.
dummy() {
    ip link add "$1" group 7 type dummy
    [[ -z ${2-} ]] || ip address add "$2/24" dev "$1"
    ip link set "$1" up
}

# exits STATUS CMD...: runs the command, and keeps its stdout and stderr for `said`.
exits() {
    local status=0
    "${@:2}" >said 2>&1 || status=$?
    cat said
    ((status == $1)) || fail "${*:2}: status $status, not $1"
}

# said PATTERN...: the last `exits` printed each of these extended regular expressions.
said() {
    local pattern
    for pattern; do grep -qE -- "$pattern" said || fail "it did not say: $pattern"; done
}

never_said() { if grep -E -- "$1" said; then fail "it said: $1"; fi; }

same() { [[ $1 == "$2" ]] || fail "got: $1"$'\n'"not: $2"; }

# The kernel's devices as "rxe0 eth0" lines, by iproute2's account.
links() { rdma link show 2>/dev/null | sed -E 's|^link ([^/]+)/.* netdev ([^ ]+).*|\1 \2|' | sort; }

# served_by FILE [DEVICE]: by the loader's account, that provider has the device, with no warning.
served_by() {
    same "$(/build/guest/provider_file "${2:-rxe0}" 2>&1 | sed -E 's|.*/||; s/-rdmav[0-9]+//')" "$1"
}

packets_received() { cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts; }

rping_works() { serve_and_connect "${1-} rping -s -C 3 -V" "${1-} rping -c -a ${2:-$ADDR} -C 3 -V"; }

# json EXPRESSION: evaluates it with `it` set to the JSON in `said`.
json() { python3 -Sc 'import json, sys; it = json.load(open("said")); print(eval(sys.argv[1]))' "$1"; }
