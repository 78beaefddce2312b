"""The layers, the names and docstrings, and the demo."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec, resolve_name
from pathlib import Path

from support.outside import ROOT

import shardaudio as sa
from shardaudio.engine._stage import Stage

PACKAGE = Path(sa.__file__).parent
# Each imports only from itself and from those before it. `compat` also stands for the modules at
# the top that are named after webdataset's.
WITHOUT_TORCH = """errors _wording _arguments _importing _limits _ranks _progress _processes
    audio storage _problems formats index labels _sources corpus writing"""
WITH_TORCH = """engine reading decoding stages batching runner resume _load _show dataset loader
    compat datapipes"""
LAYERS = [*WITHOUT_TORCH.split(), "cli", *WITH_TORCH.split()]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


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


def own_imports_of(module):
    """A name is imported from the longest start of it that is one of our modules."""
    for name in imports_of(MODULES[module]):
        while name and name not in MODULES:
            name = name.rpartition(".")[0]
        if name not in ("", "shardaudio", module):
            yield name


def layer_of(module):
    top = module.split(".")[1]
    return "compat" if top not in LAYERS and find_spec(f"webdataset.{top}") else top


def test_a_layer_imports_only_from_those_before_it():
    for module in MODULES.keys() - {"shardaudio", "shardaudio.__main__"}:
        layer = layer_of(module)
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        assert {layer_of(name) for name in own_imports_of(module)} <= set(allowed), module
        if layer not in WITH_TORCH.split():
            libraries = {name.split(".")[0] for name in imports_of(MODULES[module])}
            assert not libraries & {"torch", "webdataset"}, module


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module: set(own_imports_of(module)) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_no_class_name_is_defined_twice():
    trees = (ast.parse(path.read_text()) for path in MODULES.values())
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def public_callables():
    modules = [sa, sa.datapipes, sa.filters, sa.shardlists, sa.tariterators, sa.writer]
    for value in {getattr(module, name) for module in modules for name in own_names(module)}:
        yield value
        if inspect.isclass(value) and not issubclass(value, Stage | Exception):
            for name, member in inspect.getmembers(value, inspect.isfunction):
                if is_ours(member) and not name.startswith("_"):
                    yield member


def is_ours(value):
    return callable(value) and str(getattr(value, "__module__", "")).startswith("shardaudio")


def own_names(module):
    return [name for name in module.__all__ if is_ours(getattr(module, name))]


def test_help_explains_each_public_argument():
    missing = {}
    for value in public_callables():
        if inspect.isclass(value) and issubclass(value, Exception):
            continue
        text = value.__doc__ or ""
        names = [name for name in inspect.signature(value).parameters if name != "self"]
        unexplained = [name for name in names if not re.search(rf"\b{name}[:`]", text)]
        if unexplained or not text:
            missing[f"{value.__module__}.{value.__qualname__}"] = unexplained
    assert missing == {}


def test_one_line_registers_a_stage_everywhere():
    assert sa.select_duration is sa.filters.select_duration
    assert {"select_duration", "random_map"} <= set(sa.__all__) & set(sa.filters.__all__)
    method = sa.WebDataset("a.tar").select_duration
    assert list(inspect.signature(method).parameters)[:2] == ["min_seconds", "max_seconds"]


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
