/* The host's half of the copy kernel. Nothing declared here touches Python. */
#ifndef TENSORWAY_HOST_H
#define TENSORWAY_HOST_H

#include <string.h>

#include "pieces.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define TW_X86 1
#define TW_AVX2 __attribute__((target("avx2,f16c")))
#include <immintrin.h>
#endif

/* Whether to use AVX2 and F16C: set at import, from what the processor has. */
extern int tw_vectors;

TW_INLINE tw_i64 tw_min(tw_i64 a, tw_i64 b) { return a < b ? a : b; }

/* A user's elements need not be aligned. */
TW_INLINE tw_u64 tw_load(const char *from, int itemsize) {
    unsigned short two;
    tw_u32 four;
    tw_u64 eight;
    switch (itemsize) {
    case 1: return (unsigned char)*from;
    case 2: return memcpy(&two, from, 2), two;
    case 4: return memcpy(&four, from, 4), four;
    default: return memcpy(&eight, from, 8), eight;
    }
}

/* cast.c: `count` adjacent elements, between two different types that can be cast. */
void tw_cast_run(char *to, int to_type, const char *from, int from_type, tw_i64 count);

/* runs.c: many runs of bytes at once, so that later ones are fetched while earlier ones move. */
typedef struct {
    char *to;
    const char *from;
    tw_i64 size;
} tw_run;

void tw_copy_runs(const tw_run *runs, int count, int bypass_cache);

/* A stream whose boxes may have seams. Then it has one page, and its rows give only sizes: each
 * is lines, which come in turn from that row of the lower and of the upper part. */
typedef struct {
    tw_stream whole;
    const tw_row *parts[2];
    const tw_i64 (*lines)[2]; /* [row][part]: bytes; NULL if there are no seams */
} tw_host_stream;

/* copy.c: bytes [start, stop) of a stream. With `packed_from` they are unpacked from there, with
 * `packed_to` packed to there, and with neither copied. Returns the bytes written. */
tw_i64 tw_copy(const tw_host_stream *stream, tw_i64 start, tw_i64 stop, const char *packed_from,
               char *packed_to, int bypass_cache);

/* checksum.c. A dim's `source` is its stride in memory, and `destination` in the global index. */
typedef struct {
    int type, itemsize, as_type, as_itemsize, ndim;
    tw_dim dims[TW_MAX_DIMS];
} tw_region;

tw_u64 tw_checksum(const tw_region *region, const char *first, tw_u64 first_index);

/* socket.c. Results are 0, an errno, or one of these. */
enum { TW_CLOSED = -1, TW_STOPPED = -2, TW_UNEXPECTED = -3 };
enum { TW_MIN_HEADER = 16, TW_MAX_HEADER = 64 };

typedef struct tw_socket {
    int fd, outgoing, bypass_cache;
    tw_i64 moved, written;
    /* Past `deadline` no byte moves until `tick` has set a later one. It returns 0 to go on. */
    double deadline;
    int (*tick)(struct tw_socket *);
    double *frame_ends; /* if not NULL, gets the time at which each frame of a stream ended */
} tw_socket;

/* A header, and then plain bytes. A receiver writes nothing unless that very header comes. */
int tw_transfer_bytes(tw_socket *socket, const char *header, tw_i64 header_size, char *bytes,
                      tw_i64 size);
/* Part of a stream, in frames as large as the first, whose header ends in its start and stop.
 * Whatever lies in short runs goes through `slot`. */
int tw_transfer_stream(tw_socket *socket, const char *first_header, tw_i64 header_size,
                       const tw_host_stream *stream, tw_i64 start, tw_i64 stop, char *slot,
                       tw_i64 slot_size);

#endif
