/* libnvidia-ml: GPUs of compute capability 9.0 on PCIe 5 x16. TENSORWAY_DOUBLE_LINKS joins them by
 * a `switch` of 18 links each, in `pairs` of 12 links, or by `none`, with no peer access. With
 * TENSORWAY_DOUBLE_PEER_REACH, a GPU has peer access only to those whose number is that near.
 * TENSORWAY_DOUBLE_PCI_DISTANCE says how far apart any two are in the PCI tree. */
#include "device.h"

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NO_SUCH_GPU = 6 };
enum { VERSION_MISMATCH = 18 };

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} pci_info;

static _Atomic int users;
static char gpus[MAX_GPUS];

#define NEEDS(gpu)                                                                                \
    if (!users) return UNINITIALIZED;                                                             \
    if (gpu < gpus || gpu >= gpus + machine_gpus()) return INVALID_ARGUMENT

int nvmlInitWithFlags(unsigned flags) {
    return setting_is("TENSORWAY_DOUBLE_STALE_DRIVER", "1") ? VERSION_MISMATCH : (users++, SUCCESS);
}

int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }
const char *nvmlErrorString(int status) { return "raised by the test double"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = machine_gpus(), !users; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, char **gpu) {
    const char *denied = getenv("TENSORWAY_DOUBLE_DENIED");
    *gpu = gpus + index;
    NEEDS(*gpu);
    return denied && atoi(denied) == (int)index ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetUUID(char *gpu, char *uuid, unsigned size) {
    NEEDS(gpu);
    return uuid_text(gpu - gpus, uuid), SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, char **gpu) {
    char uuid[48];
    for (*gpu = gpus; !nvmlDeviceGetUUID(*gpu, uuid, sizeof uuid); ++*gpu)
        if (!strcmp(uuid, wanted)) return SUCCESS;
    return users ? NO_SUCH_GPU : UNINITIALIZED;
}

/* Only the GPU that TENSORWAY_DOUBLE_MIG names has the mode, and is about to leave it. */
int nvmlDeviceGetMigMode(char *gpu, unsigned *current, unsigned *pending) {
    const char *split = getenv("TENSORWAY_DOUBLE_MIG");
    NEEDS(gpu);
    if (!split || atoi(split) != gpu - gpus) return NOT_SUPPORTED;
    return *current = 1, *pending = 0, SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(char *gpu, pci_info *info) {
    NEEDS(gpu);
    *info = (pci_info){.bus = 0x18 + 0x10 * (gpu - gpus)};
    return sprintf(info->bus_id, "00000000:%02X:00.0", info->bus), SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(char *gpu, int *major, int *minor) {
    NEEDS(gpu);
    return *major = 9, *minor = 0, SUCCESS;
}

int nvmlDeviceGetMaxPcieLinkGeneration(char *gpu, unsigned *generation) {
    NEEDS(gpu);
    return *generation = 5, SUCCESS;
}

int nvmlDeviceGetMaxPcieLinkWidth(char *gpu, unsigned *lanes) {
    NEEDS(gpu);
    return *lanes = 16, SUCCESS;
}

static int links_are(const char *kind) { return setting_is("TENSORWAY_DOUBLE_LINKS", kind); }

int nvmlDeviceGetP2PStatus(char *gpu, char *peer, int capability, int *status) {
    NEEDS(gpu);
    NEEDS(peer);
    int reach = atoi(getenv("TENSORWAY_DOUBLE_PEER_REACH") ?: "8");
    return *status = links_are("none") || labs(gpu - peer) > reach, SUCCESS;
}

/* 20 is through PCIe switches, 40 through one CPU, and 50 through two. */
int nvmlDeviceGetTopologyCommonAncestor(char *gpu, char *peer, int *level) {
    NEEDS(gpu);
    NEEDS(peer);
    return *level = atoi(getenv("TENSORWAY_DOUBLE_PCI_DISTANCE") ?: "20"), SUCCESS;
}

int nvmlDeviceGetNvLinkState(char *gpu, unsigned link, unsigned *is_active) {
    NEEDS(gpu);
    if (links_are("none")) return NOT_SUPPORTED;
    *is_active = !links_are("pairs") || link < 12;
    return link < 18 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(char *gpu, unsigned link, unsigned *type) {
    NEEDS(gpu);
    return *type = links_are("pairs") ? 0 : 2, SUCCESS;
}

/* A switch's address is hidden, as it is in a virtual machine. */
int nvmlDeviceGetNvLinkRemotePciInfo_v2(char *gpu, unsigned link, pci_info *info) {
    return links_are("pairs") ? nvmlDeviceGetPciInfo_v3(gpus + ((gpu - gpus) ^ 1), info)
                              : NOT_SUPPORTED;
}
