import gc
import hashlib
import io
import os
import signal
import subprocess
import sys
import tarfile
import time
import wave

import fsspec
import numpy as np
import pytest
import soxr
import torch
import webdataset
from fsspec.implementations.memory import MemoryFileSystem
from support.ceph import new_bucket
from support.command import files_in, flip, report
from support.outside import ROOT, program
from support.sounds import reference
from support.sounds import signal as sound

import shardaudio as sa
from shardaudio.storage._put import Draft

STORED = ROOT / "tests/stored/written-1.tar"
CLIP = torch.from_numpy(sound(4000, 2))
TONE = np.sin(np.arange(8000) / 10)


def written(samples, writer=sa.TarWriter, **options):
    buffer = io.BytesIO()
    with writer(buffer, **options) as out:
        for sample in samples:
            out.write(sample)
    return buffer.getvalue()


def encoded(field, value, **options):
    with tarfile.open(
        fileobj=io.BytesIO(written([{"__key__": "a", field: value}], **options))
    ) as t:
        return t.extractfile(t.next()).read()


def texts(count):
    return [{"__key__": f"k{i}", "txt": "x" * 100} for i in range(count)]


def keys_in(path, **options):
    return [sample["__key__"] for sample in sa.WebDataset(str(path), shardshuffle=False, **options)]


def mixed_samples():
    for i in range(7):
        yield {
            "__key__": f"é {'long/' * 30 * (i % 2)}{i}",
            "_note": "a meta field",
            "cls": i,
            "txt": "text",
            "JSON": {"i": i},
            "raw.bin": bytes(i * 256),
            "npy": np.arange(i),
            "npz": {"a": np.arange(i)},
            "png": np.full((4, 4, 3), i, np.uint8),
            "pth": torch.arange(i),
        }


@pytest.mark.parametrize(
    "options",
    [
        {"maxcount": 3},
        {"maxsize": 5000, "start_shard": 4, "user": "me", "group": "us", "mode": 0o600},
        {"keep_meta": True, "mtime": 1.5},
    ],
)
def test_a_webdataset_program_gives_the_same_files_and_output(options, tmp_path, capsys):
    def run(wds):
        folder, posted = tmp_path / "out", []
        folder.mkdir()
        pattern = str(folder / "s-%02d.tar")
        with wds.ShardWriter(pattern, post=posted.append, **{"mtime": 5} | options) as writer:
            for sample in mixed_samples():
                writer.write(sample)
        files = {path.name: path.read_bytes() for path in folder.glob("*.tar")}
        folder.rename(tmp_path / wds.__name__)
        return files, posted, writer.total, writer.fname, capsys.readouterr().out

    assert run(sa) == run(webdataset)


@pytest.mark.parametrize(
    "encoder", [False, {"x": bytes}, lambda sample: sample | {"y": b"added"}], ids=type
)
def test_encoders_are_webdatasets(encoder):
    samples = [{"__key__": "a", "x": bytearray(b"123")}]
    options = {"encoder": encoder, "mtime": 5}
    assert written(samples, **options) == written(samples, webdataset.TarWriter, **options)


@pytest.mark.parametrize("suffix", ["tar", "tgz", "tar.bz2", "tar.xz", "tar.zst"])
def test_gnu_tar_and_webdataset_read_the_result(suffix, tmp_path):
    path = tmp_path / "new folder" / f"s.{suffix}"
    key = "語/" + "n" * 200
    with sa.TarWriter(path, format="USTAR_FORMAT") as writer:
        assert writer.write({"__key__": key, "txt": "é", "flac": (CLIP, 16000)}) > 1000
    assert (b"ustar" in path.read_bytes()[257:263]) == (suffix == "tar")
    result = subprocess.run(["tar", "xf", path], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    program("flac", "-t", tmp_path / f"{key}.flac")
    if suffix != "tar.zst":
        (sample,) = webdataset.WebDataset(str(path), shardshuffle=False).decode()
        assert (sample["__key__"], sample["txt"]) == (key, "é")
        assert np.array_equal(reference(sample["flac"]), CLIP)


def test_the_same_input_gives_the_same_bytes_a_second_later(tmp_path):
    sample = dict.fromkeys(("flac", "wav", "mp3", "opus", "ogg"), (CLIP * 0.7, 16000))
    sample |= next(mixed_samples()) | {"txt.gz": "zipped"}
    for name in "ab":
        with sa.TarWriter(tmp_path / f"{name}.tar.gz") as writer:
            writer.write(sample)
        time.sleep(1.05 * (name == "a"))
    assert (tmp_path / "a.tar.gz").read_bytes() == (tmp_path / "b.tar.gz").read_bytes()


def stored_samples():
    ramp = torch.arange(-600, 600, dtype=torch.int16).reshape(2, -1) * 50
    yield {"__key__": "a/16 bits", "wav": (ramp, 8000), "json": {"text": "café"}}
    yield {"__key__": "語" * 50, "wav": (ramp / 7e4, 8000), "cls": 3}


def test_the_stored_shard_is_what_the_writer_gives_and_it_opens():
    assert written(stored_samples()) == STORED.read_bytes()
    first, second = sa.WebDataset(str(STORED), shardshuffle=False).decode("audio")
    assert (first["json"], second["cls"]) == ({"text": "café"}, 3)
    assert first["wav"][0][0, 0] == -30000 / 32768


@pytest.mark.parametrize("format", ["flac", "wav"])
@pytest.mark.parametrize(
    ("value", "scale", "bits"),
    [
        (np.array([[-32768, 32767, 1]], np.int16), 2**15, 16),
        (np.array([[-128, 127, 1]], np.int8), 2**7, 16),
        (np.array([[-(2**31), 2**31 - 256, 256]], np.int32), 2**31, 24),
        (np.array([[-1, 0.5, 2**-15]], np.float16), 1, 16),
        (np.array([[-1, 1 - 2**-23, 2**-23]]), 1, 24),
        (np.zeros((2, 0)), 1, 16),
        (sound(5, 8), 1, 16),
    ],
)
def test_lossless_formats_keep_samples_at_the_least_depth(format, value, scale, bits):
    data = encoded(format, (value, 22050))
    assert sa.info(data).bits_per_sample == bits
    assert np.array_equal(sa.load(data)[0], value / scale)
    if format == "flac":
        program("flac", "-t", "-", data=data)
    else:
        assert wave.open(io.BytesIO(data)).getnframes() == value.shape[1]  # noqa: SIM115
    assert not value.size or np.array_equal(reference(data, "float64"), value / scale)


def test_other_floats_stay_floats_in_wav_and_round_to_24_bits_in_flac():
    clip = CLIP * 0.777
    assert np.array_equal(reference(encoded("wav", (clip * 9, 16000))), clip * 9)
    assert abs(reference(encoded("flac", (clip, 16000))) - clip.numpy()).max() <= 2**-24
    short = encoded("flac", (clip, 16000), audio_bits=16)
    assert sa.info(short).bits_per_sample == 16
    assert abs(reference(short) - clip.numpy()).max() <= 2**-16


def test_integers_of_8_and_32_bits_keep_their_meaning():
    assert reference(encoded("flac", (np.array([0, 128], np.uint8), 8000))).tolist() == [[-1, 0]]
    deep = np.array([[1, 2**31 - 1]], np.int32)
    assert np.array_equal(reference(encoded("wav", (deep, 8000)), "int32"), deep)


def test_tensors_come_as_training_code_has_them():
    clip = torch.tensor([0.5, -0.25], dtype=torch.bfloat16, requires_grad=True)
    assert reference(encoded("mic.FLAC", [clip, torch.tensor(8000)])).tolist() == [[0.5, -0.25]]


def test_overshoot_is_clipped_with_a_warning_and_never_wrapped(recwarn):
    assert reference(encoded("flac", (np.array([1.0, -1.0]), 8000)))[0, 0] > 0.9999
    assert not recwarn
    with pytest.warns(UserWarning, match=r"'a\.flac': 2 values .* clipped"):
        data = encoded("flac", (np.array([1.2, -1.2, 0.5]), 8000))
    assert reference(data).tolist() == [[1 - 2**-23, -1, 0.5]]


@pytest.mark.parametrize("cause", ["resampler", "mp3", "ogg"])
def test_what_a_resampler_or_a_codec_makes_of_a_square_wave_is_overshoot(cause):
    square = np.sign(TONE)
    if cause == "resampler":
        overshot = soxr.resample(square, 16000, 44100)
    else:
        overshot = reference(encoded(cause, (square, 16000)))[0]
    with pytest.warns(UserWarning, match="clipped"):
        data = encoded("flac", (overshot, 16000))
    assert np.allclose(reference(data)[0], overshot.clip(-1, 1), atol=1e-6)


@pytest.mark.parametrize("format", ["flac", "wav", "mp3", "opus", "ogg"])
@pytest.mark.parametrize(
    "loud", [TONE * 3, TONE * 1.5, np.append(TONE, -3)], ids=["thrice", "half again", "a spike"]
)
def test_clipping_beyond_overshoot_is_an_error(loud, format):
    with pytest.raises(sa.AudioError, match=rf"a\.{format}.*peak is (3|1\.5).*Scale it"):
        encoded(format, (loud, 16000), audio_bits=16)


@pytest.mark.parametrize("format", ["mp3", "opus", "ogg"])
def test_lossy_formats_keep_the_sound_and_the_length(format):
    clip = sound(40001, 2)
    data = encoded(format, (clip, 16000))
    decoded, rate = sa.load(data)
    assert (decoded.shape, rate) == (clip.shape, 16000)
    assert np.corrcoef(decoded.ravel(), clip.ravel())[0, 1] > 0.95
    program(
        "ffmpeg",
        "-xerror",
        "-err_detect",
        "crccheck+explode",
        "-i",
        "-",
        "-f",
        "null",
        "-",
        data=data,
    )


@pytest.mark.parametrize(("format", "rate"), [("opus", 44100), ("mp3", 96000)])
def test_a_rate_that_the_codec_lacks_is_resampled_with_a_warning(format, rate):
    with pytest.warns(UserWarning, match="become 48000 Hz"):
        meta = sa.info(encoded(format, (sound(rate // 10), rate)))
    assert (meta.sample_rate, meta.num_frames) == (48000, 4800)


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"flac": CLIP}, "pair"),
        ({"flac": (16000, CLIP)}, "pair"),
        ({"wav": (CLIP, 0)}, "positive"),
        ({"wav": (CLIP, 0.5)}, "whole"),
        ({"wav": (CLIP.T, 16000)}, "Transpose"),
        ({"wav": (CLIP[None], 16000)}, "batch"),
        ({"wav": (CLIP.long(), 16000)}, "int64"),
        ({"wav": (CLIP / 0, 16000)}, "NaN"),
        ({"flac": (CLIP * 32768, 16000)}, "peak"),
        ({"opus": (CLIP * 32768, 16000)}, "peak"),
        ({"flac": (np.ones(3, np.int32), 16000)}, "32 bits"),
        ({"flac": (CLIP, 70001)}, "70001 Hz"),
        ({"mp3": (sound(99, 3), 16000)}, "3 channels"),
        ({"mp3": (CLIP[:, :0], 16000)}, "no frames"),
        ({"m4a": (CLIP, 16000)}, "no handler"),
        ({}, "no fields"),
        ({"txt": "", "TXT": ""}, "letter case"),
        ({"a/b": b""}, "slash"),
        ({"__key__": 7, "txt": ""}, "string"),
        ({"__key__": "take.1", "txt": ""}, "last-dot"),
        ({"__key__": "../up", "txt": ""}, "outside"),
        ({"__key__": "a/../../up", "txt": ""}, "outside"),
        ({"__key__": "/root", "txt": ""}, "outside"),
        ({"__key__": "a\0b", "txt": ""}, "NUL"),
        ({"__key__": "", "txt": ""}, "pass over"),
        ({"__key__": "a/", "txt": ""}, "pass over"),
        ({"__key__": "a/._b", "txt": ""}, "pass over"),
        ({"__key__": "__x__/b", "txt": ""}, "pass over"),
        ({"__key__": "k1", "txt": ""}, "duplicate"),
        ({"__key__": "k0", "cls": 1}, "duplicate"),
    ],
)
def test_a_refused_sample_names_the_cause_and_leaves_the_shard_sound(sample, words, tmp_path):
    with sa.ShardWriter(str(tmp_path / "%d.tar"), verbose=0) as writer:
        for good in texts(2):
            writer.write(good)
        with pytest.raises(sa.ShardAudioError, match=rf"0\.tar.*{words}") as caught:
            writer.write({"__key__": "bad", **sample})
    assert isinstance(caught.value, ValueError)
    assert (tmp_path / "0.tar").read_bytes() == written(texts(2))


def test_dots_in_keys_and_keys_that_return_can_read_back(tmp_path):
    keys = ["v1.0/take.1", "v1.0/take.2", "v1.0/take.1"]
    with pytest.warns(UserWarning, match="duplicate"):
        data = written([{"__key__": key, "txt": ""} for key in keys], keys="last-dot")
    (tmp_path / "s.tar").write_bytes(data)
    assert keys_in(tmp_path / "s.tar", keys="last-dot") == keys


def test_a_sample_refused_at_a_boundary_leaves_no_empty_shard(tmp_path):
    with sa.ShardWriter(tmp_path / "%d.tar", maxcount=1, verbose=0) as writer:
        writer.write(texts(1)[0])
        with pytest.raises(ValueError, match="__key__"):
            writer.write({"txt": ""})
    assert sorted(os.listdir(tmp_path)) == ["0.tar", "0.tar.saidx"]


def write_and_fail(writer, count):
    with writer:
        for sample in texts(count):
            writer.write(sample)
        raise KeyboardInterrupt


@pytest.mark.parametrize("prefix", ["", "file://", "memory://", "pipe:cat > "])
def test_an_exception_leaves_whole_shards(prefix, tmp_path):
    filesystem = fsspec.filesystem("memory" if "memory" in prefix else "file")
    pattern = f"{prefix}{tmp_path}/%d.tar"
    with pytest.raises(KeyboardInterrupt):
        write_and_fail(sa.ShardWriter(pattern, maxcount=2, verbose=0, index=False), 3)
    files = filesystem.cat(filesystem.find(str(tmp_path)))
    assert list(files.values()) == [written(texts(2))]


def test_an_exception_leaves_a_stream_that_readers_call_truncated(tmp_path):
    with open(tmp_path / "s.tar", "wb") as stream, pytest.raises(KeyboardInterrupt):
        write_and_fail(sa.TarWriter(stream), 3)
    with pytest.raises(sa.TruncatedShardError):
        keys_in(tmp_path / "s.tar")


def test_an_upload_that_fails_half_way_leaves_nothing(tmp_path, monkeypatch, hasty):
    def put_half(self, source, target):
        self.pipe_file(target, b"half")
        raise OSError("no space")

    monkeypatch.setattr(MemoryFileSystem, "put_file", put_half, raising=False)
    with pytest.raises(sa.StorageError, match="no space"):
        sa.TarWriter(f"memory://{tmp_path}/s.tar").close()
    assert fsspec.filesystem("memory").find(str(tmp_path)) == []


def test_a_failing_command_is_an_error_without_its_secrets():
    with pytest.raises(sa.StorageError, match="command") as caught:
        sa.TarWriter("pipe:false --token hunter2").close()
    assert "hunter2" not in str(caught.value)


def test_a_full_disk_drops_the_shard(tmp_path, monkeypatch):
    def fail(self, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Draft, "write", fail)
    with sa.TarWriter(tmp_path / "s.tar") as writer, pytest.raises(OSError, match="No space"):
        writer.write(texts(1)[0])
    assert os.listdir(tmp_path) == []


def test_a_killed_writer_leaves_no_shard_and_the_next_clears_its_draft(tmp_path):
    code = (
        "import os, sys; from shardaudio.storage._put import Draft\n"
        "draft = Draft(sys.argv[1]); draft.write(bytes(99999)); os.kill(os.getpid(), 9)"
    )
    path = tmp_path / "s.tar"
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path) == [".s.tar.0.partial"]
    sa.TarWriter(path, index=False).close()
    assert os.listdir(tmp_path) == ["s.tar"]


@pytest.mark.parametrize("is_a_race", [False, True])
def test_of_two_writers_of_one_name_the_first_to_close_wins(is_a_race, tmp_path, monkeypatch):
    last, first = sa.TarWriter(tmp_path / "s.tar"), sa.TarWriter(tmp_path / "s.tar")
    last.write({"__key__": "last", "txt": ""})
    first.write({"__key__": "first", "txt": ""})
    first.close()
    if is_a_race:
        monkeypatch.setattr("shardaudio.writing._publish.compare", lambda *_: "nothing")
    with pytest.raises(sa.StorageError, match="exists"):
        last.close()
    assert keys_in(tmp_path / "s.tar") == ["first"]


def test_samples_that_were_read_can_be_written_with_their_meta_fields(tmp_path):
    with sa.TarWriter(tmp_path / "a.tar") as writer:
        writer.write({"__key__": "a", "txt": "text"})
    with sa.TarWriter(tmp_path / "b.tar", keep_meta=True) as writer:
        for sample in sa.WebDataset(tmp_path / "a.tar"):
            writer.write(sample | {"_note": "kept"})
    assert program("tar", "tf", tmp_path / "b.tar") == b"a._note\na.txt\n"


def test_a_writer_that_is_never_closed_says_so(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):  # noqa: PT031
        sa.TarWriter(tmp_path / "s.tar").write(texts(1)[0])
        gc.collect()
    assert os.listdir(tmp_path) == []


def test_links_and_named_pipes_are_written_through(tmp_path):
    (tmp_path / "link.tar").symlink_to("real.tar")
    sa.TarWriter(tmp_path / "link.tar").close()
    assert (tmp_path / "real.tar").read_bytes() == bytes(10240)
    os.mkfifo(tmp_path / "fifo")
    with subprocess.Popen(["md5sum", tmp_path / "fifo"], stdout=subprocess.PIPE) as reader:
        sa.TarWriter(tmp_path / "fifo").close()
        assert reader.stdout.read(32).decode() == hashlib.md5(bytes(10240)).hexdigest()


def test_an_openers_file_is_complete_when_post_runs(tmp_path):
    seen = []
    options = {"opener": lambda name: open(name, "wb"), "post": lambda n: seen.append(keys_in(n))}  # noqa: SIM115
    with sa.ShardWriter(str(tmp_path / "%d.tar"), 2, verbose=0, **options) as writer:
        for sample in texts(3):
            writer.write(sample)
    assert seen == [["k0", "k1"], ["k2"]]


@pytest.mark.parametrize("name", ["s.tar", "s.tar.gz"])
def test_a_shard_is_replaced_only_when_asked_and_takes_its_index_along(name, tmp_path):
    def write(text, **options):
        with sa.TarWriter(tmp_path / name, **options) as writer:
            writer.write({"__key__": "a", "txt": text})

    (tmp_path / name).touch()  # as mkstemp leaves it
    write("old")
    before = files_in(tmp_path)
    write("old")
    with pytest.raises(FileExistsError, match=r"s\.tar.*overwrite=True") as caught:
        write("new")
    assert isinstance(caught.value, sa.StorageError)
    assert files_in(tmp_path) == before
    write("new", overwrite=True, index=False)
    assert os.listdir(tmp_path) == [name]
    assert [sample["txt"] for sample in sa.WebDataset(tmp_path / name)] == [b"new"]


@pytest.mark.parametrize("keys", ["first-dot", "last-dot"])
def test_a_plain_tar_gets_checksums_that_show_damage(keys, tmp_path):
    with sa.ShardWriter(tmp_path / "%d.tar", verbose=0, keys=keys) as writer:
        writer.write({"__key__": "a", "wav": (CLIP, 16000), "txt": "some text"})
    assert not report("index", tmp_path / "0.tar", "--keys", keys)["shards"][0]["built"]
    flip(tmp_path / "0.tar", b"some text")
    with pytest.raises(sa.ShardError, match=r"a\.txt.*checksum"):
        keys_in(tmp_path / "0.tar", keys=keys)


def test_a_compressed_tar_gets_no_index(tmp_path):
    sa.TarWriter(tmp_path / "s.tar", compress=True).close()
    assert os.listdir(tmp_path) == ["s.tar"]


def test_on_s3_a_shard_appears_only_once_it_is_whole():
    bucket = new_bucket({"s-0.tar.saidx": b"of an old shard"})
    writer = sa.ShardWriter(bucket.url("s-%d.tar"), 2, verbose=0, storage_options=bucket.options)
    with pytest.raises(KeyboardInterrupt):
        write_and_fail(writer, 3)
    assert list(bucket.keys()) == ["s-0.tar", "s-0.tar.saidx"]
    assert bucket.get("s-0.tar.saidx") != b"of an old shard"
    assert bucket.get("s-0.tar") == written(texts(2))
