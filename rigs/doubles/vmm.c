/* libcuda: virtual memory management, which torch's expandable segments and vLLM's sleep mode use.
 *
 * Each process keeps its physical allocations in one memfd, each after a page that describes it. An
 * exported descriptor is that file, opened anew and positioned at such a page. Space is never used
 * twice, so an importer keeps the old bytes when the exporter puts new memory at the same address.
 *
 * As on a GPU: memory can be exported only if it was created for that; a mapping is of no use until
 * it is given access; and an address range is reported one allocation at a time. The granularity is
 * 64 KiB rather than 2 MiB, so that a small array can span many allocations. */
#include "device.h"

#include <fcntl.h>
#include <sys/mman.h>

enum { PAGE = 4096, GRANULE = 1 << 16, MAX_RANGES = 4096, TAG = 0x7e57a110 };
enum { DESCRIPTOR = 1, ON_A_DEVICE = 1, READ_WRITE = 3, NOT_SUPPORTED = 801 };

typedef struct { int type, handle_types, location_type, ordinal; } properties;
typedef struct { int location_type, ordinal, flags; } access_rule;

typedef struct {
    int tag, gpu, handle_types, fd, is_imported, references, mappings;
    size_t size;
    off_t offset; /* of its bytes in the file */
    long id;
} physical;

typedef struct {
    physical *memory;
    uint64_t address;
    int has_access;
} mapping;

typedef struct {
    uint64_t address; /* 0 when the entry is free */
    size_t size;
    char *bytes;
    mapping **granules;
} range;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static range ranges[MAX_RANGES];
static _Atomic int range_count;
static _Atomic long last_id;

static range *range_of(uint64_t address, size_t size) {
    for (range *each = ranges; each < ranges + range_count; each++) {
        uint64_t inside = address - each->address;
        if (each->address && inside < each->size && size <= each->size - inside) return each;
    }
    return NULL;
}

static mapping **granule_of(range *in, uint64_t address) {
    return in->granules + (address - in->address) / GRANULE;
}

static mapping *mapping_at(uint64_t address) {
    range *in = range_of(address, 1);
    return in ? *granule_of(in, address) : NULL;
}

char *double_resolve_vmm(uint64_t address, size_t size) {
    range *in = range_of(address, size);
    if (!in) return NULL;
    for (uint64_t at = address; at < address + size; at = (at | (GRANULE - 1)) + 1)
        if (!*granule_of(in, at) || !(*granule_of(in, at))->has_access) return NULL;
    return in->bytes + (address - in->address);
}

int double_vmm_range(uint64_t *base, size_t *size, uint64_t address) {
    mapping *found = mapping_at(address);
    if (!found) return NOT_FOUND;
    return *base = found->address, *size = found->memory->size, OK;
}

int double_vmm_attribute(int *value, int attribute, uint64_t address) {
    mapping *found = mapping_at(address);
    if (!found) return INVALID_VALUE;
    if (attribute == DEVICE_ORDINAL) *value = double_ordinal(found->memory->gpu);
    else if (attribute == IS_LEGACY_IPC_CAPABLE) *(char *)value = 0;
    else if (attribute == MEMORY_BLOCK_ID) *(uint64_t *)value = found->memory->id;
    /* CUDA does not say that this one changes with the physical memory, so here it does not. */
    else if (attribute == BUFFER_ID) *(uint64_t *)value = found->address;
    else return double_misuse(INVALID_VALUE, "an attribute that the double does not know");
    return OK;
}

int cuMemGetAllocationGranularity(size_t *granularity, const properties *wanted, int option) {
    return *granularity = GRANULE, OK;
}

static physical *handle_for(physical described) {
    described.references = 1, described.mappings = 0, described.id = ++last_id;
    return memcpy(malloc(sizeof described), &described, sizeof described);
}

int cuMemCreate(physical **handle, size_t size, const properties *wanted, uint64_t flags) {
    static int file = -1;
    static off_t end;
    NEEDS_CONTEXT;
    if (!size || size % GRANULE || flags || wanted->ordinal != double_ordinal(double_current_gpu()))
        return double_misuse(INVALID_VALUE, "physical memory of a wrong size, or on another GPU");
    pthread_mutex_lock(&lock);
    if (file < 0) file = memfd_create("gpu-double-vmm", MFD_CLOEXEC);
    physical made = {TAG, double_current_gpu(), wanted->handle_types, file, .size = size};
    made.offset = end + PAGE, end += PAGE + size;
    if (ftruncate(file, end) || pwrite(file, &made, sizeof made, made.offset - PAGE) < 0) abort();
    pthread_mutex_unlock(&lock);
    double_counters[DEVICE_BYTES] += size;
    return *handle = handle_for(made), OK;
}

static int check_handle(physical *handle) {
    if (handle && handle->tag == TAG && handle->references) return OK;
    return double_misuse(INVALID_VALUE, "a handle that has been released");
}

/* The struct is never freed, so that a later use of the handle is caught. */
static void free_if_unused(physical *memory) {
    if (!memory->references && !memory->mappings && !memory->is_imported)
        double_counters[DEVICE_BYTES] -= memory->size;
}

int cuMemRelease(physical *handle) {
    if (check_handle(handle)) return INVALID_VALUE;
    if (!--handle->references && handle->is_imported) close(handle->fd), handle->fd = -1;
    return free_if_unused(handle), OK;
}

int cuMemRetainAllocationHandle(physical **handle, uint64_t address) {
    mapping *found = mapping_at(address);
    if (!found) return INVALID_VALUE;
    return *handle = found->memory, found->memory->references++, OK;
}

int cuMemGetAllocationPropertiesFromHandle(properties *found, physical *handle) {
    if (check_handle(handle)) return INVALID_VALUE;
    *found = (properties){1, handle->handle_types, ON_A_DEVICE, double_ordinal(handle->gpu)};
    return OK;
}

int cuMemExportToShareableHandle(int *fd, physical *handle, int type, uint64_t flags) {
    char path[64];
    if (check_handle(handle) || flags || !(type & handle->handle_types)) return INVALID_VALUE;
    if (type != DESCRIPTOR || handle->is_imported) return NOT_SUPPORTED;
    sprintf(path, "/proc/self/fd/%d", handle->fd);
    if ((*fd = open(path, O_RDWR | O_CLOEXEC)) < 0) return OUT_OF_MEMORY;
    return lseek(*fd, handle->offset - PAGE, SEEK_SET), OK;
}

/* The descriptor is passed by value, in the place of a pointer. */
int cuMemImportFromShareableHandle(physical **handle, intptr_t fd, int type) {
    NEEDS_CONTEXT;
    physical found;
    int is_read = pread(fd, &found, sizeof found, lseek(fd, 0, SEEK_CUR)) == sizeof found;
    if (type != DESCRIPTOR || !is_read || found.tag != TAG) return INVALID_VALUE;
    if (double_ordinal(found.gpu) < 0) return INVALID_DEVICE;
    found.is_imported = 1, found.fd = dup(fd);
    return *handle = handle_for(found), OK;
}

static char *reserve(void *at, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    return mmap(at, size, PROT_NONE, flags, -1, 0);
}

/* A range that is not freed shows in the count of mappings. */
int cuMemAddressReserve(uint64_t *address, size_t size, size_t alignment, uint64_t hint,
                        uint64_t flags) {
    NEEDS_CONTEXT;
    if (!size || size % GRANULE || flags) return INVALID_VALUE;
    char *bytes = reserve(NULL, 2 * size + GRANULE);
    if (bytes == MAP_FAILED) return OUT_OF_MEMORY;
    *address = ((uint64_t)bytes + size + GRANULE - 1) / GRANULE * GRANULE;
    pthread_mutex_lock(&lock);
    range *entry = ranges;
    while (entry->address) entry++;
    if (entry == ranges + MAX_RANGES - 1) abort();
    *entry = (range){*address, size, bytes, calloc(size / GRANULE, sizeof(mapping *))};
    if (entry == ranges + range_count) range_count++;
    pthread_mutex_unlock(&lock);
    return double_counters[IPC_MAPPINGS]++, OK;
}

static int is_unmapped(range *in, uint64_t address, size_t size) {
    for (uint64_t at = address; at < address + size; at += GRANULE)
        if (*granule_of(in, at)) return 0;
    return 1;
}

int cuMemAddressFree(uint64_t address, size_t size) {
    range *found = range_of(address, size);
    if (!found || found->size != size || !is_unmapped(found, address, size))
        return double_misuse(INVALID_VALUE, "freeing what is not a whole, unmapped range");
    munmap(found->bytes, 2 * size + GRANULE);
    free(found->granules);
    found->address = 0;
    return double_counters[IPC_MAPPINGS]--, OK;
}

int cuMemMap(uint64_t address, size_t size, size_t offset, physical *handle, uint64_t flags) {
    range *in = range_of(address, size);
    if (check_handle(handle) || size != handle->size) return INVALID_VALUE;
    if (!in || address % GRANULE || offset || flags || !is_unmapped(in, address, size))
        return double_misuse(INVALID_VALUE, "mapping outside a free part of a reserved range");
    char *bytes = in->bytes + (address - in->address);
    mmap(bytes, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, handle->fd, handle->offset);
    mapping *made = malloc(sizeof(mapping));
    *made = (mapping){handle, address};
    for (uint64_t at = address; at < address + size; at += GRANULE) *granule_of(in, at) = made;
    return handle->mappings++, OK;
}

/* Access counts only if it is given to the current GPU, which is the one that will use it. */
int cuMemSetAccess(uint64_t address, size_t size, const access_rule *rule, size_t count) {
    NEEDS_CONTEXT;
    int is_ours = count == 1 && rule->location_type == ON_A_DEVICE && rule->flags == READ_WRITE &&
                  rule->ordinal == double_ordinal(double_current_gpu());
    for (uint64_t at = address; at < address + size;) {
        mapping *found = mapping_at(at);
        if (!found || found->address != at)
            return double_misuse(INVALID_VALUE, "access to a range that is not wholly mapped");
        int refusal = found->memory->is_imported ? double_check_mapping(found->memory->gpu) : OK;
        if (refusal) return refusal;
        found->has_access = is_ours, at += found->memory->size;
    }
    return OK;
}

int cuMemUnmap(uint64_t address, size_t size) {
    mapping *found = mapping_at(address);
    if (!found || found->address != address || found->memory->size != size)
        return double_misuse(INVALID_VALUE, "unmapping what is not one whole mapping");
    if (found->memory->is_imported) double_delay_mapping();
    range *in = range_of(address, size);
    for (uint64_t at = address; at < address + size; at += GRANULE) *granule_of(in, at) = NULL;
    reserve(in->bytes + (address - in->address), size);
    found->memory->mappings--;
    free_if_unused(found->memory);
    return free(found), OK;
}
