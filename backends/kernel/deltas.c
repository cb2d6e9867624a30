/* Encodes the difference between two versions of a chunk, and applies it.
 *
 * A small weight is far more likely to change than a large one, and changes by more. Both ends know
 * the old values, so they sort the elements into classes by magnitude, at no cost on the wire. A
 * delta has the lowest magnitude of each class but the first, a byte each, and then for each class:
 *
 *   the number of changes, how their sizes are coded, and roughly their mean gap
 *   for each change: how many elements of the class it skips, as an adaptive Rice code; the sign of
 *     the difference between the two bit patterns; and its size, as an exponential Golomb code,
 *     unless all the class's sizes are 1
 *
 * These codes need no table, which in a general compressor would outweigh a chunk's few changes. */
#include <endian.h>

#include "coding.h"

enum {
    MAGNITUDES = 256,
    ORDER_BITS = 7,
    MEAN_BITS = 6,
    ALL_ONES = 64,    /* the order that stands for sizes that are all 1 */
    LONGEST_RUN = 16, /* a Rice code of this many zeros is followed by the plain gap */
    GAP_BITS = 40,
    QUEUED_CHANGES = 128,
    MEMORY = 5,        /* the mean gap follows about the last 2**MEMORY gaps */
    MOST_PER_STEP = 64 /* more bytes than one change, or one class's header, can touch */
};

TW_INLINE int bit_length(tw_u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }

TW_INLINE tw_u64 low_bits(tw_u64 value, int count) { return value & ((1ULL << count) - 1); }

/* Bits are stored lowest first. */
typedef struct {
    char *at;
    tw_u64 pending;
    int count;
} writer;

TW_INLINE void put(writer *out, tw_u64 value, int count) { /* at most 56 bits */
    out->pending |= value << out->count;
    out->count += count;
    tw_u64 stored = htole64(out->pending);
    memcpy(out->at, &stored, 8);
    out->at += out->count >> 3;
    out->pending >>= out->count & 56;
    out->count &= 7;
}

typedef struct {
    const char *bytes;
    tw_i64 length, bit;
} reader;

/* At least the next 56 bits. Past the end they are zeros. */
TW_INLINE tw_u64 peek(const reader *in) {
    tw_i64 byte = in->bit >> 3;
    tw_u64 stored = 0;
    if (__builtin_expect(byte + 8 <= in->length, 1)) memcpy(&stored, in->bytes + byte, 8);
    else if (byte < in->length) memcpy(&stored, in->bytes + byte, in->length - byte);
    return le64toh(stored) >> (in->bit & 7);
}

TW_INLINE tw_u64 take(reader *in, int count) { /* at most 56 bits */
    tw_u64 value = low_bits(peek(in), count);
    in->bit += count;
    return value;
}

/* Counts zeros, up to `most`, and takes the one that follows fewer. */
TW_INLINE int take_zeros(reader *in, int most) {
    int zeros = __builtin_ctzll(peek(in) | 1ULL << most);
    in->bit += zeros + (zeros < most);
    return zeros;
}

/* `value` is below 2**63, and `order` below 64. */
TW_INLINE void put_golomb(writer *out, tw_u64 value, int order) {
    int zeros = bit_length(value >> order), rest = order + (zeros ? zeros - 1 : 0);
    if (zeros >= 32) put(out, 0, 32);
    put(out, 1ULL << zeros % 32, zeros % 32 + 1);
    if (rest >= 32) put(out, low_bits(value, 32), 32), value >>= 32;
    put(out, low_bits(value, rest % 32), rest % 32);
}

TW_INLINE tw_u64 take_golomb(reader *in, int order) {
    int zeros = take_zeros(in, 32);
    if (zeros == 32) zeros += take_zeros(in, 32);
    int rest = (order + (zeros ? zeros - 1 : 0)) % 64;
    tw_u64 value = rest >= 32 ? take(in, 32) : 0;
    value |= take(in, rest % 32) << (rest & 32);
    return value | (tw_u64)(zeros > 0) << rest;
}

/* `recent` is the mean gap times 2**MEMORY. */
TW_INLINE int rice_order(tw_u64 recent) {
    return (int)tw_min(bit_length(recent >> (MEMORY + 1)), GAP_BITS);
}

TW_INLINE void put_gap(writer *out, tw_u64 gap, tw_u64 *recent) {
    int order = rice_order(*recent);
    tw_u64 zeros = gap >> order;
    if (zeros < LONGEST_RUN) put(out, (low_bits(gap, order) << 1 | 1) << zeros, zeros + 1 + order);
    else put(out, gap << LONGEST_RUN, LONGEST_RUN + GAP_BITS);
    *recent += gap - (*recent >> MEMORY);
}

TW_INLINE tw_u64 take_gap(reader *in, tw_u64 *recent) {
    int order = rice_order(*recent);
    tw_u64 zeros = take_zeros(in, LONGEST_RUN);
    tw_u64 gap = zeros < LONGEST_RUN ? zeros << order | take(in, order) : take(in, GAP_BITS);
    *recent += gap - (*recent >> MEMORY);
    return gap;
}

/* The eight bits below the sign, which for bfloat16 and float32 are the exponent. */
TW_INLINE int magnitude(int width, const char *element) {
    tw_u64 bits = tw_load(element, width);
    return width == 1 ? bits & 0x7f : bits >> (8 * width - 9) & 0xff;
}

/* The difference between two bit patterns, as a sign and its size less one. */
TW_INLINE tw_u64 size_of_change(int width, const char *old, const char *new, int *is_negative) {
    int unused = 64 - 8 * width;
    tw_i64 difference = (tw_i64)((tw_load(new, width) - tw_load(old, width)) << unused) >> unused;
    *is_negative = difference < 0;
    return difference < 0 ? ~difference : difference - 1;
}

/* Bitmaps have a word for each 64 elements. The last word's spare bits are zeros. */
typedef struct {
    tw_i64 words, pitch;
    tw_u64 *changed, *classes; /* the second is [class][word] */
    unsigned char lowest[TW_CLASSES];
} bitmaps;

TW_INLINE bitmaps bitmaps_in(tw_u64 *scratch, tw_i64 count) {
    tw_i64 pitch = tw_bitmap_pitch(count);
    return (bitmaps){(count + 63) / 64, pitch, scratch, scratch + pitch, {0}};
}

#ifdef TW_X86
TW_AVX2 TW_INLINE tw_u64 at_least(const unsigned char *bytes, int least) {
    tw_u64 bits = 0;
    for (int half = 0; half < 2; half++) {
        __m256i some = _mm256_loadu_si256((const __m256i *)bytes + half);
        __m256i raised = _mm256_max_epu8(some, _mm256_set1_epi8((char)least));
        bits |= (tw_u64)(tw_u32)_mm256_movemask_epi8(_mm256_cmpeq_epi8(raised, some)) << 32 * half;
    }
    return bits;
}
#endif

TW_INLINE tw_u64 at_least_plain(const unsigned char *bytes, int least) {
    tw_u64 bits = 0;
    for (int n = 0; n < 64; n++) bits |= (tw_u64)(bytes[n] >= least) << n;
    return bits;
}

/* Gives a bit for each of 64 bytes. The vector and the plain build each pass their own. */
typedef tw_u64 (*comparison)(const unsigned char *bytes, int least);

TW_INLINE void find_changed(int width, bitmaps *maps, const char *old, const char *new,
                            tw_i64 count, comparison compare) {
    for (tw_i64 word = 0; word < maps->words; word++, old += 64 * width, new += 64 * width) {
        unsigned char differs[64] = {0};
#define DIFFERS(n) (tw_load(old + n * width, width) != tw_load(new + n * width, width))
        if (64 * word + 64 <= count) for (int n = 0; n < 64; n++) differs[n] = DIFFERS(n);
        else for (int n = 0; n < count % 64; n++) differs[n] = DIFFERS(n);
        maps->changed[word] = compare(differs, 1);
    }
}

TW_INLINE void classify(int width, bitmaps *maps, const char *old, tw_i64 count,
                        comparison compare) {
    const bitmaps m = *maps;
    for (tw_i64 word = 0; word < m.words; word++, old += 64 * width) {
        unsigned char magnitudes[64] = {0};
        tw_u64 left = ~0ULL;
        if (64 * word + 64 <= count) {
            for (int n = 0; n < 64; n++) magnitudes[n] = magnitude(width, old + n * width);
        } else {
            for (int n = 0; n < count % 64; n++) magnitudes[n] = magnitude(width, old + n * width);
            left = low_bits(left, count % 64);
        }
        for (int class = 0; class < TW_CLASSES; class++) {
            tw_u64 larger = class + 1 < TW_CLASSES ? compare(magnitudes, m.lowest[class + 1]) : 0;
            m.classes[class * m.pitch + word] = left & ~larger;
            left &= larger;
        }
    }
}

/* The bit length of a class's mean gap. */
TW_INLINE int mean_bits(const tw_u64 *members, tw_i64 words, tw_u64 changes) {
    tw_u64 size = 0;
    for (tw_i64 word = 0; word < words; word++) size += __builtin_popcountll(members[word]);
    return bit_length((size - changes) / changes);
}

/* The middle of the means that have this bit length, in the form of `recent`. */
TW_INLINE tw_u64 first_recent(int bits) { return 3ULL << (MEMORY - 2) << bits; }

typedef struct {
    tw_i64 changes, size_bits;
} tally;

/* Gives each class about an equal share of the changes. */
static void choose_classes(const tally *by_magnitude, tw_i64 total, unsigned char *lowest,
                           tally *by_class) {
    int class = 0;
    memset(lowest + 1, MAGNITUDES - 1, TW_CLASSES - 1);
    for (int m = 0; m < MAGNITUDES - 1 && class + 1 < TW_CLASSES && total; m++) {
        tw_i64 held = by_class[class].changes += by_magnitude[m].changes;
        /* A class ends if half of the next magnitude would take it past its share. */
        if (held && (2 * held + by_magnitude[m + 1].changes) * (TW_CLASSES - class) >= 2 * total)
            lowest[++class] = m + 1, total -= held;
    }
    memset(by_class, 0, TW_CLASSES * sizeof *by_class);
    class = 0;
    for (int m = 0; m < MAGNITUDES; m++) {
        while (class + 1 < TW_CLASSES && m >= lowest[class + 1]) class++;
        by_class[class].changes += by_magnitude[m].changes;
        by_class[class].size_bits += by_magnitude[m].size_bits;
    }
}

TW_INLINE tw_i64 encode(int width, const char *old, const char *new, tw_i64 count, char *delta,
                        tw_i64 room, tw_u64 *scratch, comparison compare) {
    bitmaps maps = bitmaps_in(scratch, count);
    tally by_magnitude[MAGNITUDES] = {{0}}, by_class[TW_CLASSES] = {{0}};
    tw_i64 total = 0;
    int is_negative;
    find_changed(width, &maps, old, new, count, compare);
    for (tw_i64 word = 0; word < maps.words; word++)
        for (tw_u64 bits = maps.changed[word]; bits; bits &= bits - 1, total++) {
            tw_i64 at = (64 * word + __builtin_ctzll(bits)) * width;
            tally *own = by_magnitude + magnitude(width, old + at);
            own->changes++;
            own->size_bits += bit_length(size_of_change(width, old + at, new + at, &is_negative));
        }
    if (!total) return 0;
    if (room < TW_CLASSES + MOST_PER_STEP) return -1;
    choose_classes(by_magnitude, total, maps.lowest, by_class);
    classify(width, &maps, old, count, compare);
    memcpy(delta, maps.lowest + 1, TW_CLASSES - 1);
    writer out = {delta + TW_CLASSES - 1, 0, 0};
    const char *full = delta + room - MOST_PER_STEP;
    for (int class = 0; class < TW_CLASSES; class++) {
        const tw_u64 *members = maps.classes + class * maps.pitch;
        tally own = by_class[class];
        if (out.at > full) return -1;
        put_golomb(&out, own.changes, 4);
        if (!own.changes) continue;
        int order = own.size_bits ? tw_min(own.size_bits / own.changes, 63) : ALL_ONES;
        order -= order > 0 && order < ALL_ONES;
        int mean = mean_bits(members, maps.words, own.changes);
        put(&out, order | mean << ORDER_BITS, ORDER_BITS + MEAN_BITS);
        tw_u64 recent = first_recent(mean), passed = 0, next = 0;
        for (tw_i64 word = 0; word < maps.words; passed += __builtin_popcountll(members[word++]))
            for (tw_u64 bits = maps.changed[word] & members[word]; bits; bits &= bits - 1) {
                int bit = __builtin_ctzll(bits);
                tw_i64 at = (64 * word + bit) * width;
                tw_u64 number = passed + __builtin_popcountll(low_bits(members[word], bit));
                tw_u64 size = size_of_change(width, old + at, new + at, &is_negative);
                if (out.at > full) return -1;
                put_gap(&out, number - next, &recent);
                put(&out, is_negative, 1);
                if (order != ALL_ONES) put_golomb(&out, size, order);
                next = number + 1;
            }
    }
    return out.at - delta + (out.count > 0);
}

/* The position of the set bit that has `number` set bits below it. */
TW_INLINE int find_bit_plain(tw_u64 bits, tw_u64 number) {
    int position = 0;
    for (int half = 32; half; half /= 2) {
        tw_u64 below = __builtin_popcountll(low_bits(bits >> position, half));
        tw_u64 is_above = -(tw_u64)(number >= below);
        position += half & is_above, number -= below & is_above;
    }
    return position;
}

typedef int (*finder)(tw_u64 bits, tw_u64 number);

/* A chunk is larger than a core's cache. So each change is queued while its element is fetched. */
typedef struct {
    char *element;
    tw_u64 difference;
} change;

TW_INLINE void make_changes(int width, const change *changes, int count) {
    for (const change *c = changes; c < changes + count; c++)
        tw_store(c->element, tw_load(c->element, width) + c->difference, width);
}

TW_INLINE int apply(int width, char *elements, tw_i64 count, const char *delta, tw_i64 length,
                    tw_u64 *scratch, comparison compare, finder find_bit) {
    if (length < TW_CLASSES) return length == 0;
    bitmaps maps = bitmaps_in(scratch, count);
    memcpy(maps.lowest + 1, delta, TW_CLASSES - 1);
    classify(width, &maps, elements, count, compare);
    reader in = {delta, length, 8 * (TW_CLASSES - 1)};
    change queue[QUEUED_CHANGES];
    int queued = 0;
    for (int class = 0; class < TW_CLASSES; class++) {
        const tw_u64 *members = maps.classes + class * maps.pitch;
        tw_u64 changes = take_golomb(&in, 4);
        if (!changes) continue;
        int order = take(&in, ORDER_BITS);
        if (order > ALL_ONES) return 0;
        tw_u64 recent = first_recent(take(&in, MEAN_BITS));
        tw_u64 number = 0; /* of the next member, counted from the start of `word` */
        for (tw_i64 word = 0; changes; changes--, number++) {
            number += take_gap(&in, &recent);
            for (tw_u64 held;; number -= held, word++) {
                if (word == maps.words) return 0;
                if (number < (held = __builtin_popcountll(members[word]))) break;
            }
            char *element = elements + (64 * word + find_bit(members[word], number)) * width;
            __builtin_prefetch(element, 1);
            tw_u64 is_negative = take(&in, 1);
            tw_u64 size = order == ALL_ONES ? 0 : take_golomb(&in, order);
            queue[queued++] = (change){element, is_negative ? ~size : size + 1};
            if (queued == QUEUED_CHANGES) make_changes(width, queue, queued), queued = 0;
        }
    }
    make_changes(width, queue, queued);
    return (in.bit + 7) / 8 == length;
}

#ifdef TW_X86
#define WITH_BIT_OPERATIONS __attribute__((target("avx2,f16c,bmi,bmi2,lzcnt")))

static int has_vectors(void) { return tw_vectors && __builtin_cpu_supports("bmi2"); }

WITH_BIT_OPERATIONS TW_INLINE int deposit_bit(tw_u64 bits, tw_u64 number) {
    /* Before Zen 3, AMD's processors take hundreds of cycles over this instruction. */
    if (__builtin_cpu_is("amdfam17h")) return find_bit_plain(bits, number);
    return __builtin_ctzll(_pdep_u64(1ULL << number, bits));
}

WITH_BIT_OPERATIONS
static tw_i64 encode_vectors(const char *old, const char *new, tw_i64 count, int width,
                             char *delta, tw_i64 room, tw_u64 *scratch) {
    return TW_BY_WIDTH(width, encode, old, new, count, delta, room, scratch, at_least);
}

WITH_BIT_OPERATIONS
static int apply_vectors(char *elements, tw_i64 count, int width, const char *delta,
                         tw_i64 length, tw_u64 *scratch) {
    return TW_BY_WIDTH(width, apply, elements, count, delta, length, scratch, at_least,
                       deposit_bit);
}
#endif

tw_i64 tw_encode_delta(const char *old, const char *new, tw_i64 count, int width, char *delta,
                       tw_i64 room, tw_u64 *scratch) {
#ifdef TW_X86
    if (has_vectors()) return encode_vectors(old, new, count, width, delta, room, scratch);
#endif
    return TW_BY_WIDTH(width, encode, old, new, count, delta, room, scratch, at_least_plain);
}

int tw_apply_delta(char *elements, tw_i64 count, int width, const char *delta, tw_i64 length,
                   tw_u64 *scratch) {
#ifdef TW_X86
    if (has_vectors()) return apply_vectors(elements, count, width, delta, length, scratch);
#endif
    return TW_BY_WIDTH(width, apply, elements, count, delta, length, scratch, at_least_plain,
                       find_bit_plain);
}
