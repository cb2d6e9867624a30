/* Sends or receives a range of a stream through a socket. Long runs go directly between the
 * socket and the user's memory. Everything else is packed in a slot. */
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <time.h>

#include "host.h"

enum {
    /* Packing a run of fewer bytes costs less than giving the system an iovec for it. */
    LONG_RUN = 2048,
    /* Packed bytes are still in the core's cache when a batch of this size is sent. */
    BATCH = 256 << 10,
    MAX_PARTS = 256,
    PAGE = 4096,
};

typedef struct {
    tw_i64 start, stop;
} range;

typedef struct {
    tw_i64 start, stop, in_place;
    int part_count, packed_count;
    struct iovec parts[MAX_PARTS];
    range packed[MAX_PARTS]; /* each is in the slot, at its own start minus `start` */
} batch;

double tw_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* `tick` may take long, so the deadline that it sets is checked too. */
int tw_must_stop(tw_socket *socket) {
    while (tw_now() > socket->deadline)
        if (socket->tick(socket)) return 1;
    return 0;
}

static void wait_until_ready(const tw_socket *socket) {
    struct pollfd wanted = {socket->fd, socket->outgoing ? POLLOUT : POLLIN, 0};
    double seconds = socket->deadline - tw_now();
    poll(&wanted, 1, seconds < 0 ? 0 : seconds > 1 ? 1000 : (int)(seconds * 1000) + 1);
}

static void skip(struct msghdr *message, size_t bytes) {
    while (message->msg_iovlen && bytes >= message->msg_iov->iov_len) {
        bytes -= message->msg_iov->iov_len;
        message->msg_iov++;
        message->msg_iovlen--;
    }
    if (message->msg_iovlen) {
        message->msg_iov->iov_base = (char *)message->msg_iov->iov_base + bytes;
        message->msg_iov->iov_len -= bytes;
    }
}

static int tunnel_parts(tw_socket *socket, struct msghdr *message) {
    for (skip(message, 0); message->msg_iovlen;) {
        if (tw_must_stop(socket)) return TW_STOPPED;
        tw_i64 moved = socket->carry(socket, message->msg_iov->iov_base, message->msg_iov->iov_len);
        if (moved == 0) return TW_CLOSED;
        if (moved == TW_STOPPED) return TW_STOPPED;
        if (moved < 0) {
            wait_until_ready(socket);
        } else {
            socket->moved += moved;
            skip(message, moved);
        }
    }
    return 0;
}

/* It waits in poll and never in recvmsg, which could write to memory long after the deadline. */
static int transfer_parts(tw_socket *socket, struct iovec *parts, int count) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    if (socket->is_tunnel) return tunnel_parts(socket, &message);
    for (skip(&message, 0); message.msg_iovlen;) {
        if (tw_must_stop(socket)) return TW_STOPPED;
        ssize_t moved = socket->outgoing
                            ? sendmsg(socket->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                            : recvmsg(socket->fd, &message, MSG_DONTWAIT);
        if (moved == 0) return TW_CLOSED;
        if (moved < 0 && errno != EAGAIN && errno != EINTR) return errno;
        if (moved > 0) {
            socket->moved += moved;
            skip(&message, moved);
        }
        if (message.msg_iovlen) wait_until_ready(socket);
    }
    return 0;
}

static int expect(tw_socket *socket, const char *header, tw_i64 size) {
    char received[TW_MAX_HEADER];
    struct iovec part = {received, size};
    int error = transfer_parts(socket, &part, 1);
    return error ? error : memcmp(received, header, size) ? TW_UNEXPECTED : 0;
}

int tw_transfer_bytes(tw_socket *socket, const char *header, tw_i64 header_size, char *bytes,
                      tw_i64 size) {
    struct iovec parts[] = {{(char *)header, header_size}, {bytes, size}};
    socket->moved = -header_size;
    if (socket->outgoing) return transfer_parts(socket, parts, 2);
    int error = expect(socket, header, header_size);
    return error ? error : transfer_parts(socket, parts + 1, 1);
}

static void add_part(batch *b, char *at, tw_i64 size) {
    struct iovec *next = b->parts + b->part_count;
    if (b->part_count && (char *)next[-1].iov_base + next[-1].iov_len == at) {
        next[-1].iov_len += size;
    } else {
        *next = (struct iovec){at, size};
        b->part_count++;
    }
    b->stop += size;
}

static void add_packed(batch *b, char *slot, tw_i64 stop) {
    range *next = b->packed + b->packed_count;
    if (b->packed_count && next[-1].stop == b->stop) next[-1].stop = stop;
    else b->packed[b->packed_count++] = (range){b->stop, stop};
    add_part(b, slot + (b->stop - b->start), stop - b->stop);
}

/* Whether a row can skip the slot. A large receive does not: the system always writes through
 * the cache, and it is quicker to receive into the slot and copy past the cache from there. Nor
 * does a tunnel's, which pays for each part. */
static int moves_in_place(const tw_row *row, const tw_socket *socket) {
    int outgoing = socket->outgoing;
    if (socket->is_tunnel || (!outgoing && socket->bypass_cache && tw_vectors)) return 0;
    int type = outgoing ? row->source_type : row->destination_type;
    tw_i64 step = outgoing ? row->dims[0].source : row->dims[0].destination;
    return type == row->wire_type && step == row->wire_itemsize &&
           row->dims[0].extent * step >= LONG_RUN;
}

static void fill(batch *b, const tw_host_stream *host_stream, tw_i64 limit, char *slot,
                 const tw_socket *socket) {
    if (host_stream->lines) {
        add_packed(b, slot, limit);
        return;
    }
    const tw_stream *stream = &host_stream->whole;
    const tw_row *row = tw_find_row(stream, b->start);
    while (b->stop < limit && b->part_count < MAX_PARTS && b->packed_count < MAX_PARTS) {
        if (b->stop == tw_row_stop(stream, row)) row++;
        if (!moves_in_place(row, socket)) {
            add_packed(b, slot, tw_min(limit, tw_row_stop(stream, row)));
            continue;
        }
        tw_place place = tw_locate(stream, row, b->stop);
        tw_i64 size = tw_min(place.left * row->wire_itemsize, limit - b->stop);
        add_part(b, (char *)(socket->outgoing ? place.source : place.destination), size);
        b->in_place += size;
    }
}

/* The system's copy stalls at each new page while its address is translated. Fetching a line of
 * every page first lets those translations overlap. */
static void touch_pages(const batch *b) {
    for (const struct iovec *part = b->parts; part < b->parts + b->part_count; part++) {
        tw_u64 at = (tw_u64)part->iov_base, stop = at + part->iov_len;
        for (; at < stop; at = (at | (PAGE - 1)) + 1) __builtin_prefetch((char *)at, 0, 2);
    }
}

static int send_batch(tw_socket *socket, batch *b, const tw_host_stream *stream, char *slot) {
    if (b->in_place) touch_pages(b);
    for (range *r = b->packed; r < b->packed + b->packed_count; r++)
        tw_copy(stream, r->start, r->stop, NULL, slot + (r->start - b->start), 0);
    return transfer_parts(socket, b->parts, b->part_count);
}

static int receive_batch(tw_socket *socket, batch *b, const tw_host_stream *stream, char *slot) {
    int error = transfer_parts(socket, b->parts, b->part_count);
    if (error) return error;
    if (tw_must_stop(socket)) return TW_STOPPED;
    socket->written += b->in_place;
    for (range *r = b->packed; r < b->packed + b->packed_count; r++)
        socket->written += tw_copy(stream, r->start, r->stop, slot + (r->start - b->start), NULL,
                                   socket->bypass_cache);
    return 0;
}

int tw_transfer_stream(tw_socket *socket, const char *header, tw_i64 header_size,
                       const tw_host_stream *stream, tw_i64 start, tw_i64 stop, char *slot,
                       tw_i64 slot_size) {
    tw_i64 most = tw_min(BATCH, slot_size) & ~7LL;
    batch b;
    socket->moved -= header_size;
    int error = socket->outgoing ? 0 : expect(socket, header, header_size);
    for (b.stop = start; b.stop < stop && !error;) {
        b.start = b.stop;
        b.in_place = b.part_count = b.packed_count = 0;
        if (b.start == start && socket->outgoing)
            b.parts[b.part_count++] = (struct iovec){(char *)header, header_size};
        fill(&b, stream, tw_min(stop, b.start + most), slot, socket);
        error = (socket->outgoing ? send_batch : receive_batch)(socket, &b, stream, slot);
    }
    return error;
}
