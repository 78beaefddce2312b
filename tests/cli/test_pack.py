import gzip
import json
import os
import tarfile

import numpy as np
import pytest
import soxr
import webdataset
from support.command import clip, files_in, findings, flip, make_files, members_in, report, run
from support.ffmpeg import recording
from support.outside import ROOT, program
from support.server import Server
from support.shards import tar_bytes, write, zip_bytes
from support.sounds import encode, reference, signal

import shardaudio as sa
from shardaudio.formats._keys import Naming
from shardaudio.index._reading import read_shard
from shardaudio.storage._address import Address

FILES = {
    name: data
    for i in range(7)
    for name, data in ((f"d{i // 4}/c{i}.json", b'{"n": %d}' % i), (f"d{i // 4}/c{i}.wav", clip(i)))
}


@pytest.fixture
def source(tmp_path):
    return make_files(tmp_path / "in", FILES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


def pack(source, out, *words, status=0):
    return report("pack", source, out / "s-%03d.tar", *words, status=status)


def names_in(out):
    return [name for name, _ in members_in(out)]


def test_a_folder_becomes_shards_that_others_read(source, out, tmp_path):
    result = pack(source, out, "--max-count", 3)
    assert [shard["samples"] for shard in result["shards"]] == [3, 3, 1]
    assert sorted(os.listdir(out)) == [f"s-00{i}.tar{end}" for i in "012" for end in ("", ".saidx")]
    assert members_in(out) == list(FILES.items())
    theirs = webdataset.WebDataset(result["url"], shardshuffle=False).decode()
    assert [(s["__key__"], s["json"]["n"]) for s in theirs] == [
        (f"d{i // 4}/c{i}", i) for i in range(7)
    ]
    (tmp_path / "x").mkdir()
    for shard in result["shards"]:
        program("tar", "xf", shard["url"], cwd=tmp_path / "x")
    assert files_in(tmp_path / "x") == FILES


@pytest.mark.parametrize("words", [(), ("--format", "opus", "--shuffle")])
def test_the_bytes_depend_on_neither_workers_nor_times_nor_place(
    words, source, tmp_path, monkeypatch
):
    monkeypatch.setattr("shardaudio.writing.pack._run._CHUNK_ITEMS", 1)
    other = make_files(tmp_path / "other", dict(reversed(FILES.items())))
    os.utime(other / "d0/c0.wav", (5, 5))
    pack(source, tmp_path / "a", "--max-count", 2, "--workers", 1, *words)
    pack(other, tmp_path / "b", "--max-count", 2, "--workers", 3, *words)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


@pytest.mark.parametrize(("size", "counts"), [("20KiB", [3, 3, 1]), ("0.02MB", [1] * 7)])
def test_max_size_bounds_the_file(size, counts, source, out):
    shards = pack(source, out, "--max-size", size)["shards"]
    assert [shard["samples"] for shard in shards] == counts
    assert all(os.path.getsize(shard["url"]) == shard["bytes"] <= 20480 for shard in shards)


def test_a_sample_over_max_size_gets_a_shard_and_a_warning(source, out):
    assert [kind for kind, _ in findings(pack(source, out, "--max-size", 100))] == ["large"] * 7
    assert members_in(out) == list(FILES.items())


def test_a_shuffle_is_pinned_by_its_seed(source, tmp_path):
    def order(*words):
        out = tmp_path / "".join(map(str, words))
        pack(source, out, "--max-count", 2, *words)
        assert dict(members_in(out)) == FILES
        return "".join(name[4] for name in names_in(out)[::2])

    assert order("--shuffle") == order("--seed", 0) == "1043526"
    assert order("--shuffle", "--seed", 1) != order("--seed", 2)


def test_a_folder_as_people_have_it(tmp_path):
    kept = ["A b.WAV", "A b.TXT", "v1.0/é.wav", "v1.0/é.words.json", "take.1.wav", "take.1.txt"]
    ignored = [".DS_Store", "._A b.WAV", "Thumbs.db", "__MACOSX/x.wav", ".git/y.wav"]
    source = make_files(tmp_path / "in [1]", dict.fromkeys([*kept, *ignored, "LICENSE"], b"1"))
    make_files(source, {"README.md": b"", "take.2.wav": b"2", os.fsdecode(b"\xff.wav"): b"3"})
    make_files(tmp_path / "elsewhere", {"far.wav": b"4"})
    (source / "linked").symlink_to(tmp_path / "elsewhere")
    (source / "same.wav").symlink_to("take.2.wav")
    (source / "v1.0/loop").symlink_to(source)
    os.mkfifo(source / "fifo.wav")
    result = pack(source, source / "out")
    samples = sa.WebDataset(result["url"], shardshuffle=False)
    assert {s["__key__"]: (s["wav"], [f for f in s if f[0] != "_"]) for s in samples} == {
        "A b": (b"1", ["txt", "wav"]),
        "same": (b"2", ["wav"]),
        "take_1": (b"1", ["txt", "wav"]),
        "take_2": (b"2", ["wav"]),
        "\udcff": (b"3", ["wav"]),
        "linked/far": (b"4", ["wav"]),
        "v1.0/é": (b"1", ["wav", "words.json"]),
    }
    notes = sorted((p["kind"], os.path.basename(p["shard"])) for p in result["problems"])
    assert [kind for kind, _ in notes[:7]] == ["audio"] * 7  # None of them is a real WAV file.
    assert notes[7:] == [
        *(("left-out", name) for name in ("LICENSE", "README.md", "fifo.wav", "loop")),
        *(("renamed", name) for name in ("take.1.txt", "take.2.wav")),
    ]


@pytest.mark.parametrize(
    ("words", "samples"),
    [
        ((), {"a_1": "wav words.txt", "a_2": "wav"}),
        (("--all",), {"a_1": "wav words.txt", "a_2": "wav", "b": "txt"}),
        (("--keys", "first-dot"), {"a": "1.wav 1.words.txt 2.wav"}),
        (("--keys", "last-dot"), {"a.1": "wav", "a.2": "wav"}),
    ],
)
def test_the_rules_for_dots(words, samples, tmp_path, out):
    names = ["a.1.wav", "a.1.words.txt", "a.2.wav", "b.txt"]
    url = pack(make_files(tmp_path / "in", dict.fromkeys(names, clip())), out, *words)["url"]
    listed = report("ls", url, *words * ("--keys" in words))["samples"]
    assert {sample["key"]: " ".join(sample["fields"]) for sample in listed} == samples


@pytest.mark.parametrize("words", [(), ("--all",), ("--keys", "first-dot"), ("--keys", "last-dot")])
def test_audio_whose_name_starts_with_a_dot_is_packed(words, tmp_path, out):
    names = ["...Name.wav", "._real.wav", ".quiet.wav", "...And More/01.wav"]
    files = {name: clip(seed) for seed, name in enumerate(names)} | {"...Name.txt": b"label"}
    clutter = [".env.txt", ".DS_Store", ".notes/a.txt", ".git/annex/a.wav", ".Trash-1000/a.wav"]
    source = make_files(tmp_path / "in", files | dict.fromkeys(clutter, b"x"))
    make_files(source, {"._b.wav": b"\0\5\26\7", ".ipynb_checkpoints/a.wav": clip()})
    (source / ".#lock").symlink_to("nowhere")
    result = pack(source, out, *words)
    assert findings(result) == [("renamed", None)] * 3
    samples = sa.WebDataset(result["url"], keys=words[1] if "--keys" in words else "first-dot")
    assert {s["__key__"]: (s["wav"], s.get("txt")) for s in samples} == {
        "___Name": (clip(0), b"label"),
        "__real": (clip(1), None),
        "_quiet": (clip(2), None),
        "...And More/01": (clip(3), None),
    }


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("talk.VOX", b""),
        ("call.rec", b"#!AMR\n"),
        ("a.wav.gz", gzip.compress(clip(), mtime=0)),
        ("a.bak", b"\0\0\0\x18ftypisom"),
        ("a.dat", b"\x1aE\xdf\xa3"),
        ("a.wv1", clip(extension="sph")),
        ("no extension", clip()),
        (".wav", clip()),
        (".hidden/a.pcm", b""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_audio_that_readers_would_not_decode_stops_it(name, data, tmp_path, out):
    others = {
        "FORMAT.txt": b"FORMAT of these",
        "cover.heic": b"\0\0\0\x18ftypheic",
        "z.wav": clip(),
    }
    source = make_files(tmp_path / "in", others | {name: data})
    errors = [p for p in pack(source, out, status=1)["problems"] if p["severity"] == "error"]
    assert [error["shard"] for error in errors] == [str(source / name), None]
    assert not out.exists()
    pack(source, out, "--skip-bad")
    assert names_in(out) == ["z.wav"]


def test_a_video_is_converted_only_where_it_is_the_clip(tmp_path, out):
    source = make_files(
        tmp_path / "in", {"a.mp4": b"1", "a.wav": clip(), "b.mp4": recording("mp4")}
    )
    assert not pack(source, out, "--format", "flac")["problems"]
    assert sorted(names_in(out)) == ["a.flac", "a.mp4", "b.flac"]


@pytest.mark.parametrize("name", ["d/...Name.wav", "__x__/a.wav", "noextension"])
def test_repacking_loses_no_audio_that_readers_pass_over(name, tmp_path, out):
    members = [("._a.wav", b"\0\5\26\7"), ("a.wav", clip()), ("__x__/a.txt", b""), (name, clip())]
    shard = write(tmp_path / "in.tar", tar_bytes(members))
    assert findings(pack(shard, out, status=1))[:-1] == [("left-out", name)]
    pack(shard, out, "--skip-bad")
    assert names_in(out) == ["a.wav"]


def test_the_output_is_never_input(source):
    pack(source, source, "--all")
    before = files_in(source)
    assert [shard["written"] for shard in pack(source, source, "--all")["shards"]] == [False]
    refused = run("pack", source / "*.tar", source / "s-%03d.tar", "--overwrite")
    assert (refused.status, "both input and output" in refused.err) == (2, True)
    assert files_in(source) == before


@pytest.mark.parametrize(
    ("files", "words", "cause"),
    [
        ({"a.1.wav": clip(), "a_1.wav": clip()}, (), "also that of"),
        ({"a.wav": clip(), "a.WAV": clip()}, (), "two wav members"),
        ({"a.wav": clip(), "a.flac": clip(extension="flac")}, ("--format", "flac"), "two flac"),
        ({"a.wav": clip()[:999]}, ("--format", "flac"), "truncated"),
        ({"a.wav": encode(signal(99) * 9, "wav", subtype="FLOAT")}, ("--format", "flac"), "peak"),
        ({"__a__/b.wav": clip()}, (), "pass over"),
        ({}, (), "leads nowhere"),
    ],
)
def test_bad_input_stops_it_unless_it_is_to_be_skipped(files, words, cause, tmp_path, out):
    source = make_files(tmp_path / "in", files | {"z.wav": clip()})
    if not files:
        (source / "a.wav").symlink_to("gone.wav")
    problems = pack(source, out, *words, status=1)["problems"]
    problem = next(problem for problem in problems if problem["severity"] == "error")
    assert cause in problem["message"]
    assert str(source) in problem["shard"]
    assert files_in(out) == {}
    assert problem | {"severity": "warning"} in pack(source, out, *words, "--skip-bad")["problems"]
    assert any(name.startswith("z.") for name in names_in(out))


def test_a_folder_of_shards_is_told_how_to_name_them(source, out, tmp_path):
    pack(source, out)
    assert "*.tar" in pack(out, tmp_path / "again", status=1)["problems"][-1]["message"]
    assert not (tmp_path / "again").exists()


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "ULAW"])
def test_transcoding_to_flac_loses_nothing(subtype, tmp_path, out):
    data = encode(signal(999, 2) * 0.9, "wav", subtype=subtype)
    assert not pack(make_files(tmp_path / "in", {"a.wav": data}), out, "--format", "flac")[
        "problems"
    ]
    ((name, flac),) = members_in(out)
    assert name == "a.flac"
    assert np.array_equal(reference(flac), reference(data))
    program("flac", "-t", "-", data=flac)


def test_resampling_keeps_format_and_depth_and_spares_what_already_fits(tmp_path, out):
    files = {
        "a.flac": clip(0, 4410, "flac", 44100, 2),
        "b.wav": clip(0, 800, "wav", 8000, subtype="FLOAT"),
        "c.sph": clip(0, 800, "sph", 8000),
        "d.mp3": clip(0, 1600, "mp3"),
    }
    pack(make_files(tmp_path / "in", files), out, "--sample-rate", 16000, "--mono")
    members = dict(members_in(out))
    assert members.pop("d.mp3") == files["d.mp3"]
    assert {name: sa.info(data) for name, data in members.items()} == {
        "a.flac": sa.AudioMetaData(16000, 1600, 1, 16, "FLAC"),
        "b.wav": sa.AudioMetaData(16000, 1600, 1, 32, "PCM_F"),
        "c.flac": sa.AudioMetaData(16000, 1600, 1, 16, "FLAC"),
    }
    expected = soxr.resample(reference(files["a.flac"]).mean(0), 44100, 16000)
    assert abs(reference(members["a.flac"]) - expected).max() < 2**-15


@pytest.mark.parametrize(
    ("data", "words", "kind"),
    [
        (encode(np.sign(signal(999)) * 0.99, "wav"), ("--sample-rate", 44100), "clipped"),
        (clip(subtype="FLOAT"), ("--format", "flac"), "rounded"),
        (clip(rate=44100), ("--format", "opus"), "resampled"),
    ],
    ids=["clipped", "rounded", "resampled"],
)
def test_what_changes_beyond_the_request_is_reported(data, words, kind, tmp_path, out):
    result = pack(make_files(tmp_path / "in", {"a.wav": data}), out, *words)
    assert findings(result) == [(kind, None)]


@pytest.mark.parametrize("name", ["m.jsonl", "m.csv", "m.tsv.gz"])
def test_a_manifest_gives_its_files_in_its_order(name, source, out):
    paths = ["d1/c5.wav", f"{source}/d0/c1.wav"]
    text = {
        "m.jsonl": "".join(json.dumps({"audio_filepath": p, "id": "007"}) + "\n" for p in paths),
        "m.csv": "id,where\n" + "".join(f"007,{path}\n" for path in paths),
        "m.tsv.gz": "id\tpath\n" + "".join(f"007\t{path}\n" for path in paths),
    }[name].encode()
    pack(write(source / name, gzip.compress(text) if "gz" in name else text), out)
    members = dict(members_in(out))
    assert list(members) == ["d1/c5.json", "d1/c5.wav", "d0/c1.json", "d0/c1.wav"]
    assert members["d0/c1.wav"] == FILES["d0/c1.wav"]
    assert json.loads(members["d1/c5.json"])["id"] == "007"


def manifest(path, rows):
    return write(path, "\n".join(map(json.dumps, rows)).encode())


def test_a_manifests_segments_are_cut(source, out, tmp_path):
    rows = [{"file": "c0.wav", "offset": offset, "duration": 0.02} for offset in (0.05, 0.01)]
    pack(manifest(tmp_path / "m.json", rows), out, "--root", source / "d0")
    members, whole = dict(members_in(out)), reference(FILES["d0/c0.wav"])
    assert np.array_equal(reference(members["c0-0000.wav"]), whole[:, 800:1120])
    assert np.array_equal(reference(members["c0-0001.wav"]), whole[:, 160:480])


def test_a_manifests_paths_make_no_keys_that_escape_and_run_no_command(source, out, tmp_path):
    command = f"pipe:touch {tmp_path}/ran; cat ://x.wav"
    rows = [{"path": path} for path in ("../d0/c0.wav", "c4.wav", command, "gone.wav", "")]
    path = manifest(source / "d1/m.jsonl", rows)
    problems = pack(path, out, "--skip-bad")["problems"]
    assert [problem["message"][:6] for problem in problems] == ["line 3", "line 4", "line 5"]
    assert names_in(out)[1::2] == ["d0/c0.wav", "d1/c4.wav"]
    assert not (tmp_path / "ran").exists()


def test_a_manifest_cannot_choose_the_server_that_gets_credentials(source, out):
    options = "--storage-options", '{"headers": {"Authorization": "Bearer x"}}'
    with Server({"/a.wav": clip(0)}) as server:
        rows = [{"path": f"{server.url}/a.wav"}, {"path": "d0/c0.wav"}]
        path = manifest(source / "m.jsonl", rows)
        problems = pack(path, out, "--skip-bad", *options)["problems"]
        assert ["--root" in problem["message"] for problem in problems] == [True]
        assert not server.requests
        pack(
            manifest(source / "n.jsonl", rows[:1]),
            out,
            "--overwrite",
            "--root",
            server.url,
            *options,
        )
    assert names_in(out) == ["a.json", "a.wav"]


@pytest.mark.parametrize("by_root", [False, True])
def test_a_manifests_paths_never_continue_a_command(by_root, source, out, tmp_path):
    rows = [{"path": f"a.wav; touch {tmp_path}/ran; b.wav"}, {"path": str(source / "d0/c0.wav")}]
    path = manifest(source / "m.jsonl", rows)
    command = f"pipe:cat {path}; true scheme://folder"
    given, words = (path, ("--root", command)) if by_root else (f"{command}/m.jsonl", ())
    problems = pack(given, out, "--skip-bad", *words)["problems"]
    assert not (tmp_path / "ran").exists()
    assert ["--root" in problem["message"] for problem in problems] == [True]
    assert names_in(out) == ["c0.json", "c0.wav"]


@pytest.mark.parametrize("words", [(), ("--shuffle",)])
def test_unsorted_compressed_and_zip_shards_become_sorted_tars(words, tmp_path, out):
    members = list(FILES.items())
    parts = members[:4], members[4:8], members[8:]
    first, second, third = (sorted(part, key=lambda member: member[0][-1]) for part in parts)
    shards = {
        "a.tar": tar_bytes([*first, ("LICENSE", b"")]),
        "b.tar.gz": gzip.compress(tar_bytes(second)),
        "c.zip": zip_bytes([*third, ("__MACOSX/._c", b"")]),
    }
    result = pack(make_files(tmp_path / "in", shards) / "*", out, "--max-count", 3, *words)
    assert findings(result) == [("left-out", "LICENSE")]
    assert dict(members_in(out)) == FILES
    assert (members_in(out) == members) == (not words)
    assert len(os.listdir(out)) == 6
    assert not report("verify", result["url"])["problems"]


def test_repacking_keeps_samples_whose_keys_repeat(tmp_path, out):
    shards = {f"{i}.tar": tar_bytes([("./k.txt", b"%d" % i)]) for i in range(2)}
    result = pack(make_files(tmp_path / "in", shards) / "*", out)
    assert findings(result) == [("duplicate-key", "./k")]
    assert [s["txt"] for s in sa.WebDataset(result["url"], shardshuffle=False)] == [b"0", b"1"]


def test_repacking_does_not_give_damage_a_fresh_checksum(source, out, tmp_path):
    pack(source, tmp_path / "old")
    flip(tmp_path / "old/s-000.tar", FILES["d0/c1.wav"])
    assert findings(pack(tmp_path / "old/*", out, status=1))[0] == ("shard", "d0/c1.wav")
    pack(tmp_path / "old/*", out, "--skip-bad")
    assert dict(members_in(out)) == {n: data for n, data in FILES.items() if "c1" not in n}


def test_repacking_gives_no_fresh_checksums_to_a_shard_whose_index_is_damaged(
    source, out, tmp_path
):
    pack(source, tmp_path / "old")
    flip(tmp_path / "old/s-000.tar.saidx", b"origin")
    assert findings(pack(tmp_path / "old/*", out, status=1))[0] == ("index", None)
    assert files_in(out) == {}


def test_the_whole_samples_of_a_cut_shard_can_be_saved(tmp_path, out):
    data = tar_bytes(FILES.items())
    pack(
        write(tmp_path / "cut.tar", data[: data.index(FILES["d0/c2.wav"]) + 99]), out, "--skip-bad"
    )
    assert members_in(out) == list(FILES.items())[:4]


@pytest.mark.parametrize("part", [FILES["d0/c2.wav"], b'{"n": 5'], ids=["wav", "json"])
def test_later_damage_shows_in_streaming(part, source, out):
    url = pack(source, out)["url"]
    flip(out / "s-000.tar", part)
    with open(url, "rb") as stream:
        results = [
            result for _, result in read_shard(stream, Naming(), {}, address=Address.of(url))
        ]
    (error,) = (result for result in results if isinstance(result, sa.ShardError))
    assert error.member in ("d0/c2.wav", "d1/c5.json")


@pytest.mark.parametrize("name", ["s-000.tar", "s-001.tar"])
def test_no_shard_is_replaced_unasked(name, source, out):
    make_files(out, {name: b"precious"})
    (problem,) = pack(source, out, "--max-count", 1, status=2)["problems"]
    assert name in problem["message"]
    assert "--overwrite" in problem["message"]
    assert files_in(out) == {name: b"precious"}


def test_overwrite_leaves_no_shard_of_the_earlier_set(source, out):
    pack(source, out, "--max-count", 1)
    make_files(out, {"s-1.tar": b"other", "t-005.tar": b"other"})
    pack(source, out, status=2)
    pack(source, out, "--overwrite")
    assert sorted(os.listdir(out)) == ["s-000.tar", "s-000.tar.saidx", "s-1.tar", "t-005.tar"]
    assert not report("verify", out / "s-000.tar")["problems"]


def test_a_second_run_restores_what_is_missing_and_touches_nothing_else(source, out):
    pack(source, out, "--max-count", 3)
    before, inode = files_in(out), (out / "s-000.tar").stat().st_ino
    (out / "s-001.tar").unlink()
    (out / "s-002.tar.saidx").unlink()
    shards = pack(source, out, "--max-count", 3)["shards"]
    assert [shard["written"] for shard in shards] == [False, True, False]
    assert (files_in(out), (out / "s-000.tar").stat().st_ino) == (before, inode)


def stop_at_the_last_clip(source, out):
    (source / "d1/c6.wav").write_bytes(b"bad")
    pack(source, out, "--max-count", 2, "--format", "flac", status=1)
    (source / "d1/c6.wav").write_bytes(FILES["d1/c6.wav"])


def test_a_run_that_stopped_carries_on_without_its_finished_input(source, out, tmp_path):
    pack(source, tmp_path / "whole", "--max-count", 2, "--format", "flac")
    stop_at_the_last_clip(source, out)
    status = (source / "d0/c0.wav").stat()
    flip(source / "d0/c0.wav", b"RIFF")  # Were it read again, it would fail.
    os.utime(source / "d0/c0.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    shards = pack(source, out, "--max-count", 2, "--format", "flac")["shards"]
    assert [shard["written"] for shard in shards] == [False, False, True, True]
    assert files_in(out) == files_in(tmp_path / "whole")


def test_the_stored_journal_spares_the_work_that_it_records(tmp_path, out, monkeypatch):
    """It is of a run that had made the first two of these three shards, all at the time 0."""
    source = write(tmp_path / "in.tar", tar_bytes([(f"{n}.txt", b"text") for n in range(3)]))
    pack(source, out, "--max-count", 1)
    for name in ("s-000.tar.saidx", "s-001.tar.saidx"):
        write(out / name, (ROOT / f"tests/stored/pack-journal-v1-{name}").read_bytes())
    for path in out.iterdir():
        os.utime(path, (0, 0))
    journal = (ROOT / "tests/stored/pack-journal-v1.jsonl").read_bytes()
    make_files(out, {".shardaudio-pack-75c6daf25bd8f877/journal.jsonl": journal})
    made = []
    monkeypatch.setattr(
        "shardaudio.writing.pack._convert.check_names", lambda key, *rest: made.append(key)
    )
    assert pack(source, out, "--max-count", 1, "--workers", 1)["samples"] == 3
    assert made == ["2"]


@pytest.mark.parametrize("change", ["input", "option", "shard", "journal"])
def test_a_journal_vouches_for_nothing_that_has_changed(change, source, out):
    stop_at_the_last_clip(source, out)
    if change == "input":
        flip(source / "d0/c3.wav", FILES["d0/c3.wav"])
    elif change == "shard":
        flip(out / "s-001.tar", b"fLaC")
    elif change == "journal":
        next(out.glob(".*/journal.jsonl")).write_bytes(b'{"version": 2}\n\xff')
    words = "--max-count", 2, "--format", "wav" if change == "option" else "flac"
    pack(source, out, *words, status=0 if change == "journal" else 2)
    assert not report("verify", pack(source, out, *words, "--overwrite")["url"])["problems"]


def test_one_name_gives_one_shard_and_a_suffix_compresses(source, out):
    assert report("pack", source, out / "100%%.tar.gz")["url"] == str(out / "100%.tar.gz")
    assert os.listdir(out) == ["100%.tar.gz"]
    with tarfile.open(out / "100%.tar.gz", "r:gz") as tar:
        assert tar.getnames() == list(FILES)


@pytest.mark.parametrize(
    "words",
    [
        ["out"],
        ["s-%s.tar"],
        ["s-%d-%d.tar"],
        ["s-%03d.zip"],
        ["%03d/s.tar"],
        ["s-{000..009}.tar"],
        ["pipe:cat > s-%d.tar"],
        ["s.tar", "--max-count", "2"],
        ["s-%d.tar", "--max-count", "0"],
        ["s-%d.tar", "--max-size", "big"],
        ["s-%d.tar", "--max-c", "2"],
        ["s-%d.tar", "--root", "."],
        ["s-%d.tar", "--format", "opus", "--sample-rate", "44100"],
        ["in/d0", "s-%d.tar"],
    ],
    ids=" ".join,
)
def test_bad_usage_writes_nothing(words, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert findings(report("pack", "in", *words, status=2)) == [("usage", None)]
    assert os.listdir() == ["in"]


@pytest.mark.parametrize(
    ("given", "status", "advice"),
    [
        ("in/*/*.wav", 2, "Give the folder"),
        ("in/s-%03d.tar", 2, "s-*.tar"),
        ("ni", 1, "no such file or folder"),
    ],
)
def test_a_likely_slip_in_the_input_gets_its_own_advice(given, status, advice, source, out):
    (problem,) = pack(source.parent / given, out, status=status)["problems"]
    assert advice in problem["message"]
    assert not out.exists()


def test_a_file_named_like_a_readers_own_field_is_bad_input(source, out):
    make_files(source, {"d0/c0.__key__": b""})
    assert findings(pack(source, out, "--skip-bad")) == [("sample", "d0/c0.__key__")]
    assert names_in(out) == list(FILES)[2:]


def test_a_file_of_labels_is_pointed_to_join(source, out):
    make_files(source, {"d0/d0.trans.txt": b"c0 TEXT\n", "notes.txt": b""})
    advice = [".join()" in problem["message"] for problem in pack(source, out)["problems"]]
    assert advice == [False, True]


def test_a_manifest_with_the_wrong_root_does_not_flood_the_terminal(tmp_path, out):
    rows = "".join(f'{{"path": "{n}.wav"}}\n' for n in range(250))
    manifest = write(tmp_path / "m.jsonl", rows.encode())
    shown = run("pack", manifest, out / "%d.tar").err.splitlines()
    lines = [line for line in shown if line.startswith("error: ")]
    assert (len(lines), "150 more" in lines[-1], "--skip-bad" in lines[-2]) == (102, True, True)
    assert len(pack(manifest, out, status=1)["problems"]) == 251
