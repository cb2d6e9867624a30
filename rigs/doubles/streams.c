/* libcuda: streams and events. One thread is the device.
 *
 * It starts late and takes streams in a shuffled order, so a missing event gives wrong bytes. With
 * TENSORWAY_DOUBLE_ORDER=issued it runs everything in the order issued, like a GPU whose streams
 * all share one hardware queue, so a wrong order across communicators is a deadlock.
 */
#include "device.h"

enum { STREAM = 0x57e4, EVENT = 0xe7e4, NON_BLOCKING = 1, NO_TIMING = 2, MAX_STREAMS = 4096 };

typedef struct stream {
    int tag, gpu;
    work *head, *tail;
    _Atomic long last_issued, last_finished;
} stream;

typedef struct {
    int tag, gpu, flags;
    stream *stream;
    long number;
    double time;
} event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static stream streams[MAX_STREAMS]; /* each GPU's default stream comes first */
static _Atomic int stream_count = MAX_GPUS;
static long issued;

static stream *stream_of(void *handle) {
    if ((uintptr_t)handle <= 2) return streams + double_current_gpu();
    stream *found = handle;
    int known = found >= streams && found < streams + stream_count && found->tag == STREAM;
    return known && found->gpu == double_current_gpu() ? found : NULL;
}

int double_check_stream(void *handle) {
    NEEDS_CONTEXT;
    return stream_of(handle) ? OK : double_misuse(INVALID_HANDLE, "not a stream of this context");
}

static int runnable(work **heads, int in_order, unsigned *seed) {
    int count = 0;
    for (stream *each = streams; each < streams + stream_count; each++) {
        if (!each->head) continue;
        int at = in_order ? 0 : rand_r(seed) % (count + 1);
        if (in_order && count && heads[0]->number < each->head->number) continue;
        heads[count] = heads[at];
        heads[at] = each->head;
        count = in_order ? 1 : count + 1;
    }
    return count;
}

static void *run_device(void *unused) {
    static work *heads[MAX_STREAMS];
    int in_order = setting_is("TENSORWAY_DOUBLE_ORDER", "issued"), is_late = !double_is_dry();
    unsigned seed = 1, idle = 0;
    for (;;) {
        pthread_mutex_lock(&lock);
        int count, was_empty = 0, state = BLOCKED;
        while (!(count = runnable(heads, in_order, &seed))) {
            was_empty = 1;
            pthread_cond_wait(&has_work, &lock);
        }
        pthread_mutex_unlock(&lock);
        if (was_empty && is_late) {
            usleep(300);
            continue;
        }
        work *item = NULL;
        for (int n = 0; n < count && state == BLOCKED; n++)
            item = heads[n], state = item->advance(item);
        idle = state == BLOCKED ? idle + 1 : 0;
        if (idle) usleep(idle < 20 ? 20 : 500);
        if (state != FINISHED) continue;
        pthread_mutex_lock(&lock);
        item->stream->head = item->next;
        item->stream->last_finished = item->number;
        pthread_mutex_unlock(&lock);
        free(item);
    }
    return NULL;
}

static long enqueue(stream *on, work *item, int (*advance)(work *)) {
    pthread_t device;
    pthread_mutex_lock(&lock);
    if (!issued) pthread_create(&device, NULL, run_device, NULL);
    long number = ++issued;
    *item = (work){advance, NULL, on, number};
    *(on->head ? &on->tail->next : &on->head) = item;
    on->tail = item;
    on->last_issued = number;
    pthread_cond_signal(&has_work);
    pthread_mutex_unlock(&lock);
    return number;
}

int double_enqueue(void *handle, work *item, int (*advance)(work *)) {
    int status = double_check_stream(handle);
    if (status) free(item);
    else enqueue(stream_of(handle), item, advance);
    return status;
}

static void wait_for(stream *on, long number) {
    while (on->last_finished < number) usleep(100);
}

int double_drain(void *handle) {
    double_counters[HOST_WAITS]++;
    if (!double_check_stream(handle)) wait_for(stream_of(handle), stream_of(handle)->last_issued);
    return double_check_stream(handle);
}

void double_drain_all(void) {
    double_counters[HOST_WAITS]++;
    for (stream *each = streams; each < streams + stream_count; each++)
        wait_for(each, each->last_issued);
}

int cuStreamCreate(stream **made, unsigned flags) {
    NEEDS_CONTEXT;
    if (flags != NON_BLOCKING) return double_misuse(INVALID_VALUE, "a blocking stream");
    int number = stream_count++;
    if (number >= MAX_STREAMS) abort();
    *made = streams + number;
    (*made)->tag = STREAM, (*made)->gpu = double_current_gpu();
    return OK;
}

int cuStreamDestroy(stream *handle) { return double_check_stream(handle) ?: (handle->tag = 0); }
int cuStreamSynchronize(void *handle) { return double_drain(handle); }

int cuStreamQuery(void *handle) {
    int status = double_check_stream(handle) ?: double_check_capture();
    if (status) return status;
    return stream_of(handle)->last_finished < stream_of(handle)->last_issued ? NOT_READY : OK;
}

int cuEventCreate(event **made, unsigned flags) {
    NEEDS_CONTEXT;
    *made = malloc(sizeof(event));
    **made = (event){EVENT, double_current_gpu(), flags};
    return OK;
}

static int check_event(event *handle) {
    NEEDS_CONTEXT;
    if (handle && handle->tag == EVENT && handle->gpu == double_current_gpu()) return OK;
    return double_misuse(INVALID_HANDLE, "not an event of this context");
}

/* The event is never freed, because work that names it may still be queued. */
int cuEventDestroy(event *handle) { return check_event(handle) ?: (handle->tag = 0); }

typedef struct {
    work base;
    event *event;
    stream *stream;
    long number;
    double seconds, until;
} marker;

static int stamp(work *item) { return ((marker *)item)->event->time = seconds_now(), FINISHED; }

int cuEventRecord(event *handle, void *on) {
    int status = check_event(handle) ?: double_check_stream(on);
    if (status) return status;
    marker *item = calloc(1, sizeof(marker));
    item->event = handle;
    handle->stream = stream_of(on);
    handle->number = enqueue(handle->stream, &item->base, stamp);
    return OK;
}

int cuEventQuery(event *handle) {
    int pending = !check_event(handle) && handle->stream &&
                  handle->stream->last_finished < handle->number;
    return check_event(handle) ?: double_check_capture() ?: pending ? NOT_READY : OK;
}

int cuEventElapsedTime(float *milliseconds, event *start, event *end) {
    int status = cuEventQuery(start) ?: cuEventQuery(end);
    if (status) return double_misuse(status, "timing an event that has not happened");
    if ((start->flags | end->flags) & NO_TIMING || !start->stream || !end->stream)
        return double_misuse(INVALID_HANDLE, "timing an event that has no time");
    *milliseconds = (end->time - start->time) * 1e3;
    return OK;
}

static int await_event(work *item) {
    marker *wait = (marker *)item;
    return wait->stream->last_finished >= wait->number ? FINISHED : BLOCKED;
}

int cuStreamWaitEvent(void *on, event *handle, unsigned flags) {
    if (check_event(handle)) return check_event(handle);
    if (!handle->stream) return double_misuse(INVALID_VALUE, "waiting for an unrecorded event");
    marker *item = calloc(1, sizeof(marker));
    item->stream = handle->stream, item->number = handle->number;
    return double_enqueue(on, &item->base, await_event);
}

static int be_busy(work *item) {
    marker *busy = (marker *)item;
    if (!busy->until) busy->until = seconds_now() + busy->seconds;
    return seconds_now() >= busy->until ? FINISHED : BLOCKED;
}

/* For tests: a user's slow kernel. */
int double_occupy(void *on, double seconds) {
    marker *item = calloc(1, sizeof(marker));
    item->seconds = seconds;
    return double_enqueue(on, &item->base, be_busy);
}
