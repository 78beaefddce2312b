"""Builds the C extension with AddressSanitizer and UBSan, and runs its tests on that build."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv -g1 -DNO_UNROLLING"
NAMES = ["flac", "flac_kernel", "mp3_kernel", "resample", "ogg_scan", "binding", "tar_header"]
TESTS = [ROOT / f"tests/audio/test_{name}.py" for name in NAMES]
LEFT_OUT = "soundfile or full_scale"  # The first runs none of our C, and the second is too slow.


def main():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "lib")
        subprocess.run(
            [sys.executable, "setup.py", "-q", "build", "-b", folder, "--build-lib", library],
            cwd=ROOT,
            env=os.environ | {"CC": "gcc", "CFLAGS": FLAGS, "LDFLAGS": FLAGS},
            check=True,
        )
        (extension,) = library.glob("shardaudio/audio/_kernel*.so")
        if not all(mark in extension.read_bytes() for mark in (b"__asan_report", b"__ubsan_")):
            sys.exit("The extension was built without the sanitizers.")

        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True)
        variables = {
            "LD_PRELOAD": runtime.strip(),
            # Python frees little at exit, and allocates too often to note each call's stack.
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
            "PYTHONMALLOC": "malloc",
        }
        # `python -m` puts the working directory, and so this build, first on the path.
        # A sanitizer's report would be lost in pytest's capture of file descriptors.
        pytest = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *TESTS]
        pytest += ["-k", f"not ({LEFT_OUT})", *sys.argv[1:]]
        return subprocess.call(pytest, cwd=library, env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(main())
