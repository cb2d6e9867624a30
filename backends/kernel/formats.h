/* The arithmetic of the quantised formats, which the host's and the GPU's kernels share.
 *
 * Each format follows vLLM's own function for it, operation by operation, because another order
 * would round some codes differently. A scale is passed around as the bits of a float32. Like
 * pieces.h, this file is compiled as C and by NVRTC. */
#ifndef TENSORWAY_FORMATS_H
#define TENSORWAY_FORMATS_H

#include "pieces.h"

/* The numbers in core.tensors.quantized.FORMATS. */
enum { TW_FP8_BLOCK = 1, TW_FP8_BLOCK_UE8M0, TW_FP8_CHANNEL, TW_INT8_CHANNEL, TW_MXFP8 };

enum {
    TW_MAGNITUDE = 0x7fffffff,
    TW_INFINITY = 0x7f800000, /* also the mask of the exponent */
    TW_NAN = 0x7fc00000,
    TW_LARGEST_FP8 = 0x43e00000, /* 448 */
    TW_NORMAL_FP8 = 121 << 23,   /* 2**-6, below which e4m3's steps are all equal */
};

#ifdef __CUDACC__
TW_INLINE float tw_float(tw_u32 bits) { return __uint_as_float(bits); }
TW_INLINE tw_u32 tw_bits_of(float value) { return __float_as_uint(value); }
#else
TW_INLINE float tw_float(tw_u32 bits) {
    union { tw_u32 bits; float value; } both = {bits};
    return both.value;
}
TW_INLINE tw_u32 tw_bits_of(float value) {
    union { float value; tw_u32 bits; } both = {value};
    return both.bits;
}
#endif

TW_INLINE float tw_at_least(float value, float least) { return value < least ? least : value; }

/* Wider types are rounded to bfloat16 before they are quantised. */
TW_INLINE int tw_half_type(int type) { return type == TW_FLOAT16 ? TW_FLOAT16 : TW_BFLOAT16; }

/* The float32 that is quantised for an element of `type`. */
TW_INLINE tw_u32 tw_value_of(tw_u64 bits, int type) {
    int half = tw_half_type(type);
    return (tw_u32)tw_cast(tw_cast(bits, type, half), half, TW_FLOAT32);
}

/* Rounds up to a power of two. 2**-127 is the least that an e8m0 holds, and is returned as 0. */
TW_INLINE tw_u32 tw_power_of_two(float scale) {
    tw_u32 bits = tw_bits_of(scale);
    return bits <= 0x400000 ? 0 : (bits + 0x7fffff) & TW_INFINITY;
}

/* The scale of a block, from its largest magnitude. It must never fall when that rises, because
 * shards that cut a block agree on the largest of their scales. */
TW_INLINE tw_u32 tw_scale_of(int format, tw_u32 magnitude) {
    if (magnitude >= TW_INFINITY) return TW_NAN;
    float largest = tw_float(magnitude);
    switch (format) {
    case TW_FP8_BLOCK: return tw_bits_of(tw_at_least(largest, 1e-4f) / 448.0f);
    case TW_FP8_BLOCK_UE8M0: return tw_power_of_two(tw_at_least(largest, 1e-4f) / 448.0f);
    case TW_FP8_CHANNEL: return tw_bits_of(tw_at_least(largest / 448.0f, 1.0f / (448 * 512)));
    case TW_INT8_CHANNEL: return tw_bits_of(tw_at_least(largest / 127.0f, tw_float(1 << 23)));
    default: return tw_power_of_two(largest / 448.0f);
    }
}

/* A scale of one byte is the float32's exponent. */
TW_INLINE int tw_scale_shift(const tw_blocks *blocks) { return blocks->itemsize == 1 ? 23 : 0; }

/* The address of the scale of an element, given by its position in the row's box. */
TW_INLINE tw_i64 tw_scale_address(const tw_blocks *blocks, tw_i64 down, tw_i64 across) {
    return blocks->scales + ((blocks->top + down) >> blocks->log2_height) * blocks->pitch +
           ((blocks->left + across) >> blocks->log2_width) * blocks->itemsize;
}

TW_INLINE int tw_divides(int format) {
    return format == TW_FP8_CHANNEL || format == TW_INT8_CHANNEL;
}

/* What a block's values are multiplied by, or divided by if the format `tw_divides`. */
TW_INLINE float tw_factor(int format, tw_u32 scale) {
    if (tw_divides(format)) return tw_float(scale);
    return format == TW_FP8_BLOCK ? 1.0f / tw_float(scale) : tw_float((254u << 23) - scale);
}

/* A block with a NaN or an infinity has a NaN for its scale, and this for every code. */
TW_INLINE int tw_is_spoiled(tw_u32 scale) { return scale >= TW_INFINITY; }
TW_INLINE tw_u32 tw_spoiled_code(int format) { return format == TW_INT8_CHANNEL ? 0 : 0x7f; }

/* Rounds to nearest even, by adding a number so large that the sum's last bit is one step of the
 * code. What the sum has gained is then the number of steps. */
TW_INLINE tw_u32 tw_steps(tw_u32 magnitude, tw_u32 large) {
    return tw_bits_of(tw_float(magnitude) + tw_float(large)) - large;
}

TW_INLINE tw_u32 tw_code(int format, tw_u32 value, float factor) {
    float own = tw_float(value & TW_MAGNITUDE);
    tw_u32 scaled = tw_bits_of(tw_divides(format) ? own / factor : own * factor);
    tw_u32 largest = format == TW_INT8_CHANNEL ? tw_bits_of(127.0f) : (tw_u32)TW_LARGEST_FP8;
    if (scaled > largest) scaled = largest;
    if (format == TW_INT8_CHANNEL) {
        tw_u32 steps = tw_steps(scaled, 150u << 23);
        return (value >> 31 ? 0 - steps : steps) & 0xff;
    }
    tw_u32 power = scaled < TW_NORMAL_FP8 ? (tw_u32)TW_NORMAL_FP8 : scaled & TW_INFINITY;
    return (tw_steps(scaled, power + (20 << 23)) + ((power - TW_NORMAL_FP8) >> 20)) |
           (value >> 31) << 7;
}

#endif
