"""The package as a user gets it: installed outside the checkout, it runs the main job."""

import os
import re
import runpy
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from support.outside import ROOT, program

from shardaudio.audio._backend import available_backends

FOLDERS = ("benchmarks", "docs", "examples", "shardaudio", "shards", "tests")
FILES = ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "run", "setup.cfg", "setup.py")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")


@pytest.fixture
def source(tmp_path):
    """What a fresh clone holds. Left-overs of an earlier build could hide a gap."""
    built = shutil.ignore_patterns(".*", "*.so", "__pycache__")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=built)
    for name in FILES:
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def call(tmp_path):
    """Runs a program of a new environment, which borrows our dependencies but not our package."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", vars={"base": folder})
    with open(f"{packages}/borrowed.pth", "w") as file:
        file.write("\n".join(site.getsitepackages()))
    own = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "SHARDAUDIO_BACKEND")}

    def call(name, *args, cwd=tmp_path, **variables):
        command = [folder / "bin" / name, *args]
        done = subprocess.run(command, cwd=cwd, env=own | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return call


def install(call, what, **variables):
    options = "--ignore-installed", "--no-compile", *OFFLINE
    call("python", "-m", "pip", "install", *options, what, **variables)


def main_job(call):
    call("shardaudio", "pack", ROOT / "shards/dev-000.zip", "out/%d.tar", "--format", "flac")
    output = call("python", ROOT / "examples/read_shards.py", "out/*.tar", "--epochs", "1")
    assert "8 clips" in output
    return output


def test_the_manylinux_wheel_has_the_kernel_and_needs_no_compiler(source, call, tmp_path):
    runpy.run_path(str(source / "run"))["build_wheel"](Path(sys.executable), tmp_path)
    (sdist,) = tmp_path.glob("*.tar.gz")
    files = {str(path.relative_to(source)) for path in source.glob("*/**/*") if path.is_file()}
    with tarfile.open(sdist) as tar:
        assert files <= {name.partition("/")[2] for name in tar.getnames()}
    shutil.rmtree(source)

    (wheel,) = tmp_path.glob("*.whl")
    assert ("-cp311-abi3-" if sys.version_info >= (3, 11) else "-cp310-cp310-") in wheel.name
    # Wherever torch's wheels install, so must ours. `exp`, `log` and `pow` would ask for 2.29.
    assert min(map(int, re.findall(r"manylinux_2_(\d+)_", wheel.name))) <= 28
    with zipfile.ZipFile(wheel) as archive:
        python = {name for name in files if name.startswith("shardaudio/") and ".py" in name}
        assert python | {"shardaudio/py.typed"} <= set(archive.namelist())
    install(call, wheel, CC="no-such-compiler")
    kernel = call("python", "-c", "from shardaudio.audio import _kernel; print(_kernel.__file__)")
    assert kernel.startswith(str(tmp_path / "environment"))
    assert f"back end: {available_backends()[0]}" in main_job(call)


def test_from_git_and_with_no_compiler_it_says_what_decodes(source, call):
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "all"]):
        program("git", *words, cwd=source)
    install(call, f"git+{source.as_uri()}", CC="no-such-compiler")
    shutil.rmtree(source)
    output = main_job(call)
    assert "back end: soundfile" in output
    assert "C extension is not built" in output
    verified = call("shardaudio", "verify", ROOT / "shards/*.tar", "--workers", "2")
    assert verified.count("C extension is not built") == 1
