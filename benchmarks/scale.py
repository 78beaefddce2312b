"""Shards of ten times the usual size: time stays linear, and memory small.

    python benchmarks/scale.py [members] [bytes] [pass] [hour]

Each reading runs in a process of its own. Memory is its peak above what it held before, so this
needs Linux. The shards are written to TMPDIR, up to 10 GB at once, and deleted. `hour` needs 9 GB
of memory. The exit status is 1 if a target is missed.
"""

import argparse
import functools
import gzip
import io
import multiprocessing
import os
import random
import re
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import soundfile
import webdataset

import shardaudio as sa
from shardaudio.formats._keys import Naming
from shardaudio.formats.tar._archive import TarArchive
from shardaudio.formats.tar._sorted import _sorted_files, count_if_sorted
from shardaudio.storage._local import local_file_of, open_local

MOST_GROWTH = 15
"""The time for ten times the size, over the time for the usual size."""
MOST_MEGABYTES = 100

Members = Iterable[tuple[str, bytes]]


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float


def memory(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def cost_of(action: Callable[[], object], repeats: int = 3) -> Cost:
    """The least time and the most memory of several runs."""

    def run(pipe: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        held, before = memory("VmRSS"), time.process_time()
        action()
        pipe.send(Cost(time.process_time() - before, memory("VmHWM") - held))

    context, costs = multiprocessing.get_context("fork"), []
    for _ in range(repeats):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=run, args=(sender,))
        child.start()
        sender.close()
        costs.append(receiver.recv())
        child.join()
    return Cost(min(cost.cpu_seconds for cost in costs), max(cost.megabytes for cost in costs))


def read_all(dataset: Iterable[dict[str, Any]], count: int) -> None:
    whole = sum("wav" in sample and "json" in sample for sample in dataset)
    if whole != count:
        raise RuntimeError(f"{whole:,} of {count:,} samples came whole")


def wav(frames: int, channels: int = 1, rate: int = 16000) -> bytes:
    buffer = io.BytesIO()
    noise = np.random.default_rng(0).integers(-3000, 3000, (frames, channels), np.int16)
    soundfile.write(buffer, noise, rate, format="WAV")
    return buffer.getvalue()


def members(count: int, audio: bytes) -> Iterator[tuple[str, bytes]]:
    for number in range(count):
        yield f"clips/utt-{number:08}.wav", audio
        yield f"clips/utt-{number:08}.json", b'{"text": "ten times the usual size"}'


def write_tar(path: Path, files: Members, opener: Callable[..., Any] = open) -> None:
    with opener(path, "wb") as file:
        for name, data in files:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            file.writelines((entry.tobuf(), data, bytes(-len(data) % 512)))
        file.write(bytes(1024))


def write_unsorted_tar(path: Path, files: Members) -> None:
    listed = list(files)
    write_tar(path, random.Random(0).sample(listed, len(listed)))


def write_tar_gz(path: Path, files: Members) -> None:
    write_tar(path, files, functools.partial(gzip.open, compresslevel=1))


def write_zip(path: Path, files: Members) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files:
            archive.writestr(name, data)


def read_from_disk(path: Path, count: int) -> None:
    """The page cache would hold the usual size, and perhaps not the large one."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    read_all(sa.WebDataset(path).decode("audio"), count)


def compare(
    title: str, path: Path, write: Callable[[Path, Members], None], count: int, audio: bytes
) -> bool:
    costs = []
    for size in (count, 10 * count):
        write(path, members(size, audio))
        costs.append(cost_of(functools.partial(read_from_disk, path, size)))
    usual, large = costs
    growth = large.cpu_seconds / usual.cpu_seconds
    print(
        f"{title}: {usual.cpu_seconds:.2f} s and {usual.megabytes:.0f} MB, then "
        f"{large.cpu_seconds:.2f} s and {large.megabytes:.0f} MB; {growth:.1f} times the time "
        f"(targets: {MOST_GROWTH} times, {MOST_MEGABYTES} MB)"
    )
    return growth <= MOST_GROWTH and large.megabytes <= MOST_MEGABYTES


def many_members(path: Path) -> bool:
    writers = {
        "tar": write_tar,
        "unsorted tar": write_unsorted_tar,
        "tar.gz": write_tar_gz,
        "zip": write_zip,
    }
    results = [
        compare(f"{name}, 10,000 and 100,000 members", path, write, 5000, wav(1000))
        for name, write in writers.items()
    ]
    return all(results)


def many_bytes(path: Path) -> bool:
    return compare("tar, 1 and 10 GB", path, write_tar, 1000, wav(500_000))


def survey(path: Path) -> None:
    """All that is done before the first sample of a local tar."""
    _sorted_files.clear()
    with open_local(str(path)) as stream:
        file = local_file_of(stream)
        if file is None or count_if_sorted(TarArchive(stream), file, Naming()) is None:
            raise RuntimeError("the tar is local and sorted")


def reads_of_survey(path: Path) -> int:
    """On a network mount, each may take a round trip."""
    with mock.patch("os.preadv", side_effect=os.preadv) as spy:
        survey(path)
    return spy.call_count


def header_pass(path: Path) -> bool:
    is_met = True
    for count, frames in ((2000, 100_000), (50_000, 1000)):
        write_tar(path, members(count, wav(frames)))
        alone = cost_of(lambda: survey(path)).cpu_seconds
        ours = cost_of(lambda n=count: read_all(sa.WebDataset(path), n)).cpu_seconds
        theirs = cost_of(
            lambda n=count: read_all(webdataset.WebDataset(str(path), shardshuffle=False), n)
        ).cpu_seconds
        print(
            f"header pass, {count:,} clips of {frames // 500} kB: {alone / count * 5e5:.1f} µs a "
            f"member, {alone / ours:.0%} of reading without decoding, which takes "
            f"{ours / theirs:.2f} of webdataset's time (target: 1); the pass makes "
            f"{reads_of_survey(path):,} reads"
        )
        is_met &= ours <= theirs
    return is_met


def hour(path: Path) -> bool:
    second = wav(48000, 8, 48000)
    header = second[:40] + (3600 * (len(second) - 44)).to_bytes(4, "little")
    write_tar(path, [("a.wav", b"".join([header, *[second[44:]] * 3600]))])

    def read() -> None:
        ((audio, _),) = (sample["wav"] for sample in sa.WebDataset(path).decode("audio"))
        if audio.shape != (8, 3600 * 48000) or not audio[:, -48000:].equal(sa.load(second)[0]):
            raise RuntimeError("the hour came out wrong")

    cost = cost_of(read, repeats=1)
    print(f"an hour of 8 channels at 48 kHz: {cost.cpu_seconds:.1f} s, {cost.megabytes:,.0f} MB")
    return True


def main() -> None:
    parts = {"members": many_members, "bytes": many_bytes, "pass": header_pass, "hour": hour}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shard")
        write_tar(path, members(1, wav(1000)))
        read_all(sa.WebDataset(path).decode("audio"), 1)  # So that no reading pays for imports.
        results = [parts[name](path) for name in chosen]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
