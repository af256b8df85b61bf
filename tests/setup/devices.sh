# shellcheck shell=bash
# add, remove, start, stop, the saved list, and rxe_cfg.

add_is_usable_at_once() {
    ferroce stop
    for _ in 1 2 3; do
        ferroce remove all
        ferroce add eth0 >said
        same "$(</sys/class/infiniband/rxe0/ports/1/gids/1)" 0000:0000:0000:0000:0000:ffff:0a00:0001
    done
    said 'rxe0 is now on eth0, at 10.0.0.1, GID index 1'
    rping_works 'as_user /opt/built/ferroce run --'
    before=$(stat -c %i%y /etc/ferroce/devices && rdma dev)
    exits 0 ferroce add eth0
    said 'rxe0 is already'
    same "$(stat -c %i%y /etc/ferroce/devices && rdma dev)" "$before"
    exits 0 as_user ferroce
    said '^rxe0 +rxe +eth0 +active +10.0.0.1 +1 +4096 +yes +stock \(.*librxe'
    exits 0 ferroce run -- ferroce status --json
    same "$(json '[it["devices"][0][key] for key in ("name", "gid_index", "provider", "provider_file")]')" \
        "['rxe0', 1, 'ferroce', '/opt/built/libferroce.so']"
}

failures_save_nothing() {
    exits 1 ferroce add eth7
    said 'no interface eth7; these exist: lo, eth0'
    exits 1 as_user ferroce add eth0
    said 'needs root'
    exits 2 ferroce add --name 'a b' eth0
    said 'cannot name a device'
    exits 1 ferroce remove rxe3
    said 'rxe3 is neither'
    [[ ! -e /etc/ferroce && -z $(links) ]]

    mkdir /etc/ferroce
    mount -t tmpfs -o ro none /etc/ferroce
    exits 1 ferroce add eth0
    umount /etc/ferroce
    said 'cannot write /etc/ferroce/devices'
    same "$(links)" ''

    dummy spare 10.1.0.1
    ferroce add --name fast eth0
    exits 1 ferroce add --name fast spare
    said 'already named fast'
    exits 1 ferroce add --name slow eth0
    said 'already has the rxe device fast'
    same "$(ferroce persistent)" 'eth0 rxe fast'
}

stop_and_start_keep_names() {
    dummy late 10.1.0.1
    ferroce add late
    ferroce add eth0
    ferroce stop
    [[ ! -e /sys/module/rdma_rxe ]]
    ip link delete late
    exits 1 ferroce start
    said 'no interface late'
    same "$(links)" 'rxe1 eth0'
    ferroce start --boot
    ip link add late group 7 type dummy
    ferroce start
    same "$(links)" $'rxe0 late\nrxe1 eth0'
    [[ $(ip link show late) == *,UP* ]]
    ferroce remove rxe1
    ferroce remove late
    same "$(links)$(ferroce persistent)" ''
}

remove_names_the_holders() {
    ferroce add eth0
    rping -s -a "$ADDR" &
    await_server $!
    for action in 'remove rxe0' 'remove all' stop; do
        # shellcheck disable=SC2086
        exits 1 timeout 60 ferroce $action
        said "rxe0 is open in rping \(pid $!\)"
    done
    same "$(links) $(ferroce persistent)" 'rxe0 eth0 eth0 rxe rxe0'
    kill $!
    wait $! || true
    ferroce remove eth0
    same "$(links)" ''
}

commands_at_once_lose_nothing() {
    local jobs=()
    for n in 1 2 3 4 5 6; do dummy "net$n" "10.$n.0.1"; done
    for n in 1 2 3 4 5 6 1 2; do
        ferroce add "net$n" &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job"; done
    same "$(links | wc -l)" 6
    same "$(ferroce persistent | sed -E 's/(.*) rxe (.*)/\2 \1/' | sort)" "$(links)"
}

hand_edits_are_forgiven() {
    dummy spare 10.1.0.1
    mkdir /etc/ferroce
    printf '\xef\xbb\xbf# mine\r\n\r\n  eth0\tRXE  fast # uplink\r\neth1 what\r\nspare' >/etc/ferroce/devices
    exits 1 ferroce start
    said 'devices, line 4: the type is "what"'
    same "$(links)" $'fast eth0\nrxe0 spare'
    ferroce remove fast
    same "$(tail -c +4 /etc/ferroce/devices)" $'# mine\n\neth1 what\nspare rxe rxe0'
}

rename_link() { ip -batch - <<<"link set $1 down"$'\n'"link set $1 name $2 up"; }

renamed_interface_is_saved_once() {
    dummy old0 10.1.0.1
    ferroce add old0
    rename_link old0 lan0
    exits 1 ferroce doctor
    said 'on old0 is absent: its interface is now called lan0' 'fix: sudo ferroce add lan0'
    ferroce add lan0
    same "$(ferroce persistent)" 'lan0 rxe rxe0'
    rename_link lan0 lan1
    ferroce remove lan1
    same "$(links)$(ferroce persistent)" ''

    # Release 0.1.0 wrote such lists.
    printf 'old0 rxe rxe0\nlan1 rxe rxe0\n' >/etc/ferroce/devices
    exits 0 ferroce start --boot
    said 'no interface old0'
    same "$(links)" 'rxe0 lan1'

    # An interface that exists keeps its saved name.
    echo 'eth0 rxe rxe0' >/etc/ferroce/devices
    exits 1 ferroce add lan1
    said 'the name rxe0 is saved for eth0'
    same "$(ferroce persistent)" 'eth0 rxe rxe0'
}

labels_and_altnames_count() {
    dummy lab0
    ip address add 10.1.0.1/24 dev lab0 label lab0vip
    ip address add 10.2.0.1 peer 10.2.0.2 dev lab0
    ip link set lab0 alias $'caf\xe9'
    ip link property add dev lab0 altname enp129s0f1np1-uplink
    exits 0 ferroce add enp129s0f1np1-uplink
    said 'at 10.1.0.1, GID index 1'
    never_said 'no IP address'
    ferroce add lab0
    same "$(ferroce persistent)" 'enp129s0f1np1-uplink rxe rxe0'
    echo 'lab0 rxe second' >>/etc/ferroce/devices
    ferroce remove --no-save rxe0
    ferroce start --boot
    exits 0 ferroce status --json
    said '"saved": true' '"absent": \[\]'
    same "$(json 'it["interfaces"][-1]["addresses"][:2]')" "['10.1.0.1', '10.2.0.1']"
    same "$(links)" 'rxe0 lab0'
    ferroce remove lab0
    same "$(links)$(ferroce persistent)" ''
}

remove_takes_one_device_or_none() {
    dummy rxe0 10.1.0.1
    ferroce add eth0
    ferroce add rxe0
    both=$'rxe0 eth0\nrxe1 rxe0 eth0 rxe rxe0\nrxe0 rxe rxe1'
    mount --bind -o ro /etc/ferroce /etc/ferroce
    exits 1 ferroce remove rxe0
    umount /etc/ferroce
    said 'cannot write /etc/ferroce/devices'
    same "$(links) $(ferroce persistent)" "$both"
    exits 1 setpriv --bounding-set -net_admin ferroce remove all
    said 'cannot delete rxe0'
    same "$(links) $(ferroce persistent)" "$both"
    ferroce remove rxe0
    same "$(links) $(ferroce persistent)" 'rxe1 rxe0 rxe0 rxe rxe1'
}

unreadable_list_blocks_only_changes() {
    mkdir /etc/ferroce
    printf '\xff\xfee\0' >/etc/ferroce/devices
    exits 1 ferroce add eth0
    said UTF-16
    ferroce add --no-save eth0
    exits 0 ferroce status
    said 'warning: .*UTF-16' '^rxe0 .* 4096 +- '
    chmod 700 /etc/ferroce
    exits 0 as_user ferroce status --json
    said 'Permission denied' '"saved": null'
    ferroce remove --no-save rxe0
    same "$(links)" ''
    cmp /etc/ferroce/devices <(printf '\xff\xfee\0')
}

list_keeps_its_owner_and_acl() {
    mkdir /etc/ferroce
    install -o tester -g tester /dev/null /etc/ferroce/devices
    acl() { python3 -Sc "import os, struct, sys; print(os.$1)" /etc/ferroce/devices system.posix_acl_access; }
    # The owner and user 1234 may write; the group and others may not even read.
    acl 'setxattr(*sys.argv[1:], struct.pack("<I" + "HHi" * 5, 2, 1,6,-1, 2,6,1234, 4,0,-1, 16,6,-1, 32,0,-1))'
    before=$(acl 'getxattr(*sys.argv[1:])')
    ferroce add eth0
    same "$(stat -c %U:%G:%a /etc/ferroce/devices) $(acl 'getxattr(*sys.argv[1:])')" "tester:tester:660 $before"
}

full_disk_is_an_error() {
    for action in 'add eth0' 'status --json' status persistent 'completions bash' enable; do
        exits 1 sh -c "ferroce $action >/dev/full"
        said '^ferroce: .*No space left'
    done
    same "$(links)" 'rxe0 eth0'
    served_by libferroce.so
    exits 1 sh -c 'ferroce add eth7 2>/dev/full'
}

rxe_cfg_is_as_the_guides_say() {
    ip link add idle group 7 type dummy
    mkdir /var/lib/rxe
    echo eth0 >/var/lib/rxe/rxe
    rxe_cfg stop
    exits 0 rxe_cfg
    said '^rdma_rxe module not loaded$' '^  Name  Link  Driver  Speed  NMTU  IPv4_addr  RDEV  RMTU$' '^  idle +no '
    exits 0 rxe_cfg start
    said '^  eth0  yes   dummy          9000  10.0.0.1   rxe0  4096  \(5\)$'
    grep -x 'eth0 rxe rxe0' /etc/ferroce/devices
    exits 0 rxe_cfg -l
    never_said idle
    dummy spare 10.1.0.1
    exits 0 rxe_cfg -n add spare
    same "$(<said)$(rxe_cfg persistent)" eth0
    exits 0 rxe_cfg status rxe1
    said 'spare .* rxe1  1024  \(3\)'
    never_said eth0
    exits 1 rxe_cfg add eth7
    rxe_cfg remove rxe1
    rxe_cfg remove eth0 -n
    same "$(links)$(rxe_cfg persistent)" eth0
    rxe_cfg remove all
    same "$(rxe_cfg persistent)" ''
}

siw_is_covered() {
    ferroce enable
    exits 0 ferroce add --type siw lo
    said 'loopback addresses only' 'fix: sudo ip address add 192.0.2.1/32 dev lo'
    ip address add 192.0.2.1/32 dev lo
    rping_works as_user 192.0.2.1
    exits 0 as_user ferroce doctor
    said 'siw0: ferroce serves it' 'siw0: .* arrived whole'
    ferroce remove lo
    ip address delete 192.0.2.1/32 dev lo
    dummy spare 10.1.0.1
    ferroce add --type siw eth0
    ferroce add spare
    rping_works as_user
    ferroce stop
    [[ ! -e /sys/module/siw ]]
    exits 0 ferroce start
    said '^siw0 +siw +eth0 +active +10.0.0.1 +0 .* yes +ferroce' '^rxe0 +rxe +spare .* ferroce'
    served_by libferroce.so siw0
    exits 0 as_user ferroce doctor
    said 'siw0: .* arrived whole' 'rxe0: .* arrived whole'
    ferroce disable
    served_by libsiw.so siw0
    ferroce remove siw0
    same "$(links) $(ferroce persistent)" 'rxe0 spare spare rxe rxe0'
}
