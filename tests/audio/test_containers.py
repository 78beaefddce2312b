"""What goes to FFmpeg: its samples, its cuts, and that it opens nothing else."""

import contextlib
import io
import random

import av
import numpy as np
import pytest
import torch
from support.ffmpeg import PICTURES, check_like_ffmpeg, convert, recording
from support.outside import program
from support.server import Server
from support.sounds import ID3V1, encode, id3v2, signal

import shardaudio as sa
from shardaudio.audio._av import AvClip

FRAGMENTS = "-frag_duration 200000 -movflags"
TAGGED = [
    "webm",
    "webm -live 1",
    "webm -c:a libvorbis",
    f"mkv {PICTURES} -c:v mpeg4 -c:a aac",
    "mka -c:a flac",
    "mka -c:a libmp3lame",
    "m4a",
    "m4a -c:a alac -movflags faststart",
    f"mp4 {PICTURES} -c:v mpeg4",
    "mp4 -c:a libopus",
    f"mp4 {FRAGMENTS} empty_moov",
    f"mp4 {FRAGMENTS} dash+global_sidx",
    "mov -c:a pcm_s24be",
    "3gp -c:a aac -ar 16000",
    "aac",
    "wv",
    "wv -sample_fmt fltp",
    "wma",
    "ac3",
    "eac3",
    "tta",
    "ts",
    "flv -c:a aac",
    "caf -c:a alac",
    "w64 -c:a pcm_f32le",
    "w64 -c:a pcm_s24le",
]
KINDS = [
    *TAGGED,
    f"avi {PICTURES}",
    f"mpg {PICTURES}",
    f"mxf {PICTURES}",
    f"ogv {PICTURES} -c:a flac",
    "voc",
    "wav -c:a adpcm_yamaha",
    "wav -c:a g722 -ar 16000 -ac 1",
    "w64 -c:a libgsm_ms -ar 8000 -ac 1",
]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_ffmpegs_samples(kind):
    data = recording(kind)
    check_like_ffmpeg(data)
    assert torch.equal(sa.load(data, 777, 999)[0], sa.load(data)[0][:, 777:1776])


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_is_noticed(kind):
    """Some of these formats state no length, so the cuts avoid the ends of their frames."""
    data = recording(kind)
    for size in (len(data) * tenths // 10 | 7 for tenths in range(1, 10)):
        with pytest.raises(sa.AudioError, match="truncated"):
            sa.load(data[:size])


@pytest.mark.parametrize("kind", TAGGED)
def test_id3_tags_change_nothing(kind):
    data = recording(kind)
    assert torch.equal(sa.load(id3v2() + data + ID3V1)[0], sa.load(data)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_damage_raises_our_error_or_none(kind):
    rng = random.Random(0)
    for _ in range(12):
        data = bytearray(recording(kind))
        data[rng.randrange(rng.choice([64, 700, len(data)]))] = rng.randrange(256)
        with contextlib.suppress(sa.AudioError):
            assert sa.load(data)[0].shape[1] == sa.info(data).num_frames


@pytest.mark.parametrize("kind", ["webm", "webm -live 1", "m4a", "wv", "wma"])
def test_two_files_joined_are_not_taken_for_the_first(kind):
    with pytest.raises(sa.AudioError, match="two files joined"):
        sa.load(recording(kind) * 2)


@pytest.mark.parametrize(
    ("kind", "mark"),
    [
        ("webm -cluster_time_limit 200", b"\x1fC\xb6u"),
        (f"mp4 {FRAGMENTS} dash+global_sidx", b"moof"),
    ],
)
def test_a_cut_between_parts_is_noticed_where_a_size_is_stated(kind, mark):
    data = recording(kind)
    with pytest.raises(sa.AudioError, match="truncated"):
        sa.load(data[: data.rindex(mark) - (4 if mark == b"moof" else 0)])


def test_webm_whose_clusters_state_no_size_is_whole():
    """Chrome records it so."""
    clean = recording("webm -live 1 -cluster_time_limit 200")
    head, *clusters = clean.split(b"\x1fC\xb6u")
    unknown = b"\x1fC\xb6u\x01" + b"\xff" * 7
    data = head + b"".join(unknown + part[9 - part[0].bit_length() :] for part in clusters)
    check_like_ffmpeg(data, reference=clean)
    with pytest.raises(sa.AudioError, match="truncated"):
        sa.load(data[:-7])


@pytest.mark.parametrize("extension", ["webm", "mp4"])
@pytest.mark.parametrize("rate", [16000, 48000])
def test_opus_has_the_same_samples_in_every_container(extension, rate):
    ogg = recording(f"opus -ar {rate}")
    at_48_khz = sa.load(convert(ogg, "wav", "-c:a pcm_f32le", "-c:a libopus"))[0]
    audio = sa.load(recording(f"{extension} -c:a libopus -ar {rate}"))[0]
    assert torch.allclose(audio[:, :47000], at_48_khz[:, :47000], rtol=0, atol=1e-4)


def amr(magic, frame_type, frame_bytes):
    """Any bits are a valid frame."""
    rng = random.Random(0)
    frames = (bytes([frame_type << 3 | 4]) + rng.randbytes(frame_bytes - 1) for _ in range(50))
    return magic + b"".join(frames)


@pytest.mark.parametrize("form", [(b"#!AMR\n", 7, 32), (b"#!AMR\n", 0, 13), (b"#!AMR-WB\n", 2, 33)])
def test_amr_has_ffmpegs_samples_alone_and_in_3gp(form):
    data = amr(*form)
    for file in (data, convert(data, "3gp", "-c copy")):
        check_like_ffmpeg(file, atol=1e-3)
        with pytest.raises(sa.AudioError, match="truncated"):
            sa.load(file[:-5])


def test_the_pauses_of_amr_keep_their_length():
    source = signal(24000)
    source[:, 4000:20000] = 0
    data = program("sox", "-D", "-", "-t", "amr-nb", "-", data=encode(source, "wav", 8000))
    assert len(data) < 150 * 13  # Its frames of silence are short.
    for file in (data, convert(data, "3gp", "-c copy")):
        audio = sa.load(file)[0]
        assert audio.shape == (1, 24000)
        assert audio[:, 8000:19000].abs().max() < 0.01 < audio[:, 21000:].std()


def test_a_video_without_sound_is_called_that():
    for extension in ("mp4", "webm", "ogv"):
        with pytest.raises(sa.AudioError, match="no audio track"):
            sa.load(recording(f"{extension} {PICTURES} -an"))


@pytest.mark.parametrize("kind", ["wav", "aiff", "au", "caf", "w64", "mka", "mov"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_are_errors(kind, value):
    source = signal(3000, 2)
    source[1, 2000] = value
    codec = "pcm_f32be" if kind in ("aiff", "au") else "pcm_f32le"
    data = convert(encode(source, "wav", subtype="FLOAT"), kind, f"-c:a {codec}")
    for options in ({}, {"normalize": False}, {"sample_rate": 8000, "mono": True}):
        with pytest.raises(sa.AudioError, match="NaN or infinity"):
            sa.load(data, **options)


PLAYLISTS = {
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
    "concat": "ffconcat version 1.0\nfile '{}'\n",
    "dash": """<MPD xmlns="urn:mpeg:dash:schema:mpd:2011" type="static"
        profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" mediaPresentationDuration="PT1S">
        <Period><AdaptationSet mimeType="audio/mp4"><Representation id="0" bandwidth="1">
        <BaseURL>{}</BaseURL></Representation></AdaptationSet></Period></MPD>""",
}


@pytest.mark.parametrize("kind", PLAYLISTS)
def test_a_playlist_opens_no_file_and_no_url(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.aac").write_bytes(recording("aac"))
    with Server({"/other.aac": recording("aac")}) as server:
        for target in ("other.aac", tmp_path / "other.aac", f"{server.url}/other.aac"):
            text = PLAYLISTS[kind].format(target).encode()
            for name in ("a.m3u8", "a.mp4", "a.mp3"):
                for tag in (b"", id3v2()):
                    (tmp_path / name).write_bytes(tag + text)
                    with pytest.raises(sa.AudioError, match="no header of a known audio format"):
                        sa.load(name)
            with pytest.raises(sa.AudioError):  # The second guard, were its demuxer ever chosen.
                AvClip(text, "playlist", kind)
        assert not server.requests


def test_pyav_alone_would_follow_such_a_playlist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.aac").write_bytes(recording("aac"))
    with av.open(io.BytesIO(PLAYLISTS["concat"].format("other.aac").encode())) as container:
        assert sum(frame.samples for frame in container.decode(audio=0)) >= 48000
