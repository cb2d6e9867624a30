/* The extension `_record`, which notes what a write changes in a snapshot. It is part of the copy
 * that fills the snapshot, so the new values are read only once.
 *
 * A client loads it in place of the copy kernel, with which it shares the casts. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "coding.h"

enum { GROUP = 128 }; /* a group's 64 words are compared at once */

int tw_vectors;

/* Adjacent elements, which take `size` bytes at `offset` of a snapshot. `offset` is even. */
typedef struct {
    tw_i64 from, from_type, to_type; /* the new values; a cast must be from float32 to 16 bits */
    tw_i64 before;                   /* the bytes of the version before; it may be `to` */
    tw_i64 to;                       /* where to store the new bytes, or 0 */
    tw_i64 offset, size;
} tw_span;

TW_INLINE tw_u32 entry_of(tw_i64 first_word, const char *before, int word) {
    return (tw_u32)(first_word + word) << 16 | (tw_u32)tw_load(before + 2 * word, 2);
}

static tw_u32 *compare_words(tw_u32 *entry, const char *now, const char *before, tw_i64 size,
                             tw_i64 first_word) {
    int word = 0;
    for (; word < size / 2; word++)
        if (tw_load(now + 2 * word, 2) != tw_load(before + 2 * word, 2))
            *entry++ = entry_of(first_word, before, word);
    /* The other half of an odd last byte's word is padding, which no stream reads. */
    if (size % 2 && now[size - 1] != before[size - 1])
        *entry++ = (tw_u32)(first_word + word) << 16 | (unsigned char)before[size - 1];
    return entry;
}

#ifdef TW_X86
TW_AVX2 TW_INLINE tw_u64 equal_words(const char *now, const char *before) {
    const __m256i *a = (const __m256i *)now, *b = (const __m256i *)before;
    __m256i low = _mm256_cmpeq_epi16(_mm256_loadu_si256(a), _mm256_loadu_si256(b));
    __m256i high = _mm256_cmpeq_epi16(_mm256_loadu_si256(a + 1), _mm256_loadu_si256(b + 1));
    return (tw_u32)_mm256_movemask_epi8(
        _mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xd8));
}

TW_AVX2 static tw_u32 *compare_vectors(tw_u32 *entry, const char *now, const char *before,
                                       tw_i64 size, tw_i64 word) {
    for (; size >= GROUP; size -= GROUP, now += GROUP, before += GROUP, word += GROUP / 2) {
        for (int line = 0; line < GROUP; line += 64) {
            __builtin_prefetch(now + TW_PAGE + line, 0, 2);
            __builtin_prefetch(before + TW_PAGE + line, 0, 2);
        }
        tw_u64 changed = ~(equal_words(now, before) | equal_words(now + 64, before + 64) << 32);
        tw_u32 *next = entry + __builtin_popcountll(changed);
        /* A branch on whether anything changed would be guessed wrong half the time. So two
         * entries are always written, and those that are not needed are overwritten later. */
        for (int always = 0; always < 2; always++, changed &= changed - 1)
            *entry++ = entry_of(word, before, __builtin_ctzll(changed | 1ULL << 63));
        for (; changed; changed &= changed - 1)
            *entry++ = entry_of(word, before, __builtin_ctzll(changed));
        entry = next;
    }
    return compare_words(entry, now, before, size, word);
}

/* The snapshot will not be read soon, so this writes past the cache. `to` is aligned. */
TW_AVX2 static void store_vectors(char *to, const char *now, tw_i64 size) {
    for (; size >= 32; size -= 32, to += 32, now += 32)
        _mm256_stream_si256((__m256i *)to, _mm256_loadu_si256((const __m256i *)now));
    memcpy(to, now, size);
}
#endif

static tw_u32 *compare(tw_u32 *entry, const char *now, const char *before, tw_i64 size,
                       tw_i64 first_word) {
#ifdef TW_X86
    if (tw_vectors) return compare_vectors(entry, now, before, size, first_word);
#endif
    return compare_words(entry, now, before, size, first_word);
}

static void store(char *to, const char *now, tw_i64 size, int is_cached) {
#ifdef TW_X86
    if (tw_vectors && !is_cached && (tw_u64)to % 32 == 0) {
        store_vectors(to, now, size);
        return;
    }
#endif
    memcpy(to, now, size);
}

/* Stores the spans, writes an entry for each word that they change, and adds to each page's count.
 * `entries` needs room for two more than there are words. Returns how many it wrote. */
static tw_i64 record(const tw_span *spans, tw_i64 count, tw_u32 *entries, tw_u32 *page_counts) {
    char cast[TW_PAGE];
    tw_u32 *entry = entries;
    for (const tw_span *span = spans; span < spans + count; span++)
        for (tw_i64 done = 0, size; done < span->size; done += size) {
            tw_i64 page = (span->offset + done) / TW_PAGE, within = (span->offset + done) % TW_PAGE;
            const char *now = (const char *)span->from + done;
            size = tw_min(span->size - done, TW_PAGE - within);
            if (span->from_type != span->to_type) {
                tw_cast_run(cast, span->to_type, now + done, span->from_type, size / 2);
                now = cast;
            }
            tw_u32 *first = entry;
            entry = compare(entry, now, (const char *)span->before + done, size, within / 2);
            page_counts[page] += entry - first;
            if (span->to) store((char *)span->to + done, now, size, span->to == span->before);
        }
#ifdef TW_X86
    _mm_sfence();
#endif
    return entry - entries;
}

static PyObject *record_changes(PyObject *module, PyObject *arguments) {
    tw_i64 spans, count, entries, page_counts, written;
    if (!PyArg_ParseTuple(arguments, "LLLL", &spans, &count, &entries, &page_counts)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    written = record((tw_span *)spans, count, (tw_u32 *)entries, (tw_u32 *)page_counts);
    Py_END_ALLOW_THREADS
    return PyLong_FromLongLong(written);
}

static PyObject *use_vectors(PyObject *module, PyObject *wanted) {
    tw_vectors = wanted == Py_True && tw_has_vectors();
    return PyBool_FromLong(tw_vectors);
}

static PyMethodDef methods[] = {
    {"record_changes", record_changes, METH_VARARGS, NULL},
    {"use_vectors", use_vectors, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_record", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__record(void) {
    tw_vectors = tw_has_vectors();
    return PyModule_Create(&definition);
}
