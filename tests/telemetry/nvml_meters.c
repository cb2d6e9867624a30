/* A stand-in for the meters of libnvidia-ml. GPU 1 supports neither power nor NVLink readings. */
#include <stdint.h>
#include <time.h>

enum { OK = 0, NOT_SUPPORTED = 3, NVLINK_TX = 138, NVLINK_RX = 139 };

struct field {
    unsigned id, scope;
    long long timestamp, latency;
    int type, status;
    unsigned long long value;
};

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *gpu) { *gpu = index + 1; return OK; }
int nvmlDeviceGetUtilizationRates(intptr_t gpu, unsigned *use) { use[0] = 25 * gpu; return OK; }

int nvmlDeviceGetMemoryInfo_v2(intptr_t gpu, struct memory *memory) {
    if (memory->version != (sizeof *memory | 2 << 24)) return NOT_SUPPORTED;
    memory->reserved = 500 << 20;
    memory->used = (unsigned long long)gpu << 33;
    return OK;
}

int nvmlDeviceGetPowerUsage(intptr_t gpu, unsigned *milliwatts) {
    *milliwatts = 350500;
    return gpu == 1 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetPcieThroughput(intptr_t gpu, unsigned received, unsigned *kib_a_second) {
    *kib_a_second = received ? 20 : 10;
    return OK;
}

/* Over all links, 1,000 KiB a second go out and 3,000 come in. */
int nvmlDeviceGetFieldValues(intptr_t gpu, int count, struct field *fields) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    for (struct field *field = fields; field < fields + count; field++) {
        int known = field->id == NVLINK_TX || field->id == NVLINK_RX;
        field->status = gpu == 1 && known && field->scope == UINT32_MAX ? OK : NOT_SUPPORTED;
        field->value = (now.tv_sec + now.tv_nsec / 1e9) * (field->id == NVLINK_TX ? 1000 : 3000);
    }
    return OK;
}
