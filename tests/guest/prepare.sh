# shellcheck shell=bash
# Gives the guest its device, and leaves RDMAV_DRIVERS as the only way to a provider for it.
if [[ ! -d /opt/stock ]]; then
    mkdir /opt/stock /opt/ferroce
    mv /usr/lib/*/libibverbs/lib{rxe,siw}-rdmav*.so /opt/stock
    rm /etc/libibverbs.d/{rxe,siw}.driver
    cp -P /build/release/libferroce*.so /opt/ferroce
    # siw asks the crypto layer for crc32c as it loads, on kernels where that is a module.
    modprobe -q crc32c_generic || true
    modprobe -a rdma_ucm ib_uverbs "$DEV_MODULE"
fi
rdma link add "$DEV" type "$DEV_TYPE" netdev eth0
await grep -qv '^[0:]*$' "/sys/class/infiniband/$DEV/ports/1/gids/$GID"
chmod 666 /dev/infiniband/*
