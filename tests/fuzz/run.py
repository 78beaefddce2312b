"""Fuzzes the kernels: python tests/fuzz/run.py SECONDS [--only NAME] [--corpus FOLDER]

Each runs for SECONDS. It needs clang with libFuzzer, and libFLAC's headers. The portable code gets
16 lanes here, so that AVX-512's width is tried on any processor.
"""

import argparse
import random
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
KERNEL = TESTS.parent / "shardaudio/audio/kernel"
SANITIZERS = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
FLAGS = ["-O2", "-g", "-DNO_UNROLLING", "-DPORTABLE_WIDTH=16", "-Wno-psabi", *SANITIZERS]
LINK = {"flac": ["-Wl,--wrap=flac_crc8,--wrap=flac_crc16_holds", "-lFLAC"]}
sys.path.insert(0, str(TESTS))


def flac_seed(rng):
    from support.flac_writer import random_stream

    channels, depth = rng.choice([1, 1, 2, 2, 3]), rng.choice([8, 16, 16, 17, 24, 31, 32])
    size = rng.choice([None, 16, 64, 192])
    _, frames, _ = random_stream(rng, channels, depth, rng.choice([1, 3, 10, 18]), size)
    prefix = bytes([channels - 1, depth - 4, rng.randrange(256), 0, (size or 1) - 1])
    return prefix + b"".join(frames)


def mp3_seed(rng):
    from support.mp3_writer import MODES, RATES, random_frames

    rate, mode, count = rng.choice(RATES), rng.choice(list(MODES)), rng.choice([1, 2, 4, 10])
    frames = random_frames(rng, rate, mode, count, rng.random() < 0.3)
    prefix = bytes([rng.randrange(256) | (mode != "mono")]) + rng.randbytes(3)
    return prefix + b"".join(struct.pack(">H", len(frame)) + frame for frame in frames)


def resample_seed(rng):
    blocks = [rng.choice([8, 9, 16, 35, 44]) * rng.choice([8, 13, 17, 19, 23]) for _ in range(2)]
    lengths = rng.randrange(20000), rng.randrange(20000)
    numbers = *blocks, *(block // 2 for block in blocks), min(blocks) // 2, rng.randrange(3)
    return struct.pack("8H", *numbers, *lengths) + rng.randbytes(37)


def ogg_seed(rng):
    from support.ogg import paged

    packets = [rng.randbytes(rng.choice([0, 1, 30, 255, 700])) for _ in range(rng.randint(1, 6))]
    return paged(packets, rng.choice([1, 3, 255]))


def tar_seed(rng):
    entry = tarfile.TarInfo("d/" * rng.randrange(100) + "a.wav")
    entry.size = rng.randrange(8**11)
    return entry.tobuf(tarfile.USTAR_FORMAT)


SEEDS = {
    "flac": flac_seed,
    "mp3": mp3_seed,
    "resample": resample_seed,
    "ogg": ogg_seed,
    "tar": tar_seed,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=int)
    parser.add_argument("--only", choices=SEEDS)
    parser.add_argument("--corpus", type=Path, help="keeps the inputs for a later run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        objects = []
        for source in set(KERNEL.rglob("*.c")) - {KERNEL / "module.c"}:
            objects.append(Path(folder, f"{len(objects)}.o"))
            subprocess.run(["clang", *FLAGS, "-c", source, "-o", objects[-1]], check=True)
        for name in [arguments.only] if arguments.only else SEEDS:
            fuzzer, corpus = Path(folder, f"{name}_fuzzer"), Path(arguments.corpus or folder, name)
            corpus.mkdir(parents=True, exist_ok=True)
            rng = random.Random(0)
            for number in range(200):
                (corpus / str(number)).write_bytes(SEEDS[name](rng))
            sources = [TESTS / f"fuzz/{name}_fuzzer.c", *objects, *LINK.get(name, [])]
            subprocess.run(["clang", *FLAGS, *sources, "-o", fuzzer], check=True)
            options = ["-seed=1", "-timeout=60", "-max_len=16384", "-verbosity=0"]
            options += [f"-max_total_time={arguments.seconds}", "-print_final_stats=1"]
            subprocess.run([fuzzer, *options, corpus], check=True)


if __name__ == "__main__":
    main()
