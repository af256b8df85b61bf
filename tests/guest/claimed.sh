# shellcheck shell=bash
# Proves that ferroce is what serves the device: it opens with ferroce, and not without.
if RDMAV_DRIVERS='' ibv_devinfo -d "$DEV" >/dev/null 2>&1; then
    fail "another provider serves $DEV"
fi
FERROCE_LOG=info with_ferroce ibv_devinfo -d "$DEV" || fail "ferroce did not claim $DEV"
