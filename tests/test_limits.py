"""Each limit refuses quickly and in little memory, can be raised, and lies above real use."""

import bz2
import collections
import gzip
import io
import multiprocessing
import os
import re
import struct
import sys
import tarfile
import traceback
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import zstandard
from support.flac_writer import coded_number, crc, pack
from support.outside import ROOT, program
from support.shards import COMPRESSORS, keys_of, tar_bytes, write, zip_bytes
from support.sounds import encode, signal

import shardaudio as sa
from shardaudio.formats._groups import bring_together
from shardaudio.formats._keys import Naming
from shardaudio.storage._urls import expand_urls

MIB, GIB = 1 << 20, 1 << 30
MOST_SECONDS, MOST_BYTES = 10, GIB
HOUR = 3600 * 48000


@pytest.fixture(autouse=True)
def _restore_limits():
    before = sa.limits()
    yield
    sa.limits(**before)


def capped(action, seconds=MOST_SECONDS):
    """Run in a child that is killed after `seconds` of CPU, and cannot map MOST_BYTES more."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's caps on memory")
    import resource

    def run(pipe):
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MOST_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)
        torch.set_num_threads(1)
        try:
            pipe.send(action())
        except sa.ShardAudioError as error:
            pipe.send(str(error))
        except BaseException:
            pipe.send(AssertionError(traceback.format_exc()))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run, args=(sender,))
    child.start()
    sender.close()
    try:
        result = receiver.recv() if receiver.poll(120) else AssertionError("the child hangs")
    except EOFError:
        result = AssertionError("the child was killed")
    child.kill()
    child.join()
    if isinstance(result, AssertionError):
        raise result
    return result


def header(name, size, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo(name)
    entry.size, entry.type = size, kind
    return entry.tobuf(tarfile.GNU_FORMAT)


def sparse_tar(path, head, size):
    """One member of `size` bytes, which are zeros after `head`."""
    path.write_bytes(head)
    os.truncate(path, 512 + size + -size % 512 + 1024)
    return str(path)


def wav_header(channels, rate, size):
    pcm = 16, 1, channels, rate, 0, 2 * channels & 0xFFFF, 16
    return struct.pack(
        "<4sI4s4sIHHIIHH4sI", b"RIFF", size + 36, b"WAVE", b"fmt ", *pcm, b"data", size
    )


def constant_flac(blocks, size, states_length=True):
    """8 channels at 48 kHz, each 1/4 throughout, in about 35 bytes a block."""
    fields = 48000 << 44 | 7 << 41 | 15 << 36 | blocks * size * states_length
    parts = [b"fLaC\x80\0\0\x22", struct.pack(">HH6xQ16x", size, size, fields)]
    for number in range(blocks):
        frame = b"\xff\xf8\x7a\x78" + pack(coded_number(number)) + struct.pack(">H", size - 1)
        frame += bytes([crc(frame, 7, 8)]) + b"\0\x20\0" * 8
        parts.append(frame + struct.pack(">H", crc(frame, 0x8005, 16)))
    return b"".join(parts)


def zeros(compress, size):
    """In several streams, so that making them costs next to nothing."""
    return compress(bytes(4 * MIB)) * (size // (4 * MIB))


def stream(url):
    collections.deque(sa.WebDataset(url).decode("audio"), 0)


def batches(url):
    collections.deque(sa.WebDataset(url).audio_batches(1, sample_rate=16000), 0)


def piped(url):
    stream(f"pipe:cat {url}")


def indexed(url):
    return sa.Shards(url, "audio", workers=1)[0]


def huge_member(path):
    return sparse_tar(path, header("a.bin", 9 * GIB), 9 * GIB)


def tar_bomb(compression):
    compress = COMPRESSORS[compression]
    return lambda path: write(path, compress(header("a.bin", 4 * GIB)) + zeros(compress, 4 * GIB))


def bomb_of_many_members(path):
    compress = COMPRESSORS["zst"]
    body = zeros(compress, 16 * MIB)
    return write(path, b"".join(compress(header(f"a.{n}", 16 * MIB)) + body for n in range(500)))


def zip_stating(path, names, stored, size, crc=0):
    """bzip2 members, whose directory states `size`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, stored)
            entry = archive.getinfo(name)
            entry.compress_type, entry.file_size, entry.CRC = zipfile.ZIP_BZIP2, size, crc
    return str(path)


def zip_bomb(path):
    return zip_stating(path, ["a.bin"], zeros(bz2.compress, 3 * GIB), 3 * GIB)


def zip_bomb_of_many_members(path):
    data = bytes(8 * MIB)
    names = [f"a.{n}" for n in range(500)]
    return zip_stating(path, names, bz2.compress(data), len(data), zipfile.crc32(data))


def huge_header(kind):
    return lambda path: sparse_tar(path, header("././@LongLink", 4 * GIB, kind), 4 * GIB)


def endless_headers(path):
    block = header("PaxHeader", 0, tarfile.XHDTYPE)
    return write(path, zstandard.compress(block * 8192) * 4000)


def member(name, make, pack=tar_bytes, *options):
    return lambda path: write(path, pack([(name, make())], *options))


def npz_bomb():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("x.npy", b"")
        archive.getinfo("x.npy").file_size = 3 * GIB
    return buffer.getvalue()


def wav(channels=1, rate=16000, frames=1000):
    return wav_header(channels, rate, 2 * channels * frames) + bytes(2 * channels * frames)


def long_wav(path):
    size = 5 * GIB
    path.write_bytes(wav_header(1, 16000, 0))
    os.truncate(path, 44 + size)
    return str(path)


def load_integers(path):
    return sa.load(path, normalize=False)


LONG_NAME = "n" * 60_000 + ".txt"
SHARD_READERS = stream, piped, indexed
AUDIO_READERS = stream, batches, indexed
FAR_PAST = {
    "member": ("member_bytes", huge_member, SHARD_READERS),
    **{f"tar.{c}": ("decompressed_bytes", tar_bomb(c), [stream]) for c in COMPRESSORS},
    "tar of many": ("decompressed_bytes", bomb_of_many_members, [stream]),
    "zip": ("decompressed_bytes", zip_bomb, SHARD_READERS),
    "zip of many": ("decompressed_bytes", zip_bomb_of_many_members, [stream, indexed]),
    "wav.gz": (
        "decompressed_bytes",
        member("a.wav.gz", lambda: zeros(gzip.compress, 4 * GIB)),
        [stream, batches],
    ),
    "npz": ("decompressed_bytes", member("a.npz", npz_bomb), [stream]),
    "pax header": ("header_bytes", huge_header(tarfile.XHDTYPE), SHARD_READERS),
    "GNU header": ("header_bytes", huge_header(tarfile.GNUTYPE_LONGNAME), SHARD_READERS),
    "endless headers": ("header_bytes", endless_headers, [stream]),
    "tar name": (
        "name_length",
        member(LONG_NAME, bytes, tar_bytes, tarfile.PAX_FORMAT),
        SHARD_READERS,
    ),
    "zip name": ("name_length", member(LONG_NAME, bytes, zip_bytes), SHARD_READERS),
    "FLAC": (
        "decoded_samples",
        member("a.flac", lambda: constant_flac(4200, 65535)),
        AUDIO_READERS,
    ),
    "FLAC of no length": (
        "decoded_samples",
        member("a.flac", lambda: constant_flac(4200, 65535, states_length=False)),
        [stream],
    ),
    "WAV": ("decoded_samples", long_wav, [sa.load, load_integers]),
    "channels": ("channels", member("a.wav", lambda: wav(65535, frames=2)), AUDIO_READERS),
    "rate": ("sample_rate", member("a.wav", lambda: wav(rate=2**32 - 1)), AUDIO_READERS),
    "low rate": ("upsampling", member("a.wav", lambda: wav(rate=1, frames=100_000)), [batches]),
    "JSON": ("json_depth", member("a.json", lambda: b'[{"a":' * 1_000_000), [stream, indexed]),
    "range": ("urls", lambda path: f"{path}-{{0..999999999999}}.tar", [stream, indexed]),
    "ranges": ("urls", lambda path: f"{path}" + "{0..999}{a,b}" * 9, [stream]),
}


@pytest.mark.parametrize("case", FAR_PAST)
def test_input_past_a_limit_gets_a_quick_error_in_little_memory(case, tmp_path):
    name, make, readers = FAR_PAST[case]
    url = make(tmp_path / "input")
    for read in readers:
        message = str(capped(lambda read=read: read(url)))
        assert f"shardaudio.limits({name}=...)" in message, read.__name__
        assert read is piped or str(tmp_path / "input") in message


def test_every_limit_is_tested_and_documented():
    assert {name for name, _, _ in FAR_PAST.values()} == set(AT_THE_LIMIT) == set(sa.limits())
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+)", (ROOT / "docs/formats.md").read_text(), re.M)
    assert {name: int(value.replace(",", "")) for name, value in rows} == sa.limits()


def three_shards(path):
    for number in range(3):
        write(path.with_name(f"{number}.tar"), tar_bytes([("a.txt", b"")]))
    return str(path.with_name("{0..2}.tar"))


AT_THE_LIMIT = {
    "member_bytes": (5000, member("a.bin", lambda: bytes(5000))),
    "decompressed_bytes": (MIB, member("a.bin.gz", lambda: gzip.compress(bytes(MIB)))),
    "header_bytes": (512 + 205, member("n" * 200 + ".txt", bytes, tar_bytes, tarfile.GNU_FORMAT)),
    "name_length": (60_004, member(LONG_NAME, bytes, tar_bytes, tarfile.GNU_FORMAT)),
    "decoded_samples": (6000, member("a.flac", lambda: encode(signal(3000, 2)))),
    "channels": (300, member("a.wav", lambda: wav(300))),
    "sample_rate": (5_000_000, member("a.wav", lambda: wav(rate=5_000_000))),
    "upsampling": (320, member("a.wav", lambda: wav(rate=50, frames=10))),
    "json_depth": (300, member("a.json", lambda: b"[" * 300 + b"]" * 300)),
    "urls": (3, three_shards),
}


@pytest.mark.parametrize("name", AT_THE_LIMIT)
def test_a_limit_can_be_raised_to_just_what_is_needed(name, tmp_path):
    needed, make = AT_THE_LIMIT[name]
    url, read = make(tmp_path / "input"), batches if name == "upsampling" else stream
    sa.limits(**{name: needed - 1})
    with pytest.raises(sa.ShardAudioError, match=f"limit of {needed - 1:,}.*{name}="):
        read(url)
    assert sa.limits(**{name: needed})[name] == needed - 1
    read(url)


def test_a_sample_that_compresses_as_usual_may_be_larger_than_a_bomb(tmp_path):
    noise = np.random.default_rng(0).bytes
    members = [(f"a.{n}", noise(100_000) + bytes(100_000)) for n in range(20)]
    sa.limits(decompressed_bytes=MIB)
    for data in (tar_bytes(members), gzip.compress(tar_bytes(members)), zip_bytes(members)):
        assert keys_of(sa.WebDataset(write(tmp_path / "input", data))) == ["a"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_raised_limit_reaches_workers(method, tmp_path):
    url = write(tmp_path / "x.tar", tar_bytes([("a.wav", wav(300))]))
    early = multiprocessing.get_context(method).Process()  # This starts the fork server.
    early.start()
    early.join()
    dataset = sa.WebDataset(url).audio_batches(1)
    sa.limits(channels=300)
    loader = sa.WebLoader(dataset, num_workers=1, multiprocessing_context=method)
    assert [batch["audio"].shape for batch in loader] == [(1, 300, 1000)]


def test_the_environment_sets_a_limit(monkeypatch):
    monkeypatch.setenv("SHARDAUDIO_MAX_CHANNELS", "300")
    code = "import shardaudio; print(shardaudio.limits()['channels'])"
    assert int(program(sys.executable, "-c", code)) == 300


@pytest.mark.parametrize(
    ("values", "error"),
    [({"chanels": 1}, TypeError), ({"urls": 0}, ValueError), ({"urls": 1.5}, TypeError)],
)
def test_a_wrong_setting_changes_nothing(values, error):
    before = sa.limits()
    with pytest.raises(error):
        sa.limits(channels=1, **values)
    assert sa.limits() == before


def test_an_hour_of_8_channels_at_48_khz_is_within_the_limits(tmp_path):
    """benchmarks/scale.py decodes all of it, which takes 8 GB."""
    limits, size = sa.limits(), HOUR * 8 * 2
    assert limits["decoded_samples"] >= HOUR * 8
    assert limits["member_bytes"] > HOUR * 8 * 4
    flac = write(tmp_path / "a.flac", constant_flac(3600, 48000))
    head = header("a.wav", 44 + size) + wav_header(8, 48000, size)
    shard = sparse_tar(tmp_path / "x.tar", head, 44 + size)

    def last_seconds():
        with sa.Shards(shard, workers=1).open("a", "wav") as stream:
            ends = [sa.load(source, HOUR - 48000)[0].numpy() for source in (flac, stream)]
        return [(end.shape, end.min(), end.max()) for end in ends]

    # Indexing reads the whole member, which takes a slow processor about 10 s.
    assert capped(last_seconds, seconds=30) == [((8, 48000), 0.25, 0.25), ((8, 48000), 0, 0)]


def test_many_members_under_two_keys_take_no_quadratic_time():
    """Names such as speaker.0001.wav, in the order of a directory."""
    names = [f"speaker{n % 2}.{n}.wav" for n in range(200_000)]
    assert capped(lambda: list(map(len, bring_together(names, Naming())))) == [100_000] * 2


def test_a_pattern_may_name_very_many_shards():
    assert len(expand_urls("s3://corpus/{0..99}/{0000..0999}.tar")) == 100_000
