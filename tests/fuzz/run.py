"""Fuzzes the FLAC kernel against libFLAC: python tests/fuzz/run.py SECONDS [FOLDER]

It needs clang with libFuzzer, and libFLAC's headers. FOLDER keeps the corpus for a later run.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
KERNEL = TESTS.parent / "shardaudio/audio/kernel"
SANITIZERS = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
FLAGS = ["-O2", "-g", "-DNO_UNROLLING", *SANITIZERS]
LINK = ["-Wl,--wrap=flac_crc8,--wrap=flac_crc16_holds", "-lFLAC"]


def write_seeds(folder):
    sys.path.insert(0, str(TESTS))
    from support.flac_writer import random_stream

    rng = random.Random(0)
    for number in range(200):
        channels, depth = rng.choice([1, 1, 2, 2, 3]), rng.choice([8, 16, 16, 17, 24, 31, 32])
        size = rng.choice([None, 16, 64, 192])
        _, frames, _ = random_stream(rng, channels, depth, rng.choice([1, 3, 10, 18]), size)
        prefix = bytes([channels - 1, depth - 4, rng.randrange(256), 0, (size or 1) - 1])
        (folder / str(number)).write_bytes(prefix + b"".join(frames))


def main(seconds, corpus=None):
    sources = [path for path in KERNEL.glob("*.c") if path.name != "module.c"]
    with tempfile.TemporaryDirectory() as folder:
        fuzzer, corpus = Path(folder, "fuzzer"), Path(corpus or Path(folder, "corpus"))
        corpus.mkdir(exist_ok=True)
        write_seeds(corpus)
        target = TESTS / "fuzz/flac_fuzzer.c"
        subprocess.run(["clang", *FLAGS, target, *sources, *LINK, "-o", fuzzer], check=True)
        options = ["-seed=1", f"-max_total_time={int(seconds)}", "-timeout=60", "-max_len=16384"]
        return subprocess.call([fuzzer, *options, corpus])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
