"""Parquet and Arrow under lanes, resume, servers, `join` and the command."""

import datetime
import itertools
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st
from support.command import files_in, members_in, report, run
from support.hub import ROOT, Hub
from support.remote import Remote
from support.resume import check_resume, resumed, saved
from support.server import Fault
from support.shards import batch_keys, keys_of, write
from support.tables import (
    FORMS,
    arrow_bytes,
    contents,
    noise_rows,
    parquet_bytes,
    rows_of,
    samples_for,
    small_clip,
)

import shardaudio as sa
from shardaudio.formats.table._rows import rows_of_lane

pytestmark = pytest.mark.filterwarnings("ignore:.*different numbers of steps")

STORED = Path(__file__).parents[1] / "stored"
ROWS = rows_of(24)
KEYS = [row["id"] for row in ROWS]
NOISE = noise_rows(96, 250_000)


@pytest.fixture
def urls(tmp_path):
    parts = [parquet_bytes(ROWS[:10], 3), arrow_bytes(ROWS[10:17], 2), parquet_bytes(ROWS[17:])]
    return [write(tmp_path / f"{number}.data", part) for number, part in enumerate(parts)]


def batches(urls, **options):
    return sa.WebDataset(urls, seed=1, interleave=2, **options).shuffle(5).audio_batches(3)


def served(data):
    """With an ETag that costs no hashing."""
    return Remote("http", {"a": data}, etag=lambda request: [("ETag", '"1"')])


def lanes(url, count, **options):
    return [sa.WebDataset(url, rank=rank, world_size=count, **options) for rank in range(count)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("group", "sizes"), [(6, [12, 12]), (5, [5, 5, 10, 4]), (24, [8, 8, 8]), (20, [8, 8, 8])]
)
def test_lanes_split_a_file_by_row_groups_where_they_can(form, group, sizes, tmp_path):
    url = write(tmp_path / "a", FORMS[form](ROWS, group))
    shares = [keys_of(lane) for lane in lanes(url, len(sizes))]
    assert list(map(len, shares)) == sizes
    assert list(itertools.chain(*shares)) == KEYS


@given(
    st.lists(st.integers(0, 9), max_size=9),
    st.integers(2, 6),
    st.integers(2, 6),
    st.integers(0, 40),
)
def test_a_part_that_is_divided_again_loses_and_repeats_no_row(sizes, parts, again, read):
    starts = [0, *itertools.accumulate(sizes)]
    own = [rows_of_lane(starts, [(0, n, parts)]) for n in range(parts)]
    assert list(itertools.chain(*own)) == list(range(starts[-1]))
    rest = [rows_of_lane(starts, [(0, 1, parts), (read, n, again)]) for n in range(again)]
    assert list(itertools.chain(*rest)) == [row for row in own[1] if row >= read]


def test_it_resumes_exactly(urls):
    check_resume(lambda: sa.WebLoader(batches(urls)), epochs=1)
    for rank in range(2):
        make = lambda: sa.WebLoader(batches(urls[0], rank=rank, world_size=2))  # noqa: B023, E731
        check_resume(make, epochs=1)


@pytest.mark.parametrize("form", ["parquet", "stream"])
@pytest.mark.parametrize("counts", [(1, 4, 3), (2, 3, 7), (4, 1, 2), (3, 9, 2)])
def test_lanes_that_share_a_file_resume_on_other_numbers_of_ranks(form, counts, tmp_path):
    url, keys, states = write(tmp_path / "a", FORMS[form](ROWS, 4)), [], None
    for ranks, steps in zip(counts, (2, 1, None), strict=True):
        loaders = [sa.WebLoader(lane.shuffle(2), batch_size=None) for lane in lanes(url, ranks)]
        for loader in loaders:
            keys += keys_of(itertools.islice(resumed(loader, states) if states else loader, steps))
        states = [saved(loader) for loader in loaders]
    assert sorted(keys) == KEYS


def test_a_stored_index_and_a_stored_state_still_hold(tmp_path):
    for name in ("rows.parquet", "rows.parquet.saidx"):
        shutil.copy(STORED / name, tmp_path)
    url = str(tmp_path / "rows.parquet")
    shards = sa.Shards(url, index_dir=tmp_path / "indexes")
    assert contents(shards[n] for n in range(11, -1, -1)) == samples_for(noise_rows(12, 20))[::-1]
    assert not (tmp_path / "indexes").exists()
    state = json.loads((STORED / "parquet-state-v2.json").read_text())  # rank 1, after two rows
    loader = sa.WebLoader(lanes(url, 2)[1], batch_size=None)
    assert keys_of(resumed(loader, state)) == KEYS[7:12]


def test_a_state_holds_only_for_the_same_columns(urls):
    state = saved(sa.WebLoader(batches(urls, columns=["id", "audio"])))
    resumed(sa.WebLoader(batches(urls, columns=["audio", "id"])), state)
    for options in ({}, {"columns": ["id", "audio"], "key_column": "text"}):
        with pytest.raises(sa.StateError):
            list(resumed(sa.WebLoader(batches(urls, **options)), state))


def test_forked_workers_read_it_after_their_parent_and_beside_tars(urls, corpus):
    shards = sa.Shards(urls)
    assert contents(pickle.loads(pickle.dumps(shards))) == contents(shards) == samples_for(ROWS)
    assert keys_of(torch.utils.data.DataLoader(shards, None, num_workers=2)) == KEYS
    mixed = sa.mix([sa.WebDataset(urls[0]), sa.WebDataset(corpus[0])], [1, 1], when_one_ends="drop")
    found = batch_keys(sa.WebLoader(mixed.audio_batches(4), num_workers=2))
    assert sorted(found) == sorted(KEYS[:10] + corpus[1])


def test_shards_serves_threads_and_notices_a_new_file(urls):
    shards = sa.Shards(urls)
    with ThreadPoolExecutor(4) as pool:
        assert contents(pool.map(shards.__getitem__, KEYS * 3)) == samples_for(ROWS) * 3
    assert sorted(contents(shards.stream()), key=lambda it: it["__key__"]) == samples_for(ROWS)
    assert shards.durations.tolist() == [(160 + 16 * n) / 16000 for n in range(24)]
    assert json.load(shards.open("u003", "meta")) == {"id": "u003", "text": "café 3"}
    assert sa.Shards(urls, "audio", key_column="text")["café 3"]["flac"][0].shape == (1, 208)
    with open(urls[0], "wb") as file:
        file.write(parquet_bytes(ROWS[9::-1], 3))
    with pytest.raises(sa.ShardError, match="changed"):
        shards[0]
    assert keys_of(sa.Shards(urls[0])) == KEYS[9::-1]


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "brotli", "lz4"])
def test_it_reads_from_ceph(compression):
    with Remote("s3", {"a.parquet": parquet_bytes(ROWS, 5, compression=compression)}) as remote:
        assert contents(remote.dataset("*.parquet")) == samples_for(ROWS)
        shards = sa.Shards(remote.url("a.parquet"), storage_options=remote.options)
        assert contents([shards["u017"]]) == samples_for(ROWS)[17:18]


def test_it_reads_from_the_hub(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    files = {f"train-{n}.parquet": parquet_bytes(ROWS[12 * n :][:12], 5) for n in range(2)}
    with Hub(files) as hub:
        dataset = sa.WebDataset(f"{ROOT}/train-*.parquet", storage_options=hub.options)
        assert contents(dataset) == samples_for(ROWS)


@pytest.mark.parametrize("form", ["parquet", "stream"])
@pytest.mark.parametrize("group", [4, 24])
def test_a_lane_fetches_only_its_own_row_groups(form, group):
    data = FORMS[form](NOISE, group)
    with served(data) as remote:
        for rank, lane in enumerate(lanes(remote.url("a"), 4)):
            assert contents(lane) == samples_for(NOISE[24 * rank :][:24])
        assert remote.server.sent < 1.3 * len(data)


@pytest.mark.parametrize("form", ["parquet", "stream"])
def test_only_the_chosen_columns_are_fetched(form):
    rows = [
        row | {"noisy": other["audio"]} for row, other in zip(NOISE[:48], NOISE[48:], strict=True)
    ]
    data = FORMS[form](rows, 24)
    with served(data) as remote:
        for columns, share in ((["text"], 0.05), (["noisy"], 0.6), (["id", "audio", "noisy"], 1.5)):
            remote.server.requests.clear()
            assert keys_of(remote.dataset("a", columns=columns)) == [row["id"] for row in rows]
            assert remote.server.sent < share * len(data)


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_shards_fetches_a_clip_and_not_its_row_group(compression):
    with served(parquet_bytes(NOISE, compression=compression)) as remote:
        shards = sa.Shards(remote.url("a"))
        shards[0]
        remote.server.requests.clear()
        assert contents([shards[90], shards[40]]) == samples_for([NOISE[90], NOISE[40]])
        assert len(remote.server.requests) <= 8
        assert remote.server.sent < 2_000_000


@pytest.mark.parametrize("form", ["parquet", "stream"])
def test_a_dropped_connection_is_taken_up_at_its_byte_and_on_its_version(form):
    data = FORMS[form](NOISE, 48)
    faults = lambda request: Fault("drop", 5_000_000) if request.method == "GET" else None  # noqa: E731
    with Remote("http", {"a": data}, faults=faults) as remote:
        assert contents(remote.dataset("a")) == samples_for(NOISE)
        assert sum(request.fault is not None for request in remote.server.gets) >= 3
        samples = iter(remote.dataset("a", read_ahead_bytes=1_000_000))
        next(samples)
        remote.put("a", FORMS[form](NOISE[::-1], 48))
        with pytest.raises(sa.ShardAudioError, match=r"changed|replaced"):
            list(samples)


@pytest.mark.parametrize("count", [1, 3])
def test_the_cache_keeps_a_file_however_it_is_shared(count, tmp_path):
    with served(parquet_bytes(NOISE, 24)) as remote:
        for _ in range(2):
            remote.server.requests.clear()
            shares = lanes(remote.url("a"), count, cache_dir=tmp_path)
            assert contents(itertools.chain(*shares)) == samples_for(NOISE)
        assert remote.server.sent == 0


def test_a_server_without_ranges_will_do():
    with Remote("http", {"a": parquet_bytes(ROWS, 5)}, ranges=False) as remote:
        assert keys_of(itertools.chain(*lanes(remote.url("a"), 2))) == KEYS


@pytest.mark.parametrize("form", FORMS)
def test_join_takes_a_table_of_labels(form, corpus, urls, tmp_path):
    day = datetime.date(2020, 1, 2)
    rows = [{"path": f"{key}.flac", "n": n, "day": day} for n, key in enumerate(corpus[1] + KEYS)]
    labels = write(tmp_path / "labels", FORMS[form](rows, 7))
    assert [sample["meta"] for sample in sa.WebDataset(corpus[0]).join(labels)] == [
        row | {"day": "2020-01-02"} for row in rows[:40]
    ]
    joined = next(iter(sa.WebDataset(urls).join(labels, columns={"n": "number"})))
    own = {"id": "u000", "text": "café 0"}
    assert joined["meta"] == own | {"path": "u000.flac", "number": 40, "day": "2020-01-02"}


def test_join_reads_no_audio_and_lets_no_label_replace_a_column(urls, tmp_path):
    joined = next(iter(sa.WebDataset(urls[0]).join(urls[0], on="id")))
    assert joined["meta"] == {"id": "u000", "text": "café 0", "audio": {"path": "clips/c0.flac"}}
    labels = write(tmp_path / "labels", parquet_bytes([{"id": "u000", "text": "other"}]))
    with pytest.raises(sa.SampleError, match=r"its shard .* gave 'café 0'"):
        next(iter(sa.WebDataset(urls).join(labels)))
    with pytest.raises(sa.LabelError, match="truncated"):
        sa.WebDataset(urls).join(write(tmp_path / "cut", parquet_bytes(ROWS)[:-1]))


def test_join_sees_that_bytes_and_dates_agree_with_their_text(tmp_path):
    more = {"raw": b"\xff", "days": [datetime.date(2020, 1, 2)]}
    url = write(tmp_path / "a.parquet", parquet_bytes([ROWS[0] | more]))
    (sample,) = sa.WebDataset(url).join(url)
    assert sample["meta"].items() >= more.items()


def test_join_takes_a_row_with_times_for_a_finished_segment(tmp_path):
    row = ROWS[0] | {"audio_id": "talk", "begin_time": 7.0, "end_time": 7.01}
    labels = write(tmp_path / "labels", parquet_bytes([{"id": "u000", "mood": "calm"}]))
    (sample,) = sa.WebDataset(write(tmp_path / "a", parquet_bytes([row]))).join(labels)
    assert (sample["flac"], sample["meta"]["mood"]) == (row["audio"]["bytes"], "calm")


def test_join_cuts_a_row_into_segments(tmp_path):
    row = {"id": "talk", "audio": small_clip(0, 16000, "flac"), "duration": 1.0, "topic": "a"}
    segments = [
        {"id": f"s{n}", "recording_id": "talk", "start": n / 2, "duration": 0.25} for n in (0, 1)
    ]
    dataset = sa.WebDataset(write(tmp_path / "a", parquet_bytes([row])))
    labels = write(tmp_path / "labels", parquet_bytes(segments))
    (batch,) = dataset.join(labels).audio_batches(2)
    assert batch["lengths"].tolist() == [4000, 4000]
    assert batch["meta"] == [segment | {"topic": "a"} for segment in segments]


def test_the_command_lists_sums_and_verifies_it(urls):
    lines = [f"{key}\t{0.010 + 0.001 * n:.3f}\tflac meta" for n, key in enumerate(KEYS)]
    for _ in ("without an index", "with one"):
        assert run("ls", *urls, "--workers", 1).out.splitlines() == lines
        assert run("ls", *urls, "--key-column", "text", "--workers", 1).out.startswith("café 0\t")
        assert report("stats", *urls, "--workers", 1)["formats"] == {"flac": 24}
        verdict = report("verify", *urls, "--workers", 1)
        assert (verdict["samples"], verdict["problems"]) == (24, [])
        report("index", *urls, "--workers", 1)


def test_pack_and_extract_make_files_of_rows(tmp_path):
    ids = ["a.1", "a.2", "x/.y", "b", "b"]
    rows = [row | {"id": id, "raw": b"\xff"} for id, row in zip(ids, ROWS, strict=False)]
    url = write(tmp_path / "train.parquet", parquet_bytes(rows, 2))
    assert [line.split()[0] for line in run("ls", url).out.splitlines()] == ids
    report("pack", url, tmp_path / "out/%d.tar", "--workers", 1)
    members = members_in(tmp_path / "out")
    keys = ["a_1", "a_2", "x/_y", "b", "b"]
    assert [name for name, _ in members] == [f"{k}.{it}" for k in keys for it in ("flac", "json")]
    assert [data for _, data in members[::2]] == [row["audio"]["bytes"] for row in rows]
    assert json.loads(members[1][1]) == {"id": "a.1", "text": "café 0", "raw": "/w=="}
    report("extract", url, tmp_path / "files", "--match", "a_2")
    assert files_in(tmp_path / "files") == dict(members[2:4])


def test_an_id_leads_no_file_out_of_its_folder(tmp_path):
    url = write(tmp_path / "a", parquet_bytes([ROWS[0] | {"id": "../escaped"}]))
    report("extract", url, tmp_path / "files", status=1)
    report("pack", url, tmp_path / "files/a.tar", "--workers", 1, status=1)
    assert sorted(os.listdir(tmp_path)) == ["a", "files"]
