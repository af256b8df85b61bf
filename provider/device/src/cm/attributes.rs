//! What librdmacm asks about an id: its route, and the attributes for its QP.

use ferroce_abi::{cm as abi, sys};
use nix::errno::Errno;
use zerocopy::FromZeros;

use super::address::{encode, gid, wildcard};
use super::connection::{Connection, Phase};
use super::id::{Id, State, owned};
use super::path::PORT;
use super::{Cm, FileId};

const PKEY: u16 = 0xffff;
/// `IBV_ACCESS_FLUSH_GLOBAL` and `IBV_ACCESS_FLUSH_PERSISTENT`, which older headers lack.
const ACCESS_FLUSH: u32 = 3 << 8;

impl Cm {
    pub(super) fn query_route(&mut self, file: FileId, c: abi::Query) -> nix::Result<abi::Route> {
        let id = owned(&mut self.ids, file, c.id)?;
        let mut route = abi::Route::new_zeroed();
        let Some(source) = id.source else {
            return Ok(route);
        };
        let destination = id.destination.unwrap_or(wildcard(source));
        (route.src_addr, route.dst_addr) = (encode(source), encode(destination));
        if id.address_on_device().is_none() {
            return Ok(route);
        }
        route.node_guid = ferroce_wire::GUID.into();
        // No index, so librdmacm finds the device by its GUID.
        route.ibdev_index = u32::MAX;
        route.port_num = PORT;
        let record = &mut route.ib_route[0];
        (record.sgid, record.dgid) = (gid(source).octets(), gid(destination).octets());
        record.pkey = PKEY.into();
        if let Some(path) = id.path {
            path.describe(record);
            route.num_paths = 1;
        }
        Ok(route)
    }

    pub(super) fn init_qp_attr(
        &mut self,
        file: FileId,
        c: abi::InitQpAttr,
    ) -> nix::Result<abi::QpAttr> {
        let id = owned(&mut self.ids, file, c.id)?;
        if c.qp_state > sys::IBV_QPS_ERR || id.address_on_device().is_none() {
            return Err(Errno::EINVAL);
        }
        let mut attr = abi::QpAttr::new_zeroed();
        attr.qp_state = c.qp_state;
        let mask = match &id.state {
            _ if id.is_datagram() => {
                attr.qkey = abi::UDP_QKEY;
                to_init(&mut attr) | sys::IBV_QP_QKEY
            }
            State::Connection(connection) => connected(id, connection, &mut attr)?,
            _ => to_init(&mut attr) | sys::IBV_QP_ACCESS_FLAGS,
        };
        attr.qp_attr_mask = sys::IBV_QP_STATE | mask;
        Ok(attr)
    }
}

/// This and the next fill in attributes, and give their mask.
fn to_init(attr: &mut abi::QpAttr) -> u32 {
    attr.port_num = PORT;
    sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT
}

fn connected(id: &Id, connection: &Connection, attr: &mut abi::QpAttr) -> nix::Result<u32> {
    use Phase::*;
    let path = id.path.ok_or(Errno::EINVAL)?;
    let qp = &connection.qp;
    let reliable = |mask| {
        if id.qp_type == sys::IBV_QPT_RC {
            mask
        } else {
            0
        }
    };
    let knows_peer = matches!(
        connection.phase,
        RequestReceived | ReplySent | ReplyReceived | Established
    );
    match attr.qp_state {
        sys::IBV_QPS_INIT if knows_peer || connection.phase == RequestSent => {
            attr.qp_access_flags = sys::IBV_ACCESS_REMOTE_WRITE;
            if qp.responder_resources > 0 {
                attr.qp_access_flags |=
                    sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_ATOMIC | ACCESS_FLUSH;
            }
            Ok(to_init(attr) | sys::IBV_QP_ACCESS_FLAGS)
        }
        sys::IBV_QPS_RTR if knows_peer => {
            attr.ah_attr = path.ah_attr();
            attr.path_mtu = sys::IBV_MTU_4096;
            attr.dest_qp_num = qp.peer_number;
            attr.rq_psn = qp.rq_psn;
            attr.max_dest_rd_atomic = qp.responder_resources;
            Ok(sys::IBV_QP_AV
                | sys::IBV_QP_PATH_MTU
                | sys::IBV_QP_DEST_QPN
                | sys::IBV_QP_RQ_PSN
                | reliable(sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER))
        }
        sys::IBV_QPS_RTS if knows_peer => {
            attr.sq_psn = qp.sq_psn;
            attr.retry_cnt = qp.retry_count;
            attr.rnr_retry = qp.rnr_retry_count;
            attr.max_rd_atomic = qp.initiator_depth;
            attr.timeout = id.options.ack_timeout.unwrap_or(path.ack_timeout());
            Ok(sys::IBV_QP_SQ_PSN
                | reliable(sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY)
                | reliable(sys::IBV_QP_MAX_QP_RD_ATOMIC | sys::IBV_QP_TIMEOUT))
        }
        _ => Err(Errno::EINVAL),
    }
}
