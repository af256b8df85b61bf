//! The verbs objects of every context, and the work that their programs leave to the device.

mod ah;
mod atomics;
mod context;
mod copy;
mod cq;
mod destroy;
pub mod events;
mod heap;
mod keys;
mod kind;
pub mod limits;
mod multicast;
mod numbers;
mod objects;
mod pd;
mod qp;
mod qp_state;
mod receives;
mod region;
mod registration;
mod requester;
mod revoke;
mod route;
mod schedule;
mod wait;
mod windows;

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use ferroce_engine::Arena;
use ferroce_engine::arena::{FIRST_SEGMENT, Page};
use ferroce_engine::vitals::Vitals;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use rustc_hash::FxHashMap;

pub use self::ah::Ah;
pub use self::context::Context;
pub use self::cq::Cq;
use self::events::EventFiles;
pub use self::kind::{Kind, Object};
use self::numbers::Numbers;
use self::objects::Objects;
pub use self::pd::Pd;
pub use self::qp::{NewQp, Qp};
pub use self::receives::Srq;
pub use self::region::Region;
use self::schedule::Schedule;
pub use self::windows::Window;
use crate::Result;
use crate::addresses::Addresses;
use crate::os::{self, space::Space};

pub struct Card {
    pub addresses: Addresses,
    pub event_files: EventFiles,
    pub objects: Objects,
    vitals: &'static Vitals,
    vitals_file: OwnedFd,
    contexts: FxHashMap<u32, Rc<Context>>,
    context_ids: Numbers,
    qps: FxHashMap<u32, Rc<Qp>>,
    qp_numbers: Numbers,
    key_blocks: Numbers,
    /// The members of each multicast group.
    groups: FxHashMap<[u8; 16], Vec<u32>>,
    /// By a process's id and guard: a context in which its memory can take atomics.
    atomic_contexts: FxHashMap<(i32, u64), Rc<Context>>,
    /// Numbers arenas and the versions of QPs. None is used twice.
    serial: u64,
    schedule: Schedule,
    /// Holds the device's own turn slot, which no client maps.
    own_arena: Rc<Arena>,
    own_space: Rc<Space>,
    /// What a copy between two other processes passes through.
    bounce: Vec<u8>,
}

impl Card {
    pub fn new(event_files: EventFiles) -> Result<Self> {
        let vitals_file = os::shared_file(c"ferroce-vitals", size_of::<Vitals>() as u64)?;
        let vitals = Page::<Vitals>::new(vitals_file.as_fd(), true).map_err(os::errno)?;
        fcntl(
            &vitals_file,
            FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_FUTURE_WRITE),
        )?;
        let own_file = os::shared_file(c"ferroce-device", FIRST_SEGMENT)?;
        Ok(Self {
            addresses: Addresses::default(),
            event_files,
            objects: Objects::default(),
            vitals: Box::leak(Box::new(vitals)),
            vitals_file,
            contexts: FxHashMap::default(),
            context_ids: Numbers::new(1..limits::CONTEXTS + 1),
            qps: FxHashMap::default(),
            qp_numbers: Numbers::new(limits::FIRST_QP..limits::FIRST_QP + limits::QPS),
            key_blocks: Numbers::new(1..limits::KEYS / limits::KEYS_IN_A_BLOCK + 1),
            groups: FxHashMap::default(),
            atomic_contexts: FxHashMap::default(),
            serial: 0,
            schedule: Schedule::default(),
            own_arena: Arena::new(own_file.as_fd()).map_err(os::errno)?.into(),
            own_space: Space::own().into(),
            bounce: vec![0; copy::BUDGET as usize],
        })
    }

    pub fn announce_life(&self) -> Result<()> {
        os::life::hold(&self.vitals.life)
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}
