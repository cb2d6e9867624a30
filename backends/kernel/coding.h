/* Declares the native code of the codecs: a trainer's history, deltas, and byte planes.
 * codecs_module.c calls these functions without the GIL, so none of them may touch Python. */
#ifndef TENSORWAY_CODING_H
#define TENSORWAY_CODING_H

#include "host.h"

/* Calls an inline function with a constant `width`, so that the compiler makes a loop for each. */
#define TW_BY_WIDTH(width, function, ...)                                                          \
    ((width) == 1   ? function(1, __VA_ARGS__)                                                     \
     : (width) == 2 ? function(2, __VA_ARGS__)                                                     \
     : (width) == 4 ? function(4, __VA_ARGS__)                                                     \
                    : function(8, __VA_ARGS__))

/* Stores one element, which need not be aligned. */
TW_INLINE void tw_store(char *to, tw_u64 bits, int itemsize) {
    unsigned short two = (unsigned short)bits;
    tw_u32 four = (tw_u32)bits;
    switch (itemsize) {
    case 1: *to = (char)bits; break;
    case 2: memcpy(to, &two, 2); break;
    case 4: memcpy(to, &four, 4); break;
    default: memcpy(to, &bits, 8);
    }
}

/* A record says which 16-bit words of a snapshot one write changed. It has an entry for
 * each, in order: the word's number within its page in the high half, and its old value in the low
 * half. A directory follows, with the number of each page's first entry, and then their total. */
enum { TW_PAGE = 4096 };

/* rewind.c: records that lead back from one snapshot, the newest first. Each lies between two
 * positions of the ring, modulo its capacity. */
typedef struct {
    tw_i64 snapshot, pages; /* the address is only subtracted, so it may be a GPU's */
    const tw_u32 *ring;
    tw_i64 capacity;
    const tw_u64 (*extents)[2];
    tw_i64 record_count;
} tw_history;

/* Turns `packed`, which holds bytes [start, stop) of a stream, into what it was before the records.
 * Returns 0 if a row is cast or lies outside the snapshot. The trainer may overwrite the ring
 * meanwhile, so whatever the ring holds, this touches nothing outside it and `packed`. */
int tw_rewind(const tw_history *history, const tw_stream *stream, tw_i64 start, tw_i64 stop,
              char *packed);

/* deltas.c: both functions work on `count` elements of `width` bytes. `scratch` holds
 * TW_CLASSES + 1 bitmaps. */
enum { TW_CLASSES = 8 };

/* The words that a bitmap takes. The spare ones keep the bitmaps out of each other's cache sets. */
TW_INLINE tw_i64 tw_bitmap_pitch(tw_i64 count) { return count / 64 + 9; }

/* Returns the delta's length, or -1 if it would not fit in `room`. */
tw_i64 tw_encode_delta(const char *old, const char *new, tw_i64 count, int width, char *delta,
                       tw_i64 room, tw_u64 *scratch);
/* Returns 0 if the delta is malformed. It touches nothing outside `elements` even then. */
int tw_apply_delta(char *elements, tw_i64 count, int width, const char *delta, tw_i64 length,
                   tw_u64 *scratch);

/* planes.c: puts the first bytes of all elements together, then the second bytes, and so on. */
void tw_split_planes(char *planes, const char *elements, tw_i64 count, int width);
void tw_join_planes(char *elements, const char *planes, tw_i64 count, int width);

#endif
