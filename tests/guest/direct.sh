# shellcheck shell=bash
# Read after prelude.sh by every job on the direct device.

# The direct device, known by its GUID, must be the only one that a program can find.
devices=$(ibv_devices | awk 'NR > 2 { print $1, $2 }')
[[ $devices == "$DEV 02fe770ce0000001" ]] || fail "not on the direct device, but: $devices"

# The kernel does not know who listens on this device, so servers say so themselves.
listening() { [[ -e $WORK/listening ]] && rm "$WORK/listening"; }
announcing() { LD_PRELOAD="$LD_PRELOAD $ROOT/build/guest/announce_listen.so" "$@"; }

serve_and_connect() {
    announcing eval "$1" &
    local server=$!
    await_server $server
    eval "$2"
    wait $server
}
