# shellcheck shell=bash
# run, enable, disable, and the packages.

configuration() { (cd /etc/libibverbs.d && find . -printf '%p %m\n' -type f -exec md5sum {} + | sort); }

# libibverbs loads files in the reverse of the folder's order, and tmpfs orders by age.
# Ferroce serves whichever of its file and stock's is the older.
wins_in_any_order() {
    cp -a /etc/libibverbs.d saved.d
    for order in 'rxe ferroce' 'ferroce rxe'; do
        mount -t tmpfs none /etc/libibverbs.d
        for name in $order; do cp "saved.d/$name.driver" /etc/libibverbs.d; done
        served_by libferroce.so
        umount /etc/libibverbs.d
    done
    rm -r saved.d
}

run_needs_nothing_installed() {
    ferroce add eth0
    same "$(as_user ferroce run -- provider_file rxe0 2>&1 | sed 's/-rdmav.*//; s|.*/||')" libferroce
    served_by librxe.so
    same "$(ferroce run printenv FI_MR_CACHE_MAX_COUNT) $(FI_MR_CACHE_MAX_COUNT=7 ferroce run printenv FI_MR_CACHE_MAX_COUNT)" '0 7'
    exits 42 ferroce run -- sh -c 'exit 42'
    exits 127 ferroce run -- no-such-program
    said 'cannot run no-such-program'

    cp /opt/built/ferroce alone
    exits 125 ./alone run -- true
    said 'cannot find libferroce.so' FERROCE_LIBRARY 'make install'
    mkdir 'a: b'
    cp /opt/built/libferroce.so 'a: b'
    FERROCE_LIBRARY='a: b/libferroce.so' exits 0 ./alone run -- ./alone status
    said 'ferroce \(/tmp/work/a: b/libferroce.so\)'
}

# Commands written for the kernel's device work on the direct one, and send no packet.
direct_device_beside_the_kernels() {
    ferroce add --name storage eth0
    on_direct() { "$@" ibv_devices | grep -q 'storage.*02fe770ce0000001'; }
    on_kernel() { "$@" ibv_devices | grep storage | grep -qv 02fe770ce0000001; }
    on_kernel ferroce run --
    on_direct ferroce run --direct --
    on_direct env FERROCE_DIRECT=1 ferroce run --
    on_kernel env FERROCE_DIRECT=1 ferroce run --kernel --
    on_kernel ferroce run --direct -- ferroce run --kernel --
    (eval "$(FERROCE_DIRECT=1 ferroce env)" && on_direct && eval "$(ferroce env --kernel)" && on_kernel)
    exits 0 ferroce run --direct -- ferroce status
    said '^storage +direct ' '^storage +rxe +eth0 '

    direct() { as_user ferroce run --direct -- "$@"; }
    received() { cat /sys/class/infiniband/storage/ports/1/hw_counters/rcvd_pkts; }
    before=$(received)
    serve_and_connect 'direct ib_write_bw -F -d storage -x 1 -n 10' "direct ib_write_bw -F -d storage -x 1 -n 10 $ADDR"
    LD_PRELOAD=/build/guest/announce_listen.so WORK=/tmp direct rping -s -a "$ADDR" -C 3 -V &
    await rm /tmp/listening
    direct rping -c -a "$ADDR" -C 3 -V
    wait $!
    same "$(received)" "$before"

    # A container may see a device in /sys, and lack its node.
    exits 0 unshare --mount sh -c 'mount -t tmpfs none /dev/infiniband && exec ferroce run -- ibv_devices'
    said 02fe770ce0000001

    ferroce enable
    FERROCE_DIRECT=1 FERROCE_LOG=info exits 0 ibv_devinfo
    said 'FERROCE_DIRECT.*ferroce run'
    never_said 02fe:770c
}

enable_and_disable() {
    before=$(configuration)
    ferroce add eth0
    mkdir -p /usr/local/etc/libibverbs.d other.d
    echo 'driver rxe' | tee other.d/rxe.driver >/usr/local/etc/libibverbs.d/rxe.driver
    exits 1 as_user ferroce enable
    said 'needs root'
    (umask 077 && ferroce enable --config-dir other.d)
    enabled=$(configuration)
    ferroce enable
    same "$(configuration)" "$enabled"
    wins_in_any_order
    exits 0 as_user ferroce status
    said 'ferroce \(/usr/local/lib/libibverbs/libferroce.so\)'
    # An rdma-core with another prefix differs only in the folder that it reads.
    for folder in /usr/local/etc/libibverbs.d other.d; do
        mount --bind $folder /etc/libibverbs.d
        served_by libferroce.so
        umount /etc/libibverbs.d
    done
    ferroce disable
    served_by librxe.so
    same "$(configuration)" "$before"
    same "$(cat /usr/local/etc/libibverbs.d/* other.d/*)" $'driver rxe\ndriver rxe'
}

# A package of the installed stock providers, one version on.
pack_stock_providers() {
    mkdir -p stock/DEBIAN
    dpkg -L ibverbs-providers | grep -E '[.](so|driver)' | xargs cp -P --parents -t stock
    (cd stock && find etc -type f -printf '/%p\n' >DEBIAN/conffiles)
    dpkg-query -W -f 'Package: ${Package}\nVersion: ${Version}.1\nArchitecture: ${Architecture}\nMulti-Arch: same\nMaintainer: none\nDescription: stock\n' \
        ibverbs-providers >stock/DEBIAN/control
    dpkg-deb -Znone --build stock stock.deb
}

deb() {
    before=$(configuration)
    pack_stock_providers
    dpkg -i /build/dist/ferroce_*.deb
    rxe_cfg add eth0
    wins_in_any_order
    rping_works as_user
    exits 0 as_user /usr/bin/ferroce doctor
    said 'ferroce serves it \(/usr/lib/.*-linux-gnu/libibverbs/libferroce.so' 'warnings: 0'
    as_user /usr/bin/ferroce doctor --direct

    dpkg -i stock.deb /build/dist/ferroce_*.deb
    wins_in_any_order
    ferroce disable
    dpkg -i /build/dist/ferroce_*.deb
    served_by librxe.so
    ferroce enable
    dpkg --remove ferroce
    served_by librxe.so
    same "$(configuration)" "$before"

    dpkg --purge --force-depends ibverbs-providers
    dpkg -i /build/dist/ferroce_*.deb
    served_by libferroce.so
    dpkg -i stock.deb
    wins_in_any_order
    mv /usr/lib/*/libibverbs/libferroce.so .
    [[ $(provider_file rxe0) == *librxe* ]]
    dpkg --purge ferroce
    served_by librxe.so
    same "$(configuration)" "$before"
    [[ ! -e /etc/ferroce ]]
}

# Fedora's libibverbs package owns rxe.driver. pack_libibverbs VERSION makes one like it.
pack_libibverbs() {
    cat >libibverbs.spec <<SPEC
Name: libibverbs
Version: $1
Release: 1
Summary: Owns rxe.driver
License: MIT
BuildArch: noarch
%description
Owns rxe.driver.
%install
mkdir -p %{buildroot}/etc/libibverbs.d
printf '# $1\ndriver rxe\n' >%{buildroot}/etc/libibverbs.d/rxe.driver
%files
%config /etc/libibverbs.d/rxe.driver
SPEC
    rpmbuild --quiet -bb --define "_rpmdir $PWD" libibverbs.spec
}

rpm_package() {
    # The guest's libraries are dpkg's, so rpm does not know that they are there.
    upgrade() { rpm --upgrade --nodeps "$@"; }
    pack_libibverbs 50
    pack_libibverbs 51
    rm /etc/libibverbs.d/rxe.driver
    upgrade noarch/libibverbs-50-*.rpm
    upgrade /build/dist/ferroce-*.rpm
    rxe_cfg add eth0
    wins_in_any_order
    exits 0 as_user /usr/bin/ferroce doctor
    said 'ferroce serves it \(/usr/lib64/libibverbs/libferroce.so' 'warnings: 0'
    as_user /usr/bin/ferroce doctor --direct

    # The same package, one release on.
    mkdir staged
    rpm -ql ferroce | xargs cp -PR --parents -t staged
    rpmbuild --quiet -bb --define "_rpmdir $PWD/next" --define "staged $PWD/staged" \
        --define "ferroce_version $(rpm -q --qf '%{version}' ferroce).1" /repo/packaging/rpm/ferroce.spec
    upgrade next/*/ferroce-*.rpm
    wins_in_any_order
    upgrade noarch/libibverbs-51-*.rpm
    wins_in_any_order
    rpm --erase ferroce
    served_by librxe.so
    same "$(</etc/libibverbs.d/rxe.driver)" $'# 51\ndriver rxe'
    if grep -r ferroce /etc/libibverbs.d; then fail 'ferroce is still named'; fi
}

before_reboot() {
    dpkg -i /build/dist/ferroce_*.deb
    dummy late 10.1.0.1
    dummy renamed 10.2.0.1
    ferroce add late
    ferroce add eth0
    ferroce add --name storage renamed
}

after_reboot() {
    same "$(links)" 'rxe1 eth0'
    served_by libferroce.so rxe1
    rping_works as_user
    dummy late 10.1.0.1
    await test -e /sys/class/infiniband/rxe0
    ip link add temporary type dummy
    udevadm settle
    ip link set temporary name renamed
    await test -e /sys/class/infiniband/storage
    udevadm settle
    same "$(links)" $'rxe0 late\nrxe1 eth0\nstorage renamed'
    same "$(systemctl --failed --no-legend 'ferroce*')" ''
}
