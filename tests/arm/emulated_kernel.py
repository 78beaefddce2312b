"""A pytest plugin that puts server.c, under QEMU, in the place of the C extension.

Python itself stays native, since it would take ten times as long under emulation.
"""

import atexit
import functools
import os
import struct
import subprocess
import sys

import numpy as np

DECODE_FLAC, WALK_MP3, DECODE_MP3, RESAMPLE, CONVERT_PCM16, SCAN_OGG, READ_TAR_HEADER = range(7)


@functools.cache
def _server():
    command = ["qemu-aarch64", os.environ["SHARDAUDIO_TEST_ARM_SERVER"]]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return server


def _call(function, numbers, *buffers):
    """Returns the numbers and the buffers as the function left them."""
    server = _server()
    parts = [np.int64([function, *numbers]).tobytes()]
    parts += [memoryview(buffer).tobytes() for buffer in buffers]
    server.stdin.write(struct.pack("q", len(parts)))
    server.stdin.writelines(struct.pack("q", len(part)) + part for part in parts)
    server.stdin.flush()
    numbers, *buffers = (server.stdout.read(len(part)) for part in parts)
    return np.frombuffer(numbers, np.int64)[1:].tolist(), buffers


def _fill(out, data):
    out[:] = np.frombuffer(data, out.dtype).reshape(out.shape)


def instruction_sets():
    return ("portable",)


def decode_flac(name, jobs, may_skip):
    numbers, buffers = [may_skip], []
    for data, format, sample, first, count, out in jobs:
        numbers += [*format, sample, first, count, 0 if out is None else ord(out.dtype.kind)]
        buffers += [data, b"" if out is None else out]
    numbers, buffers = _call(DECODE_FLAC, numbers, *buffers)
    for (*_, out), data in zip(jobs, buffers[1::2], strict=True):
        if out is not None:
            _fill(out, data)
    return [tuple(numbers[3 * i : 3 * i + 3]) for i in range(len(jobs))]


def walk_mp3(data, offset, sizes, removed):
    numbers, buffers = _call(WALK_MP3, [offset, removed], data, sizes, bytes(8 * 2048))
    return buffers[2][: 8 * numbers[0]]


def decode_mp3(name, data, offsets, channels, first, out):
    numbers, buffers = _call(DECODE_MP3, [channels, first, *out.shape], data, offsets, out)
    _fill(out, buffers[2])
    return numbers[0], numbers[1]


def plan_resampling(block, hop, response):
    numbers, _ = _call(RESAMPLE, [*block, *hop], response)
    return ([*block, *hop], response) if numbers[0] else None


def resample(name, plan, samples, out):
    sizes, response = plan
    _fill(out, _call(RESAMPLE, [*sizes, *samples.shape, *out.shape], response, samples, out)[1][2])


def convert_pcm16(data, out):
    _fill(out, _call(CONVERT_PCM16, [], data, out)[1][1])


def scan_ogg(data):
    numbers, buffers = _call(SCAN_OGG, [0, 0, 0], data, bytes(len(data)), bytes(2 * len(data)))
    return (buffers[1][: numbers[1]], buffers[2][: numbers[2]]) if numbers[0] else None


def read_tar_header(data, at, verify):
    (is_read, length, kind, size), (path,) = _call(READ_TAR_HEADER, [verify, 0, 0, 0], data[at:])
    return (path[:length].decode("utf-8", "surrogateescape"), kind, size) if is_read else None


sys.modules["shardaudio.audio._kernel"] = sys.modules[__name__]
