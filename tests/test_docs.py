"""The manual's code. A block's language says what happens to it:

python      It runs. A page's blocks run in order and share names, in a folder that holds shards/.
sh          Its `shardaudio` lines run there too. A `text` block right after it is their output.
py, console They need what a test lacks, so only their names, arguments and flags are checked.
"""

import ast
import doctest
import inspect
import re
import shlex
import shutil
import subprocess
import sys
import types

import pytest
from support.command import run
from support.manual import FENCE, blocks_of, run_python
from support.outside import ROOT

import shardaudio as sa

PAGES = [
    page for pattern in ("*.md", "docs/*.md", "*s/README.md") for page in sorted(ROOT.glob(pattern))
]
COMMANDS = ["pack", "ls", "stats", "verify", "index", "extract", "bench"]
REMOTE = re.compile(r"\b(?!memory:|file:)\w+://")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def run_shell(block):
    lines = block.code.replace("\\\n", "").splitlines()
    if lines := [line for line in lines if line.startswith("shardaudio ")]:
        # 141 is the status of a command whose reader, such as `head`, has had enough.
        command = f'{shlex.quote(sys.executable)} -m shardaudio "$@" || [ $? = 141 ]'
        script = "\n".join(["set -eo pipefail", f"shardaudio() {{ {command}; }}", *lines])
        result = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr + result.stdout
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        is_as_shown = doctest.OutputChecker().check_output(
            block.output or "...", result.stdout, flags
        )
        assert is_as_shown, result.stdout


def run_page(page, folder, monkeypatch):
    shutil.copytree(ROOT / "shards", folder / "shards")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    for block in blocks_of(page):
        if block.language == "python":
            assert not REMOTE.search(block.code), "fence code that needs a server as py"
            run_python(block, page, module)
        elif block.language == "sh":
            is_remote = re.search(rf"^shardaudio .*{REMOTE.pattern}", block.code, re.MULTILINE)
            assert not is_remote, "fence commands that need a server as console"
            run_shell(block)
    vars(module).clear()  # Left to the garbage collector, a loader waits 5 s for each worker.


def runs_here(page):
    """tests/loader/test_frameworks.py runs the frameworks' page, on real ranks."""
    has_code = re.search(r"```python|^shardaudio ", page.read_text(), re.MULTILINE)
    return has_code and page.name != "frameworks.md"


@pytest.mark.parametrize("page", list(filter(runs_here, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


@each_page
def test_no_block_is_passed_over(page):
    blocks = list(blocks_of(page))
    assert 2 * len(blocks) == page.read_text().count("```")
    for block in blocks:
        if block.language not in ("python", "py", "sh", "console"):
            assert not re.search(r"\bsa\.\w+\(|^(\$ )?shardaudio \w+ ", block.code, re.MULTILINE)


def resolve(node):
    """What `sa.a.b`, or a method in a chain that starts at a dataset or loader, stands for."""
    if isinstance(node, ast.Name):
        return sa if node.id == "sa" else None
    if isinstance(node, ast.Attribute):
        owner = resolve(node.value)
        return None if owner is None else getattr(owner, node.attr)
    if isinstance(node, ast.Call) and resolve(node.func) is not None:
        while isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Call):
            node = node.func.value
        start = resolve(node.func)
        return start if start in (sa.WebDataset, sa.Files, sa.WebLoader) else None
    return None


def check_names(code):
    for node in ast.walk(ast.parse(code)):
        resolve(node)
        if isinstance(node, ast.Call) and (function := resolve(node.func)):
            inspect.signature(function).bind_partial(**{k.arg: 0 for k in node.keywords if k.arg})
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("shardaudio"):
            exec(ast.unparse(node), {})


@each_page
def test_code_that_cannot_run_here_uses_what_exists(page):
    for block in blocks_of(page):
        if block.language == "py":
            check_names(block.code)
    for name in re.findall(r"`(sa(?:\.\w+)+)", page.read_text()):
        check_names(name)


def flags_of(command):
    return set(re.findall(r"--[a-z-]+", run(command, "--help").out))


@each_page
def test_each_command_and_flag_exists(page):
    shell = [block.code for block in blocks_of(page) if block.language in ("sh", "console")]
    text = "\n".join([*shell, *re.findall(r"`(shardaudio [^`]*)`", page.read_text())])
    use = r"(?:^\$? ?|(?:srun|torchrun) .* )shardaudio (\w+)([^|\n]*)"
    for command, rest in re.findall(use, text.replace("\\\n", ""), re.MULTILINE):
        assert command in COMMANDS
        assert set(re.findall(r"--[a-z-]+", rest)) <= flags_of(command)


def test_the_commands_page_has_every_flag():
    text = (ROOT / "docs/command-line.md").read_text()
    shown = set(re.findall(r"`(--[a-z-]+)", text))
    assert shown == set().union(*map(flags_of, COMMANDS)) - {"--help"}


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(f"{FENCE}|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("- A list\n\n  ```python\n  1 / 0\n  ```\n", ZeroDivisionError),
        ("```sh\nshardaudio ls none.tar | head\n```\n", AssertionError),
        ("```sh\nshardaudio --version\n```\n\n```text\nshardaudio 0\n```\n", AssertionError),
    ],
)
def test_a_wrong_page_fails(text, error, tmp_path, monkeypatch):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(error):
        run_page(tmp_path / "page.md", tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "code", ["sa.Webdataset", "sa.load(x, rate=1)", "sa.WebDataset(x).shuffle(9).audio_batch(2)"]
)
def test_a_wrong_name_fails(code):
    with pytest.raises((AttributeError, TypeError)):
        check_names(code)
