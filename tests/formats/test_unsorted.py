import contextlib
import io
import itertools
import random
import tarfile
import time
import tracemalloc

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.outside import program
from support.server import serve
from support.shards import tar_bytes, write, zip_bytes

from shardaudio import ShardError, TruncatedShardError, tariterators
from shardaudio.formats._keys import Naming
from shardaudio.formats.tar import _sorted
from shardaudio.index._reading import pick_samples, read_shard
from shardaudio.index._store import portable_index
from shardaudio.storage._address import Address
from shardaudio.storage._open import open_url

COUNT = 120
AUDIO = [f"d/{i:03}.wav" for i in range(COUNT)]
LABELS = [f"d/{i:03}.json" for i in range(COUNT)]
SORTED = [name for pair in zip(AUDIO, LABELS, strict=True) for name in pair]


def moved(name, to):
    names = [other for other in SORTED if other != name]
    return [*names[:to], name, *names[to:]]


ORDERS = {
    "sorted": SORTED,
    "one field": AUDIO,
    "keys repeat": SORTED + SORTED,
    "directory order": random.Random(0).sample(SORTED, len(SORTED)),
    "audio first": AUDIO + LABELS,
    "labels first": LABELS + AUDIO,
    "a field appended": SORTED + [name.replace("wav", "txt") for name in AUDIO],
    "one member appended": [*SORTED, "d/050.txt"],
    "the first sample's stray": moved(LABELS[0], 200),
    "a late stray": moved(LABELS[60], 200),
    "an early stray": moved(LABELS[100], 121),
}
HIDDEN = [*SORTED[:130], "d/050.txt", *SORTED[130:]]


def content(name):
    return name.encode() * (1500 if name.endswith("wav") else 1)


def pack(names, packer=tar_bytes, *options):
    return packer([(name, content(name)) for name in names], *options)


def expected(names):
    samples, latest = [], {}
    for name in names:
        key, field = name.split(".")
        if key not in latest or field in latest[key]:
            samples.append({"__key__": key})
            latest[key] = samples[-1]
        latest[key][field] = content(name)
    return samples


def results(url, reader=read_shard, *args, naming=Naming(), **options):  # noqa: B008
    with open_url(url) as stream:
        yield from reader(stream, naming, {}, *args, address=Address.of(url), **options)


def check(url, names):
    whole = list(results(url))
    assert [sample for _, sample in whole] == expected(names)
    assert [place for (place, _), _ in whole] == list(range(len(whole)))
    for place in {0, len(whole) // 3, len(whole) // 2, len(whole) - 1}:
        assert [s for _, s in results(url, start=whole[place][0])] == expected(names)[place:]
    marks = [mark for mark, _ in whole[::7]]
    assert [s for _, s in results(url, pick_samples, marks)] == expected(names)[::7]
    odd = results(url, is_wanted=lambda place: place % 2)
    assert [sample for _, sample in odd] == expected(names)[1::2]


@pytest.fixture
def scans(monkeypatch):
    """The size of each read that the scan for returning keys makes."""
    counts, scan = [], _sorted.scan

    def counting_scan(read_at, *args, names_only):
        def counting_read(offset, count):
            counts.append(count)
            return read_at(offset, count)

        return scan(counting_read if names_only else read_at, *args, names_only=names_only)

    monkeypatch.setattr(_sorted, "scan", counting_scan)
    return counts


@pytest.fixture
def remote(tmp_path):
    def put(data, index=None):
        url = f"memory://{tmp_path.name}/x.tar"
        fsspec.filesystem("memory").pipe({url: data} | ({url + ".saidx": index} if index else {}))
        return url

    yield put
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


def index_of(tmp_path, data):
    return portable_index(Address.of(write(tmp_path / "indexed.tar", data)), "first-dot")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["tar", "indexed tar", "zip", "remote zip", "remote indexed tar"])
def test_every_order_gives_whole_samples_and_marks(order, kind, tmp_path, remote):
    data = pack(ORDERS[order], zip_bytes if "zip" in kind else tar_bytes)
    index = index_of(tmp_path, data) if "indexed" in kind else None
    if kind == "indexed tar":
        write(tmp_path / "x.saidx", index)
    check(remote(data, index) if "remote" in kind else write(tmp_path / "x", data), ORDERS[order])


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize("folder", ["", "é" * 60 + "/"])
def test_one_extra_member_anywhere_is_found(format, folder, tmp_path):
    names = [folder + name for name in HIDDEN]
    joined = pack(names[:90], tar_bytes, format) + pack(names[90:], tar_bytes, format)
    check(write(tmp_path / "x.tar", joined), names)


@given(st.permutations([f"{key}.{field}" for key in "abcd" for field in "xyz"]), st.integers(1, 12))
def test_any_order_of_any_members_gives_whole_samples(tmp_path, names, count):
    check(write(tmp_path / "x.tar", pack(names[:count])), names[:count])


def test_labels_appended_by_gnu_tar_join_their_audio(tmp_path):
    (tmp_path / "d").mkdir()
    for name in SORTED:
        write(tmp_path / name, content(name))
    program("tar", "cf", "x.tar", *AUDIO, cwd=tmp_path)
    program("tar", "rf", "x.tar", *LABELS, cwd=tmp_path)
    check(str(tmp_path / "x.tar"), SORTED)
    program("tar", "cf", "y.tar", "d", cwd=tmp_path)
    check(str(tmp_path / "y.tar"), program("tar", "tf", tmp_path / "y.tar").decode().split()[1:])


def test_options_apply_before_members_are_brought_together(tmp_path):
    path = write(tmp_path / "x.tar", pack(["w/a.1.wav", "w/a.2.wav", "t/a.1.txt", "t/a.2.x"]))
    naming = Naming("last-dot", lambda name: name[-1] != "x", lambda name: name[2:])
    assert [list(sample) for _, sample in results(path, naming=naming)] == [
        ["__key__", "wav", "txt"],
        ["__key__", "wav"],
    ]


def test_a_tar_whose_index_shows_it_sorted_is_not_scanned(tmp_path, scans):
    path = write(tmp_path / "x.tar", pack(SORTED))
    write(tmp_path / "x.tar.saidx", portable_index(Address.of(path)))
    assert ([sample for _, sample in results(path)], scans) == (expected(SORTED), [])
    write(tmp_path / "x.tar", pack([*SORTED, "d/050.txt"]))
    check(path, [*SORTED, "d/050.txt"])


def test_resuming_a_sorted_tar_makes_no_pass(tmp_path, scans):
    path = write(tmp_path / "x.tar", pack([f"{i:04}.wav" for i in range(1000)]))
    mark, sample = list(results(path))[900]
    scans.clear()
    assert next(results(path, start=mark)) == (mark, sample)
    assert scans == []


def test_a_sorted_file_is_passed_over_once_until_it_changes(tmp_path, scans, monkeypatch):
    now = time.time_ns()
    monkeypatch.setattr(time, "time_ns", lambda: now + 10**12)
    path = write(tmp_path / "x.tar", pack(SORTED))
    first, reads = list(results(path)), len(scans)
    assert (list(results(path)), len(scans)) == (first, reads)
    check(write(tmp_path / "x.tar", pack(HIDDEN + AUDIO[:1])), HIDDEN + AUDIO[:1])


@pytest.mark.parametrize("seconds_per_read", [0, 1])
def test_the_speed_of_the_disk_changes_no_result(seconds_per_read, tmp_path, scans, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: len(scans) * seconds_per_read)
    check(write(tmp_path / "x.tar", pack(HIDDEN)), HIDDEN)


def test_resuming_locally_notices_that_a_stream_gave_parts_of_samples(tmp_path, remote):
    names = [*SORTED[:200], "d/000.txt", *SORTED[200:]]
    mark, _ = next(itertools.islice(results(remote(pack(names))), 50, None))
    with pytest.raises(ShardError, match=r"000\.txt.*suspect"):
        list(results(write(tmp_path / "x.tar", pack(names)), start=mark))


def test_a_remote_tar_without_an_index_is_not_fetched_twice(remote):
    with pytest.raises(ShardError, match=r"000\.json.*suspect.*sort.*shardaudio index"):
        list(results(remote(pack(AUDIO + LABELS))))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("packer", [tar_bytes, zip_bytes])
def test_a_stray_that_two_samples_could_claim_is_an_error(packer, tmp_path):
    names = ["a.x", "b.x", "a.x", "b.x", "a.y", "b.y"]
    with pytest.raises(ShardError, match="either"):
        list(results(write(tmp_path / "x", pack(names, packer))))


def test_a_cut_unsorted_tar_gives_only_samples_with_every_field(tmp_path):
    data = pack(AUDIO + LABELS)
    path, found = write(tmp_path / "x.tar", data[: data.index(LABELS[5].encode()) + 514]), []
    with pytest.raises(TruncatedShardError, match="115 samples"):
        found.extend(sample for _, sample in results(path))
    assert found == expected(SORTED)[:5]


def test_the_pass_holds_a_few_bytes_a_member(tmp_path):
    names = [f"{'long' * 20}{i}.{field}" for field in "xy" for i in range(5000)]
    samples = results(write(tmp_path / "x.tar", tar_bytes([(name, b"") for name in names])))
    tracemalloc.start()
    try:
        assert len(next(samples)[1]) == 3
        assert tracemalloc.get_traced_memory()[1] < 100 * len(names)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("names", [SORTED, AUDIO + LABELS], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("where", ["local", "remote"])
@pytest.mark.parametrize("victim", [AUDIO[0], AUDIO[40], LABELS[70]])
def test_an_index_shows_a_wrong_bit_and_it_costs_one_sample(names, where, victim, tmp_path, remote):
    data = bytearray(pack(names))
    index = index_of(tmp_path, data)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        data[tar.getmember(victim).offset_data + 3] ^= 1
    write(tmp_path / "x.tar.saidx", index)
    url = write(tmp_path / "x.tar", data) if where == "local" else remote(bytes(data), index)
    found = list(results(url))
    ((mark, error),) = [pair for pair in found if isinstance(pair[1], ShardError)]
    assert (error.member, "CRC" in str(error)) == (victim, True)
    assert len(found) == COUNT
    assert [error.member for _, error in results(url, pick_samples, [mark])] == [victim]


@pytest.mark.parametrize("status", [400, 401, 403, 404, 405, 410])
def test_an_index_that_is_absent_or_forbidden_is_no_error(status):
    with serve({"/x.tar": pack(SORTED), "/x.tar.saidx": status}) as base:
        assert len(list(results(f"{base}/x.tar?Signature=abc"))) == COUNT


def test_an_index_that_cannot_be_fetched_is_a_warning():
    files = {"/x.tar": pack(SORTED), "/x.tar.saidx": 501}
    with serve(files) as base, pytest.warns(UserWarning, match="without the checksums"):
        assert len(list(results(f"{base}/x.tar"))) == COUNT


def test_webdatasets_three_steps_get_whole_samples_from_a_local_tar(tmp_path):
    shards = tariterators.url_opener([{"url": write(tmp_path / "x.tar", pack(AUDIO + LABELS))}])
    files = tariterators.tar_file_expander(shards, eof_value=None)
    assert [file["fname"] for file in files] == SORTED


@pytest.mark.parametrize("label_bytes", [10, 2000, 5000])
@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_the_header_pass_reads_little_of_large_clips(label_bytes, format, tmp_path, scans):
    sizes = {"wav": 200_000, "json": label_bytes}
    members = [(f"é{n}.{field}", bytes(size)) for n in range(40) for field, size in sizes.items()]
    url = write(tmp_path / "x.tar", tar_bytes(members, format))
    next(results(url))
    assert 0 < sum(scans) < 40 * 10_000
