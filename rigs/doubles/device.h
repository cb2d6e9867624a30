/* What the stand-ins for libcuda, libnccl and libnvidia-ml share. See __init__.py. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
    INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NO_PEER_ACCESS = 217,
    INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700
};
enum { MAX_GPUS = 8 };

static inline int setting_is(const char *name, const char *value) {
    const char *found = getenv(name);
    return found && !strcmp(found, value);
}

static inline int machine_gpus(void) {
    const char *count = getenv("TENSORWAY_DOUBLE_GPUS");
    return count ? atoi(count) : 4;
}

static inline void uuid_text(int gpu, char *text) {
    sprintf(text, "GPU-%02x010203-0405-0607-0809-0a0b0c0d0e00", 0xd0 + gpu);
}

static inline double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* driver.c: a `gpu` is the machine's own number for it, whatever CUDA_VISIBLE_DEVICES says. */
int double_current_gpu(void); /* -1 for a thread with no context */
int double_ordinal(int gpu);  /* -1 if it is not visible */
int double_status(void);      /* the error for calls that need a context, or 0 */
int double_misuse(int status, const char *what);
void double_fault(const char *what); /* later calls fail too, as on a GPU */
int double_is_dry(void);
int double_check_capture(void); /* for calls that are unsafe while a graph is captured */

/* __init__.py names these in the same order. */
enum { LAUNCHES, GROUPS, SENDS, RECEIVES, HOST_WAITS, DEVICE_BYTES, PINNED_BYTES, IPC_MAPPINGS,
       COMMUNICATORS, COMMUNICATORS_MADE, UPLOADS, WIDE_ACCESSES, NARROW_ACCESSES, MISUSES,
       COUNTERS };
extern _Atomic long double_counters[COUNTERS];

#define NEEDS_CONTEXT                                                                             \
    do {                                                                                          \
        int status = double_status();                                                             \
        if (status) return status;                                                                \
    } while (0)

/* memory.c: translates an address to where its bytes really are. The result is NULL unless one
 * live allocation holds the whole range. */
enum { ON_DEVICE = 1, PINNED = 2 };
char *double_resolve(uint64_t address, size_t size, int kinds);
/* Call these before mapping the memory of `gpu` for the current GPU, and before unmapping. */
int double_check_mapping(int gpu);
void double_delay_mapping(void);

/* vmm.c: memory.c passes on each address that is not in one of its own allocations. */
enum { BUFFER_ID = 7, DEVICE_ORDINAL = 9, IS_LEGACY_IPC_CAPABLE = 10, MEMORY_BLOCK_ID = 20 };
char *double_resolve_vmm(uint64_t address, size_t size);
int double_vmm_range(uint64_t *base, size_t *size, uint64_t address);
int double_vmm_attribute(int *value, int attribute, uint64_t address);

/* streams.c: each item of queued work is allocated with malloc and begins with the struct below.
 * Its `advance` must not block. */
enum { BLOCKED, ADVANCED, FINISHED };
typedef struct work {
    int (*advance)(struct work *);
    struct work *next;
    struct stream *stream;
    long number;
} work;

int double_check_stream(void *stream);
int double_enqueue(void *stream, work *item, int (*advance)(work *));
int double_drain(void *stream);
void double_drain_all(void);
