"""What an earlier release has stored for `Files` still serves."""

import itertools
import json

from support.command import clip, make_files
from support.outside import ROOT
from support.resume import resumed

import shardaudio as sa
from shardaudio.corpus._blocks import BlockFile

STORED = ROOT / "tests/stored"


def job(folder):
    """It has enough rows for blocks of several samples: whole clips, and segments of two kinds."""
    rows = [f"a.wav,,{n}" for n in range(4200)]
    rows += [f"{name},{n / 1000},{n}" for n in range(40) for name in ("b.wav", "c.aiff")]
    files = {"a.wav": clip(), "b.wav": clip(), "c.aiff": clip(extension="aiff")}
    make_files(folder, files | {"m.csv": "\n".join(["path,offset,n", *rows]).encode()})
    return sa.WebLoader(sa.Files(folder / "m.csv", shardshuffle=True).shuffle(5), batch_size=None)


def next_keys(samples):
    return [sample["__key__"] for sample in itertools.islice(samples, 30)]


def test_a_stored_state_gives_the_samples_that_followed_it(tmp_path):
    stored = json.loads((STORED / "files-state-v2.json").read_text())
    assert next_keys(resumed(job(tmp_path), stored["state"])) == stored["keys"]


def test_a_stored_listing_opens():
    """Of a manifest with a segment of a.flac and a row without a file."""
    listing = BlockFile(str(STORED / "listing-v1.safiles"))
    ((item, row, _),), ((problem, _, _),) = listing.block(0), listing.block(1)
    assert (item.key, item.parts[0].url, item.span.cut.start) == (
        "a",
        "memory://corpus/a.flac",
        1.5,
    )
    assert (row, item.place.line) == ({"path": "a.flac", "offset": 1.5, "text": "café"}, 1)
    assert (problem.shard, problem.message[:6]) == ("memory://corpus/m.jsonl", "line 2")
