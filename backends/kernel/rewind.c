/* Undoes records of a trainer's history in a packed chunk. memory/record.c writes them. */
#include "coding.h"

enum { PAGE_WORDS = TW_PAGE / 2 };

/* Elements that are adjacent in the snapshot, and `step` bytes apart in the packed chunk. */
typedef struct {
    tw_i64 offset, size;
    char *packed;
    tw_i64 step;
    int itemsize;
} run;

typedef struct {
    const tw_u32 *ring;
    tw_i64 capacity, entries, directory; /* the last two are indices into the ring */
} record;

/* `at` is below twice the capacity. */
TW_INLINE tw_u32 word_at(const record *r, tw_i64 at) {
    return __atomic_load_n(r->ring + (at < r->capacity ? at : at - r->capacity), __ATOMIC_RELAXED);
}

TW_INLINE void restore(const run *where, tw_i64 at, tw_u32 value, int size) {
    tw_i64 element = at >> tw_log2_itemsize(where->itemsize);
    if (at >= 0 && at + size <= where->size)
        tw_store(where->packed + element * where->step + (at & (where->itemsize - 1)), value, size);
}

TW_INLINE void undo(const record *r, const run *where) {
    tw_i64 last_page = (where->offset + where->size - 1) / TW_PAGE;
    for (tw_i64 page = where->offset / TW_PAGE; page <= last_page; page++) {
        tw_i64 first = word_at(r, r->directory + page), stop = word_at(r, r->directory + page + 1);
        stop = tw_min(stop, tw_min(first + PAGE_WORDS, r->capacity));
        for (tw_i64 number = first; number < stop; number++) {
            tw_u32 entry = word_at(r, r->entries + number);
            tw_i64 at = page * TW_PAGE + 2 * (entry >> 16) - where->offset;
            if (at >= where->size) break;
            if (where->itemsize > 1) {
                restore(where, at, entry, 2);
            } else {
                restore(where, at, entry, 1);
                restore(where, at + 1, entry >> 8, 1);
            }
        }
    }
}

/* Undoes one record in `lines` runs, which are `pitch` bytes apart in the snapshot. */
static int undo_lines(const tw_history *history, const record *r, run where, tw_i64 lines,
                      tw_i64 pitch, tw_i64 packed_pitch) {
    for (; lines > 0; lines--, where.offset += pitch, where.packed += packed_pitch) {
        if (where.offset < 0 || (where.offset % 2 && where.itemsize > 1) ||
            where.offset + where.size > history->pages * TW_PAGE)
            return 0;
        undo(r, &where);
    }
    return 1;
}

static int undo_stream(const tw_history *history, const record *r, const tw_stream *stream,
                       tw_i64 start, tw_i64 stop, char *packed) {
    for (tw_i64 position = start; position < stop;) {
        const tw_row *row = tw_find_row(stream, position);
        if (row->source_type != row->wire_type) return 0;
        const tw_dim *dims = row->dims;
        int itemsize = row->wire_itemsize, ok = 1;
        tw_place place = tw_locate(stream, row, position);
        tw_i64 wanted = (stop - position) / itemsize, columns = tw_min(place.left, wanted);
        tw_i64 rows = columns == dims[0].extent ? tw_min(place.runs_left, wanted / columns) : 1;
        tw_i64 line = columns * itemsize;
        run where = {place.source - history->snapshot, line, packed + (position - start), itemsize,
                     itemsize};
        if (dims[0].source == itemsize) {
            ok = undo_lines(history, r, where, rows, dims[1].source, line);
        } else if (dims[1].source == itemsize) { /* transposed: each column is a run */
            where.size = rows * itemsize, where.step = line;
            ok = undo_lines(history, r, where, columns, dims[0].source, itemsize);
        } else {
            where.size = itemsize;
            for (tw_i64 n = 0; ok && n < rows; n++) {
                ok = undo_lines(history, r, where, columns, dims[0].source, itemsize);
                where.offset += dims[1].source, where.packed += line;
            }
        }
        if (!ok) return 0;
        position += rows * line;
    }
    return 1;
}

int tw_rewind(const tw_history *history, const tw_stream *stream, tw_i64 start, tw_i64 stop,
              char *packed) {
    int ok = history->pages < history->capacity;
    for (tw_i64 number = 0; ok && number < history->record_count; number++) {
        const tw_u64 *ends = history->extents[number];
        record r = {history->ring, history->capacity, ends[0] % history->capacity,
                    (ends[1] - history->pages - 1) % history->capacity};
        ok = undo_stream(history, &r, stream, start, stop, packed);
    }
    __atomic_thread_fence(__ATOMIC_SEQ_CST); /* the caller now checks that the records are intact */
    return ok;
}
