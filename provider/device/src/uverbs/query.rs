//! What the device says of itself and of its port.

use ferroce_abi::sys::*;
use ferroce_abi::verbs::{DEVICE_ATOMIC_WRITE, DEVICE_FLUSH, PortResponse};

use crate::addresses::Addresses;
use crate::card::limits::*;

/// Programs size arrays of threads by this, and any vector is as good as another.
pub const COMPLETION_VECTORS: u32 = 64;

pub fn device() -> ib_uverbs_ex_query_device_resp {
    let flags = IBV_DEVICE_UD_AV_PORT_ENFORCE
        | IBV_DEVICE_CURR_QP_STATE_MOD
        | IBV_DEVICE_SYS_IMAGE_GUID
        | IBV_DEVICE_RC_RNR_NAK_GEN
        | IBV_DEVICE_SRQ_RESIZE
        | IBV_DEVICE_MEM_WINDOW
        | IBV_DEVICE_MEM_WINDOW_TYPE_2B
        | IBV_DEVICE_MEM_MGT_EXTENSIONS;
    let messages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    // The last two bits are for flushes and atomic writes.
    let accesses =
        IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC | 0b11 << 6;
    ib_uverbs_ex_query_device_resp {
        base: ib_uverbs_query_device_resp {
            node_guid: ferroce_wire::GUID.to_be(),
            sys_image_guid: ferroce_wire::GUID.to_be(),
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            // Soft-RoCE's own, by which programs know that there is no card.
            vendor_id: 0xff_ffff,
            max_qp: QPS,
            max_qp_wr: QUEUE_DEPTH,
            device_cap_flags: flags,
            max_sge: SGES,
            max_sge_rd: SGES,
            max_cq: OBJECTS,
            max_cqe: CQES,
            max_mr: KEYS,
            max_pd: OBJECTS,
            max_qp_rd_atom: READS,
            max_res_rd_atom: READS * QPS,
            max_qp_init_rd_atom: READS,
            atomic_cap: IBV_ATOMIC_HCA,
            max_mw: KEYS,
            max_mcast_grp: GROUPS,
            max_mcast_qp_attach: GROUP_MEMBERS,
            max_total_mcast_qp_attach: GROUPS * GROUP_MEMBERS,
            max_ah: OBJECTS,
            max_srq: OBJECTS,
            max_srq_wr: QUEUE_DEPTH,
            max_srq_sge: SGES,
            max_pkeys: 1,
            local_ca_ack_delay: 15,
            phys_port_cnt: 1,
            ..Default::default()
        },
        response_length: size_of::<ib_uverbs_ex_query_device_resp>() as u32,
        odp_caps: ib_uverbs_odp_caps {
            general_caps: (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into(),
            per_transport_caps: ib_uverbs_odp_caps__bindgen_ty_1 {
                rc_odp_caps: messages | accesses,
                uc_odp_caps: messages | IBV_ODP_SUPPORT_WRITE,
                ud_odp_caps: messages,
            },
            reserved: 0,
        },
        device_cap_flags_ex: u64::from(flags) | DEVICE_FLUSH | DEVICE_ATOMIC_WRITE,
        ..Default::default()
    }
}

pub fn port() -> PortResponse {
    const LINK_UP: u8 = 5;
    const GRH_REQUIRED: u8 = 1;
    const WIDTH_4X: u8 = 2;
    const SPEED_EDR: u8 = 32;
    PortResponse {
        port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        max_msg_sz: 1 << 31,
        gid_tbl_len: Addresses::TABLE_LENGTH,
        pkey_tbl_len: 1,
        state: IBV_PORT_ACTIVE as u8,
        max_mtu: IBV_MTU_4096 as u8,
        active_mtu: IBV_MTU_4096 as u8,
        max_vl_num: 1,
        active_width: WIDTH_4X,
        active_speed: SPEED_EDR,
        active_speed_ex: SPEED_EDR.into(),
        phys_state: LINK_UP,
        link_layer: IBV_LINK_LAYER_ETHERNET as u8,
        flags: GRH_REQUIRED,
        ..Default::default()
    }
}

pub fn gid(addresses: &mut Addresses, gid_index: u32) -> Option<ib_uverbs_gid_entry> {
    let (address, netdev_ifindex) = addresses.gid(gid_index)?;
    Some(ib_uverbs_gid_entry {
        gid: zerocopy::transmute!(address.octets()),
        gid_index,
        port_num: 1,
        gid_type: IB_UVERBS_GID_TYPE_ROCE_V2,
        netdev_ifindex,
    })
}
