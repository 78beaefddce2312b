"""ls, stats, index, extract and bench."""

import gzip
import os
import tarfile

import pytest
from support.command import clip, files_in, findings, flip, make_files, report, run
from support.shards import tar_bytes, write, zip_bytes

import shardaudio as sa

MEMBERS = [
    ("d/a.flac", clip(0, 8000, "flac")),
    ("d/b.WAV", clip(1, 20000, "wav", 8000, 2)),
    ("d/a.json", b"{}"),
    ("d/b.txt", b"some text"),
    ("c.mp3", clip(2, 16000, "mp3")),
    ("notes.txt", b""),
    ("LICENSE", b"MIT"),
]


@pytest.fixture(params=["tar", "indexed", "tgz", "zip", "pipe"])
def url(request, tmp_path):
    data = zip_bytes(MEMBERS) if request.param == "zip" else tar_bytes(MEMBERS)
    path = write(tmp_path / "shard", gzip.compress(data) if request.param == "tgz" else data)
    if request.param == "indexed":
        report("index", path)
    return f"pipe:cat {path}" if request.param == "pipe" else path


@pytest.fixture
def no_decoding(monkeypatch):
    for name in ("_flac.FlacClip", "_wav._PcmClip", "_sndfile.SndfileClip"):
        monkeypatch.setattr(f"shardaudio.audio.{name}.read_into", None)


def test_ls_gives_keys_durations_and_fields(url, no_decoding):
    lines = ["d/a\t0.500\tflac json", "d/b\t2.500\twav txt", "c\t1.000\tmp3", "notes\t-\ttxt"]
    assert run("ls", url) == (0, "\n".join([*lines, ""]), "")
    assert "\t8000 Hz 2 ch\t" in run("ls", "-l", url).out
    sample = report("ls", url)["samples"][1]
    assert (sample["key"], sample["seconds"], sample["fields"]["txt"]) == ("d/b", 2.5, {"bytes": 9})
    assert sample["fields"]["wav"] == {
        "bytes": 80044,
        "sample_rate": 8000,
        "num_frames": 20000,
        "num_channels": 2,
        "bits_per_sample": 16,
        "encoding": "PCM_S",
    }


def test_stats_sums_up(url, no_decoding, tmp_path):
    result = report("stats", url, write(tmp_path / "more.tar", tar_bytes(MEMBERS[:1])))
    assert (result["samples"], result["clips"]) == (5, 4)
    assert result["hours"] == pytest.approx(4.5 / 3600)
    assert result["formats"] == {"flac": 2, "wav": 1, "mp3": 1}
    assert result["sample_rates"] == {"16000": 3, "8000": 1}
    assert result["channels"] == {"1": 3, "2": 1}
    assert result["balance"]["samples"] == {"min": 1, "median": 2.5, "mean": 2.5, "max": 4}
    filled = [(bin["from"], bin["clips"]) for bin in result["histogram"] if bin["clips"]]
    assert filled == [(0.5, 2), (1, 1), (1.2, 1)]
    assert "samples          4\n" in run("stats", url).out


@pytest.mark.parametrize("command", ["ls", "stats"])
def test_listings_go_on_after_faults(command, tmp_path):
    write(tmp_path / "0.tar", tar_bytes([("bad.flac", b"junk" * 20), *MEMBERS[:1]]))
    write(tmp_path / "2.tar", tar_bytes([]))
    report("index", tmp_path / "0.tar")
    result = report(command, tmp_path / "{0..2}.tar", status=1)
    assert findings(result) == [("audio", "bad.flac"), ("storage", None)]
    assert (result["samples"] if command == "stats" else len(result["samples"])) == 2
    assert run(command, tmp_path / "2.tar").status == 0


def test_listings_read_little_of_long_clips(tmp_path):
    def bytes_read():
        with open("/proc/thread-self/io") as counts:
            return int(counts.readline().split()[1])

    path = write(tmp_path / "s.tar", tar_bytes([(f"{i}.wav", clip(0, 1 << 20)) for i in range(4)]))
    report("stats", path)  # which imports what it needs
    before = bytes_read()
    assert report("stats", path)["clips"] == 4
    assert 0 < bytes_read() - before < os.path.getsize(path) / 8


@pytest.mark.parametrize("command", ["ls", "verify", "stats", "extract", "pack"])
@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_names_reach_the_terminal_escaped(command, flags, tmp_path):
    name = "../\x1b[2J\x9b\u202e\n\x7f\udcff"
    path = write(tmp_path / "\x1b.tar", tar_bytes([(f"{name}.\x07.wav", b"bad")]))
    target = {"extract": [tmp_path / "x"], "pack": [tmp_path / "x/%d.tar"]}.get(command, [])
    result = run(command, path, *target, *flags)
    assert "\\x1b[2J" in result.err + result.out
    assert (result.out + result.err).replace("\n", "").replace("\t", "").isprintable()


def test_index_carries_on_and_serves_shards(tmp_path):
    for i in range(3):
        write(tmp_path / f"{i}.tar", tar_bytes([(f"{i}.wav", clip(i))]))
    report("index", tmp_path / "1.tar")
    shards = report("index", *sorted(tmp_path.iterdir()))["shards"]
    assert [shard["built"] for shard in shards] == [True, False, True]
    assert sa.Shards(str(tmp_path / "*.tar"), index_dir=tmp_path / "cache")[2]["wav"] == clip(2)
    assert not (tmp_path / "cache").exists()


def test_index_does_not_bless_damage_unless_told_to(tmp_path):
    path = tmp_path / "s.tar"
    report("index", write(path, tar_bytes(MEMBERS)))
    flip(path, b"some text")
    assert findings(report("index", path, status=1)) == [("shard", "d/b.txt")]
    report("index", path, "--overwrite")
    report("index", path)


@pytest.mark.parametrize("harm", ["a bit", "its last byte", "all"])
@pytest.mark.parametrize("has_folder", [False, True])
def test_index_does_not_replace_a_damaged_index_unless_told_to(harm, has_folder, tmp_path):
    words = "index", write(tmp_path / "s.tar", tar_bytes(MEMBERS))
    words += ("--index-dir", tmp_path / "indexes") * has_folder
    report(*words)
    (index,) = tmp_path.rglob("*.saidx")
    data = index.read_bytes()
    write(
        index,
        {"a bit": data.replace(b"origin", b"origio"), "its last byte": data[:-1]}.get(harm, b""),
    )
    before = files_in(tmp_path)
    (problem,) = report(*words, status=1)["problems"]
    assert "index is damaged" in problem["message"]
    assert "--overwrite" in problem["message"]
    assert files_in(tmp_path) == before
    report(*words, "--overwrite")
    assert not report(*words)["shards"][0]["built"]


def test_index_goes_on_after_a_shard_that_allows_none(tmp_path):
    shards = {"a.tgz": gzip.compress(tar_bytes(MEMBERS)), "b.zip": zip_bytes(MEMBERS)}
    source = make_files(tmp_path / "in", shards)
    result = report("index", source / "*", "--index-dir", tmp_path / "indexes", status=1)
    assert ("compressed" in result["problems"][0]["message"], result["samples"]) == (True, 4)
    assert (files_in(source), len(os.listdir(tmp_path / "indexes"))) == (shards, 1)


def test_extract_gives_the_files_as_they_were(url, tmp_path):
    for _ in range(2):
        assert report("extract", url, tmp_path / "x")["files"] == len(MEMBERS)
    assert files_in(tmp_path / "x") == dict(MEMBERS)
    report("extract", url, tmp_path / "y", "--match", "d/a", "--match", "*.mp3")
    assert list(files_in(tmp_path / "y")) == ["c.mp3", "d/a.flac", "d/a.json"]
    report("extract", url, tmp_path / "y", "--match", "none", status=1)


@pytest.mark.parametrize("archive", [tar_bytes, zip_bytes])
def test_extract_never_writes_outside_its_folder(archive, tmp_path):
    outside, target = make_files(tmp_path / "outside", {"kept.txt": b"kept"}), tmp_path / "x"
    target.mkdir()
    (target / "door").symlink_to(outside)
    (target / "soft.txt").symlink_to(outside / "kept.txt")
    (target / "hard.txt").hardlink_to(outside / "kept.txt")
    refused = ["../outside/a.txt", "a/../../outside/b.txt", "door/c.txt", "door/new/d.txt"]
    names = [*refused, f"{outside}/e.txt", "soft.txt", "hard.txt"]
    members = [(name, b"new") for name in names]
    if archive is tar_bytes:
        members += [("link", (tarfile.SYMTYPE, "../outside")), ("link/f.txt", b"new")]
        refused.append("link")
    path = write(tmp_path / "s", archive(members))
    result = report("extract", path, target, "--overwrite", status=1)
    assert [member for _, member in findings(result)] == refused
    assert (os.listdir(outside), (outside / "kept.txt").read_bytes()) == (["kept.txt"], b"kept")
    assert (target / "soft.txt").read_bytes() == (target / f".{outside}/e.txt").read_bytes()


def test_extract_replaces_nothing_unasked_and_no_member_by_another(tmp_path):
    target = make_files(tmp_path / "x", {"a.txt": b"mine"})
    members = [("a.txt", b"1"), ("b.txt", b"2"), ("b.txt", b"3"), ("b.txt/c.txt", b"4")]
    path = write(tmp_path / "s.tar", tar_bytes(members))
    assert len(report("extract", path, target, status=1)["problems"]) == 3
    assert files_in(target) == {"a.txt": b"mine", "b.txt": b"2"}
    report("extract", path, target, "--overwrite", status=1)
    assert files_in(target) == {"a.txt": b"1", "b.txt": b"2"}
    report("extract", path, path, status=2)


def test_bench_tells_slow_storage_from_slow_decoding(tmp_path):
    members = [(f"{i}.opus", clip(i, 48000, "opus")) for i in range(4)]
    path = write(tmp_path / "s.tar", tar_bytes(members))
    result = report("bench", path, "--seconds", 0.3, "--workers", 3, "--sample-rate", 44100)
    assert [trial["workers"] for trial in result["trials"]] == [1, 2, 3]
    rates = [trial["bytes_per_second"] for trial in result["trials"]]
    enough = next(count for count, rate in enumerate(rates, 1) if rate >= 0.85 * max(rates))
    assert (result["bottleneck"], result["workers"]) == ("decoding", enough)
    trial = result["trials"][0]
    assert trial["audio_seconds_per_second"] == pytest.approx(3 * trial["samples_per_second"])
    path = write(tmp_path / "s.tar", tar_bytes([("a.wav", clip())]))
    text = run("bench", f"pipe:sleep 0.5; cat {path}", "--seconds", 0.1, "--workers", 2).out
    assert "Storage is the limit" in text
    assert "Use 2 workers" in text or "Use 1 worker " in text


@pytest.mark.parametrize("members", [[], [("a.txt", b"")], [("a.wav", b"bad")]])
def test_bench_needs_audio(members, tmp_path):
    report("bench", write(tmp_path / "s.tar", tar_bytes(members)), status=1)
