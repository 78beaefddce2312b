import gzip
import io
import os

import numpy as np
import pytest
from support.command import clip, findings, flip, report, run
from support.ogg import edited, pages_of
from support.outside import ROOT, program, shared_files
from support.shards import tar_bytes, write, zip_bytes
from support.sounds import encode, id3v2, signal


def samples(count, prefix="k"):
    fields = (("wav", clip), ("json", lambda i: b'{"n": %d}' % i))
    return [(f"{prefix}{i}.{field}", make(i)) for i in range(count) for field, make in fields]


def verify(tmp_path, members, *words, status=1):
    return report("verify", write(tmp_path / "s.tar", tar_bytes(members)), *words, status=status)


def with_wrong_md5(data):
    at = data.index(b"fLaC") + 30
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_the_demo_shards_are_sound():
    result = report("verify", ROOT / "shards/*.tar", ROOT / "shards/*.zip", "--strict")
    assert (result["samples"], result["problems"]) == (32, [])


@pytest.mark.parametrize("workers", [1, 4])
def test_each_bad_member_is_listed_with_its_fix(workers, tmp_path):
    arrays = io.BytesIO()
    np.savez(arrays, a=np.full(9, 7, np.uint8))
    flac = clip(0, 9000, "flac")
    bad = [
        ("a.flac", flac[:-9] + b"\x55" + flac[-8:]),
        ("a.json", b"{"),
        ("a.txt", "café".encode("latin-1")),
        ("b.wav", clip()[:999]),
        ("b.cls", b"seven"),
        ("b.npz", arrays.getvalue().replace(b"\7" * 9, b"\6" * 9)),
        ("b.npy", b"\x93NUMPY"),
        ("c.mp3", clip(0, 30000, "mp3")[:-700]),
        ("c.json.gz", gzip.compress(b"[1,")),
        ("d.wav", encode(signal(99) * np.nan, "wav", subtype="FLOAT")),
        ("e.audio", with_wrong_md5(flac)),
        ("f.opus", b""),
    ]
    result = verify(tmp_path, [*bad, *samples(3)], "--workers", workers)
    assert [member for _, member in findings(result)] == [name for name, _ in bad]
    assert all(". " in problem["message"] for problem in result["problems"])
    assert result["samples"] == 9
    text = run("verify", tmp_path / "s.tar").out
    assert all(f"error: {tmp_path}/s.tar, member '{name}'" in text for name, _ in bad)


@pytest.mark.parametrize("bits", [8, 16, 24, 32])
def test_flacs_md5_is_checked_at_each_depth(bits, tmp_path, monkeypatch):
    monkeypatch.setattr("shardaudio.cli._check._BLOCK_SAMPLES", 9000)
    raw = np.random.default_rng(0).bytes(3 * 10000 * bits // 8)
    options = "--force-raw-format --endian=little --sign=signed --channels=3 --sample-rate=8000"
    program("flac", *options.split(), f"--bps={bits}", "-o", tmp_path / "a.flac", "-", data=raw)
    data = (tmp_path / "a.flac").read_bytes()
    members = [
        ("good.flac", data),
        ("no-md5.flac", data[:26] + bytes(16) + data[42:]),
        ("bad.flac", with_wrong_md5(data)),
        ("tagged.flac", id3v2() + with_wrong_md5(data)),
    ]
    result = verify(tmp_path, members)
    assert findings(result) == [("audio", "bad.flac"), ("audio", "tagged.flac")]
    assert "MD5" in result["problems"][0]["message"]


def test_flacs_md5_is_checked_by_each_backend_and_in_ogg(backend, tmp_path):
    data = encode(signal(5000, 2) * 0.9, "flac", subtype="PCM_24")
    program("flac", "--ogg", "-o", tmp_path / "a.oga", write(tmp_path / "a.flac", data))
    ogg = (tmp_path / "a.oga").read_bytes()
    wrong = b"".join(map(edited, pages_of(with_wrong_md5(ogg))))
    members = [("a.flac", data), ("b.flac", with_wrong_md5(data)), ("c.oga", ogg), ("d.oga", wrong)]
    result = verify(tmp_path, [*members, ("chain.oga", ogg * 2)])
    assert findings(result) == [("audio", "b.flac"), ("audio", "d.oga")]
    assert all("MD5" in problem["message"] for problem in result["problems"])


@pytest.mark.parametrize("path", shared_files("data/flac-testbench/*-22 *"))
def test_the_md5_of_12_bit_flac(path, tmp_path):
    members = [("a.flac", path.read_bytes()), ("b.flac", with_wrong_md5(path.read_bytes()))]
    assert findings(verify(tmp_path, members)) == [("audio", "b.flac")]


@pytest.mark.parametrize("keeps_time", [False, True])
def test_an_index_shows_changed_bytes_in_wav_and_json(keeps_time, tmp_path):
    path = tmp_path / "s.tar"
    assert not verify(tmp_path, samples(4), status=0)["shards"][0]["checksums"]
    report("index", path)
    status = path.stat()
    flip(path, clip(1))
    flip(path, b'{"n": 1')
    if keeps_time:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    result = report("verify", path, status=1)
    assert findings(result) == [("shard", "k1.wav"), ("shard", "k1.json")]
    assert result["shards"][0]["checksums"]


def test_an_index_that_is_damaged_or_lists_more_is_an_error(tmp_path):
    write(tmp_path / "s.tar", tar_bytes(samples(4)))
    report("index", tmp_path / "s.tar")
    assert findings(verify(tmp_path, samples(3))) == [("index", None)]
    assert findings(verify(tmp_path, samples(4, "other"))) == [("index", None)]
    write(tmp_path / "s.tar.saidx", b"rotten")
    assert findings(verify(tmp_path, samples(4))) == [("index", None)]


def test_a_bad_shard_hides_neither_its_earlier_faults_nor_other_shards(tmp_path):
    write(tmp_path / "0.tar", tar_bytes([("a.json", b"{"), *samples(3, "a")])[:9000])
    write(tmp_path / "2.tar", b"<html></html>")
    write(tmp_path / "3.tar", zip_bytes(samples(2, "z"), 0).replace(b'"n": 1', b'"n": 7'))
    result = report("verify", tmp_path / "{0..3}.tar", "--workers", 8, status=1)
    assert [(p["shard"][-5], p["kind"]) for p in result["problems"]] == [
        ("0", "sample"),
        ("0", "shard"),
        ("1", "storage"),
        ("2", "shard"),
        ("3", "shard"),
    ]


def test_duplicate_keys_are_found_within_and_across_shards(tmp_path):
    write(tmp_path / "a.tar", tar_bytes(samples(3) + samples(1)))
    write(tmp_path / "b.tar", tar_bytes(samples(3)[4:] + samples(2, "other")))
    result = report("verify", tmp_path / "*.tar", status=1)
    assert findings(result) == [("duplicate-key", "k0"), ("duplicate-key", "k2")]
    assert "a.tar" in result["problems"][1]["message"]


@pytest.mark.parametrize(
    ("members", "kind", "status"),
    [
        ({"json": b"1"}, "no-audio", 1),
        ({"md": b"1"}, "no-audio", 0),
        ({"wav": clip()}, "missing-field", 0),
        ({"json": b"1", "wav": clip(rate=8000)}, "sample-rate", 0),
        ({"json": b"1", "flac": clip(extension="flac", channels=2)}, "channels", 0),
        ({"json": b"1", "1.wav": clip(), "2.wav": clip()}, "clips", 0),
        ({"json": b"1", "wav": clip(frames=0)}, "empty", 0),
        ({"json": b"1", "wav": encode(np.zeros((1, 99)), "wav")}, "silent", 0),
    ],
)
def test_odd_samples_are_listed(members, kind, status, tmp_path):
    members = [(f"odd.{field}", data) for field, data in members.items()] + samples(2)
    ((found, member),) = findings(verify(tmp_path, members, status=status))
    assert (found, member[:3]) == (kind, "odd")
    verify(tmp_path, members, "--strict", status=1)


def test_unsorted_members_are_an_error_where_they_cannot_be_read(tmp_path):
    members = sorted(samples(3), key=lambda member: member[0][-1])
    assert [kind for kind, _ in findings(verify(tmp_path, members, status=0))] == ["unsorted"]
    result = report(
        "verify", write(tmp_path / "s.tgz", gzip.compress(tar_bytes(members))), status=1
    )
    assert (result["samples"], "pack" in result["problems"][0]["message"]) == (3, True)


def test_text_shows_every_error(tmp_path):
    url = write(tmp_path / "s.tar", tar_bytes([(f"{n}.json", b"{") for n in range(150)]))
    assert run("verify", url).out.count("error: ") == 150


def test_text_shows_ten_warnings_of_a_kind_and_counts_the_rest(tmp_path):
    members = samples(14) + [(f"odd{i}.wav", clip()) for i in range(13)]
    assert len(verify(tmp_path, members, status=0)["problems"]) == 13
    text = run("verify", tmp_path / "s.tar").out
    assert (text.count("lacks json"), "3 more" in text, "13 warnings" in text) == (10, True, True)


@pytest.mark.parametrize("command", ["verify", "stats"])
def test_a_member_that_fits_two_samples_costs_only_those(command, tmp_path):
    names = ["a.wav", "b.wav", "a.wav", "c.wav", "a.json"]
    path = write(
        tmp_path / "s.tar", tar_bytes([(n, clip() if "wav" in n else b"1") for n in names])
    )
    result = report(command, path, status=1)
    assert (findings(result), result["samples"]) == ([("shard", "a.wav")], 2)


def test_labels_lists_the_clips_with_no_row_and_the_rows_with_no_clip(tmp_path):
    members = [*samples(14), ("README.txt", b"")]
    rows = [f"k{n}.wav,text" for n in (0, 0, *range(2, 28))]
    labels = write(tmp_path / "l.csv", "\n".join(["path,text", *rows]).encode())
    problems = verify(tmp_path, members, "--labels", labels)["problems"]
    assert [p["member"] for p in problems if p["kind"] == "no-row"] == ["k1"]
    lost = [p for p in problems if p["kind"] == "no-clip"]
    assert [p["message"].split("'")[1] for p in lost] == [f"k{n}.wav" for n in range(14, 28)]
    assert (lost[0]["shard"], "line 16" in lost[0]["message"]) == (str(labels), True)
    shown = run("verify", tmp_path / "s.tar", "--labels", labels).out
    assert all(f"'k{n}.wav'" in shown for n in range(14, 28))


def test_labels_go_by_the_rules_and_options_of_join(tmp_path):
    labels = write(tmp_path / "l.txt", b"x/k0:one\nx/k0:two\n")
    words = "--labels", labels, "--delimiter", ":", "--columns", "id,caption", "--match", "name"
    assert not verify(tmp_path, samples(1, "d/k"), *words, "--many", status=0)["problems"]
    assert findings(verify(tmp_path, samples(1, "d/k"), *words)) == [("ambiguous-row", "d/k0")]
    twice = [*samples(1, "d/k"), *samples(1, "e/k")]
    assert findings(verify(tmp_path, twice, *words, "--many")) == [("ambiguous-row", "e/k0")]
    verify(tmp_path, samples(1), "--many", status=2)


def test_a_rank_does_not_miss_the_clips_of_other_ranks(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.tar", tar_bytes(samples(1, name)))
    words = "verify", tmp_path / "*.tar", "--labels", write(tmp_path / "text", b"a0 x\nb0 y\n")
    assert not report(*words, "--workers", 2)["problems"]
    assert not report(*words, "--rank", 0, "--world-size", 2)["problems"]


def test_a_foreign_index_is_replaced_with_no_advice_to_overwrite(tmp_path):
    path = tmp_path / "x.tar"
    path.write_bytes(tar_bytes([("a.wav", clip(1))]))
    report("index", path)
    path.write_bytes(tar_bytes([("b.wav", clip(2))]))
    (before,) = report("verify", path, status=1)["problems"]
    (replaced,) = report("index", path)["problems"]
    for problem in (before, replaced):
        assert "other contents" in problem["message"]
        assert "--overwrite" not in problem["message"]
    assert report("verify", path)["shards"][0]["checksums"]
