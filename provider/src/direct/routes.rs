//! The routes on which a QP's poster executes its own requests.

use ferroce_engine::Record;
use ferroce_engine::cq::Subring;
use ferroce_engine::methods;
use ferroce_engine::qp::Qp;

use super::context::DirectContext;
use crate::error::{Errno, Result};

/// A UD QP keeps this many. Destinations beyond that take each other's places.
const DATAGRAM_ROUTES: u32 = 256;

pub struct Route {
    pub granted: methods::Route,
    pub send_subring: Record<Subring>,
    pub responder: Record<Qp>,
    pub receive_subring: Record<Subring>,
    remote_qp: u32,
}

impl Route {
    #[cold]
    fn fetch(context: &DirectContext, qp_num: u32, remote_qp: u32) -> Result<Self> {
        let granted = context.kernel.route(qp_num, remote_qp)?;
        let own = context.own_arena(granted.segments)?;
        let peer = context.arena_of(granted.responder_arena, granted.responder_segments)?;
        Ok(Self {
            send_subring: Record::new(&own, granted.send_subring).ok_or(Errno::EPROTO)?,
            responder: Record::new(&peer, granted.responder_qp).ok_or(Errno::EPROTO)?,
            receive_subring: Record::new(&peer, granted.receive_subring).ok_or(Errno::EPROTO)?,
            granted,
            remote_qp,
        })
    }

    /// Only within a turn does the answer last.
    #[inline]
    pub fn is_current(&self, requester: &Qp) -> bool {
        requester.version.get() == self.granted.requester_version
            && self.send_subring.producer.outgrown.get() == 0
            && self.responder.version.get() == self.granted.responder_version
    }
}

/// By destination QP, which is zero for a connected QP.
#[derive(Default)]
pub struct Routes(Vec<Option<Route>>);

impl Routes {
    /// The place of a destination's route, which is empty if the device grants none.
    #[inline]
    pub fn find(
        &mut self,
        context: &DirectContext,
        qp_num: u32,
        remote_qp: u32,
    ) -> Option<&mut Option<Route>> {
        let index = (remote_qp % DATAGRAM_ROUTES) as usize;
        if index >= self.0.len() {
            self.0.try_reserve(index + 1 - self.0.len()).ok()?;
            self.0.resize_with(index + 1, || None);
        }
        let place = self.0.get_mut(index)?;
        if place
            .as_ref()
            .is_none_or(|route| route.remote_qp != remote_qp)
        {
            *place = Route::fetch(context, qp_num, remote_qp).ok();
        }
        Some(place)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
