"""The layers, and the demo."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
from support.outside import ROOT

import shardaudio as sa

PACKAGE = Path(sa.__file__).parent
LAYERS = {
    "errors": 0,
    "_processes": 0,
    "_arguments": 0,
    "_forward": 0,
    "_limits": 0,
    "audio": 1,
    "storage": 2,
    "archive": 3,
    "labels": 4,
    "_sources": 4,
    "pipeline": 5,
    "cli": 7,
}
TOP = 6


def python(*args):
    result = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def imports_of(path):
    package = ".".join(["shardaudio", *path.relative_to(PACKAGE).parent.parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_above_it(layer):
    paths = [*PACKAGE.glob(f"{layer}/*.py"), *PACKAGE.glob(f"{layer}.py")]
    assert paths
    for path in paths:
        for first, second, *_ in (f"{name}.".split(".") for name in imports_of(path)):
            if first == "shardaudio":
                assert LAYERS.get(second, TOP) <= LAYERS[layer], path
                assert second != "pipeline" or layer != "cli", path  # It would load torch.
            assert first not in ("torch", "webdataset") or layer == "pipeline", path


def test_info_needs_no_torch():
    code = (
        "import io, sys, tarfile, shardaudio as sa\n"
        "tar = tarfile.open(sys.argv[1])\n"
        "print(sa.info(tar.extractfile(tar.next())).sample_rate, 'torch' in sys.modules)"
    )
    assert python("-c", code, ROOT / "shards/train-000.tar").stdout == "16000 False\n"


def test_pyav_is_imported_only_for_a_format_that_needs_it():
    code = (
        "import sys, shardaudio as sa\n"
        "next(iter(sa.WebDataset(sys.argv[1]).audio_batches(2)))\n"
        "print('av' in sys.modules)"
    )
    assert python("-c", code, ROOT / "shards/train-000.tar").stdout == "False\n"


def test_the_example_reads_the_demo_shards():
    output = python(ROOT / "examples/read_shards.py").stdout
    assert "32 clips" in output
    assert sa.backend() in output
    assert sum(path.stat().st_size for path in (ROOT / "shards").glob("*.*")) < 3_000_000
