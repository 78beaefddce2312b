"""What `Files` makes of folders and manifests."""

import csv
import inspect
import io
import json
import os
import pickle
import unicodedata

import numpy as np
import pytest
from support.command import clip, make_files, report
from support.shards import Collect, keys_of, write
from support.sounds import encode, reference, signal

import shardaudio as sa
from shardaudio.corpus import _listing

CLIPS = {f"d{n // 3}/c{n}.wav": clip(n, 160) for n in range(6)}
SOUND = signal(32000, 2)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def members(samples):
    return [{name: s[name] for name in s if name == "__key__" or name[0] != "_"} for s in samples]


def with_errors(source, **options):
    errors = Collect()
    return list(sa.Files(source, handler=errors, **options)), errors


@pytest.fixture
def folder(tmp_path):
    return make_files(tmp_path / "in", CLIPS)


def test_it_has_the_arguments_of_webdataset():
    ours, theirs = (inspect.signature(kind).parameters for kind in (sa.Files, sa.WebDataset))
    for place, (name, argument) in list(enumerate(theirs.items()))[1:]:
        if argument.kind is argument.POSITIONAL_OR_KEYWORD:
            assert list(ours)[place] == name
        assert name == "keys" or ours[name].default == argument.default


@pytest.mark.parametrize("rule", [None, "first-dot", "last-dot"])
def test_a_folder_gives_the_samples_that_pack_writes(rule, folder, tmp_path):
    others = ["d0/c0.json", "A b.WAV", "take.1.wav", "take.1.txt", "README.md", ".git/a.wav"]
    make_files(folder, dict.fromkeys([*others, os.fsdecode(b"\xff.wav"), "._A b.WAV"], b"1"))
    url = report("pack", folder, tmp_path / "a.tar", *["--keys", rule] * bool(rule))["url"]
    ours = list(sa.Files(folder, keys=rule))
    assert members(ours) == members(sa.WebDataset(url, keys=rule or "first-dot"))
    assert len(ours) == 9
    assert ours[3]["__url__"] == ours[3]["__local_path__"] == str(folder / "d0/c0.wav")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.jsonl", lines({"audio_filepath": name, "n": 1} for name in reversed(CLIPS))),
        ("m.csv", b"path,text\nd0/c0.wav,a\nd1/c4.wav,b\nd0/c0.wav,c\n"),
        ("d1/m.tsv", b"path\ttext\n../d0/c0.wav\ta\nc4.wav\tb\n"),
        ("m.csv", b"path,text\nd0\\c0.wav,a\n/not/there.wav,b\n./d0/c1.wav,c"),
        ("wav.scp", b"u.1 d0/c1.wav\n007 d0/c1.wav\n"),
        ("m.csv", b"path,start,end\nd0/c0.wav,0.005,0.01\nd0/c0.wav,0,0.005\n"),
    ],
    ids=["JSON", "repeats", "above", "odd paths", "Kaldi", "segments"],
)
def test_a_manifest_gives_the_samples_that_pack_writes(name, text, folder, tmp_path):
    manifest = write(folder / name, text)
    url = report("pack", manifest, tmp_path / "a.tar", "--skip-bad")["url"]
    ours, theirs = with_errors(manifest)[0], list(sa.WebDataset(url))
    assert keys_of(ours) == keys_of(theirs)
    for sample, packed in zip(ours, theirs, strict=True):
        assert sample["meta"] == json.loads(packed["json"])
        assert np.array_equal(reference(sample["wav"]), reference(packed["wav"]))


def test_paths_start_at_the_root_or_the_working_directory(folder, tmp_path, monkeypatch):
    manifest = write(tmp_path / "m.csv", b"Audio Path,Speaker ID\nd0/c1.wav,007\n")
    (sample,) = sa.Files(manifest, root=folder)
    assert (sample["__key__"], sample["meta"]["speaker_id"]) == ("d0/c1", "007")
    monkeypatch.chdir(folder)
    dataset = sa.Files(manifest)
    monkeypatch.chdir(tmp_path)
    assert [sample["wav"] for sample in dataset] == [CLIPS["d0/c1.wav"]]


def test_a_column_may_give_the_keys(folder):
    manifest = write(folder / "m.csv", b"path,Utt\nd0/c0.wav,x\nd0/c0.wav,y\nd0/c1.wav,\n")
    samples, (error,) = with_errors(manifest, key_column="Utt")
    assert (keys_of(samples), "line 4: it has no key" in str(error)) == (["x", "y"], True)


def test_two_dots_lead_out_of_a_linked_folder_as_they_do_for_the_system(folder, tmp_path):
    write(folder / "d0/m.csv", b"path\n../d1/c3.wav\n")
    make_files(tmp_path, {"d1/c3.wav": b"another"})
    (tmp_path / "link").symlink_to(folder / "d0")
    assert [s["wav"] for s in sa.Files(tmp_path / "link/m.csv")] == [CLIPS["d1/c3.wav"]]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_the_rows_are_those_of_audiofolder(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    from datasets.packaged_modules.audiofolder.audiofolder import AudioFolder

    for part, first in (("one", 0), ("two", 10)):
        names = ["b.wav", "deep/é 1.flac", "a.wav"]
        rows = [{"file_name": file, "text": f'{part}, "{file}"'} for file in names]
        files = {file: clip(first + n, 160, file[-4:].strip(".")) for n, file in enumerate(names)}
        files |= {name: (table if "csv" in name else lines)(rows), "unlisted.wav": clip()}
        folder = make_files(tmp_path / "in" / part, files).parent
    builder = AudioFolder(data_files=f"{folder}/**", cache_dir=str(tmp_path / "cache"))
    tables = builder.as_streaming_dataset("train").with_format("arrow")  # It needs no decoder.
    theirs = [row for each in tables for row in each.to_pylist()]
    with pytest.warns(UserWarning, match="2 audio files have no row.*one/unlisted.wav"):
        ours = list(sa.Files(folder))
    expected = [(row["audio"]["path"], row["text"]) for row in theirs]
    expected.sort(key=lambda pair: pair[1][:3])  # Its metadata files come in no fixed order.
    assert [(s["__local_path__"], s["meta"]["text"]) for s in ours] == expected
    assert keys_of(ours)[:3] == ["one/b", "one/deep/é 1", "one/a"]
    assert ours[4]["flac"] == clip(11, 160, "flac")
    assert len(list(sa.Files(folder, metadata=False))) == 8


def test_metadata_goes_with_the_other_files_and_folders(folder):
    accented = unicodedata.normalize("NFD", "é.wav")
    rows = [{"file_name": name} for name in ("c2.wav", "gone.wav", "é.wav", "../d1/c3.wav")]
    rows += [{"file_name": str(folder / "d0/c1.wav"), "offset": n / 200} for n in range(2)]
    rows += [{"file_name": ".\\c0.wav"}, {"file_name": "/etc/c0.wav"}]
    make_files(folder / "d0", {"metadata.jsonl": lines(rows), "c2.txt": b"2", accented: b"3"})
    samples, errors = with_errors(folder)
    assert [(s["__key__"], "meta" in s) for s in samples] == [
        *((key, True) for key in ("d0/c2", f"d0/{accented[:-4]}", "d1/c3")),
        *((key, True) for key in ("d0/c1-0000", "d0/c1-0001", "d0/c0")),
        *((key, False) for key in ("d1/c4", "d1/c5")),
    ]
    assert (samples[0]["txt"], sa.info(samples[4]["wav"]).num_frames) == (b"2", 80)
    assert "metadata.jsonl: line 2: there is no file 'gone.wav'" in str(errors[0])
    assert len(errors) == 2


def test_metadata_may_name_clips_by_their_stems_as_lj_speech_does(tmp_path):
    files = {"wavs/LJ001-0001.wav": clip(1), "wavs/LJ001-0002.wav": clip(2)}
    text = b"LJ001-0002|in 1 sense|in one sense\nLJ001-0001|as it is|as it is\n"
    samples = sa.Files(make_files(tmp_path, files | {"metadata.csv": text}))
    assert [(s["meta"]["text"], s["wav"]) for s in samples] == [
        ("in 1 sense", clip(2)),
        ("as it is", clip(1)),
    ]
    make_files(tmp_path, {"other/LJ001-0001.wav": b""})
    with pytest.raises(sa.LabelError, match="line 2: 'LJ001-0001' may be"), pytest.warns():
        list(sa.Files(tmp_path))


@pytest.mark.parametrize("extension", ["wav", "flac", "aiff"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_segments_are_cut_and_not_cut_again(extension, shuffle, tmp_path):
    write(tmp_path / f"talk.{extension}", encode(SOUND, extension))
    spans = [{"duration": 0.25}, {"offset": 1, "duration": 0.5, "channel": 1}, {"offset": 0}]
    rows = [{"id": f"u{n}", "path": f"talk.{extension}", **span} for n, span in enumerate(spans)]
    dataset = sa.Files(write(tmp_path / "m.jsonl", lines(rows)), shardshuffle=shuffle)
    joined = dataset.join(write(tmp_path / "text", b"u0 a\nu1 b\nu2 c\n")).decode("audio")
    found = {sample["meta"]["text"]: sample[extension][0] for sample in joined}
    for text, audio in zip("abc", [SOUND[:, :4000], SOUND[1:, 16000:24000], SOUND], strict=True):
        np.testing.assert_array_equal(found[text], audio)
    (batch,) = dataset.audio_batches(3, mono=True)
    assert sorted(batch["lengths"].tolist()) == [4000, 8000, 32000]


def test_the_columns_of_a_segment_can_be_named_or_left_as_labels(tmp_path):
    write(tmp_path / "talk.wav", encode(SOUND, "wav"))
    manifest = write(tmp_path / "m.csv", b"path,onset,offset\ntalk.wav,0.5,1\n")
    with pytest.raises(sa.LabelError, match=r"may be a segment.*segments=.*line 2 of .*m\.csv"):
        list(sa.Files(manifest))
    for segments, frames in ((("onset", "offset"), 8000), (False, 32000)):
        assert [sa.info(s["wav"]).num_frames for s in sa.Files(manifest, segments=segments)] == [
            frames
        ]


@pytest.mark.parametrize("extension", ["wav", "flac", "aiff"])
def test_segments_do_not_each_cost_their_recording(extension, tmp_path):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    files = {f"{n}.{extension}": clip(n, 1_600_000, extension) for n in range(2)}
    rows = [{"path": name, "offset": 2 * n, "duration": 1} for n in range(40) for name in files]
    make_files(tmp_path, files | {"m.jsonl": lines(rows)})
    dataset = sa.Files(tmp_path / "m.jsonl", shardshuffle=True).audio_batches(8)
    next(iter(dataset))  # Imports read files too.
    before = bytes_read()
    assert len(list(dataset)) == 10
    assert bytes_read() - before < 4 * sum(map(len, files.values()))


def test_a_recording_that_changes_under_its_segments_is_an_error(tmp_path):
    write(tmp_path / "a.wav", clip(0, 32000))
    (sample,) = sa.Files(write(tmp_path / "m.csv", b"path,offset\na.wav,1\n"))
    write(tmp_path / "a.wav", clip(1, 33000))
    with pytest.raises(sa.DecodingError, match="changed or replaced"):
        sample["wav"]


def test_each_bad_row_goes_to_the_handler_and_costs_no_other(folder):
    os.mkfifo(folder / "pipe.wav")
    make_files(folder, {"folder.wav/a": b"", "bad.wav": b"RIFF"})
    rows = [
        {"path": "d0/c0.wav"},
        {"path": "gone.wav"},
        {"path": "pipe.wav"},
        {"path": "folder.wav"},
        {"path": "bad.wav", "offset": 1},
        {"path": "bad.wav", "offset": 2},
        {"path": "d0/c1.wav", "offset": 9, "duration": 1},
        {"path": "a\0/b.wav"},
        {"path": "\ud800/b.wav"},
        {"path": ""},
        {"path": "d0/c2.wav"},
    ]
    manifest = write(folder / "m.jsonl", lines(rows))
    samples, errors = with_errors(manifest)
    assert keys_of(samples) == ["d0/c0", "d0/c2"]
    for line, error in zip(range(2, 11), errors, strict=True):
        assert isinstance(error, sa.ShardAudioError)
        assert (str(manifest) in str(error), f"line {line}" in str(error)) == (True, True)
    assert [error.url for error in errors[:6]] == [str(folder / r["path"]) for r in rows[1:7]]
    with pytest.raises(FileNotFoundError, match=r"gone\.wav.*line 2 of.*root="):
        list(sa.Files(manifest))
    assert keys_of(sa.Files(manifest, handler=sa.ignore_and_stop)) == ["d0/c0"]
    loader = sa.WebLoader(sa.Files(manifest, handler=sa.ignore_and_continue), num_workers=2)
    assert (len(list(loader)), loader.stats["skipped"]) == (2, 9)


def test_what_is_wrong_in_a_folder_goes_to_the_handler(folder):
    make_files(folder, {"a.1.wav": b"", "a_1.wav": b"", "raw.pcm": b"", "d0/c0.WAV": b""})
    (folder / "link.wav").symlink_to("nowhere")
    samples, errors = with_errors(folder)
    assert keys_of(samples) == ["a_1", "d0/c1", "d0/c2", "d1/c3", "d1/c4", "d1/c5"]
    names = sorted(os.path.basename(error.url) for error in errors)
    assert names == ["a_1.wav", "c0.wav", "link.wav", "raw.pcm"]


def test_no_text_of_a_manifest_is_run(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GOPEN_REWRITE", f"{folder}=pipe:touch ran; cat {folder}")
    monkeypatch.setitem(sa.gopen_schemes, "hook", lambda *args: open("ran", "w+b"))  # noqa: SIM115
    commands = ["touch ran |", "pipe:touch ran; a.wav", "$(touch ran).wav", "hook://a.wav", "-"]
    text = "".join(f"u{n} {line}\n" for n, line in enumerate([*commands, "d0/c0.wav"]))
    samples, errors = with_errors(write(folder / "wav.scp", text.encode()))
    assert (keys_of(samples), len(errors), "it is a command" in str(errors[0])) == (["u5"], 5, True)
    assert not (tmp_path / "ran").exists()


def test_files_are_chosen_and_renamed_as_members_are(tmp_path):
    names = ["a_left.wav", "a_right.wav", "b_left.wav", "b_left.txt", "c_other.wav"]
    folder = make_files(tmp_path / "in", {name: name.encode() for name in names})
    hooks = {
        "rename_files": lambda name: name.replace("_", "."),
        "select_files": lambda name: name.endswith(("left.wav", "right.wav")),
    }
    url = report("pack", folder, tmp_path / "a.tar")["url"]
    assert members(sa.Files(folder, **hooks)) == members(sa.WebDataset(url, **hooks))
    assert keys_of(sa.Files(folder, **hooks)) == ["a", "b"]


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        ("nowhere", {}, FileNotFoundError, "no such file or folder"),
        ("in/d0/*.wav", {}, ValueError, "neither a folder nor a manifest"),
        ("in/{d0,d1}", {}, ValueError, "the only source"),
        ("in", {"root": "in"}, ValueError, "root= is for a manifest"),
        ("shards", {}, sa.ShardError, "read shards with WebDataset"),
        ("shards/a.tar", {}, ValueError, "Read shards with WebDataset"),
        ("both", {}, sa.LabelError, "not evident which"),
        ("m.csv", {"handler": sa.ignore_and_continue}, sa.ShardError, "m.csv: no samples"),
    ],
)
def test_a_slip_gets_advice(source, options, error, words, folder, tmp_path):
    others = ["shards/a.tar", "both/metadata.csv", "both/metadata.jsonl"]
    make_files(tmp_path, dict.fromkeys(others, b"") | {"m.csv": b"path\ngone.wav"})
    with pytest.raises(error, match=words):
        list(sa.Files(tmp_path / source, **options))


def test_an_empty_folder_may_be_expected(tmp_path):
    assert list(sa.Files(tmp_path, empty_check=False)) == []


class TestALargeListing:
    @pytest.fixture(autouse=True)
    def on_disk(self, tmp_path, monkeypatch):
        monkeypatch.setattr(_listing, "MOST_BYTES_IN_MEMORY", 0)
        monkeypatch.setenv("SHARDAUDIO_INDEX_DIR", str(tmp_path / "index"))

    @pytest.fixture
    def manifest(self, folder):
        return make_files(folder, {"m.jsonl": lines({"path": name} for name in CLIPS)}) / "m.jsonl"

    def test_is_made_once_for_each_version(self, manifest, tmp_path):
        first = members(sa.Files(manifest))
        (path,) = tmp_path.glob("index/*.safiles")
        status = path.stat()
        assert (members(sa.Files(manifest)), path.stat().st_ino) == (first, status.st_ino)
        assert status.st_mode & 0o077 == 0
        write(manifest, lines([{"path": "d1/c5.wav"}]))
        assert keys_of(sa.Files(manifest)) == ["d1/c5"]

    def test_follows_the_working_directory_where_that_matters(self, folder, tmp_path, monkeypatch):
        manifest = write(tmp_path / "m.csv", b"path\nd0/c0.wav\n")
        other = make_files(tmp_path / "other", {"d0/c0.wav": b"other"})
        assert len(with_errors(manifest, empty_check=False)[1]) == 1
        for place, data in ((folder, CLIPS["d0/c0.wav"]), (other, b"other")):
            monkeypatch.chdir(place)
            assert [sample["wav"] for sample in sa.Files(manifest)] == [data]

    @pytest.mark.parametrize("is_folder", [False, True])
    @pytest.mark.parametrize("harm", ["deleted", "flipped", "cut"])
    def test_is_made_again_after_harm(self, harm, is_folder, folder, manifest, tmp_path):
        dataset = sa.Files(folder if is_folder else manifest)
        expected, in_worker = members(dataset), pickle.loads(pickle.dumps(dataset))
        (path,) = tmp_path.glob("index/*.safiles")
        data = bytearray(path.read_bytes())
        data[60] ^= 1
        if harm == "deleted":
            path.unlink()
        else:
            path.write_bytes(data if harm == "flipped" else data[:99])
        assert members(in_worker) == members(dataset) == expected

    def test_is_not_swapped_under_a_running_job(self, manifest):
        in_worker = pickle.loads(pickle.dumps(sa.Files(manifest, handler=sa.ignore_and_continue)))
        sa.Files(write(manifest, lines([{"path": "d1/c5.wav"}])))
        with pytest.raises(sa.LabelError, match="has changed since"):
            list(in_worker)


def test_pack_takes_a_folders_rows_and_leaves_no_clip_out_unasked(tmp_path):
    table = b"file_name,text\nb.flac,two\na.flac,one\n"
    files = {"a.flac": clip(0), "b.flac": clip(1), "b.json": b"[2]", "metadata.csv": table}
    folder = make_files(tmp_path / "in", files)
    url = report("pack", folder, tmp_path / "rows.tar")["url"]
    second, first = sa.WebDataset(url).decode()
    assert [sample["meta"] for sample in sa.Files(folder)] == [second["meta.json"], first["json"]]
    assert (first["json"]["text"], second["json"]) == ("one", [2])

    write(folder / "c.flac", clip(2))
    refusal = report("pack", folder, tmp_path / "some.tar", status=1)
    assert "c.flac" in json.dumps(refusal)
    assert "--no-metadata" in json.dumps(refusal)
    url = report("pack", folder, tmp_path / "all.tar", "--no-metadata")["url"]
    assert keys_of(sa.WebDataset(url)) == ["a", "b", "c"]
