# shellcheck shell=bash
# Proves that ferroce is what serves the device: it opens with ferroce, and not without.
if RDMAV_DRIVERS='' ibv_devinfo -d "$DEV" >/dev/null 2>&1; then
    fail "another provider serves $DEV"
fi
log=$(FERROCE_LOG=info with_ferroce ibv_devinfo -d "$DEV" 2>&1) || true
[[ $log == *"$DEV is served by ferroce"* ]] || fail "ferroce did not claim $DEV: $log"
