use proptest::prelude::*;

use super::*;
use crate::driver::Driver;
use crate::error::Errno;
use crate::rxe::Rxe;
use crate::testing::{request, seeded};

fn limits(qp_type: ibv_qp_type, device_flags: u64) -> Limits {
    Limits {
        qp_type,
        opcodes: Rxe::opcodes(qp_type, device_flags).unwrap(),
        max_sge: 4,
        max_inline: 64,
    }
}

/// Numbers near the edges of their type, where sums wrap.
fn length() -> impl Strategy<Value = u32> {
    prop_oneof![
        0..100_u32,
        (1_u32 << 31) - 2..=(1 << 31) + 2,
        u32::MAX - 2..,
        any::<u32>()
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_message_has_its_true_length_or_is_refused(lengths in prop::collection::vec(length(), 0..=32)) {
        let sges: Vec<_> = lengths.iter().map(|&length| Sge { length, ..Sge::default() }).collect();
        let truth: u128 = lengths.iter().map(|&length| u128::from(length)).sum();
        let checked = check_message_length(total_length(&sges)).map(u128::from).map_err(|error| error.errno);
        prop_assert_eq!(checked, if truth <= 1 << 31 { Ok(truth) } else { Err(Errno::EINVAL) });
    }

    #[test]
    fn a_count_is_accepted_only_within_the_limit(count in prop_oneof![-3..8_i64, any::<i32>().prop_map(i64::from), any::<i64>()]) {
        let accepted = check_count(count, 4, "max_send_sge").ok();
        prop_assert_eq!(accepted, (0..=4).contains(&count).then_some(count as usize));
    }

    #[test]
    fn inline_data_needs_room_and_an_outgoing_opcode(opcode in 0..16_u32, length in prop_oneof![0..130_u64, any::<u64>()]) {
        let outgoing = [0, 1, 2, 3, 9, 15].contains(&opcode);
        let accepted = limits(IBV_QPT_RC, !0).check_inline(opcode, length).ok();
        prop_assert_eq!(accepted, (outgoing && length <= 64).then_some(length as u32));
    }

    #[test]
    fn unknown_flags_are_refused_and_inline_is_left_to_the_data(flags in prop_oneof![0..64_u32, any::<u32>()]) {
        let checked = limits(IBV_QPT_RC, 0).check_request(Request { flags, ..request(1, IBV_WR_SEND) });
        prop_assert_eq!(checked.ok().map(|request| request.flags), (flags < 32).then_some(flags & 7));
    }

    #[test]
    fn each_qp_type_takes_its_own_opcodes(opcode in prop_oneof![0..70_u32, any::<u32>()]) {
        for (qp_type, device_flags, allowed) in [
            (IBV_QPT_UD, !0, &[2, 3][..]),
            (IBV_QPT_RC, 0, &[0, 1, 2, 3, 4, 5, 6, 7, 9]),
            (IBV_QPT_RC, !0, &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 14, 15]),
        ] {
            let accepted = limits(qp_type, device_flags).check_request(request(1, opcode)).is_ok();
            prop_assert_eq!(accepted, allowed.contains(&opcode));
        }
    }

    #[test]
    fn a_window_needs_an_mr_unless_it_is_unbound(addr in any::<u64>(), length in prop_oneof![Just(0), any::<u64>()], mr_lkey: Option<u32>) {
        let binding = Binding { addr, length, mr_lkey, old_rkey: 1, new_rkey: 2, access: IBV_ACCESS_REMOTE_READ };
        let fits = u128::from(addr) + u128::from(length) <= u64::MAX.into();
        prop_assert_eq!(check_operands(Operands::Bind(binding)).is_ok(), fits && (length == 0 || mr_lkey.is_some()));
    }
}

#[test]
fn send_ops_flags_follow_the_headers() {
    for (opcode, flag) in [
        (IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE),
        (IBV_WR_SEND_WITH_IMM, IBV_QP_EX_WITH_SEND_WITH_IMM),
        (
            IBV_WR_ATOMIC_FETCH_AND_ADD,
            IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
        ),
        (IBV_WR_BIND_MW, IBV_QP_EX_WITH_BIND_MW),
        (IBV_WR_SEND_WITH_INV, IBV_QP_EX_WITH_SEND_WITH_INV),
    ] {
        assert_eq!(Opcodes::of(&[opcode]).send_ops_flags(), flag.into());
    }
}
