/* The device clock and completion timestamps. */
#include "harness/clock.h"
#include "harness/work.h"

#include <time.h>

static uint64_t device_ticks(struct ibv_context *context)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	OK(ibv_query_rt_values_ex(context, &values));
	EQUAL(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
	return values.raw_clock.tv_sec * 1000000000ull + values.raw_clock.tv_nsec;
}

CASE(clock_runs_at_the_advertised_rate, .on = BOTH, .stock_fails = BOTH)
{
	struct ibv_context *context = open_device();
	struct ibv_device_attr_ex device;
	OK(ibv_query_device_ex(context, NULL, &device));
	CHECK(device.hca_core_clock && device.completion_timestamp_mask);

	uint64_t start = nanoseconds(CLOCK_MONOTONIC), first = device_ticks(context);
	usleep(50000);
	double milliseconds = (device_ticks(context) - first) / (double)device.hca_core_clock;
	CHECK(milliseconds > 49 && milliseconds < (nanoseconds(CLOCK_MONOTONIC) - start) / 1e6 + 1);

	REFUSED(ibv_query_rt_values_ex(context, &(struct ibv_values_ex){ .comp_mask = 1 << 5 }));
}

CASE(between_the_post_and_the_poll, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR(.more_wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
			      IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)b->recv_cq;
	for (int round = 0; round < 3; round++) {
		uint64_t ticks = device_ticks(b->context), wall = nanoseconds(CLOCK_REALTIME);
		complete_receives(a, 0, 3);
		for (int i = 0; i < 3; i++) {
			OK(i ? ibv_next_poll(cq) : ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
			uint64_t stamp = ibv_wc_read_completion_ts(cq);
			uint64_t wall_stamp = ibv_wc_read_completion_wallclock_ns(cq);
			CHECK(ticks <= stamp && stamp <= device_ticks(b->context));
			CHECK(wall <= wall_stamp && wall_stamp <= nanoseconds(CLOCK_REALTIME));
			usleep(1000);
			EQUAL(ibv_wc_read_completion_ts(cq), stamp);
			EQUAL(ibv_wc_read_completion_wallclock_ns(cq), wall_stamp);
			ticks = stamp;
		}
		ibv_end_poll(cq);
	}
}
