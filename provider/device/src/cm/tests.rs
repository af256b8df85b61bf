//! What C programs cannot show quickly: timeouts, limits and garbage.

use std::net::SocketAddr;
use std::time::Duration;

use ferroce_abi::cm::{event, port_space, reject};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::FromZeros;

use super::address::encode;
use super::protocol::{PROGRAM_TIMEOUT, TIMEOUT};
use super::*;

const SERVER: FileId = 1;
const CLIENT: FileId = 2;
const STRANGER: FileId = 3;
const FILES: [FileId; 3] = [SERVER, CLIENT, STRANGER];

/// A command with these fields, and zeros in the others.
macro_rules! c {
    ($name:ident { $($field:ident $(: $value:expr)?),* }) => {
        abi::$name { $($field $(: $value)?,)* ..FromZeros::new_zeroed() }
    };
}

struct Rig {
    cm: Cm,
    addresses: Addresses,
    now: Instant,
}

fn address(port: u16) -> abi::SocketAddress {
    encode(SocketAddr::from(([127, 0, 0, 1], port)))
}

impl Rig {
    fn new() -> Self {
        let mut cm = Cm::default();
        FILES.into_iter().for_each(|file| cm.open(file));
        let (addresses, now) = (Addresses::default(), Instant::now());
        Self { cm, addresses, now }
    }

    fn write(&mut self, file: FileId, cmd: u32, input: &[u8]) -> Result<Vec<u8>, Refusal> {
        let (r#in, out) = (input.len() as u16, 512);
        let bytes = [abi::Header { cmd, r#in, out }.as_bytes(), input].concat();
        (self.cm).write(file, &bytes, Some(file), &mut self.addresses, self.now)
    }

    fn run<R: FromBytes>(&mut self, file: FileId, cmd: u32, c: impl IntoBytes + Immutable) -> R {
        R::read_from_bytes(&self.write(file, cmd, c.as_bytes()).unwrap()).unwrap()
    }

    fn next(&mut self, file: FileId) -> abi::Event {
        self.run(file, command::GET_EVENT, 0u64)
    }

    /// The kind and status of each waiting event.
    fn events(&mut self, file: FileId) -> Vec<(u32, i32)> {
        std::iter::from_fn(|| self.cm.has_events(file).then(|| self.next(file)))
            .map(|event| (event.event, event.status))
            .collect()
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.cm.expire(self.now);
    }

    fn create(&mut self, file: FileId) -> Handle {
        let ps = port_space::TCP;
        self.run(file, command::CREATE_ID, c!(CreateId { uid: 1, ps }))
    }

    fn destroy(&mut self, file: FileId, id: Handle) -> u32 {
        self.run(file, command::DESTROY_ID, c!(DestroyId { id }))
    }

    fn listen(&mut self, file: FileId, port: u16, backlog: u32) -> Handle {
        let (id, addr) = (self.create(file), address(port));
        let () = self.run(file, command::BIND_IP, c!(BindIp { id, addr }));
        let () = self.run(file, command::LISTEN, abi::Listen { id, backlog });
        id
    }

    fn connect(&mut self, file: FileId, port: u16) -> Handle {
        let (id, dst_addr, timeout_ms) = (self.create(file), address(port), 1);
        let () = self.run(file, command::RESOLVE_IP, c!(ResolveIp { id, dst_addr }));
        let route = abi::ResolveRoute { id, timeout_ms };
        let () = self.run(file, command::RESOLVE_ROUTE, route);
        assert_eq!(self.next(file).event, event::ADDR_RESOLVED);
        assert_eq!(self.next(file).event, event::ROUTE_RESOLVED);
        let conn_param = c!(ConnParam { valid: 1 });
        let () = self.run(file, command::CONNECT, c!(Connect { id, conn_param }));
        id
    }

    fn accept(&mut self, file: FileId) -> Handle {
        let (id, uid, conn_param) = (self.next(file).id, 1, c!(ConnParam { valid: 1 }));
        let accept = c!(Accept {
            id,
            uid,
            conn_param
        });
        let () = self.run(file, command::ACCEPT, accept);
        id
    }

    /// Gives the active id and the passive one.
    fn establish(&mut self, client: FileId, server: FileId, port: u16) -> (Handle, Handle) {
        let (id, passive) = (self.connect(client, port), self.accept(server));
        assert_eq!(self.events(client), [(event::CONNECT_RESPONSE, 0)]);
        let () = self.run(client, command::ACCEPT, c!(Accept { id }));
        assert_eq!(self.events(server), [(event::ESTABLISHED, 0)]);
        (id, passive)
    }

    fn assert_nothing_outlives_the_files(mut self) {
        FILES.into_iter().for_each(|file| self.cm.close(file));
        assert!(self.cm.ids.is_empty() && self.cm.memberships.is_empty());
        assert!(self.cm.ports.is_empty() && self.cm.early.is_empty());
        assert_eq!(self.cm.next_deadline(), None);
        assert_eq!(self.cm.take_changed(), []);
    }
}

#[test]
fn a_silent_program_makes_its_peer_unreachable() {
    let unreachable = [(event::UNREACHABLE, -libc::ETIMEDOUT)];
    let mut rig = Rig::new();
    rig.listen(SERVER, 7, 0);
    rig.connect(CLIENT, 7);
    rig.wait(TIMEOUT);
    assert_eq!(rig.events(CLIENT), []);
    rig.wait(PROGRAM_TIMEOUT);
    assert_eq!(rig.events(CLIENT), unreachable);
    rig.accept(SERVER);
    rig.wait(TIMEOUT);
    assert_eq!(rig.events(SERVER), unreachable);
    assert_eq!(rig.events(CLIENT), []);
}

#[test]
fn an_unanswered_disconnect_times_out() {
    let mut rig = Rig::new();
    rig.listen(SERVER, 7, 0);
    let (active, _) = rig.establish(CLIENT, SERVER, 7);
    assert_eq!(rig.cm.next_deadline(), None);
    let () = rig.run(CLIENT, command::DISCONNECT, active);
    assert_eq!(rig.events(SERVER), [(event::DISCONNECTED, 0)]);
    rig.wait(TIMEOUT);
    let timed_out = [(event::DISCONNECTED, -libc::ETIMEDOUT)];
    assert_eq!(rig.events(CLIENT), timed_out);
    rig.wait(Duration::from_millis(512));
    assert_eq!(rig.events(CLIENT), [(event::TIMEWAIT_EXIT, 0)]);
}

#[test]
fn a_request_waits_a_moment_for_its_listener() {
    let mut rig = Rig::new();
    rig.connect(CLIENT, 7);
    rig.connect(CLIENT, 8);
    rig.wait(listener::GRACE / 2);
    rig.listen(SERVER, 7, 0);
    assert_eq!(rig.events(SERVER), [(event::CONNECT_REQUEST, 0)]);
    assert_eq!(rig.events(CLIENT), []);
    rig.wait(listener::GRACE / 2);
    let refused = (event::REJECTED, reject::INVALID_SERVICE_ID.into());
    assert_eq!(rig.events(CLIENT), [refused]);
    rig.connect(CLIENT, 8);
    rig.assert_nothing_outlives_the_files();
}

#[test]
fn requests_past_the_backlog_wait_for_room() {
    let mut rig = Rig::new();
    let listener = rig.listen(SERVER, 7, 1);
    let [_, withdrawn, ..] = [(); 5].map(|()| rig.connect(CLIENT, 7));
    rig.destroy(CLIENT, withdrawn);
    assert_eq!(rig.next(SERVER).event, event::CONNECT_REQUEST);
    assert_eq!(rig.destroy(SERVER, listener), 1);
    let reasons = [
        reject::CONSUMER_DEFINED,
        reject::INVALID_SERVICE_ID,
        reject::INVALID_SERVICE_ID,
    ];
    let rejections = reasons.map(|reason| (event::REJECTED, reason.into()));
    assert_eq!(rig.events(CLIENT), rejections);
    rig.assert_nothing_outlives_the_files();
}

#[test]
fn a_full_file_is_refused_and_its_neighbour_is_not() {
    let mut rig = Rig::new();
    let last = rig.listen(SERVER, 7, 0);
    for _ in 1..id::MAX_IDS {
        rig.create(SERVER);
    }
    let ps = port_space::TCP;
    let refusal = rig.write(SERVER, command::CREATE_ID, c!(CreateId { ps }).as_bytes());
    assert_eq!(refusal, Err(Errno::ENOMEM.into()));
    rig.connect(CLIENT, 7);
    let no_resources = (event::REJECTED, reject::NO_RESOURCES.into());
    assert_eq!(rig.events(CLIENT), [no_resources]);
    rig.destroy(SERVER, last);
    rig.create(SERVER);
    rig.assert_nothing_outlives_the_files();
}

#[test]
fn ephemeral_ports_run_out_and_come_back() {
    let mut rig = Rig::new();
    rig.listen(SERVER, 7, 0);
    let ids: Vec<_> = ports::EPHEMERAL.map(|_| rig.connect(CLIENT, 7)).collect();
    let (id, addr) = (rig.create(CLIENT), address(0));
    let bind = c!(BindIp { id, addr });
    let refusal = rig.write(CLIENT, command::BIND_IP, bind.as_bytes());
    assert_eq!(refusal, Err(Errno::EADDRNOTAVAIL.into()));
    rig.destroy(CLIENT, ids[5000]);
    let () = rig.run(CLIENT, command::BIND_IP, bind);
    rig.assert_nothing_outlives_the_files();
}

/// A command whose words are mostly ones that mean something, so that it gets past the parser.
fn garbage() -> impl Strategy<Value = (u32, Vec<u32>)> {
    let family_and_port = u32::from_ne_bytes(address(9).as_bytes()[..4].try_into().unwrap());
    let words = [
        family_and_port,
        u32::from_ne_bytes([127, 0, 0, 1]),
        port_space::TCP.into(),
        port_space::UDP.into(),
        1 << 24,
    ];
    let cut = prop_oneof![9 => Just(76), 1 => 0..76usize];
    (0..26u32, cut).prop_perturb(move |(cmd, length), mut random| {
        let word = |_| match random.next_u32() as usize % 24 {
            small @ 0..16 => small as u32,
            index @ 16..21 => words[index - 16],
            21 => random.next_u32(),
            _ => 0,
        };
        (cmd, (0..length).map(word).collect())
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn garbage_harms_no_other_file(commands in prop::collection::vec(garbage(), 200)) {
        let mut rig = Rig::new();
        rig.listen(SERVER, 7, 0);
        let (active, _) = rig.establish(CLIENT, SERVER, 7);
        // The stranger starts with an id in most states.
        rig.create(STRANGER);
        rig.listen(STRANGER, 9, 2);
        let (id, _) = (rig.connect(STRANGER, 9), rig.accept(STRANGER));
        assert_eq!(rig.events(STRANGER), [(event::CONNECT_RESPONSE, 0)]);
        let () = rig.run(STRANGER, command::ACCEPT, c!(Accept { id }));
        for _ in 0..2 {
            rig.events(STRANGER);
            rig.connect(STRANGER, 9);
        }
        rig.accept(STRANGER);

        for (cmd, words) in commands {
            let _ = rig.write(STRANGER, cmd, words.as_bytes());
            rig.wait(Duration::from_secs(5));
        }
        prop_assert!(!rig.cm.has_events(CLIENT) && !rig.cm.has_events(SERVER));
        let () = rig.run(CLIENT, command::DISCONNECT, active);
        prop_assert_eq!(rig.events(SERVER), [(event::DISCONNECTED, 0)]);
        rig.establish(CLIENT, SERVER, 7);
        rig.assert_nothing_outlives_the_files();
    }

    #[test]
    fn a_cut_command_is_refused(cmd in 0..26u32, length in 0..12usize) {
        let Rig { mut cm, mut addresses, now } = Rig::new();
        let header = abi::Header { cmd, r#in: 4, out: 512 };
        let bytes = [header.as_bytes(), &[0; 4]].concat();
        let refusal = cm.write(STRANGER, &bytes[..length], None, &mut addresses, now);
        prop_assert_eq!(refusal, Err(Errno::EINVAL.into()));
    }
}
