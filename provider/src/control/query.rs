//! The device, its port and its clock, as the verbs structures describe them.

use std::io::Write;

use super::context::Context;
use crate::abi::sys::*;
use crate::driver::{Driver, MAX_CQE};
use crate::error::Result;
use crate::explain;
use crate::flags::check_known;
use crate::queues::DEVICE_CLOCK;

const DEVICE_CLOCK_KHZ: u64 = 1_000_000;

/// Copies the fields that two structures name alike, converting between integer types.
macro_rules! copy_fields {
    ($from:expr => $to:expr; $($field:ident),+ $(,)?) => {{ $($to.$field = $from.$field as _;)+ }};
}
pub(super) use copy_fields;

impl<D: Driver> Context<D> {
    pub fn query_device(&self) -> Result<ibv_device_attr_ex> {
        let response = self.kernel.query_device()?;
        let (base, odp) = (&response.base, &response.odp_caps);
        let mut attr = ibv_device_attr_ex::default();
        copy_fields!(base => attr.orig_attr;
            node_guid, sys_image_guid, max_mr_size, page_size_cap, vendor_id, vendor_part_id, hw_ver,
            max_qp, max_qp_wr, device_cap_flags, max_sge, max_sge_rd, max_cq, max_mr, max_pd,
            max_qp_rd_atom, max_ee_rd_atom, max_res_rd_atom, max_qp_init_rd_atom, max_ee_init_rd_atom,
            atomic_cap, max_ee, max_rdd, max_mw, max_raw_ipv6_qp, max_raw_ethy_qp, max_mcast_grp,
            max_mcast_qp_attach, max_total_mcast_qp_attach, max_ah, max_fmr, max_map_per_fmr, max_srq,
            max_srq_wr, max_srq_sge, max_pkeys, local_ca_ack_delay, phys_port_cnt,
        );
        attr.orig_attr.max_cqe = MAX_CQE as i32;
        let [major, minor, patch] = [32, 16, 0].map(|shift| (base.fw_ver >> shift) as u16);
        let mut version = [0_u8; 64];
        // Three short numbers always fit.
        let _ = write!(&mut version[..], "{major}.{minor}.{patch}");
        attr.orig_attr.fw_ver = version.map(|byte| byte as _);

        // The other extensions are for hardware, and zero on both drivers.
        copy_fields!(response => attr; device_cap_flags_ex, xrc_odp_caps);
        attr.odp_caps.general_caps = odp.general_caps;
        copy_fields!(odp.per_transport_caps => attr.odp_caps.per_transport_caps; rc_odp_caps, uc_odp_caps, ud_odp_caps);
        attr.phys_port_cnt_ex = base.phys_port_cnt.into();
        attr.completion_timestamp_mask = u64::MAX;
        attr.hca_core_clock = DEVICE_CLOCK_KHZ;
        Ok(attr)
    }

    /// Also returns `active_speed_ex`, which not every libibverbs has room for.
    pub fn query_port(&self, port: u8) -> Result<(ibv_port_attr, u32)> {
        let response = self
            .kernel
            .query_port(port)
            .map_err(|error| error.explain(|_| explain::port("port_num", port)))?;
        let mut attr = ibv_port_attr::default();
        copy_fields!(response => attr;
            state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz, bad_pkey_cntr,
            qkey_viol_cntr, pkey_tbl_len, lid, sm_lid, lmc, max_vl_num, sm_sl, subnet_timeout,
            init_type_reply, active_width, active_speed, phys_state, link_layer, flags, port_cap_flags2,
        );
        Ok((attr, response.active_speed_ex))
    }
}

pub fn query_rt_values(values: &mut ibv_values_ex) -> Result<()> {
    check_known(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK, "comp_mask")?;
    if values.comp_mask != 0 {
        // As on hardware, the whole count of ticks goes into `tv_nsec`.
        values.raw_clock.tv_sec = 0;
        values.raw_clock.tv_nsec = crate::kernel::now(DEVICE_CLOCK) as i64;
    }
    Ok(())
}
