/* libnccl: non-blocking communicators of two ranks, over a Unix socket.
 *
 * As in NCCL: a call that is in progress has launched nothing yet, and the communicator takes no
 * other until it ends; the first group connects, and waits for the peer's; operations match in
 * order; a dead peer raises no error; an aborted receive ends with rubbish in its buffer; freeing a
 * communicator waits for the whole GPU; and with NCCL_LAUNCH_ORDER_IMPLICIT=1, from version 2.26, a
 * group starts only after the one launched before it has started.
 *
 * More strictly than NCCL, a send waits for its receive, and each of these is a misuse: unequal
 * counts; ends that differ in version, or in a setting that NCCL never exchanges; data in the group
 * that connects; calls from two threads at once; two launches in progress on one GPU; and groups of
 * two communicators that neither NCCL nor their streams put in order.
 *
 * While the folder TENSORWAY_DOUBLE_FAULTS holds a file `stall`, no byte moves; with `hang`, abort
 * never returns either; with `linger`, bytes move but no operation ends; with `refuse`, set-up
 * fails; with `slow`, it waits; with `unreachable`, connecting never ends; with `error`, operations
 * fail; with `stuck`, freeing a communicator never ends; with `unlaunched`, no launch ends.
 */
#include "device.h"

#include <errno.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INTERNAL, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR,
       IN_PROGRESS };
enum { UINT8 = 1, MAX_GROUP = 256 };
enum { GROUPED_ABORT_SINCE = 22200, IMPLICIT_ORDER_SINCE = 22600 };
enum { DIALLING, GREETING, READY, CONNECTING, LAUNCHING };

typedef struct { char bytes[128]; } unique_id;
typedef struct { char host[120], settings[512]; int gpu, rank, version; } greeting;
typedef struct { uint64_t address, size; } operation;

typedef struct communicator {
    int rank, gpu, listener, fd, phase, polls, is_connected;
    _Atomic int error, is_aborted;
    _Atomic long launched, finished;
    struct sockaddr_un address;
    greeting own;
    struct group *pending;
    struct communicator *next_aborted;
} communicator;

typedef struct group {
    work base;
    communicator *comm;
    void *stream;
    int sends, count, done, is_matched, has_started;
    long number; /* among its communicator's groups */
    long turn;   /* among its GPU's groups, in the order of their launches */
    long ticket; /* the same, in the order of the calls */
    uint64_t moved;
    operation operations[MAX_GROUP];
} group;

static __thread group *open_group;
static __thread communicator *aborted_in_group;
static __thread int group_depth, group_error, call_depth;
static _Atomic int calling_threads;
static struct { _Atomic long ended, launched, started, finished; } groups_of[MAX_GPUS];

static int enter(void) {
    if (!call_depth++ && calling_threads++) double_misuse(0, "NCCL is called by two threads");
    return 0;
}

static void leave(int *unused) {
    if (!--call_depth) calling_threads--;
}

#define ONE_THREAD_AT_A_TIME __attribute__((cleanup(leave))) int entered = enter()

/* Each end works out chunks, channels, queue pairs or framing from its own values of these. */
static const char *const LOCAL_SETTINGS[] = {
    "NCCL_BUFFSIZE", "NCCL_LL_BUFFSIZE", "NCCL_CHUNK_SIZE", "NCCL_P2P_NET_CHUNKSIZE",
    "NCCL_P2P_NVL_CHUNKSIZE", "NCCL_P2P_LL_THRESHOLD", "NCCL_MIN_CTAS", "NCCL_MAX_CTAS",
    "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_P2P_NCHANNELS", "NCCL_MAX_P2P_NCHANNELS",
    "NCCL_NCHANNELS_PER_NET_PEER", "NCCL_IB_QPS_PER_CONNECTION", "NCCL_SOCKET_INLINE",
    "NCCL_SOCKET_MIN_TASKSIZE", "NCCL_IB_RECEIVER_SIDE_MATCHING_SCHEME", "NCCL_OOB_NET_ENABLE", NULL};

static int own_version(void) { return atoi(getenv("TENSORWAY_DOUBLE_NCCL") ?: "22809"); }

static int has_fault(const char *name) {
    char path[4096];
    const char *folder = getenv("TENSORWAY_DOUBLE_FAULTS");
    return folder && snprintf(path, sizeof path, "%s/%s", folder, name) && !access(path, F_OK);
}

int ncclGetVersion(int *version) { return *version = own_version(), SUCCESS; }

const char *ncclGetErrorString(int status) { return "raised by the test double"; }

/* The id contains zero bytes, as a real one does. */
int ncclGetUniqueId(unique_id *id) {
    ONE_THREAD_AT_A_TIME;
    memset(id, 0, sizeof *id);
    return getrandom(id->bytes + 112, 16, 0) == 16 ? SUCCESS : SYSTEM_ERROR;
}

int ncclCommInitRankConfig(communicator **made, int size, unique_id id, int rank, void *config) {
    ONE_THREAD_AT_A_TIME;
    usleep(1000); /* long enough for a parallel call to show */
    if (double_status()) return CUDA_ERROR;
    if (size != 2 || rank >> 1 || !setting_is("NCCL_COMM_BLOCKING", "0") || getenv("NCCL_COMM_ID"))
        return double_misuse(INVALID_USAGE, "not a non-blocking communicator of two ranks");
    communicator *comm = *made = calloc(1, sizeof(communicator));
    comm->rank = comm->own.rank = rank;
    comm->gpu = comm->own.gpu = double_current_gpu();
    snprintf(comm->own.host, sizeof comm->own.host, "%s", getenv("NCCL_HOSTID") ?: "this machine");
    comm->own.version = own_version();
    char *text = comm->own.settings;
    for (const char *const *name = LOCAL_SETTINGS; *name; name++)
        text += sprintf(text, "%.20s,", getenv(*name) ?: "");
    comm->address.sun_family = AF_UNIX;
    memcpy(comm->address.sun_path + 1, id.bytes + 112, 16);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    comm->listener = rank ? -1 : fd, comm->fd = rank ? fd : -1;
    if (!rank && (bind(fd, (void *)&comm->address, sizeof comm->address) || listen(fd, 1)))
        comm->error = SYSTEM_ERROR;
    if (has_fault("refuse")) comm->error = SYSTEM_ERROR;
    double_counters[COMMUNICATORS]++, double_counters[COMMUNICATORS_MADE]++;
    return IN_PROGRESS;
}

static int take(communicator *comm, void *into, ssize_t size) {
    return recv(comm->fd, into, size, MSG_PEEK) == size && recv(comm->fd, into, size, 0) == size;
}

static int give(communicator *comm, const void *from, ssize_t size) {
    return send(comm->fd, from, size, MSG_NOSIGNAL) == size;
}

static void set_up(communicator *comm) {
    greeting peer;
    if (has_fault("slow")) return;
    if (comm->phase == DIALLING) {
        if (!comm->rank) comm->fd = accept4(comm->listener, 0, 0, SOCK_NONBLOCK | SOCK_CLOEXEC);
        else if (connect(comm->fd, (void *)&comm->address, sizeof comm->address)) return;
        if (comm->fd >= 0) give(comm, &comm->own, sizeof comm->own), comm->phase = GREETING;
    } else if (take(comm, &peer, sizeof peer)) {
        if (peer.gpu == comm->gpu && !strcmp(peer.host, comm->own.host))
            comm->error = double_misuse(INVALID_USAGE, "two ranks on one GPU of one host");
        if (peer.version != comm->own.version)
            comm->error = double_misuse(INVALID_USAGE, "the ends have different versions");
        if (strcmp(peer.settings, comm->own.settings))
            comm->error = double_misuse(INVALID_USAGE, "the ends have different settings");
        comm->phase = READY;
    }
}

static int finish(group *queued) {
    return queued->comm->finished++, groups_of[queued->comm->gpu].finished++, FINISHED;
}

static int start(group *queued) {
    int gpu = queued->comm->gpu;
    if (own_version() >= IMPLICIT_ORDER_SINCE && setting_is("NCCL_LAUNCH_ORDER_IMPLICIT", "1")) {
        if (groups_of[gpu].started != queued->turn) return 0;
    } else if (groups_of[gpu].finished < queued->turn) {
        double_misuse(0, "nothing orders the groups of two communicators");
    }
    return groups_of[gpu].started++, queued->has_started = 1;
}

static int spoil(group *queued) {
    for (int n = queued->done; n < queued->count && !queued->sends; n++) {
        operation each = queued->operations[n];
        char *bytes = double_resolve(each.address, each.size, ON_DEVICE);
        if (bytes) memset(bytes, 0xee, each.size);
    }
    return finish(queued);
}

static int match(group *queued, uint64_t size) {
    uint64_t wanted = size;
    if (!(queued->sends ? take : (int (*)(communicator *, void *, ssize_t))give)(
            queued->comm, &wanted, sizeof wanted))
        return BLOCKED;
    if (wanted != size) queued->comm->error = double_misuse(INVALID_USAGE, "unequal counts");
    return queued->is_matched = 1, ADVANCED;
}

static int run_group(work *item) {
    group *queued = (group *)item;
    communicator *comm = queued->comm;
    if (queued->number != comm->finished) return BLOCKED;
    if (!queued->has_started) return start(queued) ? ADVANCED : BLOCKED;
    if (comm->is_aborted) return spoil(queued);
    if (double_is_dry()) return finish(queued);
    if (has_fault("error")) comm->error = REMOTE_ERROR;
    if (comm->error || has_fault("stall") || has_fault("hang")) return BLOCKED;
    if (queued->done == queued->count) return has_fault("linger") ? BLOCKED : finish(queued);
    operation now = queued->operations[queued->done];
    char *bytes = double_resolve(now.address, now.size, ON_DEVICE);
    if (!bytes) return double_fault("memory went away under NCCL"), spoil(queued);
    if (!queued->is_matched) return match(queued, now.size);
    size_t left = now.size - queued->moved;
    ssize_t moved = queued->sends ? send(comm->fd, bytes + queued->moved, left, MSG_NOSIGNAL)
                                  : recv(comm->fd, bytes + queued->moved, left, 0);
    if (moved <= 0) return BLOCKED;
    queued->moved += moved;
    if ((size_t)moved < left) return ADVANCED;
    queued->moved = queued->is_matched = 0;
    return queued->done++, ADVANCED;
}

static void launch(communicator *comm) {
    group *queued = comm->pending;
    if (queued->ticket != groups_of[comm->gpu].ended)
        double_misuse(0, "a group was posted while another's launch was in progress");
    queued->number = comm->launched, queued->turn = groups_of[comm->gpu].launched;
    if (double_enqueue(queued->stream, &queued->base, run_group)) comm->error = CUDA_ERROR;
    else comm->launched++, groups_of[comm->gpu].launched++;
    comm->pending = NULL, comm->phase = READY;
}

/* NCCL finishes a call on a thread of its own. This double finishes it only when polled, which
 * is the latest that NCCL could. */
int ncclCommGetAsyncError(communicator *comm, int *status) {
    ONE_THREAD_AT_A_TIME;
    char token;
    if (!comm || comm->is_aborted) return double_misuse(INVALID_ARGUMENT, "a dead communicator");
    if (comm->error) return *status = comm->error, SUCCESS;
    if (comm->phase < READY) set_up(comm);
    else if (comm->phase == CONNECTING && !has_fault("unreachable") && take(comm, &token, 1))
        comm->phase = LAUNCHING;
    else if (comm->phase == LAUNCHING && ++comm->polls % 2 == 0 && !has_fault("unlaunched"))
        launch(comm);
    *status = comm->error ?: comm->phase == READY ? SUCCESS : IN_PROGRESS;
    return SUCCESS;
}

/* The struct is never freed, so that a later use is caught. */
static void reclaim(communicator *comm) {
    while (has_fault("stuck")) pause();
    double_drain_all();
    usleep(1000); /* long enough for a parallel call to show */
    free(comm->pending);
    close(comm->fd), close(comm->listener);
    double_counters[COMMUNICATORS]--;
}

int ncclGroupStart(void) { return group_depth++, SUCCESS; }

/* The group that connects is left out of the counters, which then count only data. */
int ncclGroupEnd(void) {
    ONE_THREAD_AT_A_TIME;
    if (!group_depth) return double_misuse(INVALID_USAGE, "no group to end");
    if (--group_depth) return SUCCESS;
    for (; aborted_in_group; aborted_in_group = aborted_in_group->next_aborted)
        reclaim(aborted_in_group);
    group *ended = open_group;
    int error = group_error;
    open_group = NULL, group_error = 0;
    if (error || !ended) return free(ended), error;
    communicator *comm = ended->comm;
    comm->pending = ended, ended->ticket = ++groups_of[comm->gpu].ended;
    if (comm->is_connected++) {
        comm->phase = LAUNCHING;
        double_counters[GROUPS]++, double_counters[ended->sends ? SENDS : RECEIVES] += ended->count;
    } else {
        if (ended->count > 1 || ended->operations[0].size > 1)
            double_misuse(0, "the group that connects carries data");
        comm->phase = CONNECTING;
        if (!has_fault("unreachable")) give(comm, "!", 1);
    }
    return IN_PROGRESS;
}

static int check(int sends, operation wanted, int type, int peer, communicator *comm, void *stream) {
    if (!comm || comm->is_aborted) return double_misuse(INVALID_ARGUMENT, "a dead communicator");
    if (comm->error) return comm->error;
    if (comm->phase != READY) return double_misuse(INVALID_ARGUMENT, "a call is still in progress");
    if (double_check_stream(stream) || double_current_gpu() != comm->gpu) return CUDA_ERROR;
    if (type != UINT8 || peer != 1 - comm->rank || !wanted.size)
        return double_misuse(INVALID_ARGUMENT, "a wrong type, peer or count");
    if (!double_resolve(wanted.address, wanted.size, ON_DEVICE))
        return double_misuse(INVALID_ARGUMENT, "a buffer that leaves its allocation");
    if (open_group && (open_group->comm != comm || open_group->stream != stream ||
                       open_group->sends != sends || open_group->count == MAX_GROUP))
        return double_misuse(INVALID_USAGE, "a group that the double cannot run");
    return SUCCESS;
}

static int post(int sends, operation wanted, int type, int peer, communicator *comm, void *stream) {
    ONE_THREAD_AT_A_TIME;
    ncclGroupStart();
    int status = check(sends, wanted, type, peer, comm, stream);
    if (status) group_error = status;
    else {
        if (!open_group) open_group = calloc(1, sizeof(group));
        open_group->comm = comm, open_group->stream = stream, open_group->sends = sends;
        open_group->operations[open_group->count++] = wanted;
    }
    return ncclGroupEnd() ?: status;
}

int ncclSend(uint64_t address, size_t size, int type, int peer, communicator *comm, void *stream) {
    return post(1, (operation){address, size}, type, peer, comm, stream);
}

int ncclRecv(uint64_t address, size_t size, int type, int peer, communicator *comm, void *stream) {
    return post(0, (operation){address, size}, type, peer, comm, stream);
}

/* Inside a group, this stops the communicator at once, and the end of the group frees it. */
int ncclCommAbort(communicator *comm) {
    ONE_THREAD_AT_A_TIME;
    if (comm->is_aborted) return double_misuse(INVALID_ARGUMENT, "aborted twice");
    while (has_fault("hang")) pause();
    comm->is_aborted = 1;
    if (!group_depth || own_version() < GROUPED_ABORT_SINCE) return reclaim(comm), SUCCESS;
    comm->next_aborted = aborted_in_group, aborted_in_group = comm;
    return SUCCESS;
}

int ncclCommDestroy(communicator *comm) {
    return double_misuse(INVALID_USAGE, "ncclCommDestroy may wait for a dead peer: abort instead");
}

/* CuPy's binding links against these. */
#define UNUSED(name) int name(void) { return double_misuse(INVALID_USAGE, #name); }
UNUSED(ncclAllGather) UNUSED(ncclAllReduce) UNUSED(ncclBcast) UNUSED(ncclBroadcast)
UNUSED(ncclCommCount) UNUSED(ncclCommCuDevice) UNUSED(ncclCommInitAll) UNUSED(ncclCommInitRank)
UNUSED(ncclCommSplit) UNUSED(ncclCommUserRank) UNUSED(ncclReduce) UNUSED(ncclReduceScatter)
