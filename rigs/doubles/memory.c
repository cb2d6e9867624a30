/* libcuda: memory. A device address is an unreadable reservation, so a host that reads it crashes.
 * The bytes are in a memfd, which an IPC handle names by process and descriptor.
 *
 * While the folder TENSORWAY_DOUBLE_FAULTS holds a file `slow_mapping`, no call that maps or unmaps
 * returns. With `no_peer_access`, another GPU's memory cannot be mapped, whatever NVML says. */
#include "device.h"

#include <fcntl.h>
#include <sys/mman.h>

enum { PAGE = 4096, SKEW = 512, MAX_ALLOCATIONS = 8192, DEVICE_MAP = 2, LAZY_PEER_ACCESS = 1 };
enum { ALREADY_MAPPED = 208 };
static const size_t CAPACITY = 16UL << 30;

/* The first page of a memfd, and also its IPC handle. */
typedef struct {
    int pid, fd, gpu, is_freed;
    size_t size;
    long serial;
    uint64_t origin; /* its address in the exporter */
} header;

typedef struct {
    uint64_t address; /* 0 when the entry is free */
    size_t size;
    char *bytes;
    header *header;
    int kind, is_pooled, imports;
} allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static allocation allocations[MAX_ALLOCATIONS];
static _Atomic int allocation_count;

static int holds(allocation *each, uint64_t address, size_t size) {
    uint64_t inside = address - each->address;
    return each->address && inside < each->size && size <= each->size - inside;
}

static allocation *find(uint64_t address, size_t size) {
    static __thread allocation *recent[2] = {allocations, allocations};
    for (int n = 0; n < 2; n++)
        if (holds(recent[n], address, size)) return recent[n];
    for (allocation *each = allocations; each < allocations + allocation_count; each++)
        if (holds(each, address, size)) return recent[1] = recent[0], recent[0] = each;
    return NULL;
}

char *double_resolve(uint64_t address, size_t size, int kinds) {
    allocation *found = find(address, size);
    if (!found) return kinds & ON_DEVICE ? double_resolve_vmm(address, size) : NULL;
    if (!(found->kind & kinds) || (found->header && found->header->is_freed)) return NULL;
    return found->bytes + (address - found->address);
}

static int is_flagged(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("TENSORWAY_DOUBLE_FAULTS") ?: "", name);
    return !access(path, F_OK);
}

void double_delay_mapping(void) {
    while (is_flagged("slow_mapping")) usleep(2000);
}

int double_check_mapping(int gpu) {
    double_delay_mapping();
    if (gpu == double_current_gpu()) return OK;
    int is_cut_off = setting_is("TENSORWAY_DOUBLE_LINKS", "none") || is_flagged("no_peer_access");
    return is_cut_off ? NO_PEER_ACCESS : OK;
}

static uint64_t add(allocation made) {
    pthread_mutex_lock(&lock);
    allocation *entry = allocations;
    while (entry->address) entry++;
    if (entry == allocations + MAX_ALLOCATIONS - 1) abort();
    *entry = made;
    if (entry == allocations + allocation_count) allocation_count++;
    pthread_mutex_unlock(&lock);
    return made.address;
}

static allocation map_device_memory(int fd, size_t size) {
    char *mapped = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    char *reserved = mmap(NULL, PAGE + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED || reserved == MAP_FAILED) abort();
    return (allocation){(uint64_t)reserved + SKEW, size, mapped + PAGE, (header *)mapped, ON_DEVICE};
}

static void unmap_device_memory(allocation *found) {
    allocation was = *found;
    found->address = 0;
    munmap(was.header, PAGE + was.size);
    munmap((char *)was.address - SKEW, PAGE + was.size);
}

int cuMemAlloc(uint64_t *address, size_t size) {
    static _Atomic long serial;
    NEEDS_CONTEXT;
    if (double_check_capture()) return INVALID_VALUE;
    if (!size) return double_misuse(INVALID_VALUE, "allocating nothing");
    if (size > CAPACITY - double_counters[DEVICE_BYTES]) return OUT_OF_MEMORY;
    int fd = memfd_create("gpu-double", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, PAGE + size)) return OUT_OF_MEMORY;
    allocation made = map_device_memory(fd, size);
    *made.header = (header){getpid(), fd, double_current_gpu(), 0, size, ++serial, made.address};
    memset(made.bytes, 0xa5, size < 1 << 20 ? size : 1 << 20); /* a GPU does not zero it */
    double_counters[DEVICE_BYTES] += size;
    *address = add(made);
    return OK;
}

/* A pool's memory has no IPC handle. */
int cuMemAllocAsync(uint64_t *address, size_t size, void *stream) {
    int status = double_check_stream(stream) ?: cuMemAlloc(address, size);
    if (!status) find(*address, 1)->is_pooled = 1;
    return status;
}

static allocation *starting_at(uint64_t address, int kind) {
    allocation *found = find(address, 1);
    return found && found->address == address && found->kind == kind ? found : NULL;
}

int cuMemFree(uint64_t address) {
    NEEDS_CONTEXT;
    if (double_check_capture()) return INVALID_VALUE;
    allocation *found = starting_at(address, ON_DEVICE);
    if (!found || found->imports) return double_misuse(INVALID_VALUE, "freeing what is not ours");
    double_drain_all();
    double_counters[DEVICE_BYTES] -= found->size;
    found->header->is_freed = 1;
    close(found->header->fd);
    unmap_device_memory(found);
    return OK;
}

int cuMemHostAlloc(char **bytes, size_t size, unsigned flags) {
    NEEDS_CONTEXT;
    double_drain_all();
    *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*bytes == MAP_FAILED) return OUT_OF_MEMORY;
    double_counters[PINNED_BYTES] += size;
    add((allocation){(uint64_t)*bytes, size, *bytes, NULL, PINNED});
    return OK;
}

int cuMemFreeHost(char *bytes) {
    NEEDS_CONTEXT;
    allocation *found = starting_at((uint64_t)bytes, PINNED);
    if (!found) return double_misuse(INVALID_VALUE, "freeing what is not pinned");
    double_drain_all();
    double_counters[PINNED_BYTES] -= found->size;
    munmap(bytes, found->size);
    found->address = 0;
    return OK;
}

int cuMemGetInfo(size_t *free, size_t *total) {
    NEEDS_CONTEXT;
    *total = CAPACITY, *free = CAPACITY - double_counters[DEVICE_BYTES];
    return OK;
}

int cuMemGetAddressRange(uint64_t *base, size_t *size, uint64_t address) {
    NEEDS_CONTEXT;
    allocation *found = find(address, 1);
    if (!found) return double_vmm_range(base, size, address);
    *base = found->address, *size = found->size;
    return OK;
}

int cuPointerGetAttribute(int *value, int attribute, uint64_t address) {
    allocation *found = find(address, 1);
    if (!found) return double_vmm_attribute(value, attribute, address);
    if (found->kind != ON_DEVICE) return INVALID_VALUE;
    if (attribute == DEVICE_ORDINAL) *value = double_ordinal(found->header->gpu);
    else if (attribute == BUFFER_ID) *(uint64_t *)value = found->header->serial;
    else if (attribute == IS_LEGACY_IPC_CAPABLE) *(char *)value = !found->is_pooled;
    else return double_misuse(INVALID_VALUE, "an attribute that the double does not know");
    return OK;
}

typedef union {
    header header;
    char bytes[64];
} ipc_handle;

int cuIpcGetMemHandle(ipc_handle *handle, uint64_t address) {
    NEEDS_CONTEXT;
    allocation *found = starting_at(address, ON_DEVICE);
    if (!found) return double_misuse(INVALID_VALUE, "a handle for what is not an allocation's base");
    if (found->is_pooled || found->imports) return INVALID_VALUE;
    memset(handle, 0, sizeof *handle);
    handle->header = *found->header;
    return OK;
}

int cuIpcOpenMemHandle(uint64_t *address, ipc_handle handle, unsigned flags) {
    NEEDS_CONTEXT;
    header wanted = handle.header, actual;
    if (flags != LAZY_PEER_ACCESS) return double_misuse(INVALID_VALUE, "wrong flags for IPC");
    if (wanted.pid == getpid()) return double_misuse(INVALID_CONTEXT, "opening our own handle");
    int refusal = double_check_mapping(wanted.gpu);
    if (refusal) return refusal;
    for (allocation *each = allocations; each < allocations + allocation_count; each++)
        if (each->address && each->imports && !memcmp(each->header, &wanted, sizeof wanted))
            return each->imports++, *address = each->address, OK;
    /* If the exporter has freed memory that is still mapped here, a new allocation at the same
     * address cannot be mapped. */
    for (allocation *each = allocations; each < allocations + allocation_count; each++)
        if (each->address && each->imports && each->header->pid == wanted.pid &&
            each->header->origin < wanted.origin + wanted.size &&
            wanted.origin < each->header->origin + each->size)
            return ALREADY_MAPPED;
    char path[64];
    sprintf(path, "/proc/%d/fd/%d", wanted.pid, wanted.fd);
    int fd = setting_is("TENSORWAY_DOUBLE_NO_IPC", "1") ? -1 : open(path, O_RDWR | O_CLOEXEC);
    int matches = fd >= 0 && pread(fd, &actual, sizeof actual, 0) == sizeof actual &&
                  !memcmp(&actual, &wanted, sizeof actual) && double_ordinal(wanted.gpu) >= 0;
    if (matches) {
        allocation made = map_device_memory(fd, wanted.size);
        made.imports = 1;
        double_counters[IPC_MAPPINGS]++;
        *address = add(made);
    }
    if (fd >= 0) close(fd);
    return matches ? OK : INVALID_VALUE;
}

int cuIpcCloseMemHandle(uint64_t address) {
    NEEDS_CONTEXT;
    allocation *found = starting_at(address, ON_DEVICE);
    if (!found || !found->imports) return double_misuse(INVALID_VALUE, "closing what is not open");
    double_delay_mapping();
    if (--found->imports) return OK;
    double_counters[IPC_MAPPINGS]--;
    unmap_device_memory(found);
    return OK;
}

/* A side whose kind is 0 is pageable host memory. */
typedef struct {
    work base;
    uint64_t to, from;
    int to_kind, from_kind, fill;
    size_t size;
    char staged[];
} transfer;

static char *side(uint64_t address, size_t size, int kind) {
    return kind ? double_resolve(address, size, kind) : (char *)address;
}

/* Filling with zeros frees the pages, so a test can allocate gigabytes that it hardly touches. */
static void fill(char *to, int byte, size_t size) {
    size_t holes = byte || (uintptr_t)to % PAGE ? 0 : size / PAGE * PAGE;
    if (holes < 1 << 26 || madvise(to, holes, MADV_REMOVE)) holes = 0;
    memset(to + holes, byte, size - holes);
}

static int move_bytes(work *item) {
    transfer *move = (transfer *)item;
    char *to = side(move->to, move->size, move->to_kind);
    char *from = side(move->from, move->size, move->from_kind);
    if (!to || (move->from && !from)) double_fault("memory went away under a queued copy");
    else if (double_is_dry() && move->size > 1 << 16) return FINISHED;
    else if (from) memcpy(to, from, move->size);
    else fill(to, move->fill, move->size);
    return FINISHED;
}

static int queue_transfer(transfer wanted, void *stream) {
    NEEDS_CONTEXT;
    if (!side(wanted.to, wanted.size, wanted.to_kind) ||
        (wanted.from && !side(wanted.from, wanted.size, wanted.from_kind)))
        return double_misuse(INVALID_VALUE, "a copy that leaves its allocation");
    /* Pageable memory is read before the call returns. Pinned memory is read when its turn comes. */
    int is_staged = wanted.from && !wanted.from_kind;
    transfer *move = malloc(sizeof(transfer) + (is_staged ? wanted.size : 0));
    *move = wanted;
    if (is_staged) {
        move->from = (uint64_t)memcpy(move->staged, (char *)wanted.from, wanted.size);
        double_counters[UPLOADS]++;
    }
    return double_enqueue(stream, &move->base, move_bytes);
}

static int host_kind(uint64_t address, size_t size) {
    return double_resolve(address, size, PINNED) ? PINNED : 0;
}

int cuMemcpyHtoDAsync(uint64_t to, uint64_t from, size_t size, void *stream) {
    return queue_transfer((transfer){{0}, to, from, ON_DEVICE, host_kind(from, size), 0, size}, stream);
}

int cuMemcpyDtoHAsync(uint64_t to, uint64_t from, size_t size, void *stream) {
    int kind = host_kind(to, size);
    int status = queue_transfer((transfer){{0}, to, from, kind, ON_DEVICE, 0, size}, stream);
    return status || kind ? status : double_drain(stream);
}

int cuMemcpyDtoDAsync(uint64_t to, uint64_t from, size_t size, void *stream) {
    return queue_transfer((transfer){{0}, to, from, ON_DEVICE, ON_DEVICE, 0, size}, stream);
}

int cuMemsetD8Async(uint64_t to, unsigned char fill, size_t size, void *stream) {
    return queue_transfer((transfer){{0}, to, 0, ON_DEVICE, 0, fill, size}, stream);
}

/* It returns before the bytes have arrived, as the real driver may for pageable memory. */
int cuMemcpyHtoD(uint64_t to, uint64_t from, size_t size) {
    return double_drain(NULL) ?: cuMemcpyHtoDAsync(to, from, size, NULL);
}

int cuMemcpyDtoH(uint64_t to, uint64_t from, size_t size) {
    return cuMemcpyDtoHAsync(to, from, size, NULL) ?: double_drain(NULL);
}
