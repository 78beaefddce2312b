/* The Python binding. _kernel.pyi documents it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "instruction_sets.h"
#include "ogg.h"
#include "pcm.h"
#include "tar.h"

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    instruction_set found[MAX_INSTRUCTION_SETS];
    size_t count = list_instruction_sets(found);
    (void)module, (void)unused;
    PyObject *names = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(found[i].name);
        if (!name || PyTuple_SetItem(names, (Py_ssize_t)i, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

/* A converter for PyArg_ParseTuple, from a name to an instruction_set. */
static int parse_instruction_set(PyObject *name, void *result) {
    instruction_set found[MAX_INSTRUCTION_SETS];
    for (size_t i = list_instruction_sets(found); PyUnicode_Check(name) && i--;) {
        if (!PyUnicode_CompareWithASCIIString(name, found[i].name)) {
            *(instruction_set *)result = found[i];
            return 1;
        }
    }
    PyErr_Format(PyExc_ValueError, "bad instruction set: %S", name);
    return 0;
}

/* An array of [channels, count] values of 4 bytes, with each channel contiguous. */
typedef struct {
    Py_buffer view;
    size_t channels, count, stride;
} sample_array;

/* `formats` are the letters of the types that are accepted. The caller releases the view. */
static bool get_samples(PyObject *object, int flags, const char *formats, sample_array *array) {
    const Py_buffer *view = &array->view;
    if (PyObject_GetBuffer(object, &array->view, flags) < 0)
        return false;
    if (view->ndim != 2 || view->itemsize != 4 || !view->format[0] || view->format[1] ||
        !strchr(formats, view->format[0]) || (uintptr_t)view->buf % 4 || view->shape[0] < 1 ||
        (view->shape[1] > 1 && view->strides[1] != 4) ||
        (view->shape[0] > 1 && (view->strides[0] < view->shape[1] * 4 || view->strides[0] % 4))) {
        PyErr_SetString(PyExc_ValueError, "bad array of samples");
        return false;
    }
    array->channels = (size_t)view->shape[0];
    array->count = (size_t)view->shape[1];
    array->stride = array->channels > 1 ? (size_t)view->strides[0] / 4 : 0;
    return true;
}

static bool require(bool condition, const char *problem) {
    if (!condition)
        PyErr_SetString(PyExc_ValueError, problem);
    return condition;
}

static bool is_valid_position(long long sample) { return sample >= 0 && sample <= 1LL << 60; }

/* ---- FLAC ---- */

static bool is_valid_format(const flac_format *f) {
    return f->channels >= 1 && f->channels <= MAX_CHANNELS && f->depth >= 4 && f->depth <= 32 &&
           f->step >= 1 && f->step <= 65535;
}

/* The buffers that a job holds on to. */
typedef struct {
    Py_buffer data;
    sample_array out;
} job_views;

static bool parse_job(PyObject *tuple, flac_job *job, job_views *views) {
    flac_format *f = &job->format;
    long long sample, first, count;
    PyObject *object;
    const sample_array *out = &views->out;
    if (!tuple ||
        !PyArg_ParseTuple(tuple, "y*(IIII)LLLO", &views->data, &f->sample_rate, &f->channels,
                          &f->depth, &f->step, &sample, &first, &count, &object))
        return false;
    const bool has_out = object != Py_None;
    if (has_out && !get_samples(object, PyBUF_RECORDS, "fil", &views->out))
        return false;
    job->data = views->data.buf;
    job->size = (size_t)views->data.len;
    job->cursor.sample = sample;
    job->output = (flac_output){out->view.buf, out->stride, first, count,
                                has_out && out->view.format[0] == 'f'};
    return require(is_valid_format(f) && is_valid_position(sample) && is_valid_position(first) &&
                       is_valid_position(count) &&
                       (!has_out || (out->channels == f->channels && out->count == (size_t)count)),
                   "bad format, range or output array");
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

static PyObject *decode_flac(PyObject *module, PyObject *args) {
    instruction_set set;
    PyObject *list, *results = NULL;
    int may_skip;
    (void)module;
    if (!PyArg_ParseTuple(args, "O&O!p", parse_instruction_set, &set, &PyList_Type, &list,
                          &may_skip))
        return NULL;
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
            flac_decode(set.flac, jobs, (size_t)count, may_skip);
            PyEval_RestoreThread(thread);
            results = list_results(jobs, count);
        }
        for (Py_ssize_t i = 0; i < count; i++) { /* A view that was never filled is left alone. */
            PyBuffer_Release(&views[i].data);
            PyBuffer_Release(&views[i].out.view);
        }
    }
    PyMem_Free(jobs);
    PyMem_Free(views);
    return results;
}

/* ---- MP3 ---- */

static PyObject *walk_mp3(PyObject *module, PyObject *args) {
    enum { MOST_FRAMES = 2048 };
    Py_buffer data, table;
    Py_ssize_t offset, removed;
    PyObject *result = NULL;
    mp3_frame_sizes sizes;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*ny*n", &data, &offset, &table, &removed))
        return NULL;
    if (require(table.len == sizeof sizes && removed >= 0 && removed <= offset, "bad arguments")) {
        int64_t ends[MOST_FRAMES];
        memcpy(&sizes, table.buf, sizeof sizes);
        size_t count = mp3_walk(data.buf, (size_t)data.len, (size_t)offset, &sizes, removed, ends,
                                MOST_FRAMES);
        result = PyBytes_FromStringAndSize((const char *)ends, (Py_ssize_t)(count * sizeof *ends));
    }
    PyBuffer_Release(&table);
    PyBuffer_Release(&data);
    return result;
}

static PyObject *decode_mp3(PyObject *module, PyObject *args) {
    instruction_set set;
    Py_buffer data, offsets;
    unsigned int channels;
    long long first;
    PyObject *object, *result = NULL;
    sample_array out = {0};
    (void)module;
    if (!PyArg_ParseTuple(args, "O&y*y*ILO", parse_instruction_set, &set, &data, &offsets,
                          &channels, &first, &object))
        return NULL;
    if (get_samples(object, PyBUF_RECORDS, "f", &out) &&
        require(offsets.len >= 8 && (uintptr_t)offsets.buf % 8 == 0 && is_valid_position(first) &&
                    channels <= 2 && out.channels <= channels,
                "bad offsets, range or channels")) {
        mp3_job job = {.data = data.buf,
                       .size = (size_t)data.len,
                       .offsets = offsets.buf,
                       .frames = (size_t)offsets.len / 8 - 1,
                       .channels = channels,
                       .first = first,
                       .count = (int64_t)out.count,
                       .out = out.view.buf,
                       .stride = out.stride,
                       .mixes_down = out.channels < channels};
        PyThreadState *thread = PyEval_SaveThread();
        mp3_status status = mp3_decode(set.mp3, &job);
        PyEval_RestoreThread(thread);
        result = status == MP3_NO_MEMORY ? PyErr_NoMemory()
                                         : Py_BuildValue("in", (int)status, (Py_ssize_t)job.frame);
    }
    PyBuffer_Release(&out.view);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&data);
    return result;
}

/* ---- Resampling ---- */

static const char PLAN[] = "shardaudio.resample_plan";

static void free_plan(PyObject *capsule) {
    resample_free_plan(PyCapsule_GetPointer(capsule, PLAN));
}

static PyObject *plan_resampling(PyObject *module, PyObject *args) {
    resample_sizes sizes;
    PyObject *object, *result = NULL;
    sample_array response = {0};
    (void)module;
    if (!PyArg_ParseTuple(args, "(II)(II)O", &sizes.input, &sizes.output, &sizes.input_hop,
                          &sizes.output_hop, &object))
        return NULL;
    if (get_samples(object, PyBUF_RECORDS_RO, "f", &response)) {
        resample_plan *plan = NULL;
        if (!resample_can_plan(sizes, response.count))
            result = Py_NewRef(Py_None);
        else if (!(plan = resample_new_plan(sizes, response.view.buf, (uint32_t)response.count)))
            PyErr_NoMemory();
        else if (!(result = PyCapsule_New(plan, PLAN, free_plan)))
            resample_free_plan(plan);
    }
    PyBuffer_Release(&response.view);
    return result;
}

static PyObject *resample_channels(PyObject *module, PyObject *args) {
    instruction_set set;
    PyObject *capsule, *in_object, *out_object, *result = NULL;
    sample_array in = {0}, out = {0};
    (void)module;
    if (!PyArg_ParseTuple(args, "O&OOO", parse_instruction_set, &set, &capsule, &in_object,
                          &out_object))
        return NULL;
    const resample_plan *plan = PyCapsule_GetPointer(capsule, PLAN);
    if (plan && get_samples(in_object, PyBUF_RECORDS_RO, "f", &in) &&
        get_samples(out_object, PyBUF_RECORDS, "f", &out) &&
        require(out.channels == in.channels || out.channels == 1, "bad number of channels")) {
        bool has_memory = true;
        PyThreadState *thread = PyEval_SaveThread();
        for (size_t i = 0; has_memory && i < out.channels; i++) {
            resample_source source = {(const float *)in.view.buf + i * in.stride,
                                      in.channels / out.channels, in.stride, in.count};
            float *row = (float *)out.view.buf + i * out.stride;
            has_memory = resample(set.resample, plan, &source, row, out.count);
        }
        PyEval_RestoreThread(thread);
        result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
    }
    PyBuffer_Release(&in.view);
    PyBuffer_Release(&out.view);
    return result;
}

/* ---- WAV ---- */

static PyObject *convert_pcm16(PyObject *module, PyObject *args) {
    Py_buffer data;
    PyObject *object, *result = NULL;
    sample_array out = {0};
    (void)module;
    if (!PyArg_ParseTuple(args, "y*O", &data, &object))
        return NULL;
    if (get_samples(object, PyBUF_RECORDS, "f", &out) &&
        require(out.channels == 1 && out.count == (size_t)data.len / 2, "bad output array")) {
        PyThreadState *thread = PyEval_SaveThread();
        pcm16_to_float(data.buf, out.count, out.view.buf);
        PyEval_RestoreThread(thread);
        result = Py_NewRef(Py_None);
    }
    PyBuffer_Release(&out.view);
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

/* ---- tar ---- */

/* It is called for every member, so it takes its arguments without a tuple. */
static PyObject *read_tar_header(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    char *data;
    Py_ssize_t size, at;
    tar_header header;
    (void)module;
    if (!require(count == 3, "bad arguments") ||
        PyBytes_AsStringAndSize(args[0], &data, &size) < 0 ||
        ((at = PyLong_AsSsize_t(args[1])) == -1 && PyErr_Occurred()))
        return NULL;
    if (at < 0 || at > size - TAR_BLOCK ||
        !tar_read_header((const uint8_t *)data + at, args[2] == Py_True, &header))
        return Py_NewRef(Py_None);
    PyObject *path =
        PyUnicode_DecodeUTF8(header.path, (Py_ssize_t)header.path_length, "surrogateescape");
    return Py_BuildValue("NiL", path, (int)header.kind, (long long)header.size);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"decode_flac", decode_flac, METH_VARARGS, NULL},
    {"walk_mp3", walk_mp3, METH_VARARGS, NULL},
    {"decode_mp3", decode_mp3, METH_VARARGS, NULL},
    {"plan_resampling", plan_resampling, METH_VARARGS, NULL},
    {"resample", resample_channels, METH_VARARGS, NULL},
    {"convert_pcm16", convert_pcm16, METH_VARARGS, NULL},
    {"scan_ogg", scan_ogg, METH_O, NULL},
    {"read_tar_header", (PyCFunction)(void (*)(void))read_tar_header, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardaudio.audio._kernel",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__kernel(void) {
    static bool is_prepared; /* A second import must not touch the tables while they are read. */
    if (!is_prepared)
        prepare_kernels();
    is_prepared = true;
    return PyModuleDef_Init(&definition);
}
