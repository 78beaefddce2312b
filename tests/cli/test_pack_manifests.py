"""What pack makes of a manifest's ids, segments, channels and URLs."""

import json

import numpy as np
import pytest
from support.command import files_in, members_in, report, run
from support.server import Server
from support.shards import write
from support.sounds import encode, reference, signal

import shardaudio as sa

SOUND = signal(32000, 2)
WAV = encode(SOUND, "wav")


@pytest.fixture
def pack(tmp_path):
    def pack(name, text, *words, status=0):
        write(tmp_path / "talk.wav", WAV)
        manifest = write(tmp_path / name, text.encode())
        result = report("pack", manifest, tmp_path / "out/a.tar", *words, status=status)
        return result["problems"] if status else dict(members_in(tmp_path / "out"))

    return pack


def test_a_wav_scp_is_keyed_by_utterance_id(pack, tmp_path):
    members = pack("wav.scp", "spk-u2 talk.wav\n007 talk.wav\n")
    assert list(members) == ["spk-u2.json", "spk-u2.wav", "007.json", "007.wav"]
    dataset = sa.WebDataset(tmp_path / "out/a.tar").join(
        write(tmp_path / "text", b"007 x\nspk-u2 y")
    )
    assert [(s["meta"]["text"], s["wav"]) for s in dataset] == [("y", WAV), ("x", WAV)]


def test_a_command_in_a_wav_scp_is_named_as_one(pack):
    assert "a command" in pack("wav.scp", "u flac -cd talk.flac |\n", status=1)[0]["message"]


@pytest.mark.parametrize(("ids", "words"), [(["u", "u"], "also that of"), (["../u"], "outside")])
def test_an_id_that_repeats_or_escapes_is_refused(pack, ids, words):
    assert (
        words in pack("wav.scp", "".join(f"{id} talk.wav\n" for id in ids), status=1)[0]["message"]
    )


@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        ("path,start,end\n@,0.5,0.75\n@,0,2", (), [SOUND[:, 8000:12000], SOUND]),
        ("path,offset,dur\n@,,0.25\n@,1,0.5", (), [SOUND[:, :4000], SOUND[:, 16000:24000]]),
        ("path,channel\n@,1\n@,0", (), [SOUND[1:], SOUND[:1]]),
        ("path,offset,channel\n@,1,1", ("--format", "flac"), [SOUND[1:, 16000:]]),
        ("path,start,end\n@,71.5,73.5", (), [SOUND]),
        ("path,start,end\n@,0.5,0.75", ("--no-segments",), [SOUND]),
        (
            "@:1:2",
            ("--delimiter", ":", "--columns", "path,a,b", "--segments", "a,b"),
            [SOUND[:, 16000:]],
        ),
    ],
)
def test_a_rows_span_and_channel_are_cut(pack, text, words, expected):
    members = pack("m.csv", text.replace("@", "talk.wav"), *words)
    clips = [reference(data) for name, data in members.items() if not name.endswith("json")]
    for clip, audio in zip(clips, expected, strict=True):
        np.testing.assert_array_equal(clip, audio)


def test_a_doubtful_span_stops_it(pack):
    problems = pack("m.csv", "path,onset,offset\ntalk.wav,0.5,1", status=1)
    assert "may be a segment" in problems[0]["message"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"offset": 0.5, "duration": 1}, SOUND[:, 8000:24000]),
        ({"offset": 0.03, "duration": 1}, SOUND[:, 480:16480]),
        ({"start": 0, "end": 1}, SOUND[:, :16000]),
        ({"offset": 0.5}, SOUND[:, 8000:]),
        ({"offset": 0.5, "channel": 1}, SOUND[1:, 8000:]),
        ({"channel_selector": 1}, SOUND[1:]),
    ],
)
def test_join_does_not_cut_again_what_pack_has_cut(pack, tmp_path, cells, expected):
    pack("m.jsonl", json.dumps({"path": "talk.wav", **cells}))
    dataset, labels = sa.WebDataset(tmp_path / "out/a.tar"), tmp_path / "m.jsonl"
    for (sample,) in (dataset.join(labels).decode("audio"), dataset.decode("audio").join(labels)):
        np.testing.assert_array_equal(sample["wav"][0], expected)


def test_a_packed_segment_takes_only_its_own_row_of_the_recording(pack, tmp_path):
    pack("m.csv", "path,offset,duration\ntalk.wav,0.5,1")
    dataset = sa.WebDataset(tmp_path / "out/a.tar")
    rows = [b"path,offset,duration,text", b"talk.wav,0,0.5,other", b"talk.wav,0.5,1,own"]
    (sample,) = dataset.join(write(tmp_path / "all.csv", b"\n".join(rows)))
    assert sample["meta"]["text"] == "own"
    with pytest.raises(sa.SampleError, match="already a segment"):
        list(dataset.join(write(tmp_path / "other.csv", b"\n".join(rows[:2]))))


def test_join_says_where_the_rows_of_numbered_segments_are(pack, tmp_path):
    pack("m.csv", "path,start,end\ntalk.wav,0,1\ntalk.wav,1,2")
    with pytest.raises(sa.SampleError, match=r"talk-0000.*pack has made of 'talk'.*\['json'\]"):
        list(sa.WebDataset(tmp_path / "out/a.tar").join(tmp_path / "m.csv"))


def test_a_rows_password_and_signed_query_do_not_reach_the_shard(pack, tmp_path):
    with Server({"/a.wav": WAV}) as server:
        row = {
            "path": f"{server.url.replace('://', '://user:SECRET@')}/a.wav?t=SECRET",
            "noise": {"urls": ["s3://bucket/n.wav?X-Amz-Date=1&X-Amz-Signature=SECRET"]},
            "text": "From https://user:SECRET@example.com/a, is it? Yes.",
            "video": "https://example.com/watch?v=abc&keyword=x",
            "akamai": "https://example.com/v?hdnts=exp=1~hmac=SECRET",
            "nginx": "https://example.com/v?md5=SECRET&expires=1",
            "note": "pipe: a tube",
        }
        members = pack("m.jsonl", json.dumps(row))
    assert json.loads(members["a.json"]) == {
        "path": f"{server.url}/a.wav",
        "noise": {"urls": ["s3://bucket/n.wav"]},
        "text": "From https://example.com/a, is it? Yes.",
        "video": row["video"],
        "akamai": "https://example.com/v",
        "nginx": "https://example.com/v",
        "note": row["note"],
    }
    assert not any(b"SECRET" in data for data in files_in(tmp_path / "out").values())


@pytest.mark.parametrize(
    "row",
    [
        {"path": "pipe:curl -u user:SECRET a.wav"},
        {"path": "simplecache::https://user:SECRET@example.com/a.wav"},
        {"path": "a.wav", "offset": "https://example.com/a?token=SECRET"},
        {"https://user:SECRET@example.com/a": 1},
    ],
)
def test_nor_an_error(row, tmp_path):
    result = run("pack", write(tmp_path / "m.jsonl", json.dumps(row).encode()), tmp_path / "a.tar")
    assert (result.status, "line 1" in result.err) == (1, True)
    assert "SECRET" not in result.out + result.err
