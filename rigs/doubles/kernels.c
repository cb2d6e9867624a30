/* libcuda: modules and launches. A launch runs the product's own kernel source, compiled for the
 * host, with every access checked for its alignment and against the live allocations. */
#include "device.h"

#include <elf.h>

static struct { unsigned x; } blockIdx, blockDim, threadIdx;
static long wide_accesses, narrow_accesses;

static void *checked(long long address, size_t size) {
    static __attribute__((aligned(16))) char nowhere[16];
    char *bytes = address & (size - 1) ? NULL : double_resolve(address, size, ON_DEVICE);
    if (!bytes) double_fault("a kernel's access is misaligned, or outside every allocation");
    ++*(size == 16 ? &wide_accesses : &narrow_accesses);
    return bytes ? bytes : nowhere;
}

#define TW_KERNEL static
#define TW_GLOBAL(type, address) ((type *)checked(address, sizeof(type)))
#define atomicAdd(sum, value) (*(sum) += (value))
#define atomicMax(word, value) (*(word) = *(word) > (value) ? *(word) : (value))
#define atomicCAS(word, expected, value) __sync_val_compare_and_swap(word, expected, value)
#include "kernels.cu"

typedef struct {
    const char *name;
    size_t parameter_size;
} function;

static const function FUNCTIONS[] = {{"tw_copy_kernel", sizeof(tw_copy_launch)},
                                     {"tw_measure_kernel", sizeof(tw_copy_launch)},
                                     {"tw_checksum_kernel", sizeof(tw_checksum_launch)}};

typedef struct {
    size_t size;
    char image[];
} module;

int cuModuleLoadData(module **loaded, const Elf64_Ehdr *image) {
    NEEDS_CONTEXT;
    if (memcmp(image, ELFMAG, SELFMAG) || image->e_machine != EM_CUDA)
        return double_misuse(INVALID_IMAGE, "not a cubin");
    double_drain_all();
    *loaded = malloc(sizeof(module) + image->e_shoff);
    (*loaded)->size = image->e_shoff;
    memcpy((*loaded)->image, image, image->e_shoff);
    return OK;
}

int cuModuleGetFunction(const function **found, module *in, const char *name) {
    NEEDS_CONTEXT;
    for (*found = FUNCTIONS; *found < FUNCTIONS + 3; ++*found)
        if (!strcmp((*found)->name, name) && memmem(in->image, in->size, name, strlen(name) + 1))
            return OK;
    return NOT_FOUND;
}

typedef struct {
    work base;
    const function *function;
    unsigned blocks, threads, finished;
    union {
        tw_stream stream;
        tw_copy_launch copy;
        tw_checksum_launch checksum;
    };
} launch;

static int translate(const void *pointer, size_t size) {
    uint64_t *address = (uint64_t *)pointer;
    if (size) *address = *address % 8 ? 0 : (uint64_t)double_resolve(*address, size, ON_DEVICE);
    return !size || *address;
}

/* Runs one block for each call, so that other streams' work can come in between. The last block
 * goes first. */
static int run_block(work *item) {
    launch *queued = (launch *)item, now = *queued;
    size_t page_bytes = now.stream.pages * now.stream.paged_dims * sizeof(tw_i64);
    if (!translate(&now.stream.rows, now.stream.row_count * sizeof(tw_row)) ||
        !translate(&now.stream.source_pages, page_bytes) ||
        !translate(&now.stream.destination_pages, page_bytes))
        return double_fault("a kernel's table or pages are not in device memory"), FINISHED;
    if (double_is_dry()) return FINISHED;
    blockDim.x = now.threads, blockIdx.x = now.blocks - 1 - now.finished;
    wide_accesses = narrow_accesses = 0;
    for (threadIdx.x = 0; threadIdx.x < now.threads; threadIdx.x++)
        if (now.function == FUNCTIONS) tw_copy_kernel(now.copy);
        else if (now.function == FUNCTIONS + 1) tw_measure_kernel(now.copy);
        else tw_checksum_kernel(now.checksum);
    double_counters[WIDE_ACCESSES] += wide_accesses;
    double_counters[NARROW_ACCESSES] += narrow_accesses;
    return ++queued->finished == now.blocks ? FINISHED : ADVANCED;
}

int cuLaunchKernel(const function *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                   void *stream, void **parameters, void **extra) {
    int is_flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
    if (!is_flat || !blocks || blocks >> 31 || !threads || threads > 128 || shared || extra)
        return double_misuse(INVALID_VALUE, "a launch of the wrong shape");
    launch *item = calloc(1, sizeof(launch));
    item->function = kernel, item->blocks = blocks, item->threads = threads;
    memcpy(&item->stream, parameters[0], kernel->parameter_size);
    double_counters[LAUNCHES]++;
    return double_enqueue(stream, &item->base, run_block);
}
