/* Runs a whole lane: every chunk of its steps, in the order that all devices share.
 *
 * lane.py builds the tables. A run's lanes hand chunks to each other through counters, on which
 * they sleep with futexes. So Python is called only to connect, to report a few times a second,
 * and, during a trace, to allocate more spans. */
#include <endian.h>
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "lane.h"

#define ABORTED 0x80000000u /* the top bit of every counter */
#define LOAD(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)

/* A step's next chunk. */
typedef struct {
    tw_i64 turn, step, number, count;
} cursor;

/* What `frame_header` in tcp/wire.py builds. */
typedef struct {
    tw_u64 attempt;
    tw_u32 flow, edge;
    tw_u64 start, stop;
} header;

static void wake(tw_u32 *counter) {
    syscall(SYS_futex, counter, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void count_one(tw_u32 *counter) {
    __atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL);
    wake(counter);
}

void tw_abort_lanes(tw_u32 *counters, tw_i64 count) {
    for (tw_u32 *counter = counters; counter < counters + count; counter++) {
        __atomic_fetch_or(counter, ABORTED, __ATOMIC_ACQ_REL);
        wake(counter);
    }
}

static int wait_above(tw_lane *lane, tw_u32 *counter, tw_u32 least) {
    for (tw_u32 seen; !((seen = LOAD(counter)) & ABORTED);) {
        if (seen > least) return 0;
        lane->state->channel = TW_WAITING;
        if (tw_must_stop(lane->socket)) return TW_STOPPED;
        double seconds = lane->socket->deadline - tw_now();
        struct timespec most = {0, seconds < 0 ? 0 : seconds < 0.5 ? seconds * 1e9 : 5e8};
        syscall(SYS_futex, counter, FUTEX_WAIT_PRIVATE, seen, &most, NULL, 0);
    }
    return TW_ABORTED;
}

/* Takes the first free slot, which is the likeliest to be in the cache. */
static int find_free_slot(tw_lane *lane, tw_slot **found) {
    tw_u32 *freed = lane->counters + lane->freed;
    for (int error = 0;;) {
        tw_u32 before = LOAD(freed);
        for (*found = lane->slots; *found < lane->slots + lane->slot_count; ++*found)
            if (!LOAD(&(*found)->unsent)) return 0;
        if ((error = wait_above(lane, freed, before))) return error;
    }
}

static tw_i64 label_of(const tw_step *step, tw_i64 number) {
    return (step->received + 1) << 32 | number;
}

static tw_slot *find_held_slot(tw_lane *lane, const tw_step *step, tw_i64 number) {
    tw_slot *slot = lane->all_slots + step->first_slot;
    while (LOAD(&slot->label) != label_of(step, number)) slot++;
    return slot;
}

static int use_channel(tw_lane *lane, tw_i64 number) {
    tw_socket *socket = lane->socket;
    tw_channel *channel = lane->channels + number;
    lane->state->channel = number;
    socket->moved = 0;
    if (channel->fd < 0 && socket->tick(socket)) return TW_STOPPED;
    socket->fd = channel->fd;
    socket->is_tunnel = channel->is_tunnel;
    return 0;
}

static int move_chunk(tw_lane *lane, const tw_step *step, tw_slot *slot, tw_i64 start, tw_i64 stop) {
    tw_socket *socket = lane->socket;
    header head = {htole64(lane->attempt), htole32(step->flow), htole32(step->edge),
                    htole64(start), htole64(stop)};
    if (slot->size < (step->stream < 0 ? stop - start : 8)) return EMSGSIZE;
    socket->outgoing = step->op == TW_SEND;
    socket->bypass_cache = lane->is_large && !socket->outgoing && !step->readers;
    socket->written = 0;
    int error = step->stream < 0
                    ? tw_transfer_bytes(socket, (char *)&head, sizeof head, slot->address,
                                        stop - start)
                    : tw_transfer_stream(socket, (char *)&head, sizeof head,
                                         lane->streams + step->stream, start, stop, slot->address,
                                         slot->size);
    if (error) return error;
    lane->state->written += socket->written;
    lane->channels[step->channel].completed += stop - start;
    return 0;
}

static int copy_chunk(tw_lane *lane, const tw_step *step, tw_i64 start, tw_i64 stop) {
    lane->state->channel = TW_COPYING;
    if (tw_must_stop(lane->socket)) return TW_STOPPED;
    lane->state->written +=
        tw_copy(lane->streams + step->stream, start, stop, NULL, NULL, lane->is_large);
    lane->state->copied += stop - start;
    return 0;
}

/* Tells the lanes that wait for this chunk, or for its slot. */
static void hand_on(tw_lane *lane, const tw_step *step, tw_slot *slot, tw_i64 number) {
    if (step->op == TW_RECEIVE && step->readers) {
        if (step->stream < 0) {
            STORE(&slot->unsent, step->readers);
            STORE(&slot->label, label_of(step, number));
        }
        count_one(lane->counters + step->received);
    } else if (step->stream < 0 && !__atomic_sub_fetch(&slot->unsent, 1, __ATOMIC_ACQ_REL)) {
        count_one(lane->counters + step->freed);
    }
}

static int begin_span(tw_lane *lane, tw_span **span, tw_i64 step, tw_i64 number, tw_i64 size) {
    tw_lane_state *state = lane->state;
    if (!state->spans_left && lane->renew_spans(lane)) return TW_STOPPED;
    state->spans_left--;
    *span = state->next_span++;
    **span = (tw_span){step, number, size, 0, 0};
    STORE(&(*span)->start_ns, (tw_i64)(tw_now() * 1e9));
    return 0;
}

static int run_chunk(tw_lane *lane, tw_i64 index, tw_i64 number) {
    const tw_step *step = lane->steps + index;
    tw_i64 start = step->start * lane->pages + number * step->chunk;
    tw_i64 stop = tw_min(start + step->chunk, step->stop * lane->pages);
    tw_slot *slot = NULL;
    int error = LOAD(lane->counters + lane->freed) & ABORTED ? TW_ABORTED : 0;
    if (!error && step->op != TW_RECEIVE && step->received >= 0)
        error = wait_above(lane, lane->counters + step->received, number);
    if (error) return error;
    if (step->op == TW_SEND && step->stream < 0) slot = find_held_slot(lane, step, number);
    else if (step->op != TW_COPY && (error = find_free_slot(lane, &slot))) return error;
    if (slot && (error = use_channel(lane, step->channel))) return error;

    tw_span *span = NULL;
    if (lane->state->is_traced && begin_span(lane, &span, index, number, stop - start))
        return TW_STOPPED;
    error = slot ? move_chunk(lane, step, slot, start, stop) : copy_chunk(lane, step, start, stop);
    if (span) STORE(&span->end_ns, (tw_i64)(tw_now() * 1e9));
    if (error) return error;
    hand_on(lane, step, slot, number);
    return 0;
}

static int is_before(const cursor *a, const cursor *b) {
    return a->turn < b->turn || (a->turn == b->turn && a->step < b->step);
}

/* Puts `moved` in the place of the heap's first entry. */
static void sift(cursor *heap, tw_i64 size, cursor moved) {
    tw_i64 at = 0;
    for (tw_i64 child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && is_before(heap + child + 1, heap + child);
        if (!is_before(heap + child, &moved)) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

/* This is `chunk_order` of core/plans/program.py, for steps that are sorted by flow and edge. */
int tw_run_lane(tw_lane *lane) {
    cursor *heap = malloc((lane->step_count + 1) * sizeof *heap);
    tw_i64 size = 0;
    int error = heap ? 0 : ENOMEM;
    for (tw_i64 index = 0; index < lane->step_count && !error; index++) {
        const tw_step *step = lane->steps + index;
        tw_i64 count = ((step->stop - step->start) * lane->pages + step->chunk - 1) / step->chunk;
        if (count) heap[size++] = (cursor){0, index, 0, count};
    }
    while (size && !(error = run_chunk(lane, heap->step, heap->number))) {
        cursor next = *heap;
        next.turn = ((unsigned __int128)++next.number << 48) / next.count;
        if (next.number == next.count) next = heap[--size];
        sift(heap, size, next);
    }
    free(heap);
    return error;
}
