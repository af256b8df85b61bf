/* A stream's requests are put off, but no later verb may overtake them. */
#include "../harness/work.h"

enum { SENDS = 7 };

static void post_a_stream(struct side *a)
{
	for (int id = 0; id < SENDS; id++)
		RECEIVE(a->peer, id, 0, 100);
	for (int id = 0; id < SENDS; id++)
		POST(a, IBV_WR_SEND, id, 0, 8);
}

CASE(sends_leave_before_a_disconnect, .on = DIRECT, .vary = UC | UD)
{
	PAIR();
	post_a_stream(a);
	set_state(a, IBV_QPS_ERR);
	for (int id = 0; id < SENDS; id++) {
		SENT(a, id);
		RECEIVED(b, id);
	}
}

CASE(sends_complete_before_a_resize, .on = DIRECT, .vary = UC | UD)
{
	PAIR();
	post_a_stream(a);
	EQUAL(ibv_resize_cq(a->send_cq, SENDS - 1), EINVAL);
}
