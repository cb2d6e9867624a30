/* Copies, packs or unpacks a range of a stream. It walks the range in two-dimensional blocks. A
 * block with dense rows and no cast is queued for runs.c, and any other is moved here. A row that
 * quantises is left to quantize.c. */
#include "host.h"

enum { QUEUED_RUNS = 512, CAST_BATCH = 512, TILE_COLUMNS = 32, TILE_ROWS = 128 };

typedef struct {
    char *at;
    tw_i64 step, row_step;
    int type, itemsize;
} side;

typedef struct {
    side from, to;
    int wire_type;
    tw_i64 columns, rows;
} block;

typedef struct {
    int count, bypass_cache;
    tw_run runs[QUEUED_RUNS];
} queue;

static void flush(queue *waiting) {
    tw_copy_runs(waiting->runs, waiting->count, waiting->bypass_cache);
    waiting->count = 0;
}

TW_INLINE void enqueue_rows(queue *waiting, const block *b) {
    tw_run run = {b->to.at, b->from.at, b->columns * b->to.itemsize};
    for (tw_i64 row = 0; row < b->rows; row++) {
        if (waiting->count == QUEUED_RUNS) flush(waiting);
        waiting->runs[waiting->count++] = run;
        run.to += b->to.row_step;
        run.from += b->from.row_step;
    }
}

TW_INLINE void move_each(char *to, tw_i64 to_step, const char *from, tw_i64 from_step,
                         tw_i64 count, int itemsize) {
#pragma GCC unroll 4
    for (; count > 0; count--, to += to_step, from += from_step) memcpy(to, from, itemsize);
}

void tw_move_elements(char *to, tw_i64 to_step, const char *from, tw_i64 from_step, tw_i64 count,
                      int itemsize) {
    switch (itemsize) {
    case 1: move_each(to, to_step, from, from_step, count, 1); break;
    case 2: move_each(to, to_step, from, from_step, count, 2); break;
    case 4: move_each(to, to_step, from, from_step, count, 4); break;
    default: move_each(to, to_step, from, from_step, count, 8);
    }
}

TW_INLINE int is_dense(const side *s) { return s->step == s->itemsize; }

TW_INLINE int casts(const block *b) {
    return b->from.type != b->wire_type || b->to.type != b->wire_type;
}

/* Gathers up to CAST_BATCH elements, casts them by way of the wire's type, and scatters them. */
static void cast_elements(const block *b, char *to, const char *from, tw_i64 count) {
    char first[CAST_BATCH * 8], second[CAST_BATCH * 8];
    int type = b->from.type;
    if (!is_dense(&b->from)) {
        tw_move_elements(first, b->from.itemsize, from, b->from.step, count, b->from.itemsize);
        from = first;
    }
    if (b->wire_type != type && b->wire_type != b->to.type) {
        tw_cast_run(second, b->wire_type, from, type, count);
        from = second;
        type = b->wire_type;
    }
    char *cast = is_dense(&b->to) ? to : from == first ? second : first;
    tw_cast_run(cast, b->to.type, from, type, count);
    if (cast != to) tw_move_elements(to, b->to.step, cast, b->to.itemsize, count, b->to.itemsize);
}

TW_INLINE int is_transposed(const side *s) {
    return __builtin_llabs(s->row_step) < __builtin_llabs(s->step);
}

/* Moves a strided or cast block. A transpose goes tile by tile, so that each cache line is
 * fetched only once. */
static void move_tiles(const block *b) {
    int tiled = b->rows > 1 && (is_transposed(&b->from) || is_transposed(&b->to));
    tw_i64 width = tiled ? TILE_COLUMNS : CAST_BATCH, height = tiled ? TILE_ROWS : 1;
    for (tw_i64 top = 0; top < b->rows; top += height)
        for (tw_i64 left = 0; left < b->columns; left += width)
            for (tw_i64 row = top; row < tw_min(top + height, b->rows); row++) {
                char *to = b->to.at + row * b->to.row_step + left * b->to.step;
                char *from = b->from.at + row * b->from.row_step + left * b->from.step;
                tw_i64 count = tw_min(width, b->columns - left);
                if (casts(b)) cast_elements(b, to, from, count);
                else tw_move_elements(to, b->to.step, from, b->from.step, count, b->to.itemsize);
            }
}

/* The largest block that starts at `position` and ends by `stop`. */
TW_INLINE block block_at(const tw_stream *stream, const tw_row *row, tw_i64 position, tw_i64 stop) {
    tw_place place = tw_locate(stream, row, position);
    const tw_dim *dims = row->dims;
    tw_i64 wanted = (stop - position) >> tw_log2_itemsize(row->wire_itemsize);
    block b = {
        {(char *)place.source, dims[0].source, dims[1].source, row->source_type,
         row->source_itemsize},
        {(char *)place.destination, dims[0].destination, dims[1].destination,
         row->destination_type, row->destination_itemsize},
        row->wire_type,
        tw_min(place.left, wanted),
        1,
    };
    if (b.columns == dims[0].extent)
        b.rows = b.columns * place.runs_left <= wanted ? place.runs_left : wanted / b.columns;
    return b;
}

TW_INLINE side packed_side(const char *at, const tw_row *row, tw_i64 columns) {
    int itemsize = row->wire_itemsize;
    return (side){(char *)at, itemsize, columns * itemsize, row->wire_type, itemsize};
}

TW_INLINE tw_i64 page_offset(const tw_stream *stream, const tw_i64 *pages, const tw_i64 *strides,
                             tw_i64 page) {
    tw_i64 offset = pages[page * stream->paged_dims] * strides[0];
    for (int dim = 1; dim < stream->paged_dims; dim++)
        offset += pages[page * stream->paged_dims + dim] * strides[dim];
    return offset;
}

/* `b` covers the whole page at `position`. The following pages have the same shape at other
 * addresses, so this queues them without locating each one. Returns how many it queued. */
TW_INLINE tw_i64 enqueue_next_pages(queue *waiting, block b, const tw_stream *stream,
                                    const tw_row *row, tw_i64 position, tw_i64 stop,
                                    int unpacking, int packing) {
    tw_i64 first = (position - tw_row_start(stream, row)) / row->size + 1;
    tw_i64 count = tw_min(stream->pages - first, (stop - position) / row->size - 1);
    for (tw_i64 page = first; page < first + count; page++) {
        if (unpacking) b.from.at += row->size;
        else b.from.at = (char *)row->source +
                         page_offset(stream, stream->source_pages, row->source_page, page);
        if (packing) b.to.at += row->size;
        else b.to.at = (char *)row->destination +
                       page_offset(stream, stream->destination_pages, row->destination_page, page);
        enqueue_rows(waiting, &b);
    }
    return count;
}

TW_INLINE int is_plain(const block *b) {
    return is_dense(&b->from) && is_dense(&b->to) && !casts(b);
}

TW_INLINE tw_i64 copy_whole(queue *waiting, const tw_stream *stream, tw_i64 start, tw_i64 stop,
                            const char *packed_from, char *packed_to) {
    tw_i64 written = 0;
    const tw_row *row = tw_find_row(stream, start);
    for (tw_i64 position = start; position < stop;) {
        if (position == tw_row_stop(stream, row)) {
            row++;
            __builtin_prefetch(row + 4);
            __builtin_prefetch(&row[4].dims[1]);
        }
        if (row->quantizes && !packed_from) {
            tw_i64 count = tw_min(stop, row->start + row->size) - position;
            char *to = packed_to ? packed_to + (position - start) : NULL;
            tw_quantize(row, position - row->start, position - row->start + count, to);
            position += count;
            written += count;
            continue;
        }
        block b = block_at(stream, row, position, stop);
        if (packed_from) b.from = packed_side(packed_from + (position - start), row, b.columns);
        if (packed_to) b.to = packed_side(packed_to + (position - start), row, b.columns);
        tw_i64 elements = b.rows * b.columns;
        if (is_plain(&b)) {
            enqueue_rows(waiting, &b);
            if (stream->paged_dims && elements * row->wire_itemsize == row->size)
                elements *= 1 + enqueue_next_pages(waiting, b, stream, row, position, stop,
                                                   packed_from != NULL, packed_to != NULL);
        } else {
            move_tiles(&b);
        }
        position += elements * row->wire_itemsize;
        written += elements * b.to.itemsize;
    }
    return written;
}

/* Like block_at, for a row with a seam. Either each row of the block is one whole line, or the
 * block lies within a single line. */
TW_INLINE block lines_at(const tw_stream *stream, const tw_row *row, tw_i64 at, tw_i64 stop,
                         tw_i64 line) {
    block b = block_at(stream, row, row->start + at, row->start + stop);
    tw_i64 columns = line / row->wire_itemsize;
    tw_i64 line_stop = tw_min(stop, at - at % line + line);
    if (at % line || b.columns < columns)
        return block_at(stream, row, row->start + at, row->start + line_stop);
    if (b.columns > columns) {
        b.rows = b.columns / columns;
        b.columns = columns;
        b.from.row_step = columns * b.from.step;
        b.to.row_step = columns * b.to.step;
    }
    return b;
}

/* Moves what lies on one side of the seam, of bytes [start, stop) of a row. Both positions count
 * from the row's start. */
static tw_i64 copy_part(queue *waiting, const tw_host_stream *stream, tw_i64 number, int part,
                        tw_i64 start, tw_i64 stop, const char *packed_from, char *packed_to) {
    const tw_row *row = stream->parts[part] + number;
    const tw_i64 *lines = stream->lines[number];
    tw_i64 line = lines[part], pitch = lines[0] + lines[1], left = part ? lines[0] : 0;
    tw_i64 own[] = {start, stop}, written = 0;
    for (int end = 0; end < 2; end++) {
        tw_i64 inside = own[end] % pitch - left;
        own[end] = own[end] / pitch * line + (inside < 0 ? 0 : tw_min(inside, line));
    }
    for (tw_i64 at = own[0]; at < own[1];) {
        block b = lines_at(&stream->whole, row, at, own[1], line);
        if (packed_from || packed_to) {
            tw_i64 offset = at / line * pitch + left + at % line - start;
            side *packed = packed_from ? &b.from : &b.to;
            *packed = packed_side((packed_from ? packed_from : packed_to) + offset, row, b.columns);
            if (packed->row_step == line) packed->row_step = pitch;
        }
        if (is_plain(&b)) enqueue_rows(waiting, &b);
        else move_tiles(&b);
        at += b.rows * b.columns * row->wire_itemsize;
        written += b.rows * b.columns * b.to.itemsize;
    }
    return written;
}

static tw_i64 copy_parts(queue *waiting, const tw_host_stream *stream, tw_i64 start, tw_i64 stop,
                         const char *packed_from, char *packed_to) {
    tw_i64 written = 0;
    const tw_row *row = tw_find_row(&stream->whole, start);
    for (tw_i64 position = start; position < stop; row++) {
        tw_i64 end = tw_min(stop, row->start + row->size), done = position - start;
        for (int part = 0; part < 2; part++)
            written += copy_part(waiting, stream, row - stream->whole.rows, part,
                                 position - row->start, end - row->start,
                                 packed_from ? packed_from + done : NULL,
                                 packed_to ? packed_to + done : NULL);
        position = end;
    }
    return written;
}

tw_i64 tw_copy(const tw_host_stream *stream, tw_i64 start, tw_i64 stop, const char *packed_from,
               char *packed_to, int bypass_cache) {
    queue waiting;
    waiting.count = 0;
    waiting.bypass_cache = bypass_cache;
    tw_i64 written =
        stream->lines ? copy_parts(&waiting, stream, start, stop, packed_from, packed_to)
                      : copy_whole(&waiting, &stream->whole, start, stop, packed_from, packed_to);
    flush(&waiting);
    return written;
}
