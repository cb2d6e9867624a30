/* Declares the host's copy kernel. module.c calls these functions without the GIL, so none of
 * them may touch Python. */
#ifndef TENSORWAY_HOST_H
#define TENSORWAY_HOST_H

#include <string.h>

#include "pieces.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define TW_X86 1
#define TW_AVX2 __attribute__((target("avx2,f16c")))
#include <cpuid.h>
#include <immintrin.h>
#endif

/* Whether to use AVX2 and F16C. It is set at import, from what the processor supports. */
extern int tw_vectors;

TW_INLINE int tw_has_vectors(void) {
#ifdef TW_X86
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#else
    return 0;
#endif
}

TW_INLINE tw_i64 tw_min(tw_i64 a, tw_i64 b) { return a < b ? a : b; }

/* Loads one element. It uses memcpy, because a user's elements need not be aligned. */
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

/* cast.c: casts `count` adjacent elements. The two types must differ, and both must be floats. */
void tw_cast_run(char *to, int to_type, const char *from, int from_type, tw_i64 count);

/* runs.c: copies runs, which are ranges of adjacent bytes. It takes many at once, so that it can
 * prefetch the later ones while it copies the earlier ones. */
typedef struct {
    char *to;
    const char *from;
    tw_i64 size;
} tw_run;

void tw_copy_runs(const tw_run *runs, int count, int bypass_cache);

/* A stream whose boxes may each be split at a seam between two ranks. If they are, the stream
 * has one page, and the rows of `whole` give only sizes. Each row is then a sequence of lines,
 * which come alternately from that row of parts[0] and of parts[1]. */
typedef struct {
    tw_stream whole;
    const tw_row *parts[2];
    const tw_i64 (*lines)[2]; /* [row][part]: a line's bytes; NULL if there are no seams */
} tw_host_stream;

/* copy.c: moves bytes [start, stop) of a stream. It unpacks them from `packed_from` or packs
 * them to `packed_to`, and copies them directly if both are NULL. Returns the bytes written. */
tw_i64 tw_copy(const tw_host_stream *stream, tw_i64 start, tw_i64 stop, const char *packed_from,
               char *packed_to, int bypass_cache);

/* copy.c: copies `count` elements, each of which lies a step after the last. */
void tw_move_elements(char *to, tw_i64 to_step, const char *from, tw_i64 from_step, tw_i64 count,
                      int itemsize);

/* quantize.c: writes the codes of elements [start, stop) of a row that quantises. They go to
 * `packed_to`, or to the row's destination if that is NULL. */
void tw_quantize(const tw_row *row, tw_i64 start, tw_i64 stop, char *packed_to);
/* Stores the scales of the blocks that begin in a range of a stream. Each row must quantise a whole
 * shard. Calls for different ranges write different scales. */
void tw_measure(const tw_stream *stream, tw_i64 start, tw_i64 stop);

/* checksum.c: a box of one tensor. In `dims`, `source` is the stride in memory, and
 * `destination` is the stride of the element's index in the global tensor. */
typedef struct {
    int type, itemsize, as_type, as_itemsize, ndim;
    tw_dim dims[TW_MAX_DIMS];
} tw_region;

tw_u64 tw_checksum(const tw_region *region, const char *first, tw_u64 first_index);

/* socket.c: its functions return 0, an errno, or one of these. */
enum { TW_CLOSED = -1, TW_STOPPED = -2, TW_UNEXPECTED = -3, TW_ABORTED = -4 };
enum { TW_MAX_HEADER = 64 };

typedef struct tw_socket {
    int fd, outgoing, bypass_cache;
    tw_i64 moved, written;
    /* After `deadline`, no byte moves until `tick` has set a later one. `tick` returns 0 to
     * continue, and anything else to stop. */
    double deadline;
    int (*tick)(struct tw_socket *);
    /* Through a tunnel, `carry` moves the bytes, and `fd` is only waited on. It returns how many
     * it moved, 0 at the end, -1 if it must wait, or TW_STOPPED. */
    int is_tunnel;
    tw_i64 (*carry)(struct tw_socket *, char *bytes, tw_i64 size);
} tw_socket;

double tw_now(void);
/* Calls `tick` if the deadline has passed, and returns whether that said to stop. */
int tw_must_stop(tw_socket *socket);

/* Moves a header and then `size` bytes. A receiver writes nothing unless exactly that header
 * arrives. */
int tw_transfer_bytes(tw_socket *socket, const char *header, tw_i64 header_size, char *bytes,
                      tw_i64 size);
/* The same for a range of a stream. Short runs and casts are packed in `slot`. */
int tw_transfer_stream(tw_socket *socket, const char *header, tw_i64 header_size,
                       const tw_host_stream *stream, tw_i64 start, tw_i64 stop, char *slot,
                       tw_i64 slot_size);

#endif
