/* The GPU's kernels, which copy, measure the scales of quantised blocks, and checksum.
 *
 * Each warp takes one tile of the stream, and `lane` here is a thread's number in its warp. No
 * thread waits for another, and this file is also valid C. So the tests can run it on the host,
 * one thread at a time, with their own TW_GLOBAL and TW_KERNEL. kernels.py must match the launch
 * structs and TW_TILE. */
#include "formats.h"

enum { TW_WARP = 32, TW_TILE = 8192, TW_LOADS_AT_ONCE = 4 };

#ifdef __CUDACC__
#define TW_KERNEL extern "C" __global__ __launch_bounds__(128, 4)
#define TW_GLOBAL(type, address) ((type *)__cvta_global_to_generic(address))
#define TW_CALLED static __device__ __noinline__
#else
#define TW_CALLED static
#endif

typedef struct __attribute__((aligned(16))) {
    tw_u64 low, high;
} tw_bits;

/* Moves bytes [start, stop) of a stream. They are unpacked from `packed_from` or packed to
 * `packed_to`, and copied directly if both are 0. */
typedef struct {
    tw_stream stream;
    tw_i64 start, stop, packed_from, packed_to;
} tw_copy_launch;

/* Here a row's destination side is not an address, but the index in the global tensor. `sums` is
 * the address of one 64-bit sum for each row. */
typedef struct {
    tw_stream stream;
    tw_i64 start, stop, sums;
} tw_checksum_launch;

/* What one thread moves at a time: `count` adjacent elements. */
typedef struct {
    int count, from_type, wire_type, to_type, from_itemsize, to_itemsize;
    int bytewise; /* set if even single elements are misaligned */
} tw_unit;

TW_INLINE tw_i64 tw_least(tw_i64 a, tw_i64 b) { return a < b ? a : b; }

TW_INLINE tw_bits tw_read(tw_i64 address, int size, int bytewise) {
    tw_bits bits = {0, 0};
    if (bytewise) {
        TW_ROLLED for (int n = 0; n < size; n++)
            bits.low |= (tw_u64)*TW_GLOBAL(unsigned char, address + n) << 8 * n;
    } else if (size == 16) bits = *TW_GLOBAL(tw_bits, address);
    else if (size == 8) bits.low = *TW_GLOBAL(tw_u64, address);
    else if (size == 4) bits.low = *TW_GLOBAL(tw_u32, address);
    else if (size == 2) bits.low = *TW_GLOBAL(unsigned short, address);
    else bits.low = *TW_GLOBAL(unsigned char, address);
    return bits;
}

TW_INLINE void tw_write(tw_i64 address, int size, int bytewise, tw_bits bits) {
    if (bytewise) {
        TW_ROLLED for (int n = 0; n < size; n++)
            *TW_GLOBAL(unsigned char, address + n) = (unsigned char)(bits.low >> 8 * n);
    } else if (size == 16) *TW_GLOBAL(tw_bits, address) = bits;
    else if (size == 8) *TW_GLOBAL(tw_u64, address) = bits.low;
    else if (size == 4) *TW_GLOBAL(tw_u32, address) = (tw_u32)bits.low;
    else if (size == 2) *TW_GLOBAL(unsigned short, address) = (unsigned short)bits.low;
    else *TW_GLOBAL(unsigned char, address) = (unsigned char)bits.low;
}

TW_INLINE tw_bits tw_convert(tw_bits from, tw_unit unit) {
    if (unit.from_type == unit.wire_type && unit.wire_type == unit.to_type) return from;
    tw_bits to = {0, 0};
    for (int n = 0; n < unit.count; n++) {
        int in = 8 * n * unit.from_itemsize, out = 8 * n * unit.to_itemsize;
        tw_u64 bits = (in < 64 ? from.low : from.high) >> (in & 63);
        bits &= ~0ULL >> (64 - 8 * unit.from_itemsize);
        bits = tw_cast(tw_cast(bits, unit.from_type, unit.wire_type), unit.wire_type, unit.to_type);
        if (out < 64) to.low |= bits << out;
        else to.high |= bits << (out & 63);
    }
    return to;
}

/* Converts between types that are known only at run time. It must not be inlined, because NVRTC
 * 12.8, 12.9 and 13.0 then hang. */
TW_CALLED tw_bits tw_convert_any(tw_bits from, tw_unit unit) { return tw_convert(from, unit); }

/* A thread's position in a row, which advances in equal steps. Division is slow, so the cursor
 * locates itself afresh only when it leaves the two innermost dimensions. */
typedef struct {
    tw_place place;
    tw_dim inner, outer;
    tw_i64 position, step; /* in the stream's bytes */
    int runs, rest;        /* a step, as whole runs of `inner` and the elements left over */
} tw_cursor;

TW_INLINE tw_cursor tw_begin(const tw_stream *stream, const tw_row *row, tw_i64 position,
                             int elements) {
    tw_i64 runs = elements, rest = tw_divide(&runs, row->dims[0].extent);
    tw_cursor cursor = {tw_locate(stream, row, position), row->dims[0], row->dims[1], position,
                        elements * row->wire_itemsize, (int)runs, (int)rest};
    return cursor;
}

TW_INLINE void tw_advance(tw_cursor *cursor, const tw_stream *stream, const tw_row *row,
                          tw_i64 stop) {
    cursor->position += cursor->step;
    if (cursor->position >= stop) return;
    int wraps = cursor->place.left <= cursor->rest, down = cursor->runs + wraps;
    if (down >= cursor->place.runs_left) {
        cursor->place = tw_locate(stream, row, cursor->position);
        return;
    }
    tw_i64 across = wraps ? cursor->rest - cursor->inner.extent : cursor->rest;
    cursor->place.left -= across;
    cursor->place.runs_left -= down;
    cursor->place.source += across * cursor->inner.source + down * cursor->outer.source;
    cursor->place.destination +=
        across * cursor->inner.destination + down * cursor->outer.destination;
}

/* The warp moves bytes [start, stop) of a row, in units of `elements` elements. Each thread
 * issues `loads` loads before it stores, so that their latencies overlap. */
TW_INLINE void tw_move(const tw_copy_launch *launch, const tw_row *row, tw_i64 start, tw_i64 stop,
                       int lane, int elements, tw_unit unit, int loads) {
    start += lane * elements * row->wire_itemsize;
    if (start >= stop) return;
    tw_cursor cursor = tw_begin(&launch->stream, row, start, TW_WARP * elements);
    while (cursor.position < stop) {
        tw_bits bits[TW_LOADS_AT_ONCE];
        tw_i64 to[TW_LOADS_AT_ONCE] = {0};
#pragma unroll
        for (int n = 0; n < loads; n++) {
            if (cursor.position >= stop) break;
            tw_i64 packed = cursor.position - launch->start;
            tw_i64 from = launch->packed_from ? launch->packed_from + packed : cursor.place.source;
            to[n] = launch->packed_to ? launch->packed_to + packed : cursor.place.destination;
            bits[n] = tw_read(from, unit.count * unit.from_itemsize, unit.bytewise);
            tw_advance(&cursor, &launch->stream, row, stop);
        }
#pragma unroll
        for (int n = 0; n < loads; n++)
            if (to[n])
                tw_write(to[n], unit.count * unit.to_itemsize, unit.bytewise,
                         loads > 1 ? tw_convert(bits[n], unit) : tw_convert_any(bits[n], unit));
    }
}

/* Returns how many elements one side of a row can access with one aligned instruction. That is a
 * power of two, or 0 if single elements are misaligned. `packed` is where the row would start in
 * the packed buffer. */
TW_INLINE int tw_widest(const tw_stream *stream, const tw_row *row, int writing, int is_packed,
                        tw_i64 packed, int itemsize) {
    tw_i64 mixed = packed | 16;
    if (!is_packed) {
        tw_i64 inner = writing ? row->dims[0].destination : row->dims[0].source;
        mixed = 16 | (writing ? row->destination : row->source);
        mixed |= inner == itemsize ? 0 : inner | itemsize;
        TW_ROLLED for (int dim = 1; dim < row->ndim; dim++)
            mixed |= writing ? row->dims[dim].destination : row->dims[dim].source;
        TW_ROLLED for (int dim = 0; dim < stream->paged_dims; dim++)
            mixed |= writing ? row->destination_page[dim] : row->source_page[dim];
    }
    return (int)(mixed & -mixed) >> tw_log2_itemsize(itemsize);
}

TW_INLINE tw_unit tw_unit_of(const tw_copy_launch *launch, const tw_row *row) {
    const tw_stream *stream = &launch->stream;
    int unpacks = launch->packed_from != 0, packs = launch->packed_to != 0;
    tw_unit unit = {1,
                    unpacks ? row->wire_type : row->source_type,
                    row->wire_type,
                    packs ? row->wire_type : row->destination_type,
                    unpacks ? row->wire_itemsize : row->source_itemsize,
                    packs ? row->wire_itemsize : row->destination_itemsize,
                    0};
    tw_i64 packed =
        launch->packed_from + launch->packed_to + tw_row_start(stream, row) - launch->start;
    tw_i64 count = tw_least(tw_widest(stream, row, 0, unpacks, packed, unit.from_itemsize),
                            tw_widest(stream, row, 1, packs, packed, unit.to_itemsize));
    /* A unit must not cross the end of the innermost dimension. */
    tw_i64 run = row->dims[0].extent;
    if (row->ndim > 1 || stream->pages > 1) count = tw_least(count, run & -run);
    unit.bytewise = count == 0;
    unit.count = count ? (int)count : 1;
    return unit;
}

/* Moves a range of one row: whole units in the middle, and single elements at unaligned ends. A
 * plain copy and a cast from float32 to bfloat16 are written out with constants, so that their
 * loops have no branch on a type. */
TW_INLINE void tw_copy_part(const tw_copy_launch *launch, const tw_row *row, tw_i64 start,
                            tw_i64 stop, int lane) {
    tw_unit unit = tw_unit_of(launch, row);
    tw_i64 origin = tw_row_start(&launch->stream, row), width = unit.count * row->wire_itemsize;
    tw_i64 first = tw_least(stop, origin + ((start - origin + width - 1) & -width));
    tw_i64 last = first + ((stop - first) & -width);
    int casts = unit.from_type != unit.wire_type || unit.wire_type != unit.to_type;
    int middle_is_done = 1;
    if (!casts && width == 16) {
        tw_unit bytes = {16, 0, 0, 0, 1, 1, 0};
        tw_move(launch, row, first, last, lane, unit.count, bytes, TW_LOADS_AT_ONCE);
    } else if (unit.from_type == TW_FLOAT32 && unit.wire_type == TW_BFLOAT16 &&
               unit.to_type == TW_BFLOAT16 && unit.count == 4) {
        tw_unit narrowing = {4, TW_FLOAT32, TW_BFLOAT16, TW_BFLOAT16, 4, 2, 0};
        tw_move(launch, row, first, last, lane, 4, narrowing, TW_LOADS_AT_ONCE);
    } else middle_is_done = 0;
    TW_ROLLED for (int part = middle_is_done; part < 3; part++) {
        if (part) unit.count = 1;
        tw_move(launch, row, part == 0 ? first : part == 1 ? start : last,
                part == 0 ? last : part == 1 ? first : stop, lane, unit.count, unit, 1);
    }
}

/* The unit of a row that quantises, which must not cross the edge of a block. */
TW_INLINE tw_unit tw_unit_of_codes(const tw_copy_launch *launch, const tw_row *row) {
    tw_unit unit = tw_unit_of(launch, row);
    tw_i64 left = row->blocks.left | 16;
    unit.count = (int)tw_least(unit.count, left & -left);
    return unit;
}

TW_INLINE tw_i64 tw_scale_at(const tw_row *row, const tw_cursor *cursor) {
    return tw_scale_address(&row->blocks, cursor->outer.extent - cursor->place.runs_left,
                            cursor->inner.extent - cursor->place.left);
}

TW_INLINE tw_u32 tw_load_scale(const tw_row *row, tw_i64 address) {
    tw_u32 stored = (tw_u32)tw_read(address, (int)row->blocks.itemsize, 0).low;
    return stored << tw_scale_shift(&row->blocks);
}

TW_INLINE tw_u32 tw_nth_value(tw_bits from, int n, int type, int itemsize) {
    int at = 8 * n * itemsize;
    return tw_value_of((at < 64 ? from.low : from.high) >> (at & 63) & ~0ULL >> (64 - 8 * itemsize),
                       type);
}

TW_INLINE tw_u64 tw_each_code(tw_bits from, int count, int type, int itemsize, int format,
                              tw_u32 scale) {
    if (tw_is_spoiled(scale))
        return tw_spoiled_code(format) * (0x0101010101010101ULL >> (64 - 8 * count));
    float factor = tw_factor(format, scale);
    tw_u64 codes = 0;
    for (int n = 0; n < count; n++)
        codes |= (tw_u64)tw_code(format, tw_nth_value(from, n, type, itemsize), factor) << 8 * n;
    return codes;
}

/* The codes of up to eight elements of one block. The usual case is written out with constants. */
TW_CALLED tw_u64 tw_codes(tw_bits from, int count, int type, int itemsize, int format,
                          tw_u32 scale) {
    if (type == TW_BFLOAT16 && count == 8)
        return tw_each_code(from, 8, TW_BFLOAT16, 2, format, scale);
    return tw_each_code(from, count, type, itemsize, format, scale);
}

TW_INLINE tw_u32 tw_each_magnitude(tw_bits from, int count, int type, int itemsize) {
    tw_u32 largest = 0;
    for (int n = 0; n < count; n++) {
        tw_u32 magnitude = tw_nth_value(from, n, type, itemsize) & TW_MAGNITUDE;
        if (magnitude > largest) largest = magnitude;
    }
    return largest;
}

TW_CALLED tw_u32 tw_largest(tw_bits from, int count, int type, int itemsize) {
    if (type == TW_BFLOAT16 && count == 8) return tw_each_magnitude(from, 8, TW_BFLOAT16, 2);
    return tw_each_magnitude(from, count, type, itemsize);
}

/* Raises a scale to that of `magnitude`. A byte has no atomic operation, so its word is swapped. */
TW_INLINE void tw_raise_scale(const tw_row *row, tw_i64 address, tw_u32 magnitude) {
    tw_u32 scale = tw_scale_of((int)row->blocks.format, magnitude) >> tw_scale_shift(&row->blocks);
    tw_u32 *word = TW_GLOBAL(tw_u32, address & ~3LL), seen = *word;
    if (row->blocks.itemsize == 4) {
        if (seen < scale) atomicMax(word, scale);
        return;
    }
    for (int at = 8 * (int)(address & 3); (seen >> at & 0xff) < scale;)
        seen = atomicCAS(word, seen, (seen & ~(0xffu << at)) | scale << at);
}

/* The warp makes the codes of bytes [start, stop) of a row, or raises their scales if it
 * `measures`. A thread keeps the largest magnitude to itself for as long as it stays in a block. */
TW_INLINE void tw_quantize_units(const tw_copy_launch *launch, const tw_row *row, tw_i64 start,
                                 tw_i64 stop, int lane, tw_unit unit, int measures) {
    start += lane * unit.count;
    if (start >= stop) return;
    tw_cursor cursor = tw_begin(&launch->stream, row, start, TW_WARP * unit.count);
    for (tw_u32 largest = 0; cursor.position < stop;) {
        tw_bits bits = tw_read(cursor.place.source, unit.count * unit.from_itemsize, unit.bytewise);
        tw_i64 scale = tw_scale_at(row, &cursor), to = cursor.place.destination;
        if (launch->packed_to) to = launch->packed_to + cursor.position - launch->start;
        tw_advance(&cursor, &launch->stream, row, stop);
        if (!measures) {
            bits.low = tw_codes(bits, unit.count, unit.from_type, unit.from_itemsize,
                                (int)row->blocks.format, tw_load_scale(row, scale));
            tw_write(to, unit.count, 0, bits);
            continue;
        }
        tw_u32 found = tw_largest(bits, unit.count, unit.from_type, unit.from_itemsize);
        if (found > largest) largest = found;
        if (cursor.position >= stop || tw_scale_at(row, &cursor) != scale) {
            tw_raise_scale(row, scale, largest);
            largest = 0;
        }
    }
}

/* Like tw_copy_part, for a row that quantises. */
TW_INLINE void tw_quantize_part(const tw_copy_launch *launch, const tw_row *row, tw_i64 start,
                                tw_i64 stop, int lane, int measures) {
    tw_unit unit = tw_unit_of_codes(launch, row);
    tw_i64 first = tw_least(stop, start + ((row->start - start) & (unit.count - 1)));
    tw_i64 last = first + ((stop - first) & -unit.count);
    TW_ROLLED for (int part = 0; part < 3; part++) {
        if (part) unit.count = 1;
        tw_quantize_units(launch, row, part == 0 ? first : part == 1 ? start : last,
                          part == 0 ? last : part == 1 ? first : stop, lane, unit, measures);
    }
}

TW_INLINE tw_i64 tw_tile_start(tw_i64 start) {
    return start + ((tw_i64)blockIdx.x * blockDim.x + threadIdx.x) / TW_WARP * TW_TILE;
}

TW_KERNEL void tw_copy_kernel(const tw_copy_launch launch) {
    tw_i64 at = tw_tile_start(launch.start), stop = tw_least(at + TW_TILE, launch.stop);
    if (at >= stop) return;
    for (const tw_row *row = tw_find_row(&launch.stream, at); at < stop; row++) {
        tw_i64 end = tw_least(stop, tw_row_stop(&launch.stream, row));
        if (row->quantizes) tw_quantize_part(&launch, row, at, end, threadIdx.x % TW_WARP, 0);
        else tw_copy_part(&launch, row, at, end, threadIdx.x % TW_WARP);
        at = end;
    }
}

/* Every row quantises, and its scales must be zero at first. Nothing else is written. */
TW_KERNEL void tw_measure_kernel(const tw_copy_launch launch) {
    tw_i64 at = tw_tile_start(launch.start), stop = tw_least(at + TW_TILE, launch.stop);
    if (at >= stop) return;
    for (const tw_row *row = tw_find_row(&launch.stream, at); at < stop; row++) {
        tw_i64 end = tw_least(stop, tw_row_stop(&launch.stream, row));
        tw_quantize_part(&launch, row, at, end, threadIdx.x % TW_WARP, 1);
        at = end;
    }
}

TW_INLINE tw_u64 tw_sum_part(const tw_stream *stream, const tw_row *row, tw_i64 start,
                             tw_i64 stop) {
    int bytewise = !tw_widest(stream, row, 0, 0, 0, row->source_itemsize);
    tw_u64 sum = 0;
    for (tw_cursor cursor = tw_begin(stream, row, start, TW_WARP); cursor.position < stop;
         tw_advance(&cursor, stream, row, stop)) {
        tw_bits bits = tw_read(cursor.place.source, row->source_itemsize, bytewise);
        sum += tw_hash(tw_hash_key(cursor.place.destination),
                       row->quantizes ? tw_codes(bits, 1, row->source_type, row->source_itemsize,
                                                 (int)row->blocks.format,
                                                 tw_load_scale(row, tw_scale_at(row, &cursor)))
                                      : tw_cast(bits.low, row->source_type, row->wire_type));
    }
    return sum;
}

TW_KERNEL void tw_checksum_kernel(const tw_checksum_launch launch) {
    tw_i64 at = tw_tile_start(launch.start), stop = tw_least(at + TW_TILE, launch.stop);
    if (at >= stop) return;
    for (const tw_row *row = tw_find_row(&launch.stream, at); at < stop; row++) {
        tw_i64 end = tw_least(stop, tw_row_stop(&launch.stream, row));
        tw_i64 own = at + threadIdx.x % TW_WARP * row->wire_itemsize;
        if (own < end)
            atomicAdd(TW_GLOBAL(tw_u64, launch.sums + 8 * (row - launch.stream.rows)),
                      tw_sum_part(&launch.stream, row, own, end));
        at = end;
    }
}
