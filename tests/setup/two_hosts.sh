# shellcheck shell=bash
# What each of two linked guests does.

# drop MATCH: drops the incoming packets that an nftables expression matches.
drop() {
    nft "table inet trouble { chain input { type filter hook input priority 0; $1 counter drop; }; }"
}

something_was_dropped() { [[ $(nft list ruleset) =~ packets\ [1-9] ]] || fail 'no packet was dropped'; }

mend_link() {
    nft flush ruleset
    ip link set eth0 mtu 9000
}

only_problem() { said "^PROBLEM .*$1" '^problems: 1,'; }

GROUP=239.1.2.3

# Datagrams sent before the receiver has joined are lost, so this goes on until told to stop.
# So are those that mckey has posted but not yet sent when it exits.
send_to_group() {
    rm -f enough
    until [[ -e enough ]]; do mckey -m $GROUP -b "$ADDR" -C 200 -s; done
}

receive_from_group() {
    exits 0 mckey -m $GROUP -b "$ADDR" -C 10
    said 'data transfers complete'
}

export_over_rdma() {
    mkdir -p /srv/export
    head -c 16M /dev/urandom >/srv/export/file
    (cd /srv/export && sha256sum file >file.sum)
    modprobe -a nfsd rpcrdma
    mount -t nfsd nfsd /proc/fs/nfsd
    exportfs -o rw,fsid=0,insecure,no_root_squash,no_subtree_check "$PEER:/srv/export"
    rpc.mountd --no-nfs-version 3
    rpc.nfsd -N 3 -G 10 -L 10 --rdma=20049
}

copy_over_rdma() {
    modprobe rpcrdma
    mount -t nfs4 -o rdma,port=20049 "$PEER:/" /mnt
    (cd /mnt && sha256sum --check file.sum)
    (($(packets_received) >= 16 * 1024 / 4))
    head -c 16M /dev/urandom >returned
    sha256sum returned >/mnt/returned.sum
    cp returned /mnt
    umount /mnt
}
