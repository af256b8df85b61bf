//! What librdmacm writes to `/dev/infiniband/rdma_cm`, and the replies: `rdma_user_cm.h`.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, big_endian};

pub const ABI_VERSION: u32 = 4;
pub const MAX_PRIVATE_DATA: usize = 256;
/// The Q_Key of every UD id.
pub const UDP_QKEY: u32 = 0x0123_4567;

/// [`Header::cmd`].
pub mod command {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const JOIN_IP_MCAST: u32 = 16;
    pub const LEAVE_MCAST: u32 = 17;
    pub const MIGRATE_ID: u32 = 18;
    pub const BIND: u32 = 20;
    pub const WRITE_CM_EVENT: u32 = 24;
}

/// [`Event::event`]: `enum rdma_cm_event_type`.
pub mod event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const MULTICAST_JOIN: u32 = 12;
    pub const TIMEWAIT_EXIT: u32 = 15;
    pub const USER: u32 = 18;
    pub const INTERNAL: u32 = 19;
}

/// [`CreateId::ps`].
pub mod port_space {
    pub const IPOIB: u16 = 0x0002;
    pub const IB: u16 = 0x013f;
    pub const TCP: u16 = 0x0106;
    pub const UDP: u16 = 0x0111;
}

/// [`SetOption::level`], and the [`SetOption::optname`]s of that level.
pub mod option {
    pub const ID: u32 = 0;
    pub const ID_TOS: u32 = 0;
    pub const ID_REUSEADDR: u32 = 1;
    pub const ID_AFONLY: u32 = 2;
    pub const ID_ACK_TIMEOUT: u32 = 3;
}

/// The status of a `REJECTED` event: the reason in InfiniBand's REJ message.
pub mod reject {
    pub const NO_RESOURCES: u8 = 3;
    pub const TIMEOUT: u8 = 4;
    pub const INVALID_SERVICE_ID: u8 = 8;
    pub const CONSUMER_DEFINED: u8 = 28;
    pub const VENDOR_OPTION_NOT_SUPPORTED: u8 = 35;
}

/// The status of a UD id's `UNREACHABLE` event: that of the SIDR_REP message.
pub mod sidr {
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECT: u8 = 2;
}

/// Declares structs that are their bytes, and lists their layouts for `checks.rs`.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident $(= $c:literal)? { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
            pub struct $name { $(pub $field: $type),* }
        )*

        /// Calls `check` with each C struct's name, our size, and our offsets of its members.
        pub fn layouts(mut check: impl FnMut(&str, usize, &[(&str, usize)])) {$(
            let _members = [$((stringify!($field), std::mem::offset_of!($name, $field))),*];
            $(check($c, size_of::<$name>(), &_members);)?
        )*}
    };
}

messages! {
    /// The start of every command. `in` bytes follow, and the reply has room for `out`.
    Header = "rdma_ucm_cmd_hdr" { cmd: u32, r#in: u16, out: u16 }
    /// A `sockaddr_in` lies in the same bytes, with its address in `sin6_flowinfo`.
    SocketAddress = "sockaddr_in6" {
        sin6_family: u16,
        sin6_port: big_endian::U16,
        sin6_flowinfo: big_endian::U32,
        sin6_addr: [u8; 16],
        sin6_scope_id: u32,
    }
    CreateId = "rdma_ucm_create_id" {
        uid: u64, response: u64, ps: u16, qp_type: u8, reserved: [u8; 5],
    }
    /// Also leaves a multicast group. The reply is the number of events reported.
    DestroyId = "rdma_ucm_destroy_id" { response: u64, id: u32, reserved: u32 }
    BindIp = "rdma_ucm_bind_ip" { response: u64, addr: SocketAddress, id: u32 }
    ResolveIp = "rdma_ucm_resolve_ip" {
        src_addr: SocketAddress, dst_addr: SocketAddress, id: u32, timeout_ms: u32,
    }
    ResolveRoute = "rdma_ucm_resolve_route" { id: u32, timeout_ms: u32 }
    Query = "rdma_ucm_query" { response: u64, id: u32, option: u32 }
    PathRecord = "ib_user_path_rec" {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: big_endian::U16,
        slid: big_endian::U16,
        raw_traffic: u32,
        flow_label: big_endian::U32,
        reversible: u32,
        mtu: u32,
        pkey: big_endian::U16,
        hop_limit: u8,
        traffic_class: u8,
        numb_path: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }
    Route = "rdma_ucm_query_route_resp" {
        node_guid: big_endian::U64,
        ib_route: [PathRecord; 2],
        src_addr: SocketAddress,
        dst_addr: SocketAddress,
        num_paths: u32,
        port_num: u8,
        reserved: [u8; 3],
        ibdev_index: u32,
        reserved1: u32,
    }
    ConnParam = "rdma_ucm_conn_param" {
        qp_num: u32,
        qkey: u32,
        private_data: [u8; MAX_PRIVATE_DATA],
        private_data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }
    GlobalRoute = "ib_uverbs_global_route" {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
    }
    AhAttr = "ib_uverbs_ah_attr" {
        grh: GlobalRoute,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        reserved: u8,
    }
    UdParam = "rdma_ucm_ud_param" {
        qp_num: u32,
        qkey: u32,
        ah_attr: AhAttr,
        private_data: [u8; MAX_PRIVATE_DATA],
        private_data_len: u8,
        reserved: [u8; 7],
    }
    Ece = "rdma_ucm_ece" { vendor_id: u32, attr_mod: u32 }
    Connect = "rdma_ucm_connect" { conn_param: ConnParam, id: u32, reserved: u32, ece: Ece }
    Listen = "rdma_ucm_listen" { id: u32, backlog: u32 }
    Accept = "rdma_ucm_accept" {
        uid: u64, conn_param: ConnParam, id: u32, reserved: u32, ece: Ece,
    }
    Reject = "rdma_ucm_reject" {
        id: u32,
        private_data_len: u8,
        reason: u8,
        reserved: [u8; 2],
        private_data: [u8; MAX_PRIVATE_DATA],
    }
    Disconnect = "rdma_ucm_disconnect" { id: u32 }
    InitQpAttr = "rdma_ucm_init_qp_attr" { response: u64, id: u32, qp_state: u32 }
    QpAttr = "ib_uverbs_qp_attr" {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: AhAttr,
        alt_ah_attr: AhAttr,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 5],
    }
    Notify = "rdma_ucm_notify" { id: u32, event: u32 }
    JoinIpMulticast = "rdma_ucm_join_ip_mcast" {
        response: u64, uid: u64, addr: SocketAddress, id: u32,
    }
    GetEvent = "rdma_ucm_get_event" { response: u64 }
    /// `param` starts with a [`ConnParam`], a [`UdParam`] or a user's `u64`.
    Event = "rdma_ucm_event_resp" {
        uid: u64,
        id: u32,
        event: u32,
        status: i32,
        param: [u8; size_of::<UdParam>()],
        reserved: u32,
        ece: Ece,
    }
    /// On its way to the direct device, this is followed by the bytes at `optval`.
    SetOption = "rdma_ucm_set_option" {
        optval: u64, id: u32, level: u32, optname: u32, optlen: u32,
    }
    MigrateId = "rdma_ucm_migrate_id" { response: u64, id: u32, fd: i32 }
    /// The start of `rdma_ucm_write_cm_event`, which headers before Linux 6.18 lack.
    WriteEvent { id: u32, reserved: u32, event: u32, status: i32, arg: u64 }
}
