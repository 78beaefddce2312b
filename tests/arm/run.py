"""Builds the kernels for aarch64, and runs their tests under QEMU. Arguments go to pytest.

It needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FLAGS = ["-std=c11", "-O3", "-ffp-contract=fast", "-fwrapv", "-static"]
NAMES = ["flac", "flac_kernel", "mp3_kernel", "resample", "ogg_scan", "tar_header"]
TOO_SLOW = "full_scale or librispeech or any_wrong_bit"  # Other tests run the same code.


def main():
    kernel = ROOT / "shardaudio/audio/kernel"
    sources = [HERE / "server.c", *set(kernel.rglob("*.c")) - {kernel / "module.c"}]
    with tempfile.TemporaryDirectory() as folder:
        server = Path(folder, "server")
        subprocess.run(["aarch64-linux-gnu-gcc", *FLAGS, *sources, "-lm", "-o", server], check=True)
        variables = {"SHARDAUDIO_TEST_ARM_SERVER": str(server), "PYTHONPATH": str(HERE)}
        pytest = [sys.executable, "-m", "pytest", "-q", "-p", "emulated_kernel"]
        pytest += [ROOT / f"tests/audio/test_{name}.py" for name in NAMES]
        pytest += ["-k", f"not soundfile and not ({TOO_SLOW})", *sys.argv[1:]]
        return subprocess.call(pytest, cwd=ROOT, env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(main())
