# shellcheck shell=bash
# Read at the start of every job.
set -Eeuo pipefail
trap 'echo "status $? from: $BASH_COMMAND" >&2' ERR
cd "${WORK-/tmp/work}"

fail() {
    echo "$*" >&2
    exit 1
}

# Runs a command or a function on one provider, whichever the job has.
with_stock() { RDMAV_DRIVERS=$STOCK_DRIVERS "$@"; }
with_ferroce() { RDMAV_DRIVERS=$FERROCE_DRIVERS "$@"; }

# Runs a command as an ordinary user.
as_user() { HOME=/home/tester setpriv --reuid=tester --regid=tester --init-groups "$@"; }

# Repeats a command until it succeeds. The case's deadline is the limit.
await() { until "$@"; do sleep 0.05; done; }

# Whether a server waits for a client, on a TCP port or through the RDMA connection manager.
listening() {
    grep -qE '^ *[0-9]+: \w+:\w+ 0+:0000 0A' /proc/net/tcp /proc/net/tcp6 ||
        [[ $(rdma resource show cm_id) == *LISTEN* ]]
}

# Waits until the background job with this process id listens, or fails if it ends first.
await_server() {
    until listening; do
        kill -0 "$1" 2>/dev/null || fail "the server ended before it listened"
        sleep 0.05
    done
}

# serve_and_connect SERVER CLIENT: runs two command lines against each other; both must succeed.
serve_and_connect() {
    eval "$1" &
    local server=$!
    await_server $server
    eval "$2"
    wait $server
}

# Ends a client of ucmatose's once a connection has failed. If another has not, it would wait for ever.
until_connect_error() {
    local client status=0
    : >client.out
    stdbuf -oL "$@" >client.out &
    client=$!
    while kill -0 $client 2>/dev/null; do
        if grep -q CONNECT_ERROR client.out; then kill $client || :; fi
        sleep 0.1
    done
    wait $client || status=$?
    cat client.out
    return $status
}
