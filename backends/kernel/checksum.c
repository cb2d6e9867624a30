/* The host's checksum: the sum of a hash of each element's global index and value. It shares
 * only the casts with the copy, so it can catch the copy's mistakes. */
#include "host.h"

enum { BATCH = 1024 };

TW_INLINE tw_u64 sum_each(const char *at, tw_i64 step, int itemsize, tw_u64 index,
                          tw_u64 index_step, tw_i64 count) {
    tw_u64 sum = 0, key = tw_hash_key(index), key_step = tw_hash_key(index_step - 1);
    for (; count > 0; count--, at += step, key += key_step)
        sum += tw_hash(key, tw_load(at, itemsize));
    return sum;
}

static tw_u64 sum_run(const char *at, tw_i64 step, int itemsize, tw_u64 index, tw_u64 index_step,
                      tw_i64 count) {
    switch (itemsize) {
    case 1: return sum_each(at, step, 1, index, index_step, count);
    case 2: return sum_each(at, step, 2, index, index_step, count);
    case 4: return sum_each(at, step, 4, index, index_step, count);
    default: return sum_each(at, step, 8, index, index_step, count);
    }
}

static tw_u64 sum_cast_run(const tw_region *region, const char *first, tw_u64 index) {
    char gathered[BATCH * 8], cast[BATCH * 8];
    tw_dim dim = region->dims[0];
    tw_u64 sum = 0;
    for (tw_i64 done = 0; done < dim.extent; done += BATCH) {
        tw_i64 count = tw_min(BATCH, dim.extent - done);
        const char *from = first + done * dim.source;
        if (dim.source != region->itemsize) {
            for (tw_i64 n = 0; n < count; n++)
                memcpy(gathered + n * region->itemsize, from + n * dim.source, region->itemsize);
            from = gathered;
        }
        tw_cast_run(cast, region->as_type, from, region->type, count);
        sum += sum_run(cast, region->as_itemsize, region->as_itemsize,
                       index + done * dim.destination, dim.destination, count);
    }
    return sum;
}

static tw_u64 sum_dim(const tw_region *region, int number, const char *first, tw_u64 index) {
    tw_dim dim = region->dims[number];
    if (number == 0 && region->type != region->as_type) return sum_cast_run(region, first, index);
    if (number == 0)
        return sum_run(first, dim.source, region->itemsize, index, dim.destination, dim.extent);
    tw_u64 sum = 0;
    for (tw_i64 n = 0; n < dim.extent; n++)
        sum += sum_dim(region, number - 1, first + n * dim.source, index + n * dim.destination);
    return sum;
}

tw_u64 tw_checksum(const tw_region *region, const char *first, tw_u64 first_index) {
    return sum_dim(region, region->ndim - 1, first, first_index);
}
