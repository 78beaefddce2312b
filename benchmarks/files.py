"""What a large manifest costs `sa.Files`: memory in each process, time to list it, and time for a
sample beside that of the same clips in a tar.

    python benchmarks/files.py [--rows 20000 200000]

Each row names a file of its own, but few of those exist: the rest are errors that a handler skips.
Each worker reads `--samples` shuffled rows. Memory is a process's peak resident size, less that of
the same run on a manifest of 100 rows. It needs Linux. It exits with 1 if a worker, forked or
spawned, gains 100 MB. That target is for `--rows 10000000`, which takes minutes.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from labels import TEXT, name, peak_megabytes

SHARDS = str(Path(__file__).parent.parent / "shards/train-*.tar")
TARGET_MEGABYTES = 100


def write_manifest(folder, rows):
    """Every tenth row's file exists, up to 2,000 of them."""
    folder.mkdir()
    with open(folder / "m.jsonl", "w") as file:
        for n in range(rows):
            file.write(
                f'{{"audio_filepath": "{name(n)}.wav", "duration": 3.5, "text": "{TEXT} {n}"}}\n'
            )
    for n in range(0, rows, max(rows // 2000, 10)):
        path = folder / f"{name(n)}.wav"
        path.parent.mkdir(exist_ok=True)
        path.touch()


class FirstRows:
    """A handler that ends its worker's pass after so many rows, and notes its memory."""

    def __init__(self, count, folder):
        self.left, self.folder = count, Path(folder)

    def __call__(self, error):
        self.left -= 1
        if self.left % 20 == 0:
            (self.folder / f"peak-{os.getpid()}").write_text(str(peak_megabytes()))
        return self.left > 0


def measure(folder, start_method, samples):
    import torch.utils.data

    import shardaudio as sa

    make, began = sa.Files, time.process_time()
    handler = FirstRows(int(samples), folder)
    dataset = make(f"{folder}/m.jsonl", handler, shardshuffle=True, empty_check=False)
    result = {"open": time.process_time() - began, "main": peak_megabytes()}
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context=start_method
    )
    for sample in loader:
        if sample["meta"]["text"] != f"{TEXT} {int(sample['__key__'][-9:])}":
            raise SystemExit(f"{sample['__key__']} has the wrong row")
    peaks = list(Path(folder).glob("peak-*"))
    result["worker"] = max(float(path.read_text()) for path in peaks)
    for path in peaks:
        path.unlink()
    return result


def in_new_process(folder, *arguments):
    command = [sys.executable, __file__, "--measure", str(folder), *map(str, arguments)]
    environment = os.environ | {"SHARDAUDIO_INDEX_DIR": str(folder / "index")}
    return json.loads(subprocess.check_output(command, env=environment))


def beside_tar(folder):
    """CPU time to batches of the demo clips as loose files, over that of the same in one tar."""
    import shardaudio as sa

    clips = itertools.cycle([sample["flac"] for sample in sa.WebDataset(SHARDS)])
    folder.mkdir()
    with open(folder / "m.jsonl", "w") as manifest:
        for n, clip in zip(range(2000), clips, strict=False):
            (folder / f"{n}.flac").write_bytes(clip)
            print(json.dumps({"path": f"{n}.flac", "text": TEXT}), file=manifest)
    pack = [sys.executable, "-m", "shardaudio", "pack", folder / "m.jsonl", folder / "a.tar"]
    subprocess.run(pack, check=True, capture_output=True)

    def seconds(dataset):
        began = time.process_time()
        for _ in dataset.audio_batches(32):
            pass
        return time.process_time() - began

    loose, tar = sa.Files(folder / "m.jsonl"), sa.WebDataset(folder / "a.tar")
    return sorted(seconds(loose) / seconds(tar) for _ in range(7))[3]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--samples", type=int, default=30_000)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(*args.measure)))
        return
    print("| Rows | First listing, CPU s | Its MB | On disk, MB | Later, CPU s | MB in a worker |")
    print("|---|---|---|---|---|---|")
    added = {}
    with tempfile.TemporaryDirectory() as scratch:
        for rows in (100, *args.rows):
            folder = Path(scratch, str(rows))
            write_manifest(folder, rows)
            fork, spawn = (in_new_process(folder, how, args.samples) for how in ("fork", "spawn"))
            if not added:
                bare = fork, spawn
            added[rows] = max(
                fork["worker"] - bare[0]["worker"], spawn["worker"] - bare[1]["worker"]
            )
            disk = sum(path.stat().st_size for path in folder.glob("index/*")) / 1e6
            print(
                f"| {rows:,} | {fork['open']:.1f} | {fork['main'] - bare[0]['main']:.0f} "
                f"| {disk:.0f} | {spawn['open']:.2f} | {added[rows]:.0f} |",
                flush=True,
            )
        ratio = beside_tar(Path(scratch, "clips"))
    print(f"\nLoose files to batches take {ratio:.2f} times the CPU of the same clips in a tar.")
    if max(added.values()) >= TARGET_MEGABYTES:
        sys.exit(f"A worker took {TARGET_MEGABYTES} MB or more.")


if __name__ == "__main__":
    main()
