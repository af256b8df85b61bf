//! An RC QP's life on the direct path: published, connected, watched, reset and destroyed.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::cq::Cq;
use super::lane::{Facts, Lane};
use super::link::{self, Link};
use super::route::Route;
use super::shared::front::LOOK_AT_QPS;
use super::shared::gate::{MAY_READ, MAY_WRITE, RECEIVING};
use super::shared::record::{Connection, REFUSED};
use crate::abi::sys::*;
use crate::driver::QpWatch;
use crate::error::{Error, Result};
use crate::ring::locked;

const PSNS: u32 = 1 << 24;
/// The device's table has 1,024 places, and fills from the start.
const GIDS_SEARCHED: u8 = 32;

pub struct Qp {
    pub facts: Arc<Facts>,
    send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    /// Locks are taken in this order: this one, the route's, a CQ's, a receive queue's.
    control: Mutex<Control>,
    /// Held throughout a post. None while the QP has no peer with a record.
    pub route: Mutex<Option<Route>>,
}

#[derive(Default)]
struct Control {
    lane: Option<Arc<Lane>>,
    /// Why there is no lane, to be logged when the QP is connected.
    excuse: Option<Error>,
    state: ibv_qp_state,
    access: u32,
    serves_reads: bool,
    /// The peer's number, from RTR on.
    peer: Option<u32>,
    /// The sum of both QPs' counts of kernel posts, at the helper thread's last look.
    activity: u32,
}

/// Whether the helper thread should look at a QP again without being woken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Care {
    None,
    /// It holds receives for a peer that has not yet said which path it takes.
    Undecided,
    /// The kernel has requests that may make it fail.
    Watched,
}

impl Qp {
    pub fn new(facts: Facts, send_cq: Arc<Cq>, recv_cq: Arc<Cq>) -> Arc<Self> {
        let qp = Self {
            facts: Arc::new(facts),
            send_cq,
            recv_cq,
            control: Mutex::default(),
            route: Mutex::default(),
        };
        qp.publish(&mut locked(&qp.control));
        Arc::new(qp)
    }

    fn publish(&self, control: &mut Control) {
        *control = Control::default();
        match Lane::new(&self.facts, &self.recv_cq) {
            Ok(lane) => control.lane = Some(lane),
            Err(error) => {
                self.facts.receives.surrender();
                control.excuse = Some(error);
            }
        }
    }

    pub fn modify(&self, change: &ib_uverbs_modify_qp) -> Result<()> {
        let mut control = locked(&self.control);
        let has = |mask| change.attr_mask & mask != 0;
        let state = if has(IBV_QP_STATE) {
            change.qp_state.into()
        } else {
            control.state
        };
        let resets = state == IBV_QPS_RESET && control.state != IBV_QPS_RESET;
        // A reset wipes the QP's own receive ring, so no sender may be writing to it. Otherwise
        // the kernel stops first, so that no message reaches an SRQ without having been asked for.
        if let Some(lane) = control
            .lane
            .as_ref()
            .filter(|_| resets && !self.facts.has_srq)
        {
            lane.end();
        }
        self.facts.watch.modify(change)?;
        let before = std::mem::replace(&mut control.state, state);
        if resets {
            control.lane.as_ref().inspect(|lane| lane.refuse());
            self.withdraw(&mut control);
            self.publish(&mut control);
            return Ok(());
        }

        if has(IBV_QP_ACCESS_FLAGS) {
            control.access = change.qp_access_flags;
        }
        if has(IBV_QP_MAX_DEST_RD_ATOMIC) {
            control.serves_reads = change.max_dest_rd_atomic != 0;
        }
        self.publish_rights(&control);
        if state == IBV_QPS_ERR {
            self.end(&control);
        } else if (before, state) == (IBV_QPS_INIT, IBV_QPS_RTR) {
            if let Err(error) = self.connect(&mut control, change) {
                self.leave_to_kernel(&mut control, error.cause());
            }
        } else if has(IBV_QP_AV) {
            self.leave_to_kernel(&mut control, "its address was changed");
        }
        if let Some(route) = locked(&self.route).as_mut() {
            route.is_sending = state == IBV_QPS_RTS;
            if has(IBV_QP_MAX_QP_RD_ATOMIC) {
                route.may_read = change.max_rd_atomic != 0;
            }
            if has(IBV_QP_SQ_PSN) {
                route.expected.first_psn = change.sq_psn % PSNS;
            }
        }
        Ok(())
    }

    fn publish_rights(&self, control: &Control) {
        let Some(lane) = &control.lane else { return };
        let write = if control.access & IBV_ACCESS_REMOTE_WRITE != 0 {
            MAY_WRITE
        } else {
            0
        };
        let read = if control.access & IBV_ACCESS_REMOTE_READ != 0 && control.serves_reads {
            MAY_READ
        } else {
            0
        };
        lane.record.gate().set(write | read);
        lane.record
            .gate()
            .clear((MAY_WRITE | MAY_READ) & !(write | read));
        self.facts.home.await_turn(&lane.record);
    }

    /// An error leaves both directions to the kernel.
    fn connect(&self, control: &mut Control, change: &ib_uverbs_modify_qp) -> Result<()> {
        let Facts {
            ref home, qp_num, ..
        } = *self.facts;
        let Some(lane) = control.lane.clone() else {
            return Err(control
                .excuse
                .take()
                .unwrap_or_else(|| error!(EINVAL, "it is not published")));
        };
        require!(
            lane.is_open() && home.is_ours(),
            EINVAL,
            "it was made before a fork, or has left the direct path"
        );
        let (peer, peer_gid) = (change.dest_qp_num, change.dest.dgid);
        let gid = home.kernel.query_gid(1, change.dest.sgid_index)?;
        let is_peers = |index| {
            home.kernel
                .query_gid(1, index)
                .is_ok_and(|gid| gid == peer_gid)
        };
        require!(
            gid == peer_gid || (0..GIDS_SEARCHED).any(is_peers),
            EXDEV,
            "the peer is on another device or host"
        );
        let (arena, record) = link::contact(&lane, peer)?;
        let one_cq = Arc::ptr_eq(&self.send_cq, &self.recv_cq);
        self.recv_cq.join(&lane, true)?;
        if !one_cq {
            self.send_cq.join(&lane, false)?;
        }

        let (first_psn, mtu) = (change.rq_psn % PSNS, change.path_mtu);
        let connection = Connection {
            peer,
            first_psn,
            mtu,
            gid,
            peer_gid,
        };
        lane.record.connect(home.secret, &connection);
        lane.record.gate().set(RECEIVING);
        control.peer = Some(peer);

        let link = Link::new(&lane, peer, &arena, record);
        let sender = lane.record.sender().load(SeqCst);
        // A peer that we may not reach is unlikely to be allowed to reach us.
        if sender != peer && (sender != 0 || link.is_err()) {
            lane.surrender();
        }
        match &link {
            Ok(_) => info!(
                "QP {qp_num}: direct path to QP {peer}: same device and user, and switched on"
            ),
            Err(error) => {
                info!("QP {qp_num}: kernel path: {}", error.cause());
                lane.refuse();
                lane.await_surrender();
            }
        }
        home.front.ring(LOOK_AT_QPS);
        let expected = Connection {
            peer: qp_num,
            gid: peer_gid,
            peer_gid: gid,
            ..connection
        };
        *locked(&self.route) = Some(Route::new(lane, self.send_cq.clone(), link.ok(), expected));
        Ok(())
    }

    fn leave_to_kernel(&self, control: &mut Control, why: &str) {
        info!("QP {}: kernel path: {why}", self.facts.qp_num);
        if let Some(lane) = &control.lane {
            lane.surrender();
            lane.refuse();
            lane.await_surrender();
        }
        self.withdraw(control);
    }

    fn end(&self, control: &Control) {
        if let Some(lane) = &control.lane {
            // So that its count of the kernel's messages is up to date.
            self.recv_cq.gather_from(lane);
            lane.end();
        }
    }

    /// Once this returns no byte lands, and the QP's messages are in its CQ.
    fn withdraw(&self, control: &mut Control) {
        *locked(&self.route) = None;
        self.end(control);
        if let Some(lane) = control.lane.take() {
            self.facts.home.registry.unlist(self.facts.qp_num);
            self.recv_cq.leave(&lane);
            self.send_cq.leave(&lane);
        }
    }

    /// Comes before the kernel destroys the QP.
    pub fn retire(&self) {
        let mut control = locked(&self.control);
        if self.facts.has_srq && control.lane.as_ref().is_some_and(|lane| lane.is_open()) {
            // For the reason given in `modify`. Unlike ERR, RESET raises no event.
            let _ = self
                .facts
                .home
                .kernel
                .move_qp(self.facts.handle, IBV_QPS_RESET);
        }
        self.withdraw(&mut control);
    }

    /// The program is about to be told that the QP has failed.
    pub fn saw_failure(&self) {
        self.end(&locked(&self.control));
    }

    /// Returns once nothing that was checked against a region's old key can touch its memory.
    pub fn settle_keys(&self) {
        let control = locked(&self.control);
        drop(locked(&self.route));
        if let Some(lane) = &control.lane {
            self.facts.home.await_turn(&lane.record);
            if lane.has_messages() {
                self.recv_cq.gather_from(lane);
            }
        }
    }

    /// The helper thread's look at the QP.
    pub fn tend(&self) -> Care {
        let mut control = locked(&self.control);
        let Control {
            lane: Some(lane),
            peer: Some(peer_num),
            activity,
            ..
        } = &mut *control
        else {
            return Care::None;
        };
        let Some(peer) = lane.peer.get().filter(|_| !lane.has_ended()) else {
            return Care::None;
        };
        let (record, facts) = (&lane.record, &self.facts);
        let sender = record.sender().load(SeqCst);
        // A peer that has ended sends nothing more, unless it never was our sender.
        let unannounced = sender != *peer_num && (sender != 0 || !peer.is_open());
        if unannounced || (!facts.has_srq && !peer.is_open()) {
            lane.surrender();
        }
        facts.receives.serve();
        if !lane.is_open() || (sender == REFUSED && peer.record.sender().load(SeqCst) == REFUSED) {
            lane.surrender();
            lane.end();
            return Care::None;
        }

        // A poster counts and then reads this word, so it sees a zero or we see its count.
        let was_watched = record.watched().swap(0, SeqCst) != 0;
        let posts = record.kernel_posts().load(SeqCst);
        if posts.is_multiple_of(2) && facts.sends.is_empty() {
            record.kernel_posts_settled().store(posts, SeqCst);
        }
        let counts = [record, &peer.record]
            .map(|record| [record.kernel_posts(), record.kernel_posts_settled()]);
        let now = counts
            .as_flattened()
            .iter()
            .fold(0_u32, |sum, count| sum.wrapping_add(count.load(SeqCst)));
        // A change is watched for one more look, since a QP fails a little after its request does.
        let watched = std::mem::replace(activity, now) != now
            || record.has_kernel_work()
            || (peer.is_open() && peer.record.has_kernel_work());
        record.watched().store(watched.into(), SeqCst);
        if (watched || was_watched)
            && facts
                .home
                .kernel
                .qp_state(facts.handle)
                .is_ok_and(|state| state == IBV_QPS_ERR)
        {
            lane.end();
            return Care::None;
        }
        match watched {
            true => Care::Watched,
            false if sender == 0 && record.surrendered().load(SeqCst) == 0 => Care::Undecided,
            false => Care::None,
        }
    }
}
