"""The table that large label files are kept in."""

import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.shards import tar_bytes, write

import shardaudio as sa
from shardaudio.labels import _store
from shardaudio.labels._manifest import Manifest
from shardaudio.labels._names import parse_name


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Where tables go. Small files are treated as large ones are."""
    monkeypatch.setattr(_store, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setenv("SHARDAUDIO_INDEX_DIR", str(tmp_path / "tables"))
    return tmp_path / "tables"


def labels(tmp_path, count=500, word="text"):
    rows = (f"d{n % 7}/u{n} {word} {n}\n" for n in range(count))
    return write(tmp_path / "text", "".join(rows).encode())


def texts(manifest, numbers=range(500)):
    found = (manifest.find(parse_name(f"d{n % 7}/u{n}")) for n in numbers)
    return [match.row.values["text"] for matches in found for match in matches]


EXPECTED = [f"text {n}" for n in range(500)]


def test_every_row_is_found_and_no_other(tmp_path):
    manifest = Manifest(labels(tmp_path, 3000))
    assert texts(manifest, range(-50, 3050)) == [f"text {n}" for n in range(3000)]


def test_a_table_is_reused_until_its_file_changes(tmp_path, folder):
    path = labels(tmp_path)
    Manifest(path)
    (table,) = folder.glob("*.salabels")
    inode = table.stat().st_ino
    assert texts(Manifest(path)) == EXPECTED
    assert table.stat().st_ino == inode
    table.with_name(f".{table.name}.killed.tmp").touch()
    labels(tmp_path, word="TEXT")
    os.utime(path, (1, 1))
    assert texts(Manifest(path), [3]) == ["TEXT 3"]
    assert sorted(p.suffix for p in folder.iterdir()) == [".lock", ".salabels"]


@pytest.mark.parametrize("damage", [0, 0.3, 0.7, 0.95, 0.999, "cut", "gone"])
def test_a_damaged_table_is_made_again(tmp_path, folder, damage):
    manifest = Manifest(path := labels(tmp_path))
    pickled, (table,) = pickle.dumps(manifest), folder.glob("*.salabels")
    sound = table.read_bytes()
    for use in (lambda: manifest, lambda: pickle.loads(pickled), lambda: Manifest(path)):
        data = bytearray(sound)
        if isinstance(damage, str):
            del data[len(data) // 2 :]
        else:
            data[int(damage * len(data))] ^= 1
        table.write_bytes(data)
        if damage == "gone":
            shutil.rmtree(folder)
        assert texts(use()) == EXPECTED


def test_a_worker_never_reads_other_labels_than_its_parent(tmp_path):
    pickled = pickle.dumps(Manifest(labels(tmp_path)))
    Manifest(labels(tmp_path, word="changed"))
    with pytest.raises(sa.LabelError, match="changed since"):
        texts(pickle.loads(pickled))


def test_a_failed_build_leaves_no_table_and_a_bad_folder_is_named(tmp_path, folder, monkeypatch):
    with pytest.raises(sa.LabelError, match="line 2"):
        Manifest(write(tmp_path / "a.jsonl", b'{"id": "a"}\n{'))
    assert [path.suffix for path in folder.iterdir()] == [".lock"]
    monkeypatch.setenv("SHARDAUDIO_INDEX_DIR", str(tmp_path / "a.jsonl"))
    with pytest.raises(sa.StorageError, match="SHARDAUDIO_INDEX_DIR"):
        Manifest(labels(tmp_path))
    with pytest.raises(sa.ShardNotFoundError, match=r"gone\.csv"):
        Manifest(tmp_path / "gone.csv")


def test_several_may_build_at_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        manifests = list(pool.map(Manifest, [labels(tmp_path)] * 4))
    assert [texts(manifest) for manifest in manifests] == [EXPECTED] * 4


def test_a_pipe_is_read_anew_each_time(tmp_path):
    for word in ("one", "two"):
        assert texts(Manifest(f"pipe:cat {labels(tmp_path, word=word)}"), [1]) == [f"{word} 1"]


def test_memory_does_not_grow_with_the_rows(tmp_path):
    path = labels(tmp_path, 20_000)
    pickled = pickle.dumps(Manifest(path))
    tracemalloc.start()
    try:
        assert len(texts(pickle.loads(pickled), range(0, 20_000, 40))) == 500
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(pickled) < 2000
    assert peak < os.path.getsize(path) / 2


@pytest.mark.parametrize(("start_method", "in_memory"), [("fork", 0), ("fork", 1e6), ("spawn", 0)])
def test_workers_read_it(tmp_path, monkeypatch, start_method, in_memory):
    monkeypatch.setattr(_store, "MOST_BYTES_IN_MEMORY", in_memory)
    tar = write(tmp_path / "a.tar", tar_bytes([(f"u{n}.wav", b"") for n in range(500)]))
    loader = torch.utils.data.DataLoader(
        sa.WebDataset(tar).join(labels(tmp_path)),
        batch_size=None,
        num_workers=1,
        multiprocessing_context=start_method,
    )
    assert [sample["meta"]["text"] for sample in loader] == EXPECTED


def test_damage_anywhere_in_the_table_gives_no_wrong_row_and_loses_none(tmp_path, folder):
    """Half of the clips have two segments, so that both kinds of look-up are tried."""
    rows = [
        f"u{n},{offset},text {n}" for n in range(120) for offset in (["0", "1"] if n % 2 else [""])
    ]
    path = write(tmp_path / "a.csv", "\n".join(["id,offset,text", *rows]).encode())
    Manifest(path)
    (table,) = folder.glob("*.salabels")
    sound, names = table.read_bytes(), [parse_name(f"u{n}") for n in range(-1, 121)]
    # The header and the pointers of each page say where rows lie, and no CRC covers them.
    places = [page + at for page in range(0, len(sound), 4096) for at in (0, 4, 9, 11, 13, 4090)]
    for place in [*places, *range(100, len(sound), 997)]:
        data = bytearray(sound)
        data[place] ^= 1 << place % 3
        table.write_bytes(data)
        manifest = Manifest(path)
        plain = [found[1]["text"] for found in map(manifest.plain_row, names) if found]
        assert set(plain) <= {f"text {n}" for n in range(0, 120, 2)}
        found = [match.row.values["text"] for name in names for match in manifest.find(name)]
        assert found == [row.split(",")[2] for row in rows]


def test_threads_may_share_it(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(texts, [Manifest(labels(tmp_path))] * 4)) == [EXPECTED] * 4


def test_a_table_is_not_reused_for_another_reading(tmp_path):
    path = labels(tmp_path)
    for column in ("text", "emotion"):
        stage = sa.filters.join(path, columns=["id", column])
        assert next(stage([{"__key__": "u1"}]))["meta"] == {"id": "d1/u1", column: "text 1"}


BLEND = """
import resource, shardaudio as sa
from shardaudio.labels import _store
_store.MOST_BYTES_IN_MEMORY = 0
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
parts = [sa.WebDataset(f"{n}.tar").join(f"{n}.txt") for n in range(200)]
blend = sa.mix(parts, [1] * len(parts), when_one_ends="drop")
for workers in (0, 1):
    context = "fork" if workers else None
    loader = sa.WebLoader(
        blend, batch_size=None, num_workers=workers, multiprocessing_context=context
    )
    print(sum(s["meta"]["text"] == s["__url__"] + s["__key__"] for s in loader))
"""


def test_the_tables_of_many_corpora_need_fewer_than_256_descriptors(tmp_path):
    for number in range(200):
        write(tmp_path / f"{number}.tar", tar_bytes([(f"u{n}.wav", b"") for n in range(3)]))
        rows = (f"u{n} {number}.taru{n}\n" for n in range(3))
        (tmp_path / f"{number}.txt").write_text("".join(rows))
    output = subprocess.check_output([sys.executable, "-c", BLEND], cwd=tmp_path)
    assert output.split() == [b"600"] * 2
