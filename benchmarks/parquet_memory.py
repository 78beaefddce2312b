"""The memory that reading Parquet and Arrow takes, at two sizes of one row group. It needs Linux.

    ./run bench parquet_memory [--rows 300]

Each clip is 200 kB of noise behind FLAC's mark, and is not decoded. A figure is how far a fresh
process's peak rises over three epochs, after its imports. The exit status is 1 if ten times the
rows cost more than 10 MB more.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

CLIP_BYTES, EPOCHS, LEVEL_MB = 200_000, 3, 10
FORMS = ("snappy", "zstd", "none", "arrow")


def write(path: str, form: str, count: int) -> None:
    clips = [{"bytes": b"fLaC" + os.urandom(CLIP_BYTES), "path": None} for _ in range(count)]
    table = pa.table({"id": range(count), "audio": clips})
    if form == "arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    else:
        pq.write_table(table, path, compression=form)


def with_pyarrow(path: str) -> int:
    """With the settings under which it holds the least."""
    if path.endswith("arrow"):
        return sum(map(len, pa.ipc.open_stream(pa.OSFile(path))))
    file = pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
    return sum(map(len, file.iter_batches(1, use_threads=False)))


def with_shardaudio(path: str) -> int:
    import shardaudio as sa

    return sum(len(sample["flac"]) > CLIP_BYTES for sample in sa.WebDataset(path))


def megabytes(name: str) -> float:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(read, tiny: str, paths: dict[int, str]) -> list[float]:
    read(tiny)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, peaks = megabytes("VmRSS"), []
    for count, path in paths.items():
        if any(read(path) != count for _ in range(EPOCHS)):
            sys.exit(f"{read.__name__} lost rows.")
        peaks.append(megabytes("VmHWM") - before)
    return peaks


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=300)
    rows, is_level = parser.parse_args().rows, True
    print(f"| Form | Reader | MB at {rows:,} rows | MB at {10 * rows:,} |\n|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    for form in FORMS:
        with tempfile.TemporaryDirectory() as folder:
            paths = {count: f"{folder}/{count}.{form}" for count in (1, rows, 10 * rows)}
            for count, path in paths.items():
                write(path, form, count)
            tiny = paths.pop(1)
            for read in (with_shardaudio, with_pyarrow):
                with ProcessPoolExecutor(1, context) as process:
                    few, many = process.submit(measure, read, tiny, paths).result()
                print(f"| {form} | {read.__name__[5:]} | {few:.0f} | {many:.0f} |")
                is_level &= read is with_pyarrow or many <= few + LEVEL_MB
    return int(not is_level)


if __name__ == "__main__":
    sys.exit(main())
