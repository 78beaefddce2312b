"""What crops and segments of long recordings cost, beside soundfile.

    python benchmarks/crop.py [--formats flac,mp3,ogg,opus,m4a]

FLAC: a 5 s crop from anywhere in 40 minutes of 8 channels, with and without a seek table. The
recording is the demo's synthetic speech with pauses, so that its bit rate is uneven. It takes the
`flac` program and 1 GB of temporary space. We read it from a tar through `Shards`; soundfile gets
the loose file, already open.

Lossy formats, made by the `ffmpeg` program from the same speech: a 1 s crop of three minutes, for
which each side opens the file's bytes anew; and all the 5 s segments of half an hour, through
`join`, beside one whole decode. soundfile reads no M4A, so there the peer is PyAV's whole decode.

The exit status is 1 if a target is missed.
"""

import argparse
import functools
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import av
import numpy as np
import soundfile

import shardaudio as sa

RATE, CHANNELS, CROP_SECONDS = 16000, 8, 5
MOST_SHARE, LEAST_RATIO = 0.02, 2.0
DEMO = Path(__file__).resolve().parents[1] / "shards" / "train-*.tar"
SECOND_BLOCK, PADDING, SEEK_TABLE = 42, 1, 3
LOSSY_SECONDS, SEGMENT_SECONDS = 180, 5
LOSSY = {
    "mp3": ["-ar 44100 -ac 2 -b:a 128k", "-ar 24000 -b:a 48k"],
    "ogg": ["-ar 44100 -ac 2 -c:a libvorbis", "-c:a libvorbis"],
    "opus": ["-ar 48000 -b:a 32k -compression_level 3"],
    "m4a": ["-aac_coder fast -aac_pns 0", "-aac_coder fast -b:a 24k"],
}
MUST_MATCH_SOUNDFILE = ("mp3", "ogg")
LEAST_SEGMENT_RATIO = 0.5


def demo_speech() -> list[np.ndarray]:
    demo = sa.WebDataset(DEMO, shardshuffle=False).decode("audio")
    return [sample["flac"][0][0].numpy() for sample in demo]


def write_meeting(path: str, frames: int) -> None:
    generator = np.random.default_rng(0)
    clips = demo_speech()
    noise = generator.normal(0, 12, (RATE * 60, CHANNELS)).astype(np.int16)
    raw = f"--force-raw-format --endian=little --sign=signed --bps=16 --channels={CHANNELS}"
    size = f"--sample-rate={RATE} --input-size={frames * CHANNELS * 2}"
    command = ["flac", "-s", *raw.split(), *size.split(), "-S", "10s", "-o", path, "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as encoder:
        while frames:
            speech = clips[generator.integers(len(clips))]
            turn = noise[: len(speech) + int(RATE * generator.uniform() ** 6 * 20)].copy()
            gains = generator.uniform(1000, 20000, CHANNELS).astype(np.float32)
            turn[: len(speech)] += (speech[:, None] * gains).astype(np.int16)
            encoder.stdin.write(turn[:frames].astype("<i2").tobytes())
            frames -= len(turn[:frames])
    if encoder.returncode:
        sys.exit("flac failed")


def drop_seek_table(path: str) -> None:
    with open(path, "r+b") as file:
        if file.read(SECOND_BLOCK + 1)[-1] != SEEK_TABLE:
            sys.exit("flac wrote no seek table")
        file.seek(SECOND_BLOCK)
        file.write(bytes([PADDING]))


def contest(name: str, path: str, crops: int) -> bool:
    folder, count = os.path.dirname(path), RATE * CROP_SECONDS
    with tarfile.open(f"{folder}/meetings.tar", "w") as tar:
        tar.add(path, "meeting.flac")
    shards = sa.Shards(tar.name, index_dir=folder)
    last = shards.info("meeting").num_frames - count
    starts = [0, last, *np.random.default_rng(1).integers(0, last, crops).tolist()]

    def ours(start: int) -> np.ndarray:
        return sa.load(shards.open("meeting", "flac"), start, count)[0].numpy()

    def peer(start: int) -> np.ndarray:
        file.seek(start)
        return file.read(count, dtype="float32").T

    shares, seconds = [], {ours: [], peer: []}
    with soundfile.SoundFile(path) as file:
        for start in starts:
            with mock.patch("os.pread", wraps=os.pread) as pread:
                np.testing.assert_array_equal(ours(start), peer(start))
            shares.append(sum(call.args[1] for call in pread.mock_calls) / os.path.getsize(path))
        for _ in range(5):
            for read, times in seconds.items():
                before = time.process_time()
                for start in starts:
                    read(start)
                times.append((time.process_time() - before) / len(starts))
    mine, theirs = map(statistics.median, seconds.values())
    print(
        f"{name}: {mine * 1e3:.2f} ms of CPU a crop, soundfile {theirs * 1e3:.2f} ms: "
        f"{theirs / mine:.2f} times as fast (target {LEAST_RATIO}); reads at most "
        f"{max(shares):.2%} of {os.path.getsize(path) / 1e6:.0f} MB (target {MOST_SHARE:.0%})"
    )
    return min(shares) > 0 and max(shares) < MOST_SHARE and theirs / mine >= LEAST_RATIO


def flac_contests(folder: str, minutes: int, crops: int) -> bool:
    path = os.path.join(folder, "meeting.flac")
    write_meeting(path, RATE * 60 * minutes)
    with_table = contest("FLAC with a seek table", path, crops)
    drop_seek_table(path)
    return contest("FLAC without one", path, crops) and with_table


def write_lossy(path: Path, options: str, seconds: int) -> bytes:
    speech = np.resize(np.concatenate(demo_speech()), seconds * RATE)
    command = f"ffmpeg -v error -y -f f32le -ar {RATE} -i - {options}".split()
    subprocess.run([*command, path], input=speech.tobytes(), check=True)
    return path.read_bytes()


def race(name: str, ours: Callable, peer: Callable, peer_name: str, rounds: int = 5) -> float:
    """How many times as fast as the peer we are, in turns."""
    seconds = {ours: [], peer: []}
    for _ in range(rounds):
        for work, times in seconds.items():
            before = time.process_time()
            work()
            times.append(time.process_time() - before)
    mine, theirs = map(statistics.median, seconds.values())
    print(
        f"  {name}: {mine * 1e3:.1f} ms of CPU, {peer_name} {theirs * 1e3:.1f} ms: "
        f"{theirs / mine:.2f} times as fast"
    )
    return theirs / mine


def decode_whole(extension: str, data: bytes) -> None:
    if extension != "m4a":
        soundfile.read(io.BytesIO(data), dtype="float32")
        return
    with av.open(io.BytesIO(data)) as file:
        for frame in file.decode(audio=0):
            frame.to_ndarray()


def lossy_crops(extension: str, data: bytes, crops: int) -> bool:
    whole, rate = sa.load(data)
    starts = np.random.default_rng(1).integers(0, whole.shape[1] - rate, crops).tolist()
    for start in starts[:3]:
        np.testing.assert_array_equal(sa.load(data, start, rate)[0], whole[:, start : start + rate])

    def placed() -> None:
        for start in starts:
            sa.load(data, start, rate)

    def at_random() -> None:
        for _ in starts:
            sa.Audio(crop_seconds=1)(f".{extension}", data)

    def peer() -> None:
        for start in starts:
            soundfile.read(io.BytesIO(data), rate, start, dtype="float32")

    if extension == "m4a":
        del starts[5:]
        whole_decode = lambda: decode_whole(extension, data), "one decode by PyAV", 3
        race("its length", lambda: sa.info(data), *whole_decode)
        race(f"{len(starts)} crops by load", placed, *whole_decode)
        return True
    ratios = [race(f"{crops} random crops", at_random, peer, "soundfile")]
    if extension in MUST_MATCH_SOUNDFILE:  # `load` decodes Opus from the start.
        ratios.append(race(f"{crops} crops by load", placed, peer, "soundfile"))
    return extension not in MUST_MATCH_SOUNDFILE or min(ratios) >= 1


def lossy_segments(path: Path, seconds: int) -> bool:
    """Quadratic work would take many whole decodes."""
    extension, data, starts = path.suffix[1:], path.read_bytes(), range(0, seconds, SEGMENT_SECONDS)
    with tarfile.open(path.with_suffix(".tar"), "w") as tar:
        tar.add(path, path.name)
    rows = [{"path": path.name, "offset": start, "duration": SEGMENT_SECONDS} for start in starts]
    path.with_suffix(".json").write_text(json.dumps(rows))
    dataset = sa.WebDataset(tar.name).join(path.with_suffix(".json")).decode("audio")

    def ours() -> None:
        if sum(1 for _ in dataset) != len(rows):
            sys.exit("segments are missing")

    peer_name = f"one decode by {'PyAV' if extension == 'm4a' else 'soundfile'}"
    peer = functools.partial(decode_whole, extension, data)
    return race(f"{len(rows)} segments", ours, peer, peer_name, rounds=1) >= LEAST_SEGMENT_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", default=",".join(["flac", *LOSSY]))
    parser.add_argument("--minutes", type=int, default=40, help="of the FLAC recording")
    parser.add_argument("--segment-minutes", type=int, default=30)
    parser.add_argument("--crops", type=int, default=100)
    arguments = parser.parse_args()
    formats, met = arguments.formats.split(","), []
    if unknown := set(formats) - {"flac", *LOSSY}:
        parser.error(f"unknown formats: {', '.join(sorted(unknown))}")
    print(f"back end: {sa.backend()}")
    with tempfile.TemporaryDirectory() as folder:
        if "flac" in formats:
            met.append(flac_contests(folder, arguments.minutes, arguments.crops))
        for extension in filter(LOSSY.get, formats):
            path, seconds = Path(folder, f"talk.{extension}"), 60 * arguments.segment_minutes
            for options in LOSSY[extension]:
                print(f"{extension} {options}")
                data = write_lossy(path, options, LOSSY_SECONDS)
                met.append(lossy_crops(extension, data, arguments.crops))
            write_lossy(path, options, seconds)
            met.append(lossy_segments(path, seconds))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
