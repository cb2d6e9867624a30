/* What the host's and the GPU's kernels share: the table of strided pieces, its index
 * arithmetic, the casts and the checksum's hash.
 *
 * This file is compiled as C for the host and as C++ by NVRTC, so it includes nothing. The
 * dtypes in table.py must match its structs. */
#ifndef TENSORWAY_PIECES_H
#define TENSORWAY_PIECES_H

#ifdef __CUDACC__
#define TW_INLINE static __device__ __forceinline__
/* Unrolling the short loops would make the GPU's kernel several times larger. */
#define TW_ROLLED _Pragma("unroll 1")
#else
#define TW_INLINE static inline __attribute__((always_inline))
#define TW_ROLLED
#endif

#define TW_MAX_DIMS 8
#define TW_MAX_PAGED_DIMS 4

typedef long long tw_i64;
typedef unsigned long long tw_u64;
typedef unsigned int tw_u32;

/* The values of core.tensors.dtypes.DType that can be cast. Other types are only copied. */
enum { TW_FLOAT16 = 10, TW_BFLOAT16 = 11, TW_FLOAT32 = 12, TW_FLOAT64 = 13 };

typedef struct {
    tw_i64 extent;
    tw_i64 source, destination; /* strides, in bytes */
} tw_dim;

/* Where the scales of a quantised box are. formats.h has the arithmetic. */
typedef struct {
    tw_i64 format;
    tw_i64 scales, pitch, itemsize; /* the address and strides of its shard's scales */
    tw_i64 top, left;               /* where the box begins, from that shard's first block */
    tw_i64 log2_height, log2_width; /* of a block */
} tw_blocks;

/* One box of one tensor. In the stream it takes `size` bytes for each page, page after page. */
typedef struct {
    tw_i64 start, size;         /* bytes of a one-page stream; `size` is never 0 */
    tw_i64 source, destination; /* addresses of the first element */
    unsigned char source_type, wire_type, destination_type;
    unsigned char source_itemsize, wire_itemsize, destination_itemsize;
    unsigned char ndim; /* at least 1 */
    /* If set, the wire has codes that are made from the source and its `blocks`. The box is then
     * a matrix with two `dims`, and is never paged. */
    unsigned char quantizes;
    tw_dim dims[TW_MAX_DIMS]; /* innermost first; past `ndim`, extents are 1 */
    union {
        struct { /* strides */
            tw_i64 source_page[TW_MAX_PAGED_DIMS], destination_page[TW_MAX_PAGED_DIMS];
        };
        tw_blocks blocks;
    };
} tw_row;

/* A table together with one run's pages. If no dimension is paged, there is one page. */
typedef struct {
    const tw_row *rows;
    tw_i64 row_count, pages, paged_dims;
    const tw_i64 *source_pages, *destination_pages; /* [page][paged dim] */
} tw_stream;

/* Where an element of the stream lies. */
typedef struct {
    tw_i64 source, destination;
    tw_i64 left;      /* elements from it to the end of dims[0], itself included */
    tw_i64 runs_left; /* the same count along dims[1] */
} tw_place;

TW_INLINE tw_i64 tw_row_start(const tw_stream *stream, const tw_row *row) {
    return row->start * stream->pages;
}

TW_INLINE tw_i64 tw_row_stop(const tw_stream *stream, const tw_row *row) {
    return (row->start + row->size) * stream->pages;
}

/* The row that holds byte `position` of the stream. */
TW_INLINE const tw_row *tw_find_row(const tw_stream *stream, tw_i64 position) {
    tw_i64 low = 0, high = stream->row_count - 1;
    while (low < high) {
        tw_i64 middle = (low + high + 1) >> 1;
        if (tw_row_start(stream, stream->rows + middle) <= position) low = middle;
        else high = middle - 1;
    }
    return stream->rows + low;
}

/* Returns the remainder, and leaves the quotient in *value. It divides in 32 bits where it can,
 * which is several times quicker, above all on a GPU. */
TW_INLINE tw_i64 tw_divide(tw_i64 *value, tw_i64 by) {
    tw_i64 whole = *value;
    if (whole < by) *value = 0;
    else if (whole >> 32) *value = whole / by;
    else *value = (tw_u32)whole / (tw_u32)by;
    return whole - *value * by;
}

TW_INLINE int tw_log2_itemsize(int itemsize) { return (itemsize >> 1) - (itemsize >> 3); }

/* Locates the element at byte `position` of the stream. `row` must hold that byte. */
TW_INLINE tw_place tw_locate(const tw_stream *stream, const tw_row *row, tw_i64 position) {
    tw_place place = {row->source, row->destination, 1, 1};
    tw_i64 page = position - tw_row_start(stream, row);
    tw_i64 element = tw_divide(&page, row->size) >> tw_log2_itemsize(row->wire_itemsize);
    TW_ROLLED for (int dim = 0; dim < stream->paged_dims; dim++) {
        tw_i64 at = page * stream->paged_dims + dim;
        place.source += stream->source_pages[at] * row->source_page[dim];
        place.destination += stream->destination_pages[at] * row->destination_page[dim];
    }
    TW_ROLLED for (int dim = 0; dim < row->ndim; dim++) {
        tw_i64 index = tw_divide(&element, row->dims[dim].extent);
        place.source += index * row->dims[dim].source;
        place.destination += index * row->dims[dim].destination;
        if (dim == 0) place.left = row->dims[0].extent - index;
        if (dim == 1) place.runs_left = row->dims[1].extent - index;
    }
    return place;
}

/* Casts work on bit patterns, go through float32 and round to nearest even, as torch's do.
 *
 * A NaN keeps its sign and the top of its payload. A hardware cast would also make it a quiet
 * NaN, but these do not. So widening and then narrowing gives back the same bits on every
 * device. */

#ifdef __CUDACC__
TW_INLINE tw_u32 tw_round_double(tw_u64 bits) {
    return __float_as_uint(__double2float_rn(__longlong_as_double((tw_i64)bits)));
}
TW_INLINE tw_u64 tw_widen_float(tw_u32 bits) {
    return (tw_u64)__double_as_longlong((double)__uint_as_float(bits));
}
#else
TW_INLINE tw_u32 tw_round_double(tw_u64 bits) {
    union { tw_u64 bits; double value; } wide = {bits};
    union { float value; tw_u32 bits; } narrow = {(float)wide.value};
    return narrow.bits;
}
TW_INLINE tw_u64 tw_widen_float(tw_u32 bits) {
    union { tw_u32 bits; float value; } narrow = {bits};
    union { double value; tw_u64 bits; } wide = {narrow.value};
    return wide.bits;
}
#endif

/* If narrowing drops all of a NaN's payload, set one bit, or it would become an infinity. */
TW_INLINE tw_u32 tw_nan_payload(tw_u32 kept, tw_u32 quiet_bit) { return kept ? kept : quiet_bit; }

TW_INLINE tw_u32 tw_shift_rounding(tw_u32 value, int by) {
    return (value + (1u << (by - 1)) - 1 + ((value >> by) & 1)) >> by;
}

TW_INLINE tw_u32 tw_float32_of_float16(tw_u32 bits) {
    tw_u32 sign = (bits & 0x8000) << 16, rest = bits & 0x7fff, exponent = 112;
    if (rest >= 0x7c00) return sign | 0x7f800000 | rest << 13;
    if (rest == 0) return sign;
    TW_ROLLED for (; rest < 0x400; rest <<= 1) exponent--;
    return sign | ((rest << 13) + (exponent << 23));
}

TW_INLINE tw_u32 tw_float16_of_float32(tw_u32 bits) {
    tw_u32 sign = (bits >> 16) & 0x8000, rest = bits & 0x7fffffff;
    if (rest > 0x7f800000) return sign | 0x7c00 | tw_nan_payload((rest >> 13) & 0x3ff, 0x200);
    if (rest >= 0x47800000) return sign | 0x7c00;                                 /* 2**16 */
    if (rest >= 0x38800000) return sign | tw_shift_rounding(rest - (112u << 23), 13); /* 2**-14 */
    if (rest < 0x33000000) return sign;                                           /* 2**-25 */
    return sign | tw_shift_rounding((rest & 0x7fffff) | 0x800000, 126 - (int)(rest >> 23));
}

TW_INLINE tw_u32 tw_bfloat16_of_float32(tw_u32 bits) {
    if ((bits & 0x7fffffff) <= 0x7f800000) return tw_shift_rounding(bits, 16);
    return (bits >> 16) | tw_nan_payload((bits >> 16) & 0x7f, 0x40);
}

TW_INLINE tw_u32 tw_float32_of_float64(tw_u64 bits) {
    if (bits << 1 <= 0x7ffULL << 53) return tw_round_double(bits);
    return (tw_u32)(bits >> 63) << 31 | 0x7f800000 |
           tw_nan_payload((tw_u32)(bits >> 29) & 0x7fffff, 0x400000);
}

TW_INLINE tw_u64 tw_float64_of_float32(tw_u32 bits) {
    if ((bits & 0x7fffffff) <= 0x7f800000) return tw_widen_float(bits);
    return (tw_u64)(bits >> 31) << 63 | 0x7ffULL << 52 | (tw_u64)(bits & 0x7fffff) << 29;
}

TW_INLINE tw_u64 tw_cast(tw_u64 bits, int from, int to) {
    if (from == to) return bits;
    tw_u32 single = from == TW_FLOAT16    ? tw_float32_of_float16((tw_u32)bits)
                    : from == TW_BFLOAT16 ? (tw_u32)bits << 16
                    : from == TW_FLOAT64  ? tw_float32_of_float64(bits)
                                          : (tw_u32)bits;
    return to == TW_FLOAT16    ? tw_float16_of_float32(single)
           : to == TW_BFLOAT16 ? tw_bfloat16_of_float32(single)
           : to == TW_FLOAT64  ? tw_float64_of_float32(single)
                               : single;
}

/* The checksum's hash, of an element's index in the global tensor and of its bits. */
TW_INLINE tw_u64 tw_hash_key(tw_u64 index) { return (index + 1) * 0x9e3779b97f4a7c15ULL; }

/* For a given key, different bits give different hashes. So one wrong element always changes the
 * sum. */
TW_INLINE tw_u64 tw_hash(tw_u64 key, tw_u64 bits) {
    tw_u64 mixed = (key ^ bits) * 0xbf58476d1ce4e5b9ULL;
    mixed = (mixed ^ mixed >> 32) * 0x94d049bb133111ebULL;
    return mixed ^ mixed >> 32;
}

#endif
