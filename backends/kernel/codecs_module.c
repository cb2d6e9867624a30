/* The codecs' functions in the Python module, which _native.pyi documents. Those that meet a peer's
 * bytes take buffers and check their sizes. All release the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "coding.h"

static PyObject *rewind_chunk(PyObject *module, PyObject *arguments) {
    tw_history history;
    tw_i64 ring, extents, rows, row_count, start, stop, packed;
    int ok;
    if (!PyArg_ParseTuple(arguments, "(LLLLLL)LLLLL", &history.snapshot, &history.pages, &ring,
                          &history.capacity, &extents, &history.record_count, &rows, &row_count,
                          &start, &stop, &packed))
        return NULL;
    history.ring = (tw_u32 *)ring, history.extents = (const tw_u64(*)[2])extents;
    tw_stream stream = {.rows = (tw_row *)rows, .row_count = row_count, .pages = 1};
    Py_BEGIN_ALLOW_THREADS
    ok = tw_rewind(&history, &stream, start, stop, (char *)packed);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(ok);
}

/* Returns how many elements `size` bytes hold, or -1 with an exception set. */
static tw_i64 count_of(Py_ssize_t size, int width, int do_sizes_fit) {
    if (do_sizes_fit && (width == 1 || width == 2 || width == 4 || width == 8) && size % width == 0)
        return size / width;
    PyErr_Format(PyExc_ValueError, "the buffers do not fit %zd bytes of width %d", size, width);
    return -1;
}

static int is_scratch_for(const Py_buffer *scratch, Py_ssize_t size, int width) {
    return width > 0 && (size_t)scratch->buf % 8 == 0 &&
           scratch->len >= tw_bitmap_pitch(size / width) * 8 * (TW_CLASSES + 1);
}

static PyObject *encode_delta(PyObject *module, PyObject *arguments) {
    Py_buffer old, new, delta, scratch;
    int width;
    tw_i64 length = 0;
    if (!PyArg_ParseTuple(arguments, "y*y*iw*w*", &old, &new, &width, &delta, &scratch))
        return NULL;
    int fits = old.len == new.len && is_scratch_for(&scratch, old.len, width);
    tw_i64 count = count_of(old.len, width, fits);
    Py_BEGIN_ALLOW_THREADS
    if (count >= 0)
        length = tw_encode_delta(old.buf, new.buf, count, width, delta.buf, delta.len, scratch.buf);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&old), PyBuffer_Release(&new);
    PyBuffer_Release(&delta), PyBuffer_Release(&scratch);
    return count < 0 ? NULL : PyLong_FromLongLong(length);
}

static PyObject *apply_delta(PyObject *module, PyObject *arguments) {
    Py_buffer elements, delta, scratch;
    int width, ok = 0;
    if (!PyArg_ParseTuple(arguments, "w*iy*w*", &elements, &width, &delta, &scratch)) return NULL;
    tw_i64 count = count_of(elements.len, width, is_scratch_for(&scratch, elements.len, width));
    Py_BEGIN_ALLOW_THREADS
    if (count >= 0)
        ok = tw_apply_delta(elements.buf, count, width, delta.buf, delta.len, scratch.buf);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&elements), PyBuffer_Release(&delta), PyBuffer_Release(&scratch);
    return count < 0 ? NULL : PyBool_FromLong(ok);
}

static PyObject *reorder(PyObject *arguments, void (*work)(char *, const char *, tw_i64, int)) {
    Py_buffer to, from;
    int width;
    if (!PyArg_ParseTuple(arguments, "w*y*i", &to, &from, &width)) return NULL;
    tw_i64 count = count_of(to.len, width, to.len == from.len);
    Py_BEGIN_ALLOW_THREADS
    if (count >= 0) work(to.buf, from.buf, count, width);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&to), PyBuffer_Release(&from);
    return count < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *split_planes(PyObject *module, PyObject *arguments) {
    return reorder(arguments, tw_split_planes);
}

static PyObject *join_planes(PyObject *module, PyObject *arguments) {
    return reorder(arguments, tw_join_planes);
}

PyMethodDef tw_codec_methods[] = {
    {"rewind", rewind_chunk, METH_VARARGS, NULL},
    {"encode_delta", encode_delta, METH_VARARGS, NULL},
    {"apply_delta", apply_delta, METH_VARARGS, NULL},
    {"split_planes", split_planes, METH_VARARGS, NULL},
    {"join_planes", join_planes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
