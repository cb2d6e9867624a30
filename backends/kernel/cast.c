/* Casts runs of adjacent elements, for copy.c and checksum.c. The vector loops must give the
 * same bits as tw_cast. */
#include "host.h"

TW_INLINE int itemsize_of(int type) { return type == TW_FLOAT64 ? 8 : type == TW_FLOAT32 ? 4 : 2; }

TW_INLINE void cast_each(char *to, int to_type, const char *from, int from_type, tw_i64 count) {
    int from_size = itemsize_of(from_type), to_size = itemsize_of(to_type);
    for (; count > 0; count--, from += from_size, to += to_size) {
        tw_u64 eight = tw_cast(tw_load(from, from_size), from_type, to_type);
        tw_u32 four = (tw_u32)eight;
        unsigned short two = (unsigned short)eight;
        if (to_size == 2) memcpy(to, &two, 2);
        else if (to_size == 4) memcpy(to, &four, 4);
        else memcpy(to, &eight, 8);
    }
}

/* Calls `loop` with constant types, so that the compiler makes one loop for each pair. */
#define TO_ANY(loop, FROM)                                                                         \
    switch (to_type) {                                                                             \
    case TW_FLOAT16: loop(to, TW_FLOAT16, from, FROM, count); return;                              \
    case TW_BFLOAT16: loop(to, TW_BFLOAT16, from, FROM, count); return;                            \
    case TW_FLOAT32: loop(to, TW_FLOAT32, from, FROM, count); return;                              \
    default: loop(to, TW_FLOAT64, from, FROM, count); return;                                      \
    }
#define ANY_TO_ANY(loop)                                                                           \
    switch (from_type) {                                                                           \
    case TW_FLOAT16: TO_ANY(loop, TW_FLOAT16)                                                      \
    case TW_BFLOAT16: TO_ANY(loop, TW_BFLOAT16)                                                    \
    case TW_FLOAT32: TO_ANY(loop, TW_FLOAT32)                                                      \
    default: TO_ANY(loop, TW_FLOAT64)                                                              \
    }

static void cast_plain(char *to, int to_type, const char *from, int from_type, tw_i64 count) {
    ANY_TO_ANY(cast_each)
}

#ifdef TW_X86
TW_AVX2 TW_INLINE __m256 load_eight(const char *from, int type) {
    if (type == TW_FLOAT32) return _mm256_loadu_ps((const float *)from);
    if (type == TW_FLOAT64)
        return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_loadu_pd((const double *)(from + 32))),
                               _mm256_cvtpd_ps(_mm256_loadu_pd((const double *)from)));
    __m128i halves = _mm_loadu_si128((const __m128i *)from);
    if (type == TW_FLOAT16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

TW_AVX2 TW_INLINE __m128i round_to_bfloat16(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    bits = _mm256_srli_epi32(bits, 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
}

TW_AVX2 TW_INLINE void store_eight(char *to, int type, __m256 values) {
    if (type == TW_FLOAT32) {
        _mm256_storeu_ps((float *)to, values);
    } else if (type == TW_FLOAT64) {
        _mm256_storeu_pd((double *)to, _mm256_cvtps_pd(_mm256_castps256_ps128(values)));
        _mm256_storeu_pd((double *)(to + 32), _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1)));
    } else if (type == TW_FLOAT16) {
        _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    } else {
        _mm_storeu_si128((__m128i *)to, round_to_bfloat16(values));
    }
}

TW_AVX2 TW_INLINE void cast_eights(char *to, int to_type, const char *from, int from_type,
                                   tw_i64 count) {
    int from_step = 8 * itemsize_of(from_type), to_step = 8 * itemsize_of(to_type);
    for (; count >= 8; count -= 8, from += from_step, to += to_step) {
        __builtin_prefetch(from + 2048, 0, 2);
        __m256 values = load_eight(from, from_type);
        /* The vector instructions would change a NaN's bits, so cast these eight one by one. */
        if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(values, values, _CMP_UNORD_Q)), 0))
            cast_plain(to, to_type, from, from_type, 8);
        else store_eight(to, to_type, values);
    }
    if (count) cast_plain(to, to_type, from, from_type, count);
}

TW_AVX2 static void cast_vectors(char *to, int to_type, const char *from, int from_type,
                                 tw_i64 count) {
    ANY_TO_ANY(cast_eights)
}
#endif

void tw_cast_run(char *to, int to_type, const char *from, int from_type, tw_i64 count) {
#ifdef TW_X86
    if (tw_vectors) {
        cast_vectors(to, to_type, from, from_type, count);
        return;
    }
#endif
    cast_plain(to, to_type, from, from_type, count);
}
