//! Which addresses the direct device answers on.

use ferroce_tests::{Case, Direct, Release};

const PING: &str = r#"
ping_at() { serve_and_connect "rping -s -a $1 -C 2 -V" "rping -c -a $2 -C 2 -V -v | grep -c ping-1:"; }
"#;

const ALL_OF_THE_HOSTS: &str = r#"
for address in 127.0.0.1 127.9.8.7 ::1 $(hostname -I); do
    ping_at "$address" "$address"
    ping_at :: "$address"
done
ping_at 0.0.0.0 0.0.0.0
ping_at :: "$(hostname)"
"#;

/// 203.0.113.77 is set aside for documentation, and the device has no network to send it to.
const ANOTHER_HOSTS: &str = r#"
FERROCE_LOG=error rping -c -a 203.0.113.77 -C 1 2>said && fail "it connected"
grep 'RDMA_CM_EVENT_ADDR_ERROR, error -19' said
grep 'use a kernel device' said
"#;

const ADD_WHEN_ASKED: &str = r#"
await test -e /tmp/work/asked
ip address add 203.0.113.5/32 dev eth0
touch /tmp/work/added
"#;

const ADDED_LATER: &str = r#"
rping -s -a 127.0.0.1 -p 9 &
gids() { ibv_devinfo -v | grep 'GID\['; }
gids >before
rping -s -a 203.0.113.5 && fail "it bound an address that nobody has"
touch /tmp/work/asked
await test -e /tmp/work/added
ping_at 203.0.113.5 203.0.113.5
gids >after
head -n -1 after | diff before -
tail -n 1 after | grep -F ::ffff:203.0.113.5
"#;

pub fn cases() -> Vec<Case> {
    let own = Case::direct_script("addresses::own", [PING, ALL_OF_THE_HOSTS].concat());
    let later = Case::new("direct::addresses::added_later", |guest| {
        guest.spawn(ADD_WHEN_ASKED)?;
        Direct::Guest(guest).run(&[PING, ADDED_LATER].concat())?;
        guest
            .run("ip address del 203.0.113.5/32 dev eth0")
            .map(drop)
    });
    vec![
        own.clone(),
        own.in_guest(),
        Case::direct_script("addresses::another_hosts", ANOTHER_HOSTS),
        later.bare().on(&[Release::Debian13, Release::Sid]),
    ]
}
