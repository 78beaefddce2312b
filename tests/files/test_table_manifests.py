"""Parquet and Arrow as manifests, and the options for rows that `pack` shares with `Files`."""

import json

import pytest
from support.ceph import new_bucket
from support.command import make_files, members_in, report, run
from support.shards import keys_of
from support.tables import arrow_bytes, parquet_bytes, rows_of

import shardaudio as sa

EMBEDDED = rows_of(3)
CLIPS = {row["audio"]["path"]: row["audio"]["bytes"] for row in EMBEDDED}
KEYS, IDS = ["clips/c0", "clips/c1", "clips/c2"], ["u000", "u001", "u002"]
PLAIN = [{"id": id, "path": path} for id, path in zip(IDS, CLIPS, strict=True)]


def packed(folder, *words):
    """Each clip's key and bytes."""
    report("pack", *words, folder / "out/%d.tar", "--workers", 1, "--overwrite")
    members = members_in(folder / "out")
    return [(name.removesuffix(".flac"), data) for name, data in members if name.endswith(".flac")]


def named(keys):
    return list(zip(keys, CLIPS.values(), strict=True))


@pytest.mark.parametrize(("name", "make"), [("m.parquet", parquet_bytes), ("m.arrow", arrow_bytes)])
@pytest.mark.parametrize(
    "rows",
    [
        PLAIN,
        [{"audio": path} for path in CLIPS],
        [{"audio": {"bytes": None, "path": path}} for path in CLIPS],
    ],
)
def test_a_table_of_paths_is_a_manifest(rows, name, make, tmp_path):
    make_files(tmp_path, {**CLIPS, name: make(rows)})
    assert [(s["__key__"], s["flac"]) for s in sa.Files(tmp_path / name)] == named(KEYS)
    assert packed(tmp_path, tmp_path / name) == named(KEYS)


def test_it_takes_a_manifests_options_and_may_have_an_empty_part(tmp_path):
    rows = [{"clean": path, "noisy": "other.flac"} for path in CLIPS]
    files = {"a/0.parquet": parquet_bytes(PLAIN), "a/1.parquet": parquet_bytes([])}
    make_files(tmp_path, {**CLIPS, **files, "two.parquet": parquet_bytes(rows)})
    assert packed(tmp_path, tmp_path / "a/*.parquet", "--root", tmp_path) == named(KEYS)
    assert packed(tmp_path, tmp_path / "two.parquet", "--on", "clean") == named(KEYS)


def test_it_may_be_remote(tmp_path):
    bucket = new_bucket({**CLIPS, "m.parquet": parquet_bytes(PLAIN)})
    url = bucket.url("m.parquet")
    assert keys_of(sa.Files(url, storage_options=bucket.options)) == KEYS
    assert packed(tmp_path, url, "--storage-options", json.dumps(bucket.options)) == named(KEYS)


def test_a_table_with_audio_is_a_shard_even_if_it_has_paths_too(tmp_path):
    rows = [row | {"path": "/gone/a.flac"} for row in EMBEDDED]
    make_files(tmp_path, {"a.parquet": parquet_bytes(rows), "m.parquet": parquet_bytes(PLAIN)})
    with pytest.raises(ValueError, match="Read it with WebDataset"):
        sa.Files(tmp_path / "a.parquet")
    assert packed(tmp_path, tmp_path / "a.parquet") == named(IDS)
    result = run("pack", tmp_path / "*.parquet", tmp_path / "both.tar")
    assert (result.status, "or manifests, or shards" in result.err) == (2, True)


def test_pack_takes_the_keys_from_a_column(tmp_path):
    make_files(tmp_path / "in", {**CLIPS, "metadata.parquet": parquet_bytes(PLAIN)})
    make_files(tmp_path, {"a.parquet": parquet_bytes(EMBEDDED)})
    for source in "in", "in/metadata.parquet":
        assert packed(tmp_path, tmp_path / source) == named(KEYS)
        assert packed(tmp_path, tmp_path / source, "--key-column", "id") == named(IDS)
    stems = ["c0", "c1", "c2"]
    assert packed(tmp_path, tmp_path / "a.parquet", "--key-column", "audio") == named(stems)


def test_a_folder_takes_options_for_rows_only_if_it_has_rows(tmp_path):
    folder = make_files(tmp_path / "in", CLIPS)
    for metadata in True, False:
        with pytest.raises(ValueError, match="are for a manifest"):
            sa.Files(folder, key_column="id", metadata=metadata)
    rows = "".join(f"{path},0,0.001,same\n" for path in CLIPS)
    (folder / "metadata.csv").write_text(f"file_name,offset,duration,group\n{rows}")
    assert packed(tmp_path, folder, "--no-segments") == named(KEYS)
    with pytest.raises(sa.SampleError, match="another column than 'group'"):
        list(sa.Files(folder, key_column="group"))


def test_a_metadata_file_without_rows_is_named_as_the_cause(tmp_path):
    make_files(tmp_path, {**CLIPS, "metadata.parquet": parquet_bytes([])})
    with pytest.warns(UserWarning, match="3 audio files have no row"), pytest.raises(sa.ShardError):
        sa.Files(tmp_path)
