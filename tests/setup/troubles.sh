# shellcheck shell=bash
# Each function makes one trouble that users report, and checks what they are told.

working() {
    ferroce enable
    ferroce add eth0
}

none() {
    working
    exits 0 as_user ferroce doctor
    said 'use GID index 1 \(10.0.0.1\)' 'ferroce serves it' 'arrived whole' '^problems: 0'
    ferroce remove all
    exits 1 as_user ferroce doctor --json
    same "$(json 'it["ok"], [(found["check"], found["fix"]) for found in it["findings"]]')" \
        "(False, [('device', 'sudo ferroce add eth0')])"
}

no_module() {
    ferroce stop
    mount -t tmpfs none /lib/modules
    trap 'umount /lib/modules' EXIT
    for command in 'add eth0' doctor; do
        # shellcheck disable=SC2086
        exits 1 ferroce $command
        said 'module rdma_rxe is missing' 'fix: run programs on the direct device.*linux-image-.*ferroce sandbox'
    done
    said 'ok +direct: .* arrived whole'
    [[ ! -e /etc/ferroce ]]
}

rhel_without_rxe() {
    ferroce stop
    printf 'ID="rhel"\nID_LIKE="fedora"\n' >os-release
    mount --bind os-release /etc/os-release
    mount -t tmpfs none /lib/modules
    trap 'umount /lib/modules /etc/os-release' EXIT
    mkdir "/lib/modules/$(uname -r)"
    echo '# CONFIG_RDMA_RXE is not set' >"/lib/modules/$(uname -r)/config"
    exits 1 ferroce add eth0
    said 'boot a kernel built with CONFIG_RDMA_RXE'
    never_said 'dnf|apt'
    echo CONFIG_RDMA_RXE=m >"/lib/modules/$(uname -r)/config"
    exits 1 ferroce add eth0
    said 'dnf install .*kernel-modules-extra'
    printf 'ID=fedora\n' >os-release
    exits 125 ferroce sandbox -- true
    said 'fix: sudo dnf install qemu-system'
    never_said apt
}

# As with MLNX_OFED. The dummy here is a small module of the same name's length, renamed and unsigned.
dummy_module() {
    modprobe -a ib_uverbs rdma_ucm
    ferroce stop
    small=$(modinfo -n nls_utf8)
    python3 -Sc 'import lzma, sys; name = sys.argv[1]; module = (lzma.open if name.endswith("xz") else open)(name, "rb").read()
open("rdma_rxe.ko", "wb").write(module.replace(b"nls_utf8", b"rdma_rxe").replace(b"~Module signature appended~\n", b""))' "$small"
    mount -t tmpfs none /lib/modules
    trap 'rmmod rdma_rxe; umount /lib/modules' EXIT
    install -D -t "/lib/modules/$(uname -r)/updates" rdma_rxe.ko
    depmod 2>/dev/null
    for command in 'add eth0' doctor; do
        # shellcheck disable=SC2086
        exits 1 ferroce $command
        said 'rdma_rxe is a dummy .*MLNX_OFED' 'modinfo -n rdma_rxe'
    done
    [[ -e /sys/module/rdma_rxe ]]
}

veth_pair() {
    ip link add near.0 group 7 type veth peer name far
    ip -batch - <<<$'address add 10.1.0.1/24 dev near.0\naddress add 10.1.0.2/24 dev far\nlink set near.0 up\nlink set far up'
    ferroce add near.0
    ferroce add far
    trap 'sysctl -w net.ipv4.conf.all.rp_filter=0' EXIT
    for filter in 0 1; do
        sysctl -w net.ipv4.conf.all.rp_filter=$filter
        ip neighbour flush all
        exits 1 as_user ferroce doctor --device rxe0
        said 'PROBLEM +rxe0: it cannot reach rxe1.* accept_local=1 and rp_filter=0'
        eval "$(sed -n 's/.*fix: sudo sysctl/sysctl/p' said)"
        serve_and_connect 'ibv_rc_pingpong -d rxe0 -g 1 -n 5' 'ibv_rc_pingpong -d rxe1 -g 1 -n 5 127.0.0.1'
    done
    exits 0 as_user ferroce doctor --device rxe1
    said 'may exchange packets with rxe0'
}

gone_after_reboot() {
    ferroce add --no-save eth0
    exits 0 as_user ferroce doctor
    said 'gone after a reboot' 'fix: sudo ferroce add eth0'
    ferroce add eth0
    ferroce stop
    exits 1 as_user ferroce doctor
    said 'saved rxe device on eth0 is absent' 'fix: sudo ferroce start' 'ferroce.service is not installed'
}

dead_gid() {
    dummy spare 10.1.0.1
    ip -6 address flush dev spare
    ferroce add spare
    exits 0 as_user ferroce doctor
    said 'GID index 0 is dead: it is fe80::.* that spare does not have' 'fix: use GID index 1'
}

interface_down_or_bare() {
    ip link add spare group 7 type dummy
    exits 0 ferroce add spare
    said 'spare is down' 'spare has no IP address'
    exits 1 as_user ferroce doctor
    said 'spare is down' 'fix: sudo ip link set spare up'
    ip link set spare up
    exits 1 as_user ferroce doctor
    never_said 'is down'
    said 'spare has no IP address' 'fix: sudo ip address add .* dev spare'
    ip address add 10.1.0.1/24 dev spare
    ferroce add spare
    exits 0 as_user ferroce doctor
}

small_link_mtu() {
    dummy spare 10.1.0.1
    ferroce add spare
    exits 0 as_user ferroce doctor
    said 'path MTU 1024 on spare, whose MTU is 1500; large messages hang .* 4096'
    ip link set spare mtu 300
    exits 1 as_user ferroce doctor
    said 'PROBLEM .* path MTU 256 on spare, whose MTU is 300'
}

low_locked_memory() {
    working
    ulimit -l 64
    exits 1 as_user ferroce doctor
    said 'registering 2048 KiB fails: the locked-memory limit is 64 KiB' 'fix: ulimit -l unlimited' '^problems: 1'
}

closed_or_missing_node() {
    working
    node=/dev/infiniband/uverbs0
    chmod 600 $node
    exits 1 as_user ferroce doctor
    said "$node has mode 600" "fix: sudo chmod 666 $node"
    rm $node
    exits 1 as_user ferroce doctor
    said "$node does not exist" "--device $node"
    eval "$(sed -n 's/.*on a host: sudo //p' said)"
    exits 0 as_user ferroce doctor
}

no_provider() {
    ferroce add eth0
    exits 0 as_user ferroce doctor
    said 'stock serves it .*librxe.*no file in libibverbs.d names ferroce'
    mv /etc/libibverbs.d/rxe.driver /opt
    trap 'mv /opt/rxe.driver /etc/libibverbs.d' EXIT
    exits 1 as_user ferroce doctor
    said 'no provider claims it' 'names stock librxe' 'fix: sudo ferroce enable'
    ferroce enable
    exits 0 as_user ferroce doctor
    cp /opt/rxe.driver /etc/libibverbs.d
    rm /usr/local/lib/libibverbs/libferroce.so
    exits 1 as_user ferroce doctor
    said "stock serves it .* although ferroce is enabled: .*couldn't load driver .*libferroce"
}

stock_loads_first() {
    working
    RDMAV_DRIVERS=rxe exits 1 ferroce doctor
    said 'although ferroce is enabled: libibverbs loads stock before ferroce'
}

# A copy of libibverbs as it would be with private ABI 80: it asks for other file names, and has
# no registration function that ferroce knows. Stock is not rebuilt for it, so its line is taken out.
future_libibverbs() {
    working
    sed -E 's/(-rdmav|verbs_register_driver_)[0-9]{2}/\180/g' /usr/lib/*/libibverbs.so.1 >libibverbs.so.1
    mkdir ours.d
    grep -h '^driver .*ferroce' /etc/libibverbs.d/* >ours.d/all.driver
    mount --bind ours.d /etc/libibverbs.d
    trap 'umount /etc/libibverbs.d' EXIT
    export LD_LIBRARY_PATH=$PWD
    exits 0 ibv_devices
    never_said 'Warning|rxe0'
    exits 1 ferroce doctor
    said 'no provider claims it.* private ABI' 'fix: install a newer ferroce'
}

network_namespace() {
    working
    ip netns add inner
    trap 'ip netns delete inner' EXIT
    ip -n inner -batch - <<<$'link set lo up\nlink add spare type dummy\naddress add 10.1.0.1/24 dev spare\nlink set spare up'
    inside() { ip netns exec inner "$@"; }
    if [[ $RELEASE == sid ]]; then
        exits 0 inside ferroce add spare
        said 'not saved'
        exits 0 inside ferroce doctor
        said "this kernel's rxe supports them" 'rxe1: .* arrived whole'
        inside ferroce remove all
    else
        for command in 'add spare' doctor; do
            # shellcheck disable=SC2086
            exits 1 inside ferroce $command
            said 'network namespace, and rxe in Linux .* does not support them'
        done
    fi
    same "$(links) $(ferroce persistent)" 'rxe0 eth0 eth0 rxe rxe0'
}
