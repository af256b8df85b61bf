//! Seeded fuzzing: valid commands with bytes changed, and garbage in the client's shared memory.

use std::fs::File;

use ferroce_engine::key::TABLE_END;
use ferroce_wire::Output;
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::command::{Attribute, Header};
use super::*;
use crate::card::events::EventFiles;

/// A command as the preload sends it.
struct Message(Header, Vec<Attribute>, Vec<u8>);

impl Message {
    fn new(object: u32, method: u32) -> Self {
        let (object, method) = (object as u16, method as u16);
        Self(
            Header {
                object,
                method,
                ..Default::default()
            },
            Vec::new(),
            Vec::new(),
        )
    }

    fn invoke(command: u32, request: impl IntoBytes + Immutable) -> Self {
        Self::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE)
            .with(UVERBS_ATTR_WRITE_CMD, command)
            .with(UVERBS_ATTR_CORE_IN, request)
            .with(UVERBS_ATTR_CORE_OUT, [0_u64; 20])
    }

    fn with(mut self, id: u32, value: impl IntoBytes + Immutable) -> Self {
        let (id, length) = (id as u16, size_of_val(&value) as u16);
        let mut attribute = Attribute {
            id,
            length,
            ..Default::default()
        };
        match attribute.data.get_mut(..length.into()) {
            Some(data) => data.copy_from_slice(value.as_bytes()),
            None => self.2.extend(value.as_bytes()),
        }
        self.0.attributes += 1;
        self.1.push(attribute);
        self
    }

    fn bytes(&self) -> Vec<u8> {
        [self.0.as_bytes(), self.1.as_bytes(), &self.2].concat()
    }
}

macro_rules! request {
    ($name:ident { $($field:ident $(: $value:expr)?),* }) => {
        $name { $($field $(: $value)?,)* ..Default::default() }
    };
}

/// Commands that all succeed in this order, and leave a QP that is connected to itself. `first` is
/// the next free handle.
fn valid_commands(first: u32, qp_num: u32) -> Vec<Message> {
    let [pd_handle, cq_handle, srq_handle, qp_handle, mr_handle] =
        [0, 1, 2, 3, 4].map(|it| first + it);
    let dgid = ferroce_wire::FIRST_GIDS[0].octets();
    let modify = |qp_state, attr_mask| {
        let dest = request!(ib_uverbs_qp_dest {
            dgid,
            is_global: 1,
            port_num: 1
        });
        let change = request!(ib_uverbs_modify_qp {
            qp_handle,
            qp_state,
            attr_mask,
            dest,
            port_num: 1,
            path_mtu: 1,
            dest_qp_num: qp_num,
            qp_access_flags: 15
        });
        Message::invoke(IB_USER_VERBS_CMD_MODIFY_QP, change)
    };
    let required = |from: u32| {
        ferroce_abi::transitions::attributes(from, from + 1, IBV_QPT_RC)
            .unwrap()
            .0
    };
    let device = |method| Message::new(UVERBS_OBJECT_DEVICE, method);
    let mut commands = vec![
        device(UVERBS_METHOD_GET_CONTEXT),
        Message::new(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC),
        Message::invoke(IB_USER_VERBS_CMD_ALLOC_PD, 0_u64),
        Message::new(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE)
            .with(UVERBS_ATTR_CREATE_CQ_CQE, 8_u32)
            .with(UVERBS_ATTR_CREATE_CQ_USER_HANDLE, 1_u64)
            .with(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, 0_u32),
        Message::new(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE)
            .with(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, pd_handle)
            .with(UVERBS_ATTR_CREATE_SRQ_TYPE, 0_u32)
            .with(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, 2_u64)
            .with(UVERBS_ATTR_CREATE_SRQ_MAX_WR, 2_u32)
            .with(UVERBS_ATTR_CREATE_SRQ_MAX_SGE, 1_u32),
        Message::new(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE)
            .with(UVERBS_ATTR_CREATE_QP_PD_HANDLE, pd_handle)
            .with(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, cq_handle)
            .with(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, cq_handle)
            .with(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, srq_handle)
            .with(UVERBS_ATTR_CREATE_QP_USER_HANDLE, 3_u64)
            .with(UVERBS_ATTR_CREATE_QP_TYPE, IBV_QPT_RC)
            .with(UVERBS_ATTR_CREATE_QP_CAP, [2_u32; 5]),
        Message::invoke(
            IB_USER_VERBS_CMD_REG_MR,
            request!(ib_uverbs_reg_mr {
                pd_handle,
                length: 4096,
                access_flags: 31
            }),
        ),
        Message::invoke(
            IB_USER_VERBS_CMD_ALLOC_MW,
            request!(ib_uverbs_alloc_mw {
                pd_handle,
                mw_type: 2
            }),
        ),
    ];
    commands.extend((0..3).map(|from| modify(from as u8 + 1, required(from) | IBV_QP_STATE)));
    let grh = request!(ib_uverbs_global_route { dgid });
    let attr = request!(ib_uverbs_ah_attr {
        grh,
        is_global: 1,
        port_num: 1
    });
    commands.extend([
        Message::invoke(
            IB_USER_VERBS_CMD_CREATE_AH,
            request!(ib_uverbs_create_ah { pd_handle, attr }),
        ),
        Message::invoke(
            IB_USER_VERBS_CMD_REREG_MR,
            request!(ib_uverbs_rereg_mr {
                mr_handle,
                flags: 4,
                access_flags: 31
            }),
        ),
        Message::invoke(
            IB_USER_VERBS_CMD_RESIZE_CQ,
            request!(ib_uverbs_resize_cq { cq_handle, cqe: 20 }),
        ),
        Message::invoke(
            IB_USER_VERBS_CMD_MODIFY_SRQ,
            request!(ib_uverbs_modify_srq {
                srq_handle,
                attr_mask: 3,
                max_wr: 4,
                srq_limit: 1
            }),
        ),
        Message::invoke(
            IB_USER_VERBS_CMD_QUERY_SRQ,
            request!(ib_uverbs_query_srq { srq_handle }),
        ),
        device(methods::ROUTE)
            .with(ATTR_IN, [qp_num, 0])
            .with(ATTR_OUT, [0_u64; 12]),
        device(methods::OPEN_ARENA)
            .with(ATTR_IN, 0_u64)
            .with(ATTR_OUT, 0_u32),
        device(methods::PLACE_MESSAGES).with(ATTR_IN, cq_handle),
        device(UVERBS_METHOD_QUERY_GID_TABLE)
            .with(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, 32_u32)
            .with(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, [0_u64; 1024]),
        Message::invoke(
            IB_USER_VERBS_CMD_QUERY_QP,
            request!(ib_uverbs_query_qp { qp_handle }),
        ),
    ]);
    commands
}

/// The client's memory is `/dev/zero`, so that no address can do harm.
fn call(card: &mut Card, file: &mut VerbsFile, message: &[u8]) -> Result<Vec<u8>> {
    let memory = File::options()
        .read(true)
        .write(true)
        .open("/dev/zero")
        .ok();
    let space = Some(Space::new(1, 0, false, 0, memory, None));
    let results = ioctl(
        card,
        file,
        Caller {
            pid: 0,
            guard: 0,
            space,
            descriptor: None,
        },
        message,
    )?;
    let mut rest = &results.payload[..];
    while let Ok((output, after)) = Output::read_from_prefix(rest) {
        rest = &after[output.length as usize..];
    }
    assert!(rest.is_empty(), "a reply is whole outputs");
    Ok(results.payload)
}

#[derive(Clone, Debug)]
enum Abuse {
    /// Which command, the bytes to change, and how many to cut off.
    Command(usize, Vec<(usize, u8)>, usize),
    Destroy(u32, u32),
    /// Which half-word of the heap, and its new value.
    Scribble(usize, u32),
    Doorbell(u32, u32),
}

fn abuse() -> impl Strategy<Value = Abuse> {
    let byte = prop_oneof![0..8_u8, any::<u8>()];
    let word = prop_oneof![0..20_u32, Just(u32::MAX), any::<u32>()];
    let cut = prop_oneof![9 => Just(0), 1 => 0..200_usize];
    prop_oneof![
        8 => (0..100_usize, prop::collection::vec((0..300_usize, byte), 0..3), cut).prop_map(|(which, edits, cut)| Abuse::Command(which, edits, cut)),
        1 => (0..12_u32, 0..16_u32).prop_map(|(object, handle)| Abuse::Destroy(object, handle)),
        16 => (0..2048_usize, word).prop_map(|(at, value)| Abuse::Scribble(at, value)),
        4 => (0..6_u32, 0..20_u32).prop_map(|(kind, number)| Abuse::Doorbell(kind, number)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn garbage_harms_no_other_client_and_leaves_nothing(abuses in prop::collection::vec(abuse(), 100..300)) {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        let card = &mut Card::new(EventFiles::new(epoll.into())).unwrap();
        let [bystander, abuser] = &mut [(); 2].map(|()| VerbsFile::default());
        let (first, second) = (valid_commands(0, 17), valid_commands(7, 18));
        let set_up = |card: &mut Card, file: &mut VerbsFile, commands: &[Message]| {
            Vec::from_iter(commands.iter().map(|it| call(card, file, &it.bytes()).unwrap())).pop()
        };
        let state = set_up(card, bystander, &first);
        set_up(card, abuser, &second);
        let context = abuser.context.clone().unwrap();

        for abuse in abuses {
            match abuse {
                Abuse::Command(which, edits, cut) => {
                    let mut bytes = second[which % second.len()].bytes();
                    let length = bytes.len();
                    edits.into_iter().for_each(|(at, byte)| bytes[at % length] = byte);
                    let _ = call(card, abuser, &bytes[..length.saturating_sub(cut)]);
                }
                Abuse::Destroy(object, handle) => {
                    let method = if object == UVERBS_OBJECT_PD || object == UVERBS_OBJECT_MW || object == UVERBS_OBJECT_AH { 0 } else { 1 };
                    let _ = call(card, abuser, &Message::new(object, method).with(0, handle).bytes());
                }
                Abuse::Scribble(at, value) => {
                    let (word, shift) = (&context.arena().words(TABLE_END, 1024).unwrap()[at / 2], at % 2 * 32);
                    word.set(word.get() & !(u64::from(u32::MAX) << shift) | u64::from(value) << shift);
                }
                Abuse::Doorbell(kind, number) => card.ring(&context, kind, number),
            }
            card.work();
        }

        card.close_context(&context);
        abuser.context = None;
        prop_assert_eq!(Rc::strong_count(&context), 1);
        prop_assert_eq!(call(card, bystander, &first.last().unwrap().bytes()).ok(), state);
        call(card, bystander, &first[2].bytes()).unwrap();
        prop_assert_eq!(bystander.context.as_ref().unwrap().handles(Kind::Pd), [0, 7]);
    }
}
