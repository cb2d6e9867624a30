/* Makes the kernel a Python module, which _native.pyi documents. It releases the GIL for all
 * work. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>

#include "lane.h"

int tw_vectors;
extern PyMethodDef tw_codec_methods[]; /* codecs_module.c */

static int is_boundary(const tw_stream *stream, tw_i64 position) {
    const tw_row *row = tw_find_row(stream, position);
    return (position - tw_row_start(stream, row)) % row->wire_itemsize == 0;
}

static int read_stream(tw_host_stream *into, const char *packed, Py_ssize_t size, tw_i64 start,
                       tw_i64 stop) {
    const tw_stream *stream = &into->whole;
    if (size == sizeof *into) {
        memcpy(into, packed, size);
        if (stream->row_count > 0 && 0 <= start && start <= stop &&
            stop <= tw_row_stop(stream, stream->rows + stream->row_count - 1) &&
            is_boundary(stream, start) && is_boundary(stream, stop))
            return 1;
    }
    PyErr_Format(PyExc_ValueError, "bytes %lld:%lld are not whole elements of the stream", start,
                 stop);
    return 0;
}

static PyObject *copy(PyObject *module, PyObject *arguments) {
    const char *packed;
    Py_ssize_t size;
    tw_i64 start, stop, from, to, written;
    int bypass_cache;
    tw_host_stream stream;
    if (!PyArg_ParseTuple(arguments, "y#LLLLp", &packed, &size, &start, &stop, &from, &to,
                          &bypass_cache) ||
        !read_stream(&stream, packed, size, start, stop))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    written = tw_copy(&stream, start, stop, (char *)from, (char *)to, bypass_cache);
    Py_END_ALLOW_THREADS
    return PyLong_FromLongLong(written);
}

typedef struct {
    tw_socket socket;
    PyObject *tick, *tunnel;
    PyThreadState *thread;
} python_socket;

/* Ends a call into Python, and returns whether it raised. */
static int leave_python(python_socket *self, PyObject *result) {
    Py_XDECREF(result);
    int failed = PyErr_Occurred() != NULL;
    self->thread = PyEval_SaveThread();
    return failed;
}

static int call_tick(tw_socket *socket) {
    python_socket *self = (python_socket *)socket;
    PyEval_RestoreThread(self->thread);
    PyObject *deadline = PyObject_CallFunction(self->tick, "L", socket->moved);
    if (deadline) socket->deadline = PyFloat_AsDouble(deadline);
    return leave_python(self, deadline);
}

static tw_i64 call_carry(tw_socket *socket, char *bytes, tw_i64 size) {
    python_socket *self = (python_socket *)socket;
    PyEval_RestoreThread(self->thread);
    PyObject *view = PyMemoryView_FromMemory(bytes, size, PyBUF_WRITE);
    PyObject *count = PyObject_CallMethod(self->tunnel, "carry", "Ni", view, socket->outgoing);
    tw_i64 moved = count ? PyLong_AsLongLong(count) : 0;
    return leave_python(self, count) ? TW_STOPPED : moved;
}

static int call_renew_spans(tw_lane *lane) {
    python_socket *self = (python_socket *)lane->socket;
    PyEval_RestoreThread(self->thread);
    return leave_python(self, PyObject_CallMethod(self->tunnel, "renew_spans", NULL));
}

static PyObject *raise_socket_error(int error) {
    if (error == TW_STOPPED) return NULL;
    if (error == TW_CLOSED) return PyErr_Format(PyExc_ConnectionError, "the peer closed it");
    if (error == TW_UNEXPECTED)
        return PyErr_Format(PyExc_ConnectionError, "the peer sent an unexpected frame");
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *transfer(PyObject *module, PyObject *arguments) {
    python_socket self = {.socket.tick = call_tick, .socket.carry = call_carry};
    tw_socket *socket = &self.socket;
    const char *header;
    Py_ssize_t header_size;
    tw_i64 address, room, size;
    if (!PyArg_ParseTuple(arguments, "Opy#LLLdO", &self.tunnel, &socket->outgoing, &header,
                          &header_size, &address, &room, &size, &socket->deadline, &self.tick) ||
        (socket->fd = PyObject_AsFileDescriptor(self.tunnel)) < 0)
        return NULL;
    if (size < 0 || room < size)
        return PyErr_Format(PyExc_ValueError, "a slot of %lld bytes is too small", room);
    if (header_size > TW_MAX_HEADER)
        return PyErr_Format(PyExc_ValueError, "a header cannot have %zd bytes", header_size);
    socket->is_tunnel = !PyLong_Check(self.tunnel);
    self.thread = PyEval_SaveThread();
    int error = tw_transfer_bytes(socket, header, header_size, (char *)address, size);
    PyEval_RestoreThread(self.thread);
    return error ? raise_socket_error(error) : Py_NewRef(Py_None);
}

static int check_steps(const tw_lane *lane) {
    for (const tw_step *step = lane->steps; step < lane->steps + lane->step_count; step++) {
        tw_host_stream checked;
        if (step->chunk <= 0 || (step->chunk | step->start) % 8) {
            PyErr_Format(PyExc_ValueError, "a chunk of %lld bytes would cut an element", step->chunk);
            return 0;
        }
        if (step->stream >= 0 && lane->pages &&
            !read_stream(&checked, (const char *)(lane->streams + step->stream), sizeof checked,
                         step->start * lane->pages, step->stop * lane->pages))
            return 0;
    }
    return 1;
}

static PyObject *run_lane(PyObject *module, PyObject *arguments) {
    python_socket self = {.socket.tick = call_tick, .socket.carry = call_carry};
    tw_lane lane = {.socket = &self.socket, .renew_spans = call_renew_spans};
    const char *streams;
    Py_ssize_t size;
    tw_i64 steps, counters, slots, first_slot, state;
    if (!PyArg_ParseTuple(arguments, "LLy#LLLLLLLpKdO", &steps, &lane.step_count, &streams, &size,
                          &counters, &slots, &first_slot, &lane.slot_count, &lane.freed, &state,
                          &lane.pages, &lane.is_large, &lane.attempt, &self.socket.deadline,
                          &self.tunnel))
        return NULL;
    lane.steps = (const tw_step *)steps;
    lane.streams = (const tw_host_stream *)streams;
    lane.counters = (tw_u32 *)counters;
    lane.all_slots = (tw_slot *)slots;
    lane.slots = lane.all_slots + first_slot;
    lane.state = (tw_lane_state *)state;
    lane.channels = (tw_channel *)(lane.state + 1);
    if (!check_steps(&lane) || !(self.tick = PyObject_GetAttrString(self.tunnel, "tick")))
        return NULL;
    self.thread = PyEval_SaveThread();
    int error = tw_run_lane(&lane);
    PyEval_RestoreThread(self.thread);
    Py_DECREF(self.tick);
    return error && error != TW_ABORTED ? raise_socket_error(error) : PyBool_FromLong(!error);
}

static PyObject *abort_lanes(PyObject *module, PyObject *arguments) {
    tw_i64 counters, count;
    if (!PyArg_ParseTuple(arguments, "LL", &counters, &count)) return NULL;
    tw_abort_lanes((tw_u32 *)counters, count);
    Py_RETURN_NONE;
}

static PyObject *measure(PyObject *module, PyObject *arguments) {
    const char *packed;
    Py_ssize_t size;
    tw_i64 start, stop;
    tw_host_stream stream;
    if (!PyArg_ParseTuple(arguments, "y#LL", &packed, &size, &start, &stop) ||
        !read_stream(&stream, packed, size, start, stop))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    tw_measure(&stream.whole, start, stop);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *checksum(PyObject *module, PyObject *arguments) {
    tw_region region;
    const char *dims;
    Py_ssize_t size;
    tw_u64 first, first_index, sum;
    if (!PyArg_ParseTuple(arguments, "KKy#iiii", &first, &first_index, &dims, &size, &region.type,
                          &region.itemsize, &region.as_type, &region.as_itemsize))
        return NULL;
    if (size == 0 || size % sizeof(tw_dim) || (size_t)size > sizeof region.dims)
        return PyErr_Format(PyExc_ValueError, "a region has 1 to %d dimensions", TW_MAX_DIMS);
    memcpy(region.dims, dims, size);
    region.ndim = (int)(size / sizeof(tw_dim));
    Py_BEGIN_ALLOW_THREADS
    sum = tw_checksum(&region, (char *)first, first_index);
    Py_END_ALLOW_THREADS
    return PyLong_FromUnsignedLongLong(sum);
}

static PyObject *use_vectors(PyObject *module, PyObject *wanted) {
    tw_vectors = wanted == Py_True && tw_has_vectors();
    return PyBool_FromLong(tw_vectors);
}

static PyMethodDef methods[] = {
    {"copy", copy, METH_VARARGS, NULL},
    {"transfer", transfer, METH_VARARGS, NULL},
    {"run_lane", run_lane, METH_VARARGS, NULL},
    {"abort_lanes", abort_lanes, METH_VARARGS, NULL},
    {"measure", measure, METH_VARARGS, NULL},
    {"checksum", checksum, METH_VARARGS, NULL},
    {"use_vectors", use_vectors, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    tw_vectors = tw_has_vectors();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "ROW_SIZE", sizeof(tw_row))) Py_CLEAR(module);
    if (module && PyModule_AddFunctions(module, tw_codec_methods)) Py_CLEAR(module);
    return module;
}
