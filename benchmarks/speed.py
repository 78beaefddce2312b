"""Speed and memory beside other decoders and pipelines, in the same run.

    ./run bench speed FOLDER [--rows load,crops] [--write]

FOLDER holds 16 kHz mono FLAC files, such as a part of LibriSpeech; the other corpora are made from
them. Each contender first shows that it produces the right audio, and then all run in turns. It
needs Linux, and FFmpeg's libraries for torchcodec. The exit status is 1 if a target is missed.
"""

import argparse
import importlib.metadata
import multiprocessing
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
MOST_FILES = 256
LEAST_FILES = 16
PACKAGES = "torch soundfile soxr miniaudio torchcodec av webdataset lhotse datasets"


def parse_arguments(rows: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=lambda text: text.split(","), default=rows, help=str(rows))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--write", action="store_true", help="put the results into the docs")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.rglob("*.flac"))
    arguments.speech = paths[:: max(len(paths) // MOST_FILES, 1)][:MOST_FILES]
    if len(paths) < LEAST_FILES:
        parser.error(f"{arguments.folder} holds fewer than {LEAST_FILES} FLAC files")
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()!r}. The rows are {', '.join(rows)}")
    if arguments.rounds < 1 or (arguments.write and arguments.rows != rows):
        parser.error("it takes at least one round, and --write takes all rows")
    return arguments


def describe_run(files: int, seconds: float, backend: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = (f"{name} {importlib.metadata.version(name)}" for name in PACKAGES.split())
    return (
        f"{files} clips ({seconds / 60:.0f} minutes); {model[1] if model else platform.machine()}, "
        f"{os.cpu_count()} cores, back end `{backend}`; Python {platform.python_version()},\n"
        f"{', '.join(versions)}."
    )


def write_sections(page: Path, sections: dict[str, str]) -> None:
    """Each goes between its pair of comments in the page."""
    text = page.read_text()
    for name, content in sections.items():
        before, start, rest = text.partition(f"<!-- {name} -->")
        _, end, after = rest.partition(f"<!-- end of {name} -->")
        if not end:
            sys.exit(f"{page} has no place marked for the {name}")
        text = f"{before}{start}\n{content}\n{end}{after}"
    page.write_text(text)


def main(folder: Path) -> int:
    # Libraries read these when imported. Idle threads that spin would count against the peers.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(folder / "hf"), OMP_NUM_THREADS="1")
    multiprocessing.set_start_method("fork")  # Only our own children's CPU time can be counted.
    import soundfile
    from _speed import chart, corpora, measure, rows, tables

    from shardaudio.audio._backend import backend

    arguments = parse_arguments(list(rows.ROWS))
    for header in map(soundfile.info, arguments.speech):
        if (header.samplerate, header.channels) != (corpora.RATE, 1):
            sys.exit(f"{header.name} is not 16 kHz mono.")
    made, outcomes = corpora.Corpora(arguments.speech, folder), []
    for name in arguments.rows:
        print(f"{name} ...", file=sys.stderr)
        row = rows.ROWS[name](made)
        results = measure.measure(row.contenders, min(arguments.rounds, row.most_rounds))
        outcomes.append(tables.Outcome(row, results))
    sections = {
        "run": describe_run(len(arguments.speech), sum(made.flac.seconds), backend()),
        "summary": tables.summary(outcomes),
    }
    details = tables.details(outcomes)
    print(details, *sections.values(), tables.targets(outcomes), sep="\n\n")
    if arguments.write:
        write_sections(DOCS / "performance.md", sections)
        write_sections(Path(__file__).with_name("README.md"), {"details": details})
        chart.draw(outcomes, DOCS / "performance.png")
    return int(not all(is_met for outcome in outcomes for _, is_met in outcome.verdicts()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
