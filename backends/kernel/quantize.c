/* Finds the scales of a source's blocks, and makes codes for copy.c. Both work on stretches of one
 * line of a matrix, in 16-bit floats. The vector loops must give the same bits as formats.h. */
#include "formats.h"
#include "host.h"

/* The elements of a stretch, and the blocks that are measured side by side. */
enum { STRETCH = 2048, BLOCKS = 256, PREFETCH = 2048 };

/* Returns `count` adjacent elements of the row's `tw_half_type`, in place or in `buffer`. */
TW_INLINE const char *fetch(const tw_row *row, tw_i64 down, tw_i64 across, tw_i64 count,
                            char *buffer) {
    tw_i64 step = row->dims[0].source;
    const char *from = (char *)row->source + down * row->dims[1].source + across * step;
    int half = tw_half_type(row->source_type);
    char gathered[STRETCH * 8];
    if (step != row->source_itemsize) {
        char *to = row->source_type == half ? buffer : gathered;
        tw_move_elements(to, row->source_itemsize, from, step, count, row->source_itemsize);
        from = to;
    }
    if (row->source_type == half) return from;
    tw_cast_run(buffer, half, from, row->source_type, count);
    return buffer;
}

/* How many of `count` elements lie in the same block as the first, which is at `across`. */
TW_INLINE tw_i64 in_block(const tw_blocks *blocks, tw_i64 across, tw_i64 count) {
    tw_i64 width = 1LL << blocks->log2_width;
    return tw_min(count, width - ((blocks->left + across) & (width - 1)));
}

#ifdef TW_X86
TW_AVX2 static inline tw_u32 largest_of_vectors(const char *from, tw_i64 count) {
    __m256i largest = _mm256_setzero_si256(), magnitude = _mm256_set1_epi16(0x7fff);
    for (const char *end = from + 2 * count; from < end; from += 64) {
        __builtin_prefetch(from + PREFETCH, 0, 2);
        __m256i first = _mm256_and_si256(_mm256_loadu_si256((void *)from), magnitude);
        __m256i second = _mm256_and_si256(_mm256_loadu_si256((void *)(from + 32)), magnitude);
        largest = _mm256_max_epu16(largest, _mm256_max_epu16(first, second));
    }
    __m128i half =
        _mm_max_epu16(_mm256_castsi256_si128(largest), _mm256_extracti128_si256(largest, 1));
    /* There is an instruction for the least of eight, and none for the largest. */
    return ~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(half, _mm_set1_epi8(-1)))) & 0xffff;
}

/* Like `tw_code` for eight magnitudes, but an fp8 code is TW_NORMAL_FP8 >> 20 too large. */
TW_AVX2 TW_INLINE __m256i eight_codes(__m256 own, __m256 factor, int format) {
    __m256 scaled = tw_divides(format) ? _mm256_div_ps(own, factor) : _mm256_mul_ps(own, factor);
    if (format == TW_INT8_CHANNEL)
        return _mm256_cvtps_epi32(_mm256_min_ps(scaled, _mm256_set1_ps(127.0f)));
    scaled = _mm256_min_ps(scaled, _mm256_set1_ps(448.0f));
    __m256i power = _mm256_and_si256(_mm256_castps_si256(scaled), _mm256_set1_epi32(TW_INFINITY));
    power = _mm256_max_epi32(power, _mm256_set1_epi32(TW_NORMAL_FP8));
    __m256i large = _mm256_add_epi32(power, _mm256_set1_epi32(20 << 23));
    __m256i sum = _mm256_castps_si256(_mm256_add_ps(scaled, _mm256_castsi256_ps(large)));
    return _mm256_add_epi32(_mm256_sub_epi32(sum, large), _mm256_srli_epi32(power, 20));
}

/* The codes of 16 elements without their signs, in 16 bits each. */
TW_AVX2 TW_INLINE __m256i sixteen_codes(__m256i halves, int type, __m256 factor, int format) {
    __m256i own = _mm256_and_si256(halves, _mm256_set1_epi16(0x7fff));
    __m256 low, high; /* in the order in which packing them puts each back in its place */
    if (type == TW_FLOAT16) {
        own = _mm256_permute4x64_epi64(own, 0xd8);
        low = _mm256_cvtph_ps(_mm256_castsi256_si128(own));
        high = _mm256_cvtph_ps(_mm256_extracti128_si256(own, 1));
    } else {
        low = _mm256_castsi256_ps(_mm256_unpacklo_epi16(_mm256_setzero_si256(), own));
        high = _mm256_castsi256_ps(_mm256_unpackhi_epi16(_mm256_setzero_si256(), own));
    }
    __m256i codes =
        _mm256_packus_epi32(eight_codes(low, factor, format), eight_codes(high, factor, format));
    if (format == TW_INT8_CHANNEL) return codes;
    return _mm256_sub_epi16(codes, _mm256_set1_epi16(TW_NORMAL_FP8 >> 20));
}

TW_AVX2 TW_INLINE void code_each_vector(char *to, const char *from, tw_i64 count, int type,
                                        float factor, int format) {
    __m256 factors = _mm256_set1_ps(factor);
    for (char *end = to + count; to < end; to += 32, from += 64) {
        __builtin_prefetch(from + PREFETCH, 0, 2);
        __m256i first = _mm256_loadu_si256((void *)from);
        __m256i second = _mm256_loadu_si256((void *)(from + 32));
        __m256i codes = _mm256_packus_epi16(sixteen_codes(first, type, factors, format),
                                            sixteen_codes(second, type, factors, format));
        __m256i signs = _mm256_packs_epi16(first, second);
        codes = format == TW_INT8_CHANNEL
                    ? _mm256_sign_epi8(codes, signs)
                    : _mm256_or_si256(codes, _mm256_and_si256(signs, _mm256_set1_epi8(-128)));
        _mm256_storeu_si256((void *)to, _mm256_permute4x64_epi64(codes, 0xd8));
    }
}

/* Passes constants on, so that the compiler makes one loop for each kind of arithmetic. */
TW_AVX2 static inline void code_vectors(char *to, const char *from, tw_i64 count, int type,
                                        float factor, int format) {
#define OF_ANY_TYPE(FORMAT)                                                                        \
    (type == TW_FLOAT16 ? code_each_vector(to, from, count, TW_FLOAT16, factor, FORMAT)            \
                        : code_each_vector(to, from, count, TW_BFLOAT16, factor, FORMAT))
    if (!tw_divides(format)) OF_ANY_TYPE(TW_FP8_BLOCK);
    else if (format == TW_FP8_CHANNEL) OF_ANY_TYPE(TW_FP8_CHANNEL);
    else OF_ANY_TYPE(TW_INT8_CHANNEL);
}
#endif

/* Magnitudes of 16-bit floats sort as their bits do, with NaN above infinity. */
TW_INLINE tw_u32 largest_of(const char *from, tw_i64 count, int vectors) {
    tw_u32 largest = 0;
    tw_i64 done = 0;
#ifdef TW_X86
    if (vectors) largest = largest_of_vectors(from, done = count & -32);
#endif
    for (; done < count; done++) {
        tw_u32 magnitude = tw_load(from + 2 * done, 2) & 0x7fff;
        if (magnitude > largest) largest = magnitude;
    }
    return largest;
}

/* Stores the scales of the blocks in `height` lines from `top`, and in columns [left, right). */
TW_INLINE void measure_blocks(const tw_row *row, tw_i64 top, tw_i64 height, tw_i64 left,
                              tw_i64 right, int vectors) {
    const tw_blocks blocks = row->blocks;
    tw_i64 first = (blocks.left + left) >> blocks.log2_width;
    tw_i64 count = ((blocks.left + right - 1) >> blocks.log2_width) - first + 1;
    unsigned short largest[BLOCKS];
    char buffer[STRETCH * 2];
    memset(largest, 0, count * sizeof *largest);
    for (tw_i64 down = top; down < top + height; down++)
        for (tw_i64 across = left; across < right;) {
            tw_i64 stop = tw_min(right, across + STRETCH);
            const char *from = fetch(row, down, across, stop - across, buffer);
            for (tw_i64 own; across < stop; across += own, from += 2 * own) {
                own = in_block(&blocks, across, stop - across);
                tw_u32 found = largest_of(from, own, vectors);
                tw_i64 block = ((blocks.left + across) >> blocks.log2_width) - first;
                largest[block] = found > largest[block] ? found : largest[block];
            }
        }
    char *to = (char *)tw_scale_address(&blocks, top, left);
    int half = tw_half_type(row->source_type);
    for (tw_i64 block = 0; block < count; block++) {
        tw_u32 scale = tw_scale_of(blocks.format, tw_value_of(largest[block], half));
        if (blocks.itemsize == 1) to[block] = scale >> tw_scale_shift(&blocks);
        else memcpy(to + 4 * block, &scale, 4);
    }
}

/* A band is the lines of one row of blocks. This measures those that begin in [start, stop). */
TW_INLINE void measure_bands(const tw_row *row, tw_i64 start, tw_i64 stop, int vectors) {
    const tw_blocks *blocks = &row->blocks;
    tw_i64 width = row->dims[0].extent, tall = 1LL << blocks->log2_height;
    for (tw_i64 top = (start + width - 1) / width, height; top * width < stop; top += height) {
        tw_i64 inside = (blocks->top + top) & (tall - 1);
        height = tw_min(tall - inside, row->dims[1].extent - top);
        if (top && inside) continue;
        for (tw_i64 left = 0, right; left < width; left = right) {
            right = left + in_block(blocks, left, width - left);
            if (right < width)
                right = tw_min(width, right + ((BLOCKS - 1LL) << blocks->log2_width));
            measure_blocks(row, top, height, left, right, vectors);
        }
    }
}

TW_INLINE void code_stretch(const tw_row *row, tw_i64 down, tw_i64 across, tw_i64 count, char *to,
                            int vectors) {
    const tw_blocks blocks = row->blocks;
    char buffer[STRETCH * 2];
    const char *from = fetch(row, down, across, count, buffer);
    const char *scales = (char *)tw_scale_address(&blocks, down, across);
    int half = tw_half_type(row->source_type), format = blocks.format;
    for (tw_i64 own; count; across += own, count -= own, from += 2 * own, to += own) {
        own = in_block(&blocks, across, count);
        tw_u32 scale = blocks.itemsize == 1 ? tw_load(scales, 1) : tw_load(scales, 4);
        scale <<= tw_scale_shift(&blocks);
        scales += blocks.itemsize;
        if (tw_is_spoiled(scale)) {
            memset(to, tw_spoiled_code(format), own);
            continue;
        }
        float factor = tw_factor(format, scale);
        tw_i64 done = 0;
#ifdef TW_X86
        if (vectors) code_vectors(to, from, done = own & -32, half, factor, format);
#endif
        for (; done < own; done++)
            to[done] = tw_code(format, tw_value_of(tw_load(from + 2 * done, 2), half), factor);
    }
}

TW_INLINE void code_range(const tw_row *row, tw_i64 start, tw_i64 stop, char *packed_to,
                          int vectors) {
    char codes[STRETCH];
    tw_i64 step = packed_to ? 1 : row->dims[0].destination;
    for (tw_i64 at = start, count; at < stop; at += count) {
        tw_i64 down = at, across = tw_divide(&down, row->dims[0].extent);
        count = tw_min(tw_min(stop - at, row->dims[0].extent - across), STRETCH);
        char *to = (char *)row->destination + down * row->dims[1].destination + across * step;
        if (packed_to) to = packed_to + (at - start);
        code_stretch(row, down, across, count, step == 1 ? to : codes, vectors);
        if (step != 1) tw_move_elements(to, step, codes, 1, count, 1);
    }
}

#ifdef TW_X86
/* These are flattened, since a call for each block of 32 would cost more than the block. */
TW_AVX2 __attribute__((flatten)) static void measure_vectors(const tw_row *row, tw_i64 start,
                                                             tw_i64 stop) {
    measure_bands(row, start, stop, 1);
}

TW_AVX2 __attribute__((flatten)) static void quantize_vectors(const tw_row *row, tw_i64 start,
                                                              tw_i64 stop, char *packed_to) {
    code_range(row, start, stop, packed_to, 1);
}
#endif

void tw_quantize(const tw_row *row, tw_i64 start, tw_i64 stop, char *packed_to) {
#ifdef TW_X86
    if (tw_vectors) return quantize_vectors(row, start, stop, packed_to);
#endif
    code_range(row, start, stop, packed_to, 0);
}

static void measure_row(const tw_row *row, tw_i64 start, tw_i64 stop) {
#ifdef TW_X86
    if (tw_vectors) return measure_vectors(row, start, stop);
#endif
    measure_bands(row, start, stop, 0);
}

void tw_measure(const tw_stream *stream, tw_i64 start, tw_i64 stop) {
    for (const tw_row *row = tw_find_row(stream, start); start < stop; row++) {
        tw_i64 end = tw_min(stop, row->start + row->size);
        measure_row(row, start - row->start, end - row->start);
        start = end;
    }
}
