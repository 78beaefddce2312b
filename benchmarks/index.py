"""The index of `Shards` at 10 million samples: bytes on disk, Python objects, and lookups.

    python benchmarks/index.py

One sparse 2 GB shard of 10,000 samples (a WAV of 2 to 12 s and a JSON, under 12-letter keys) is
hard-linked many times, with its index and checksums. One more shard has keys of its own. The exit
status is 1 if a target is missed.
"""

import argparse
import gc
import os
import pickle
import random
import struct
import sys
import tarfile
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import shardaudio as sa
from shardaudio.index._store import portable_index
from shardaudio.storage._address import Address

PER_SHARD = 10_000
MOST_BYTES, MOST_OBJECTS = 100, 0.01


def write_shard(path: Path, keys: Sequence[str]) -> None:
    generator = random.Random(0)
    with open(path, "wb") as file:
        for key in keys:
            size = 2 * generator.randrange(2 * 16000, 12 * 16000)
            pcm = b"fmt ", 16, 1, 1, 16000, 32000, 2, 16
            header = struct.pack(
                "<4sI4s4sIHHIIHH4sI", b"RIFF", size + 36, b"WAVE", *pcm, b"data", size
            )
            for extension, start, length in (("wav", header, size + 44), ("json", b"{}", 200)):
                entry = tarfile.TarInfo(f"{key}.{extension}")
                entry.size = length
                file.write(entry.tobuf() + start)
                file.seek(length - len(start) + -length % 512, os.SEEK_CUR)
        file.write(bytes(1024))
    Path(f"{path}.saidx").write_bytes(portable_index(Address.of(str(path))))


def microseconds(look_up: Callable[[Any], object], which: Sequence[Any]) -> float:
    before = time.process_time()
    for item in which:
        look_up(item)
    return (time.process_time() - before) / len(which) * 1e6


def measure(folder: Path, keys: list[str]) -> bool:
    before = time.process_time()
    shards = sa.Shards(folder / "*.tar", index_dir=folder)
    opened = time.process_time()
    shards[keys[0]]
    print(f"{len(shards):,} samples: opening takes {opened - before:.1f} s of CPU")
    print(f"the first lookup by key writes the key table: {time.process_time() - opened:.1f} s")
    positions = random.Random(0).sample(range(len(shards)), 2000)
    print(f"a sample's metadata by position: {microseconds(shards.info, positions):.0f} µs")
    print(f"a sample's metadata by key: {microseconds(shards.info, keys):.0f} µs")
    print(
        f"a whole sample by position, checked: {microseconds(shards.__getitem__, positions):.0f} µs"
    )

    gc.collect()
    blocks = sys.getallocatedblocks()
    tracemalloc.start()
    pickled = pickle.dumps(shards)
    worker = pickle.loads(pickled)
    for which in (*positions, *keys):
        worker[which]
    gc.collect()
    objects = (sys.getallocatedblocks() - blocks) / len(shards)
    heap = tracemalloc.get_traced_memory()[0]
    size = sum(path.stat().st_size for path in folder.glob("*.sa*")) / len(shards)
    print(f"a worker gets {len(pickled) / 1e6:.2f} MB, and then holds {heap / 1e6:.1f} MB")
    print(f"Python objects a sample: {objects:.4f} (target {MOST_OBJECTS})")
    print(f"bytes a sample, with checksums and key table: {size:.1f} (target {MOST_BYTES})")
    return size < MOST_BYTES and objects < MOST_OBJECTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=10_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, keys = Path(name), [f"own-{n:08}" for n in range(100)]
        write_shard(folder / "own.tar", keys)
        write_shard(folder / "0.tar", [f"utt-{n:08}" for n in range(PER_SHARD)])
        for number in range(1, arguments.samples // PER_SHARD):
            for suffix in (".tar", ".tar.saidx"):
                os.link(folder / f"0{suffix}", folder / f"{number}{suffix}")
        sys.exit(not measure(folder, keys))


if __name__ == "__main__":
    main()
