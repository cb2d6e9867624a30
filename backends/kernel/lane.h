/* The tables of lane.c. lane.py lays each of them out in the same order, and explains the fields. */
#ifndef TENSORWAY_LANE_H
#define TENSORWAY_LANE_H

#include "host.h"

enum { TW_SEND = 1, TW_RECEIVE = 2, TW_COPY = 3 };
enum { TW_WAITING = -1, TW_COPYING = -2 };

typedef struct {
    tw_i64 flow, edge, op, channel, stream, start, stop, chunk, received, readers, first_slot, freed;
} tw_step;

typedef struct {
    char *address;
    tw_i64 size;
    tw_i64 unsent, label; /* at a relay: how many sends still need the chunk, and which it is */
} tw_slot;

typedef struct {
    tw_i64 fd, is_tunnel, completed;
} tw_channel;

/* One chunk in a trace. `end_ns` is 0 until it has moved. */
typedef struct {
    tw_i64 step, number, size, start_ns, end_ns;
} tw_span;

/* What Python reads and writes while the lane runs. The lane's channels follow it. */
typedef struct {
    tw_i64 written, copied, channel, is_traced;
    tw_span *next_span;
    tw_i64 spans_left;
} tw_lane_state;

typedef struct tw_lane {
    const tw_step *steps;
    const tw_host_stream *streams;
    tw_u32 *counters;
    tw_slot *all_slots, *slots;
    tw_lane_state *state;
    tw_channel *channels;
    tw_i64 step_count, slot_count, freed, pages;
    tw_u64 attempt;
    int is_large;
    /* Its `tick` must also connect the state's channel, if that has no descriptor yet. */
    tw_socket *socket;
    /* Gives the state room for more spans. It returns 0 to continue. */
    int (*renew_spans)(struct tw_lane *);
} tw_lane;

/* Returns what the functions of socket.c do, or TW_ABORTED. */
int tw_run_lane(tw_lane *lane);
/* Makes every lane that has one of these counters return TW_ABORTED, unless it is in a socket. */
void tw_abort_lanes(tw_u32 *counters, tw_i64 count);

#endif
