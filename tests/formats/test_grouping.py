import itertools

import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from support.shards import Collect, keys_of, members_of, tar_bytes, write, zip_bytes

import shardaudio as sa
from shardaudio.formats._keys import Naming

PACKERS = pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])


def shard(tmp_path, names, pack=tar_bytes):
    return write(tmp_path / "x", pack([(name, name.encode()) for name in names]))


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "./", "d/", "v1.2/", "__meta__/", "d/__x__/", "Dir/é/"]),
            st.sampled_from(["a", "B", "c d", "__k__", "__k"]),
            st.sampled_from(["", ".wav", ".TXT", ".seg.json", ".", ".x__"]),
        ),
        unique=True,
    )
)
def test_names_are_grouped_as_webdataset_groups_them(tmp_path, parts):
    path = shard(tmp_path, ["".join(part) for part in sorted(parts)])
    expected = list(webdataset.WebDataset(path, shardshuffle=False, empty_check=False))
    assert list(sa.WebDataset(path, empty_check=False)) == expected


@PACKERS
def test_side_files_are_passed_over(pack, tmp_path):
    side = ["d/._a.json", "d/.DS_Store", "__MACOSX/d/._a.wav", "d/Thumbs.db", "d/README"]
    path = shard(tmp_path, ["d/a.wav", *side, "d/a.wav:Zone.Identifier", "d/a.json"], pack)
    assert [name for name, _ in members_of(sa.WebDataset(path))] == ["d/a.wav", "d/a.json"]
    assert keys_of(sa.WebDataset(path)) == ["d/a"]


@PACKERS
def test_last_dot_keeps_dots_in_keys(pack, tmp_path):
    path = shard(tmp_path, ["u_1.5s.wav", "u_1.5s.txt", "u_1.7s.wav"], pack)
    assert keys_of(sa.WebDataset(path)) == ["u_1"]
    assert keys_of(sa.WebDataset(path, keys="last-dot")) == ["u_1.5s", "u_1.7s"]
    with pytest.raises(ValueError, match="last-dot"):
        sa.WebDataset(path, keys="last")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@PACKERS
def test_a_key_that_repeats_with_the_same_fields_stays_two_samples(pack, tmp_path):
    path = shard(tmp_path, ["a.x", "a.y", "b.x", "a.x", "a.y"], pack)
    assert keys_of(sa.WebDataset(path)) == ["a", "b", "a"]


def test_a_key_that_returns_in_a_stream_is_an_error_with_the_fix(tmp_path):
    with pytest.raises(sa.ShardError, match=r"'a\.y'.*suspect.*--sort=name"):
        list(sa.WebDataset("pipe:cat " + shard(tmp_path, ["a.x", "b.x", "a.y", "b.y"])))


def test_a_duplicate_member_is_an_error_and_the_first_is_kept(tmp_path):
    errors = Collect()
    samples = sa.WebDataset(shard(tmp_path, ["a.x", "a.X", "a.y"]), handler=errors)
    assert members_of(samples) == [("a.x", b"a.x"), ("a.y", b"a.y")]
    assert [(isinstance(error, ValueError), error.member) for error in errors] == [(True, "a.X")]


def test_samples_never_span_shards(tmp_path):
    paths = [write(tmp_path / ext, tar_bytes([(f"a.{ext}", b"")])) for ext in "xy"]
    assert keys_of(sa.WebDataset(paths)) == ["a", "a"]


@pytest.mark.parametrize("rule", ["first-dot", "last-dot"])
def test_the_header_pass_tells_keys_apart_as_the_reader_does(rule):
    naming, pairs = Naming(rule), set()
    for length in range(1, 8):
        for path in map("".join, itertools.product("ab./", repeat=length)):
            if name := naming.parse(path):
                (hashed,) = naming.key_hashes([path])
                pairs.add((name.key, hashed))
    keys, hashes = zip(*pairs, strict=True)
    assert len(set(keys)) == len(set(hashes)) == len(pairs) > 500
