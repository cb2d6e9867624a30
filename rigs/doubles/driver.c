/* libcuda: devices and contexts. Functions have their plain names and their newest signatures. */
#include "device.h"

#include <dlfcn.h>

_Atomic long double_counters[COUNTERS];
static int visible[MAX_GPUS], visible_count = -1;
static _Atomic int has_faulted;
static int contexts[MAX_GPUS];
static __thread int *stack[16], depth;

int double_misuse(int status, const char *what) {
    double_counters[MISUSES]++;
    fprintf(stderr, "GPU double: %s\n", what);
    return status;
}

void double_fault(const char *what) {
    if (!has_faulted++) double_misuse(0, what);
}

int double_is_dry(void) { return setting_is("TENSORWAY_DOUBLE_DRY", "1"); }
int double_current_gpu(void) { return depth ? stack[depth - 1] - contexts : -1; }

int double_status(void) {
    if (visible_count < 0) return double_misuse(NOT_INITIALIZED, "a call before cuInit");
    if (!depth) return double_misuse(INVALID_CONTEXT, "a call from a thread with no context");
    return has_faulted ? ILLEGAL_ADDRESS : OK;
}

int double_ordinal(int gpu) {
    for (int ordinal = 0; ordinal < visible_count; ordinal++)
        if (visible[ordinal] == gpu) return ordinal;
    return -1;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *found) {
    static void *self;
    if (!self) self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, strcmp(name, "cuGetProcAddress") ? name : "cuGetProcAddress_v2");
    if (found) *found = !*function;
    return OK;
}

static int gpu_named(const char *entry) {
    char uuid[48], index[8];
    for (int gpu = 0; gpu < machine_gpus(); gpu++) {
        uuid_text(gpu, uuid);
        sprintf(index, "%d", gpu % MAX_GPUS);
        if (!strcmp(entry, index) || (strlen(entry) > 5 && strstr(uuid, entry) == uuid)) return gpu;
    }
    return -1;
}

int cuInit(unsigned flags) {
    if (visible_count < 0) {
        const char *setting = getenv("CUDA_VISIBLE_DEVICES");
        char *list = strdup(setting ? setting : "0,1,2,3,4,5,6,7"), *rest = list, *entry;
        int count = 0;
        while (count < MAX_GPUS && (entry = strsep(&rest, ",")) && gpu_named(entry) >= 0)
            visible[count++] = gpu_named(entry);
        visible_count = count;
        free(list);
    }
    return visible_count ? OK : NO_DEVICE;
}

int double_is_initialised(void) { return visible_count >= 0; }

static int check_device(int device) {
    if (visible_count < 0) return double_misuse(NOT_INITIALIZED, "a call before cuInit");
    return device >= 0 && device < visible_count ? OK : INVALID_DEVICE;
}

int cuDriverGetVersion(int *version) { return *version = 13000, OK; }
int cuDeviceGetCount(int *count) { return *count = visible_count, check_device(0); }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, check_device(ordinal); }

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Test double (not a GPU)");
    return check_device(device);
}

int cuDeviceGetUuid(unsigned char *uuid, int device) {
    if (check_device(device)) return check_device(device);
    for (int n = 0; n < 16; n++) uuid[n] = n % 15;
    uuid[0] = 0xd0 + visible[device];
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { COMPUTE_MODE = 20, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
    if (attribute == COMPUTE_MODE) *value = setting_is("TENSORWAY_DOUBLE_EXCLUSIVE", "1") ? 3 : 0;
    else if (attribute == CAPABILITY_MAJOR) *value = 9;
    else if (attribute == CAPABILITY_MINOR) *value = 0;
    else return double_misuse(INVALID_VALUE, "an attribute that the double does not know");
    return check_device(device);
}

int cuDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = device != peer && !setting_is("TENSORWAY_DOUBLE_LINKS", "none");
    return check_device(device) ?: check_device(peer);
}

int cuDevicePrimaryCtxRetain(int **context, int device) {
    if (check_device(device)) return check_device(device);
    *context = contexts + visible[device];
    return OK;
}

int cuCtxPushCurrent(int *context) {
    if (context < contexts || context >= contexts + MAX_GPUS || depth == 16)
        return double_misuse(INVALID_CONTEXT, "not a context, or too many pushed");
    stack[depth++] = context;
    return OK;
}

int cuCtxPopCurrent(int **context) {
    if (!depth) return double_misuse(INVALID_CONTEXT, "no context to pop");
    *context = stack[--depth];
    return OK;
}

int cuCtxSetCurrent(int *context) {
    depth -= depth > 0;
    return context ? cuCtxPushCurrent(context) : OK;
}

static _Atomic int is_capturing;
static __thread int capture_mode;

/* For tests: some other thread is capturing a graph, in the global mode that torch uses. */
void double_capture(int is_on) { is_capturing = is_on; }

int double_check_capture(void) {
    enum { GLOBAL = 0, UNSUPPORTED = 900 };
    int spoils = is_capturing && capture_mode == GLOBAL;
    return spoils ? double_misuse(UNSUPPORTED, "a call that spoils another thread's capture") : OK;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int former = capture_mode;
    return capture_mode = *mode, *mode = former, OK;
}

int cuCtxGetCurrent(int **context) { return *context = depth ? stack[depth - 1] : NULL, OK; }

/* NVRTC and the CUDA runtime look for the driver's private tables. NVRTC can do without. */
int cuGetExportTable(const void **table, const void *id) { return *table = NULL, NOT_FOUND; }
