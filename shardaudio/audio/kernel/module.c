/* The Python binding. _kernel.pyi documents it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "flac.h"
#include "ogg.h"
#include "pcm.h"

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    const flac_kernels *found[MAX_KERNELS];
    size_t count = flac_list_kernels(found);
    (void)module, (void)unused;
    PyObject *names = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(found[i]->name);
        if (!name || PyTuple_SetItem(names, (Py_ssize_t)i, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

static const flac_kernels *find_kernels(const char *name) {
    const flac_kernels *found[MAX_KERNELS];
    for (size_t i = flac_list_kernels(found); i--;)
        if (!strcmp(found[i]->name, name))
            return found[i];
    return NULL;
}

static bool is_valid_format(const flac_format *f) {
    return f->channels >= 1 && f->channels <= MAX_CHANNELS && f->depth >= 4 && f->depth <= 32 &&
           f->step >= 1 && f->step <= 65535;
}

static bool is_valid_position(long long sample) { return sample >= 0 && sample <= 1LL << 60; }

/* Accepts [channels, count] of float32 or int32, with each channel contiguous. */
static bool describe_output(const Py_buffer *view, uint32_t channels, flac_output *output) {
    if (view->ndim != 2 || view->itemsize != 4 || !view->format[0] || view->format[1] ||
        !strchr("fil", view->format[0]) || (uintptr_t)view->buf % 4 ||
        view->shape[0] != (Py_ssize_t)channels || view->shape[1] != output->count ||
        (view->shape[1] > 1 && view->strides[1] != 4) ||
        (channels > 1 && (view->strides[0] < view->shape[1] * 4 || view->strides[0] % 4)))
        return false;
    output->samples = view->buf;
    output->stride = channels > 1 ? (size_t)view->strides[0] / 4 : 0;
    output->as_float = view->format[0] == 'f';
    return true;
}

/* The buffers that a job holds on to. */
typedef struct {
    Py_buffer data, out;
} job_views;

static bool parse_job(PyObject *tuple, flac_job *job, job_views *views) {
    flac_format *f = &job->format;
    long long sample, first, count;
    PyObject *out;
    if (!tuple ||
        !PyArg_ParseTuple(tuple, "y*(IIII)LLLO", &views->data, &f->sample_rate, &f->channels,
                          &f->depth, &f->step, &sample, &first, &count, &out))
        return false;
    if (out != Py_None && PyObject_GetBuffer(out, &views->out, PyBUF_RECORDS) < 0)
        return false;
    job->data = views->data.buf;
    job->size = (size_t)views->data.len;
    job->cursor.sample = sample;
    job->output = (flac_output){.first = first, .count = count};
    if (is_valid_format(f) && is_valid_position(sample) && is_valid_position(first) &&
        is_valid_position(count) &&
        (out == Py_None || describe_output(&views->out, f->channels, &job->output)))
        return true;
    PyErr_SetString(PyExc_ValueError, "bad format, range or output array");
    return false;
}

static PyObject *list_results(const flac_job *jobs, Py_ssize_t count) {
    PyObject *results = PyList_New(count);
    for (Py_ssize_t i = 0; results && i < count; i++) {
        const flac_job *job = &jobs[i];
        PyObject *result =
            job->status == FLAC_NO_MEMORY
                ? PyErr_NoMemory()
                : Py_BuildValue("inL", (int)job->status, (Py_ssize_t)job->cursor.offset,
                                (long long)job->cursor.sample);
        if (!result || PyList_SetItem(results, i, result) < 0)
            Py_CLEAR(results);
    }
    return results;
}

static PyObject *decode(PyObject *module, PyObject *args) {
    const char *name;
    PyObject *list, *results = NULL;
    int may_skip;
    (void)module;
    if (!PyArg_ParseTuple(args, "sO!p", &name, &PyList_Type, &list, &may_skip))
        return NULL;
    const flac_kernels *kernels = find_kernels(name);
    if (!kernels)
        return PyErr_Format(PyExc_ValueError, "bad instruction set: %s", name);
    Py_ssize_t count = PyList_Size(list), parsed = 0;
    flac_job *jobs = PyMem_Calloc((size_t)count, sizeof *jobs);
    job_views *views = PyMem_Calloc((size_t)count, sizeof *views);
    if (!jobs || !views) {
        PyErr_NoMemory();
    } else {
        while (parsed < count &&
               parse_job(PyList_GetItem(list, parsed), jobs + parsed, views + parsed))
            parsed++;
        if (parsed == count) {
            PyThreadState *thread = PyEval_SaveThread();
            flac_decode(kernels, jobs, (size_t)count, may_skip);
            PyEval_RestoreThread(thread);
            results = list_results(jobs, count);
        }
        for (Py_ssize_t i = 0; i < count; i++) { /* A view that was never filled is left alone. */
            PyBuffer_Release(&views[i].data);
            PyBuffer_Release(&views[i].out);
        }
    }
    PyMem_Free(jobs);
    PyMem_Free(views);
    return results;
}

static PyObject *convert_pcm16(PyObject *module, PyObject *args) {
    Py_buffer data, view = {0};
    PyObject *out, *result = NULL;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*O", &data, &out))
        return NULL;
    if (PyObject_GetBuffer(out, &view, PyBUF_RECORDS) == 0) {
        flac_output output = {.count = data.len / 2};
        if (describe_output(&view, 1, &output) && output.as_float) {
            PyThreadState *thread = PyEval_SaveThread();
            pcm16_to_float(data.buf, (size_t)output.count, view.buf);
            PyEval_RestoreThread(thread);
            result = Py_NewRef(Py_None);
        } else {
            PyErr_SetString(PyExc_ValueError, "bad output array");
        }
        PyBuffer_Release(&view);
    }
    PyBuffer_Release(&data);
    return result;
}

/* It takes only `bytes`, which cannot change between the two passes. */
static PyObject *scan_ogg(PyObject *module, PyObject *bytes) {
    char *data;
    Py_ssize_t size;
    ogg_index index = {0};
    (void)module;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0)
        return NULL;
    if (!ogg_scan((const uint8_t *)data, (size_t)size, &index))
        Py_RETURN_NONE;
    size_t page_bytes = index.page_count * sizeof *index.pages;
    size_t head_bytes = index.packet_count * sizeof *index.heads;
    if (!(index.pages = PyMem_Malloc(page_bytes + head_bytes)))
        return PyErr_NoMemory();
    index.heads = (uint16_t *)(index.pages + index.page_count);
    PyThreadState *thread = PyEval_SaveThread();
    bool is_sound = ogg_scan((const uint8_t *)data, (size_t)size, &index);
    PyEval_RestoreThread(thread);
    PyObject *result = is_sound ? Py_BuildValue("y#y#", index.pages, (Py_ssize_t)page_bytes,
                                                index.heads, (Py_ssize_t)head_bytes)
                                : Py_NewRef(Py_None);
    PyMem_Free(index.pages);
    return result;
}

static PyMethodDef methods[] = {
    {"scan_ogg", scan_ogg, METH_O, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"convert_pcm16", convert_pcm16, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardaudio.audio._kernel",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
