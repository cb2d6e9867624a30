/* Copies runs of adjacent bytes, for copy.c.
 *
 * A core's copy speed depends on how many cache lines it has requested from memory at once. The
 * hardware prefetcher cannot see into the next run or the next page, so a cursor prefetches
 * ahead of the copy. */
#include "host.h"

enum { LINE = 64, READ_AHEAD = 8192 };

typedef struct {
    const tw_run *run, *last;
    const char *at, *end;
} cursor;

TW_INLINE void enter(cursor *ahead, const tw_run *run) {
    ahead->run = run;
    ahead->at = (const char *)((tw_u64)run->from & -LINE);
    ahead->end = run->from + run->size;
}

TW_INLINE void fetch_line(cursor *ahead) {
    if (__builtin_expect(ahead->at >= ahead->end, 0)) {
        if (ahead->run == ahead->last) return;
        enter(ahead, ahead->run + 1);
    }
    __builtin_prefetch(ahead->at, 0, 2);
    ahead->at += LINE;
}

TW_INLINE cursor start_ahead(const tw_run *runs, int count) {
    cursor ahead = {.last = runs + count - 1};
    enter(&ahead, runs);
    for (int line = 0; line < READ_AHEAD / LINE; line++) fetch_line(&ahead);
    return ahead;
}

/* Advances the cursor once for each cache line that the run only partly covers, so that the
 * cursor keeps its lead. */
TW_INLINE void fetch_edges(cursor *ahead, const tw_run *run, tw_i64 whole_lines) {
    tw_i64 lines = (((tw_u64)run->from & (LINE - 1)) + run->size + LINE - 1) / LINE;
    for (; lines > whole_lines; lines--) fetch_line(ahead);
}

TW_INLINE void copy_cached(const tw_run *runs, int count) {
    cursor ahead = start_ahead(runs, count);
    for (const tw_run *run = runs; run < runs + count; run++) {
        char *to = run->to;
        const char *from = run->from;
        tw_i64 size = run->size;
        fetch_edges(&ahead, run, size / LINE);
        if (size < LINE) {
            memcpy(to, from, size);
            continue;
        }
        for (; size >= LINE; size -= LINE, to += LINE, from += LINE) {
            fetch_line(&ahead);
            memcpy(to, from, LINE);
        }
        if (size) memcpy(to + size - LINE, from + size - LINE, LINE);
    }
}

#ifdef TW_X86
TW_AVX2 static void copy_cached_vectors(const tw_run *runs, int count) { copy_cached(runs, count); }

TW_AVX2 TW_INLINE void stream_line(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from);
    __m256i high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
}

/* Writes whole cache lines straight to memory, which avoids reading their old contents first.
 * Where one run ends and the next begins within a line, it assembles that line in a buffer. */
TW_AVX2 static void copy_streaming(const tw_run *runs, int count) {
    cursor ahead = start_ahead(runs, count);
    char line[LINE];
    tw_i64 gathered = 0;
    for (const tw_run *run = runs; run < runs + count; run++) {
        char *to = run->to;
        const char *from = run->from;
        tw_i64 head = tw_min(-(tw_u64)to & (LINE - 1), run->size), size = run->size - head;
        fetch_edges(&ahead, run, size / LINE);
        if (head) memcpy(gathered ? line + gathered : to, from, head);
        if (gathered && (gathered += head) == LINE) {
            stream_line(to + head - LINE, line);
            gathered = 0;
        }
        for (to += head, from += head; size >= LINE; size -= LINE, to += LINE, from += LINE) {
            fetch_line(&ahead);
            stream_line(to, from);
        }
        if (size) memcpy(line, from, gathered = size);
        if (gathered && (run == ahead.last || run[1].to != to + size)) {
            memcpy(to + size - gathered, line, gathered);
            gathered = 0;
        }
    }
    _mm_sfence();
}
#endif

void tw_copy_runs(const tw_run *runs, int count, int bypass_cache) {
    if (!count) return;
#ifdef TW_X86
    if (tw_vectors) {
        (bypass_cache ? copy_streaming : copy_cached_vectors)(runs, count);
        return;
    }
#endif
    copy_cached(runs, count);
}
