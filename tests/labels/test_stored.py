"""What an earlier release has stored for a pipeline with join() still serves."""

import json
import shutil

import pytest
from support.outside import ROOT
from support.resume import resumed

import shardaudio as sa
from shardaudio.labels import _store
from shardaudio.labels._names import parse_name
from shardaudio.labels._table import Table, connect

STORED = ROOT / "tests/stored"


def job(folder, files, workers, **options):
    """`options` are for the last join."""
    dataset = sa.WebDataset(f"{ROOT}/shards/train-{{000..002}}.tar", shardshuffle=9)
    for number, (name, text) in enumerate(files.items(), 1):
        (folder / name).write_bytes(text.encode())
        dataset = dataset.join(folder / name, **(options if number == len(files) else {}))
    batches = dataset.shuffle(7).audio_batches(4, crop_seconds=0.3)
    return sa.WebLoader(batches, num_workers=workers)


def summary(batches):
    """One sample of each row shows its segment and its crop."""
    return [
        [
            batch["__key__"],
            (batch["audio"][:, 0, 100] * 32768).tolist(),
            [[row["text"], row["speaker"], row["id"], row.get("snr")] for row in batch["meta"]],
        ]
        for batch in batches
    ]


@pytest.mark.parametrize(
    ("workers", "options"), [(0, {}), (2, {}), (0, {"match": "name", "segments": False})]
)
def test_a_stored_state_of_version_1_gives_the_batches_that_followed_it(tmp_path, workers, options):
    stored = json.loads((STORED / "join-state-v1.json").read_text())
    run = stored["runs"][str(workers)]
    loader = resumed(job(tmp_path, stored["files"], workers, **options), run["state"])
    assert summary(loader) == run["batches"]


def test_a_state_is_refused_where_segments_would_be_numbered_otherwise(tmp_path):
    stored = json.loads((STORED / "join-state-v1.json").read_text())
    with pytest.raises(sa.StateError, match="many"):
        list(resumed(job(tmp_path, stored["files"], 0, many=True), stored["runs"]["0"]["state"]))


def test_a_stored_table_of_version_1_is_built_again_in_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(_store, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setenv("SHARDAUDIO_INDEX_DIR", str(tmp_path))
    (tmp_path / "text").write_text("x one\n")
    sa.filters.join(tmp_path / "text")
    (table,) = tmp_path.glob("*.salabels")
    shutil.copy(STORED / "labels-v1.salabels", table)
    (sample,) = sa.filters.join(tmp_path / "text")([{"__key__": "x"}])
    assert sample["meta"]["text"] == "one"
    assert [path.read_bytes()[:6] for path in tmp_path.glob("*.salabels")] == [b"SQLite"]


def test_a_stored_table_of_version_2_still_opens():
    table = Table(connect(str(STORED / "labels-v2.salabels"), "mode=ro&immutable=1"))
    ((_, numbers),) = table.starting_with(parse_name("clips/x.flac").folded(), None)
    rows = [(row.line, row.values["Text"]) for row in map(table.row, numbers)]
    assert rows == [(2, "café"), (3, "NA")]
    assert table.plain_row(parse_name("y").folded())[1]["text"] == "whole"
