"""Which rows a sample gets."""

import json
import pickle

import pytest
import webdataset
from support.server import serve
from support.shards import Collect, keys_of, tar_bytes, write

import shardaudio as sa
from shardaudio.errors import LabelError
from shardaudio.labels._matcher import Claims
from shardaudio.labels._names import parse_name


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def shard(path, names):
    """The audio is no audio: nothing here may look at it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return write(path, tar_bytes([(name, b"junk") for name in names]))


@pytest.fixture
def join(tmp_path):
    def join(members, rows, on=None, **options):
        """Each sample's row number, or its error."""
        rows = [{"path": row} if isinstance(row, str) else row for row in rows]
        manifest = jsonl(tmp_path / "m.jsonl", [{**row, "n": n} for n, row in enumerate(rows)])
        results = Collect()
        dataset = sa.WebDataset(shard(tmp_path / "a.tar", members))
        for sample in dataset.join(manifest, on, results, **options):
            results.append(sample["meta"]["n"])
        return results

    return join


@pytest.mark.parametrize(
    ("member", "rows"),
    [
        ("a.flac", ["a"]),
        ("a.flac", ["a.wav"]),
        ("a.flac", ["/data/a.MP4"]),
        ("./d/a.flac", ["d/a.flac", "a.flac", "e/a.flac"]),
        ("d/a.flac", ["C:\\data\\d\\a.wav", "C:\\data\\e\\a.wav"]),
        ("root/d/a.flac", ["d/a.wav", "a.wav", "e/a.wav"]),
        ("d/ a.flac", [" a.wav"]),
        ("d/a.flac", [{"id": "a", "path": "d/a.wav"}]),
        ("a.flac", [{"id": 1, "name": "a"}]),
        ("e/a.flac", ["a", "d/a"]),
        ("a.flac", ["a", "d/a"]),
        ("a.flac", ["a.flac", "a.wav"]),
        ("a.flac", ["A.WAV"]),
        ("a.flac", ["a", "A"]),
        ("cafe\u0301.flac", ["caf\u00e9.wav"]),
        ("a.1.flac", ["a.1", "a"]),
        ("a.mic1.flac", ["a"]),
        ("a.flac", ["a.wav", "a-sub1.wav"]),
        ("a-sub1.flac", ["a-sub1.wav", "a.wav"]),
        ("007.flac", [{"id": "007"}, {"id": "7"}]),
        ("7.flac", [{"id": 7}, {"id": "007"}]),
        ("a.flac", [{"id": "a", "path": "original/b.wav"}]),
        ("a.flac", [{"id": 0, "Audio File-Path": "a.wav"}]),
        ("a.flac", [{"whatever": "a.wav", "words": "x"}]),
        ("a.flac", [{"audio": {"path": "a.wav"}}]),
        ("a.flac", [{"path": "a.wav", "noise": "b.wav"}, {"path": "b.wav", "noise": "a.wav"}]),
        ("a.flac", [{"id": "a", "path": "d/a.wav"}, {"id": "a2", "path": "e/a.wav"}]),
        ("a.flac", ["https://example.com/a.wav?signature=x/y"]),
        ("a.txt", ["a"]),
    ],
)
def test_the_first_row_is_the_match(join, member, rows):
    assert join([member], rows) == [0]


@pytest.mark.parametrize(
    ("member", "rows", "words"),
    [
        ("a.flac", ["b.wav"], "no row .* path 'b.wav'"),
        ("7.flac", ["007"], "no row"),
        ("a.1.flac", ["a.2"], "last-dot"),
        ("test/a.flac", ["train/a.wav"], "no row.* other folders.*match='name'"),
        ("test/a.flac", [{"id": "a", "path": "train/a.wav"}], "no row.*match='name'"),
        ("test/d/a.flac", ["/data/train/d/a.wav"], "no row.*match='name'"),
        ("spk2/a.flac", ["spk1/a.wav"], "no row"),
        ("dogs/a.flac", ["cats/a.wav", "dogs/b.wav"], "no row"),
        ("a.flac", ["a.wav", "a.wav"], "ambiguous.* line 1 .* line 2 .*Keep one"),
        ("a.flac", ["d/a.wav", "e/a.wav"], "ambiguous.*folders"),
        ("a.flac", [{"path": f"{d}/a.wav", "offset": 0} for d in "de"], "ambiguous"),
        ("a.flac", [{"id": "a", "path": "b"}, {"id": "b", "path": "a.wav"}], "ambiguous.*on="),
        ("a.flac", [{"id": "a", "path": "d/b"}, {"id": "b", "path": "d/a"}], "ambiguous.*on="),
        ("1.flac", [{"id": 1, "path": "clips/0.wav"}], "ambiguous.*on="),
        *(
            ("1.flac", [{"id": 1, column: "0"}, {"id": 2, column: "1"}][:count], "ambiguous.*on=")
            for column in ("name", "clip", "clip_id", "recording", "track_id", "clip_name")
            for count in (1, 2)
        ),
        ("1.flac", [{"id": 1, "clean": "0.wav", "noisy": "n/0.wav"}], "ambiguous.*on="),
        ("1.flac", [{"id": 1, "video": "0.mp4"}], "ambiguous.*on="),
    ],
)
def test_no_row_and_rival_rows_go_to_the_handler_with_the_key(join, member, rows, words):
    (error,) = join([member], rows)
    assert (error.member, error.url[-5:]) == (member.partition(".")[0], "a.tar")
    with pytest.raises(sa.SampleError, match=words):
        raise error


def test_match_name_lets_folders_differ_and_still_takes_the_closest(join):
    rows = ["clips/a.mp3", "/x/cats/b.wav", "/x/dogs/b.wav", "/x/eels/b.wav"]
    found = join(["train_0/a.wav", "y/eels/b.wav", "y/b.wav"], rows, match="name")
    assert found[:2] == [0, 3]
    assert "3 different rows" in str(found[2])


@pytest.mark.parametrize(
    ("members", "row", "options"),
    [
        (["cats/a.wav", "dogs/a.wav"], "a.wav", {}),
        (["cats/a.wav", "dogs/a.wav"], "cats/a.wav", {"match": "name"}),
        (["aB3x.wav", "Ab3X.wav"], "aB3x", {}),
        (["aB3x.wav", "Ab3X.wav"], "Ab3X", {}),
        (["a.wav", " a.wav"], "a", {}),
        (["7.wav", "a.wav"], {"id": 7, "path": "a.wav"}, {}),
        (["cats/a.wav", "dogs/a.wav"], {"path": "a.wav", "offset": 0}, {}),
    ],
)
def test_a_row_that_two_keys_claim_is_an_error(join, members, row, options):
    _, error = join(members, [row], **options)
    assert error.member == members[1][:-4]
    assert f"also fits the key {members[0][:-4]!r}" in str(error)


def test_claims_are_remembered_far_apart_and_a_key_may_return(tmp_path):
    stage = sa.filters.join(jsonl(tmp_path / "m.jsonl", [{"id": f"u{n}"} for n in range(3000)]))
    keys = [f"a/u{n}" for n in range(3000)]
    assert len(list(stage({"__key__": key} for key in [*keys, "./a/u0"]))) == 3001
    with pytest.raises(sa.SampleError, match=r"'b/u0'.* also fits another key"):
        list(stage({"__key__": key} for key in [*keys, "b/u0"]))


def test_rows_that_share_a_slot_are_no_rivals():
    claims = Claims(4)
    assert not any(claims.rival(row, parse_name(f"u{row}")) for row in range(100))
    assert claims.rival(99, parse_name("other")) == "the key 'u99'"


def test_many_gives_each_clip_a_list(tmp_path):
    dataset = sa.WebDataset(shard(tmp_path / "a.tar", ["a.wav", "b.wav"]))
    captions = write(
        tmp_path / "c.csv", b"path,caption\na.wav,dog\nb.wav,rain\na.wav,bark\na.wav,dog"
    )
    splits = write(tmp_path / "s.csv", b"path,split\na.wav,x\nb.wav,y")
    with pytest.raises(sa.SampleError, match="many=True"):
        list(dataset.join(captions))
    for joined in (
        dataset.join(captions, many=True).join(splits),
        dataset.join(splits).join(captions, many=True),
    ):
        assert keys_of(joined) == ["a", "b"]
        assert [[(row["caption"], row["split"]) for row in s["meta"]] for s in joined] == [
            [("dog", "x"), ("bark", "x"), ("dog", "x")],
            [("rain", "y")],
        ]
    with pytest.raises(sa.SampleError, match="folders"):
        list(dataset.join(jsonl(tmp_path / "m", [{"path": f"{d}/a"} for d in "de"]), many=True))


def test_a_second_file_never_overwrites_a_column(tmp_path):
    dataset = sa.WebDataset(shard(tmp_path / "a.tar", ["u.wav"]))
    dataset = dataset.join(write(tmp_path / "text", b"u ferry\n"))
    emotion = write(tmp_path / "emotion", b"u calm\n")
    with pytest.raises(sa.SampleError, match=r"its text is 'calm'.* gave 'ferry'.*columns="):
        list(dataset.join(emotion))
    for columns in (["id", "emotion"], {"text": "emotion"}):
        (sample,) = dataset.join(emotion, columns=columns)
        assert sample["meta"] == {"id": "u", "text": "ferry", "emotion": "calm"}


def test_a_second_file_may_repeat_a_value_or_fill_a_gap(tmp_path):
    first = write(tmp_path / "a.csv", b"path,speaker,age,note\nd/u.wav,7,,kept\n")
    second = jsonl(
        tmp_path / "b.jsonl", [{"path": "u.flac", "speaker": 7, "age": 30, "note": None}]
    )
    (sample,) = sa.WebDataset(shard(tmp_path / "a.tar", ["u.wav"])).join(first).join(second)
    assert sample["meta"] == {"path": "d/u.wav", "speaker": "7", "age": 30, "note": "kept"}


@pytest.mark.parametrize(
    "options",
    [
        {"match": "folder"},
        {"delimiter": "||"},
        {"columns": "id,text"},
        {"columns": ["id", "ID"]},
        {"segments": True},
        {"segments": "start"},
        {"segments": {"end": "stop"}},
        {"segments": {"start": "a", "unit": "hours"}},
    ],
)
def test_a_bad_argument_is_named(join, options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must"):
        join(["a.wav"], ["a"], **options)


def test_on_chooses_the_column(join):
    rows = [{"id": "a", "Other": "b"}, {"id": "b", "Other": "a"}]
    assert join(["a.wav", "b.wav"], rows, "other") == [1, 0]
    with pytest.raises(LabelError, match=r"m\.jsonl.*'nope'.*'id', 'Other'"):
        join(["a.wav"], rows, "nope")
    with pytest.raises(LabelError, match=r"not evident.*'x', 'y'.*on="):
        join(["a.wav"], [{"x": "a", "y": "b"}])
    with pytest.raises(LabelError, match="no rows"):
        join(["a.wav"], [])


def test_a_base_name_that_thousands_share_is_found_by_its_folders(join):
    rows = [f"/vox/id{n % 50}/video{n}/00001.wav" for n in range(3000)] + ["video5/00001"]
    members = [f"id{n % 50}/video{n}/00001.m4a" for n in (0, 1234, 2999)]
    found = join([*members, "other/video5/00001.m4a", "id1/video9999/00001.m4a"], rows)
    assert found[:4] == [0, 1234, 2999, 3000]
    assert "no row" in str(found[4])


def test_handlers_raise_skip_and_stop(tmp_path):
    dataset = sa.WebDataset(shard(tmp_path / "a.tar", ["a.wav", "b.wav", "c.wav"]))
    manifest = write(tmp_path / "text", b"a one\nc three\n")
    with pytest.raises(sa.SampleError, match="'b'"):
        list(dataset.join(manifest))
    assert keys_of(dataset.join(manifest, handler=sa.ignore_and_stop)) == ["a"]
    skipping = dataset.join(manifest, handler=sa.ignore_and_continue)
    assert keys_of(skipping) == ["a", "c"]
    assert skipping.stats["skipped"] == 1


def test_a_member_named_meta_is_not_overwritten(join):
    assert "rename" in str(join(["a.wav", "a.meta"], ["a"])[0])


def test_a_row_in_two_files_counts_once(tmp_path):
    rows = [{"id": "a", "text": "one"}, {"id": "b", "text": "two"}]
    files = [jsonl(tmp_path / "train.jsonl", rows[:1]), jsonl(tmp_path / "all.jsonl", rows)]
    dataset = sa.WebDataset(shard(tmp_path / "a.tar", ["a.wav", "b.wav"])).join(files)
    assert [sample["meta"] for sample in dataset] == rows


@pytest.mark.parametrize(
    ("shards", "files"),
    [
        ("audio_0.tar audio_1.tar audio_10.tar", "m/m_0.json m/m_1.json m/m_10.json"),
        ("a-00-of-02.tar.bz2 a-01-of-02.tar.bz2", "b-0-of-2.jsonl b-1-of-2.jsonl"),
        ("b1/a_0.tar b1/a_1.tar b2/a_0.tar", "b1/m/m_0.json b1/m/m_1.json b2/m/m_0.json"),
        ("train.tar dev.tar", "labels/train.jsonl labels/dev.jsonl"),
        ("en/a.tar de/a.tar", "en/m.jsonl de/m.jsonl"),
    ],
)
def test_a_key_in_several_files_takes_the_row_of_its_own_shard(tmp_path, shards, files):
    shards = [shard(tmp_path / name, ["x.wav", "y.wav"]) for name in shards.split()]
    files = [
        jsonl(tmp_path / name, [{"id": key, "n": n} for key in ("xy" if n else "x")])
        for n, name in enumerate(files.split())
    ]
    for urls in (shards, shards[::-1], shards[:1]):
        errors = Collect()
        dataset = sa.WebDataset(urls, shardshuffle=9).shuffle(9).join(files, handler=errors)
        found = [(sample["__url__"], sample["meta"]["n"]) for sample in dataset]
        assert len(found) == 2 * len(urls) - 1
        assert all(shards[n] == url for url, n in found)
        assert [(error.url, error.member) for error in errors] == [(shards[0], "y")]


@pytest.mark.parametrize("names", ["english german", "m1 m2", "near elsewhere/far"])
def test_files_whose_names_do_not_pair_are_refused(tmp_path, names):
    shards = [shard(tmp_path / f"d/s{n}.tar", [f"only{1 - n}.wav", "x.wav"]) for n in range(2)]
    files = [
        jsonl(
            tmp_path / (name if "/" in name else f"d/{name}"),
            [{"id": "x", "n": n}, {"id": f"only{n}"}],
        )
        for n, name in enumerate(names.split())
    ]
    with pytest.raises(sa.SampleError, match=r"'only1'.*not evident which .* like its shard"):
        list(sa.WebDataset(shards, shardshuffle=False).join(files))


@pytest.mark.parametrize("count", [1, 2])
def test_a_number_does_not_pair_a_shard_against_its_words(tmp_path, count):
    shards = [shard(tmp_path / name, ["x.wav"]) for name in ("de-0.tar", "en-1.tar")[:count]]
    files = [jsonl(tmp_path / name, [{"id": "x", "file of": name}]) for name in ("en-0", "de-1")]
    with pytest.raises(sa.SampleError, match=r"de-0\.tar.* like it"):
        next(iter(sa.WebDataset(shards, shardshuffle=False).join(files)))


def test_files_that_are_not_one_per_shard_act_as_one(tmp_path):
    shards = [shard(tmp_path / f"s{n}.tar", [f"{n}a.wav", f"{n}b.wav"]) for n in range(2)]
    for n, letter in enumerate("ab"):
        jsonl(tmp_path / f"m{n}.jsonl", [{"id": f"{n}{letter}"} for n in range(2)])
    dataset = sa.WebDataset(shards).join(tmp_path / "m*.jsonl")
    assert [sample["meta"]["id"] for sample in dataset] == ["0a", "0b", "1a", "1b"]


def test_a_remote_file_shows_no_credentials(tmp_path):
    dataset = sa.WebDataset(shard(tmp_path / "a.tar", ["a.wav", "b.wav"]))
    with serve({"/m.csv": b"id;text\na;one\n"}) as base:
        joined = dataset.join(f"{base}/m.csv?token=SECRET", handler=(errors := Collect()))
        with pytest.raises(sa.StorageError, match=r"gone\.csv") as caught:
            dataset.join(f"{base}/gone.csv?token=SECRET")
    assert [sample["meta"]["text"] for sample in joined] == ["one"]
    assert f"{base}/m.csv" in str(errors[0])
    assert "SECRET" not in str(errors[0]) + str(caught.value) + joined.pipeline[-1].describe()


def test_no_command_runs_where_webdataset_is_told_to_be_secure(tmp_path, monkeypatch):
    monkeypatch.setattr(webdataset.utils, "enforce_security", True)
    with pytest.raises(sa.StorageError, match="WDS_SECURE"):
        sa.filters.join(f"pipe:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


def test_it_is_a_stage_of_any_pipeline(tmp_path):
    url = shard(tmp_path / "a.tar", ["a.wav"])
    stage = sa.filters.join(write(tmp_path / "text", b"a one\n"))
    pipeline = sa.DataPipeline(sa.SimpleShardList(url), sa.tarfile_to_samples(), stage)
    for samples in (pipeline, pickle.loads(pickle.dumps(stage))([{"__key__": "a"}])):
        assert [sample["meta"] for sample in samples] == [{"id": "a", "text": "one"}]
