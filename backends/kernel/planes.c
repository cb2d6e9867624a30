/* Splits elements into byte planes, which compress far better than whole elements, and joins them.
 *
 * Each element is first rotated left by one bit. That moves a float's sign to the bottom, so that
 * the exponent of a bfloat16 or float32 has the top plane to itself. */
#include "coding.h"

TW_INLINE void split(int width, char *restrict planes, const char *restrict elements,
                     tw_i64 count) {
    for (tw_i64 n = 0; n < count; n++) {
        tw_u64 bits = tw_load(elements + n * width, width);
        bits = bits << 1 | bits >> (8 * width - 1);
        for (int plane = 0; plane < width; plane++) planes[plane * count + n] = bits >> 8 * plane;
    }
}

TW_INLINE void join(int width, char *restrict elements, const char *restrict planes, tw_i64 count) {
    for (tw_i64 n = 0; n < count; n++) {
        tw_u64 bits = 0;
        for (int plane = 0; plane < width; plane++)
            bits |= (tw_u64)(unsigned char)planes[plane * count + n] << 8 * plane;
        tw_store(elements + n * width, bits >> 1 | bits << (8 * width - 1), width);
    }
}

void tw_split_planes(char *planes, const char *elements, tw_i64 count, int width) {
    TW_BY_WIDTH(width, split, planes, elements, count);
}

void tw_join_planes(char *elements, const char *planes, tw_i64 count, int width) {
    TW_BY_WIDTH(width, join, elements, planes, count);
}
