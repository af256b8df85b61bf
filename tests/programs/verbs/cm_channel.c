/* librdmacm's event channels, and the synchronous ids and rsockets that are built on them. */
#include "harness/cm.h"

#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <rdma/rsocket.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/time.h>

static struct rdma_cm_id *start_resolving(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id;
	union address to = local(9);
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, &to.any, RESOLVE_MS));
	CHECK(readable(channel->fd, patience()));
	return id;
}

CASE(readable_only_while_events_wait, .on = RXE)
{
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
	struct rdma_cm_event *event;
	OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	FAILS(rdma_get_cm_event(channel, &event), EAGAIN);

	struct rdma_cm_id *ids[] = { start_resolving(channel), start_resolving(channel) };
	for (int i = 0; i < LENGTH(ids); i++)
		check_provider(AWAIT(ids[i], ADDR_RESOLVED).id->verbs);
	CHECK(!readable(channel->fd, 0));
	destroy_id(start_resolving(channel));
	CHECK(!readable(channel->fd, 0));
	FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
}

CASE(migration_takes_the_events_along, .on = RXE)
{
	struct rdma_event_channel *from = MADE(rdma_create_event_channel());
	struct rdma_event_channel *to = MADE(rdma_create_event_channel());
	struct rdma_cm_id *id = start_resolving(from);
	OK(rdma_migrate_id(id, to));
	CHECK(!readable(from->fd, 0));
	rdma_destroy_event_channel(from);
	AWAIT(id, ADDR_RESOLVED);

	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, local(0), 0);
	struct rdma_cm_id *active = routed_to(RDMA_PS_TCP, local(port_of(listener)));
	struct rdma_cm_id *passive = establish(active, listener);
	OK(rdma_migrate_id(passive, to));
	OK(rdma_disconnect(active));
	CHECK(AWAIT(passive, DISCONNECTED).id == passive);
	NO_EVENT(listener);
}

static void *take_an_event(void *channel)
{
	struct rdma_cm_event *event;
	OK(rdma_get_cm_event(channel, &event));
	OK(rdma_ack_cm_event(event));
	return NULL;
}

CASE(each_sleeping_thread_gets_an_event, .on = RXE)
{
	struct rdma_cm_id *ids[8] = { routed_to(RDMA_PS_TCP, local(9)) };
	struct rdma_event_channel *channel = ids[0]->channel;
	pthread_t threads[LENGTH(ids)];
	for (int i = 0; i < LENGTH(ids); i++) {
		OK(rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP));
		OK(pthread_create(&threads[i], NULL, take_an_event, channel));
	}
	NO_EVENT(ids[0]);
	union address to = local(9);
	for (int i = 0; i < LENGTH(ids); i++)
		OK(rdma_resolve_addr(ids[i], NULL, &to.any, RESOLVE_MS));
	for (int i = 0; i < LENGTH(ids); i++)
		OK(pthread_join(threads[i], NULL));
}

CASE(a_wait_outlasts_its_descriptor, .on = RXE)
{
	struct rdma_cm_id *id = routed_to(RDMA_PS_TCP, local(9));
	struct rdma_event_channel *channel = id->channel;
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	pthread_t thread;
	OK(pthread_create(&thread, NULL, take_an_event, channel));
	NO_EVENT(id);
	int first = channel->fd;
	channel->fd = fcntl(first, F_DUPFD, 100);
	OK(close(first));
	union address to = local(9);
	OK(rdma_resolve_addr(id, NULL, &to.any, RESOLVE_MS));
	/* Time for the thread to wake, and to fail the case if its call does. */
	usleep(100000);
	pthread_cancel(thread);
	OK(pthread_join(thread, NULL));
}

static sem_t woken;

/* As rping's thread does: it takes the second event only after poll has shown it. */
static void *poll_and_then_take(void *channel)
{
	take_an_event(channel);
	OK(sem_post(&woken));
	CHECK(readable(((struct rdma_event_channel *)channel)->fd, patience()));
	OK(sem_post(&woken));
	/* Lets the other thread run, as the scheduler may. */
	usleep(2000);
	return take_an_event(channel);
}

CASE(a_destroy_leaves_a_woken_thread_its_event, .on = DIRECT)
{
	struct rdma_cm_id *id = start_resolving(MADE(rdma_create_event_channel()));
	pthread_t thread;
	OK(sem_init(&woken, 0, 0));
	OK(pthread_create(&thread, NULL, poll_and_then_take, id->channel));
	OK(sem_wait(&woken));
	check_provider(id->verbs);
	OK(rdma_resolve_route(id, RESOLVE_MS));
	OK(sem_wait(&woken));
	destroy_id(id);
	OK(pthread_join(thread, NULL));
}

enum { ROUNDS = 3000 };

static void *take_what_poll_shows(void *argument)
{
	struct rdma_event_channel *channel = argument;
	for (int i = 0; i < ROUNDS; i++) {
		CHECK(readable(channel->fd, patience()));
		take_an_event(channel);
		CHECK(!readable(channel->fd, 0));
		OK(sem_post(&woken));
	}
	return NULL;
}

CASE(another_threads_calls_leave_it_unreadable, .on = DIRECT)
{
	struct rdma_cm_id *other = routed_to(RDMA_PS_TCP, local(9)), *id;
	union address to = local(9);
	pthread_t thread;
	OK(sem_init(&woken, 0, 0));
	/* On one processor the reader gets in between the steps of this thread's calls. */
	cpu_set_t one = {};
	CPU_SET(sched_getcpu(), &one);
	OK(sched_setaffinity(0, sizeof one, &one));
	OK(pthread_create(&thread, NULL, take_what_poll_shows, other->channel));
	for (int i = 0; i < ROUNDS; i++) {
		OK(rdma_create_id(other->channel, &id, NULL, RDMA_PS_TCP));
		OK(rdma_resolve_addr(id, NULL, &to.any, RESOLVE_MS));
		while (sem_trywait(&woken))
			OK(rdma_set_option(other, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){ 0 }, 1));
		destroy_id(id);
	}
	OK(pthread_join(thread, NULL));
}

CASE(a_destroy_outlasts_a_thread_that_reads_no_more, .on = RXE)
{
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
	struct rdma_cm_id *id = start_resolving(channel);
	pthread_t thread;
	OK(pthread_create(&thread, NULL, take_an_event, channel));
	OK(pthread_join(thread, NULL));
	check_provider(id->verbs);
	OK(rdma_resolve_route(id, RESOLVE_MS));
	CHECK(readable(channel->fd, patience()));
	destroy_id(id);
	CHECK(!readable(channel->fd, 0));
}

static void ignore(int signal)
{
	(void)signal;
}

CASE(a_wait_can_be_interrupted_or_cancelled, .on = RXE)
{
	struct rdma_event_channel *channel = routed_to(RDMA_PS_TCP, local(9))->channel;
	struct rdma_cm_event *event;
	pthread_t thread;
	OK(pthread_create(&thread, NULL, take_an_event, channel));
	CHECK(!readable(channel->fd, 0.05));
	OK(pthread_cancel(thread));
	OK(pthread_join(thread, NULL));
	AWAIT(start_resolving(channel), ADDR_RESOLVED);

	timer_t timer;
	struct timespec often = { .tv_nsec = 20000000 };
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL));
	OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_signo = SIGUSR1 }, &timer));
	OK(timer_settime(timer, 0, &(struct itimerspec){ often, often }, NULL));
	FAILS(rdma_get_cm_event(channel, &event), EINTR);
}

/* The kernel drops what does not fit, and has it sent again after five seconds. */
CASE(requests_past_the_backlog_come_later, .on = RXE, .slow = true)
{
	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, local(0), 2);
	for (int i = 0; i < 4; i++)
		OK(rdma_connect(routed_to(RDMA_PS_TCP, local(port_of(listener))),
				PARAM(.qp_num = 1000 + i)));
	int seen = 0;
	for (int i = 0; i < 4; i++)
		seen |= 1 << (AWAIT(listener, CONNECT_REQUEST).conn.qp_num - 1000);
	EQUAL(seen, 15);
}

static struct rdma_cm_id *endpoint(int port, int flags)
{
	char service[8];
	snprintf(service, sizeof service, "%d", port);
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *found;
	OK(rdma_getaddrinfo(MADE(getenv("ADDR")), service, &hints, &found));
	struct ibv_qp_init_attr wanted = { .cap = { 1, 1, 1, 1, 16 }, .sq_sig_all = 1 };
	struct rdma_cm_id *id;
	OK(rdma_create_ep(&id, found, NULL, &wanted));
	rdma_freeaddrinfo(found);
	check_provider(id->verbs);
	return id;
}

static void *refuse_one_and_greet_one(void *listener)
{
	struct rdma_cm_id *id;
	struct ibv_wc wc;
	OK(rdma_get_request(listener, &id));
	OK(rdma_reject(id, NULL, 0));
	rdma_destroy_ep(id);
	OK(rdma_get_request(listener, &id));
	OK(rdma_accept(id, NULL));
	OK(rdma_post_send(id, NULL, "hello", 6, NULL, IBV_SEND_INLINE));
	EQUAL(rdma_get_send_comp(id, &wc), 1);
	EQUAL(wc.status, IBV_WC_SUCCESS);
	OK(rdma_disconnect(id));
	rdma_destroy_ep(id);
	return NULL;
}

CASE(synchronous_ids, .on = RXE)
{
	struct rdma_cm_id *listener = endpoint(0, RAI_PASSIVE);
	OK(rdma_listen(listener, 0));
	pthread_t server;
	OK(pthread_create(&server, NULL, refuse_one_and_greet_one, listener));
	FAILS(rdma_connect(endpoint(port_of(listener), 0), NULL), ECONNREFUSED);

	struct rdma_cm_id *id = endpoint(port_of(listener), 0);
	char *text = pages(16);
	struct ibv_wc wc;
	OK(rdma_post_recv(id, NULL, text, 16, MADE(rdma_reg_msgs(id, text, 16))));
	OK(rdma_connect(id, NULL));
	EQUAL(rdma_get_recv_comp(id, &wc), 1);
	OK(strcmp(text, "hello"));
	CHECK(readable(id->channel->fd, patience()));
	OK(rdma_disconnect(id));
	EQUAL(id->event->event, RDMA_CM_EVENT_DISCONNECTED);
	OK(pthread_join(server, NULL));
}

static void *echo(void *listener)
{
	char bytes[10000];
	int socket = raccept(*(int *)listener, NULL, NULL);
	for (ssize_t length; (length = rrecv(socket, bytes, sizeof bytes, 0));)
		EQUAL(rsend(socket, bytes, length, 0), length);
	OK(rclose(socket));
	return NULL;
}

CASE(rsockets, .on = RXE)
{
	check_provider(routed_to(RDMA_PS_TCP, local(9))->verbs);
	union address at = local(0);
	socklen_t size = sizeof at.v4;
	int listener = rsocket(AF_INET, SOCK_STREAM, 0), client = rsocket(AF_INET, SOCK_STREAM, 0);
	OK(rbind(listener, &at.any, size));
	OK(rlisten(listener, 1));
	OK(rgetsockname(listener, &at.any, &size));
	pthread_t server;
	OK(pthread_create(&server, NULL, echo, &listener));
	OK(rconnect(client, &at.any, size));

	static uint8_t bytes[50000];
	for (int round = 0; round < 10; round++) {
		fill(bytes, sizeof bytes, round);
		EQUAL(rsend(client, bytes, sizeof bytes, 0), sizeof bytes);
		memset(bytes, 0, sizeof bytes);
		EQUAL(rrecv(client, bytes, sizeof bytes, MSG_WAITALL), sizeof bytes);
		CHECK(filled(bytes, sizeof bytes, round));
	}
	OK(rshutdown(client, SHUT_WR));
	EQUAL(rrecv(client, bytes, 1, 0), 0);
	OK(pthread_join(server, NULL));
	OK(rclose(client));
}
