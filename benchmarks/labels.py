"""What a large label file costs: memory in each worker, and time beside a dict of its rows and
the decoding of a clip.

    python benchmarks/labels.py [--rows 1000000] [--against CHECKOUT]

The samples are spread evenly over the rows, so that look-ups touch the whole table. Memory is each
process's peak resident size, less that of the same run without join(). It needs Linux.
`--against` also times another built checkout, such as the last release's.
"""

import argparse
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

TEXT = "a synthetic transcript of about as many letters as a real one has"


def name(number):
    return f"speaker{number // 1000:05}/utterance{number:09}"


def write_corpus(folder, rows, samples):
    with open(folder / "labels.jsonl", "w") as file:
        for n in range(rows):
            file.write(
                f'{{"audio_filepath": "{name(n)}.wav", "duration": 3.5, "text": "{TEXT} {n}"}}\n'
            )
    numbers = range(0, rows, max(rows // samples, 1))
    for shard in range(2):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for n in numbers[shard::2]:
                tar.addfile(tarfile.TarInfo(name(n) + ".flac"), io.BytesIO())


def peak_megabytes(process="self"):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) / 1e3


def check(sample):
    number = int(sample["__key__"][-9:])
    if "meta" in sample and sample["meta"]["text"] != f"{TEXT} {number}":
        raise SystemExit(f"{sample['__key__']} has the wrong row")
    return os.getpid()


def measure(folder, start_method, joins):
    import torch.utils.data

    import shardaudio as sa

    dataset = sa.WebDataset(f"{folder}/{{0..1}}.tar")
    began = time.process_time()
    if joins:
        dataset = dataset.join(f"{folder}/labels.jsonl")
    result = {"open": time.process_time() - began, "main": peak_megabytes()}
    if start_method == "none":
        began = time.process_time()
        count = sum(1 for _ in dataset.map(check))
        return result | {"sample": (time.process_time() - began) / count}
    loader = torch.utils.data.DataLoader(
        dataset.map(check),
        batch_size=1000,
        collate_fn=set,
        num_workers=2,
        multiprocessing_context=start_method,
        persistent_workers=True,
    )
    return result | {"worker": max(map(peak_megabytes, set().union(*loader)))}


def measure_dict(folder):
    """The usual way. It stops at a million rows, which already take most of a gigabyte."""
    before, began, rows = peak_megabytes(), time.process_time(), {}
    with open(f"{folder}/labels.jsonl") as file:
        for _, line in zip(range(1_000_000), file, strict=False):
            row = json.loads(line)
            rows[row["audio_filepath"]] = row
    seconds, megabytes = time.process_time() - began, peak_megabytes() - before
    return {"seconds": seconds / len(rows), "megabytes": megabytes / len(rows)}


def measure_decoding():
    """Seconds for a clip of the demo shards."""
    import shardaudio as sa

    shards = str(Path(__file__).parent.parent / "shards/train-*.tar")
    clips = [sample["flac"] for sample in sa.WebDataset(shards, shardshuffle=False)] * 100
    began = time.process_time()
    for clip in clips:
        sa.load(clip)
    return (time.process_time() - began) / len(clips)


def in_new_process(folder, *arguments, checkout=None):
    command = [sys.executable, __file__, "--measure", str(folder), *arguments]
    environment = os.environ | {"SHARDAUDIO_INDEX_DIR": str(folder / "index")}
    if checkout:
        environment |= {"SHARDAUDIO_INDEX_DIR": str(folder / "other"), "PYTHONPATH": checkout}
    return json.loads(subprocess.check_output(command, env=environment))


def without_and_with_join(folder, how, checkout=None):
    return [in_new_process(folder, how, *joins, checkout=checkout) for joins in ([], ["join"])]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--samples", type=int, default=40_000)
    parser.add_argument("--against", metavar="CHECKOUT")
    parser.add_argument("--measure", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        folder, how, *joins = args.measure
        print(json.dumps(measure_dict(folder) if how == "dict" else measure(folder, how, joins)))
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_corpus(folder, args.rows, args.samples)
        peer = in_new_process(folder, "dict")
        plain, first = without_and_with_join(folder, "none")
        table = sum(path.stat().st_size for path in folder.glob("index/*")) / 1e6
        print(f"{args.rows:,} rows, {(folder / 'labels.jsonl').stat().st_size / 1e6:,.0f} MB")
        print(f"a dict of them (scaled): {peer['megabytes'] * args.rows:,.0f} MB")
        print(
            f"first join(): {first['open']:.1f} CPU s, "
            f"{first['open'] / args.rows / peer['seconds']:.1f} times the dict's; "
            f"{first['main'] - plain['main']:+.0f} MB at the peak; {table:,.0f} MB on disk"
        )
        look_up = first["sample"] - plain["sample"]
        print(
            f"look-up: {look_up * 1e6:.0f} CPU µs a sample, "
            f"{look_up / measure_decoding():.2f} times the decoding of a 3 s FLAC clip"
        )
        if args.against:
            plain, first = without_and_with_join(folder, "none", args.against)
            theirs = first["sample"] - plain["sample"]
            print(
                f"{args.against}: first join() {first['open']:.1f} CPU s; look-up "
                f"{theirs * 1e6:.0f} CPU µs, and ours takes {look_up / theirs:.2f} of that"
            )
        for how in ("fork", "spawn"):
            plain, joined = without_and_with_join(folder, how)
            print(
                f"{how}: {joined['worker'] - plain['worker']:+.1f} MB in a worker; "
                f"a later join() takes {joined['open']:.2f} CPU s"
            )


if __name__ == "__main__":
    main()
