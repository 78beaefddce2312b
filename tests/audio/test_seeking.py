"""Crops and segments of Vorbis, Opus and M4A: their samples, and how much is decoded for them."""

import functools
import json
import random

import numpy as np
import pytest
import torch
from support.command import members_in, report
from support.ffmpeg import PICTURES, check_like_ffmpeg, convert, recording
from support.ogg import edited, packets_of, paged, pages_of
from support.shards import tar_bytes, write
from support.sounds import encode, reference, signal

import shardaudio as sa
from shardaudio.audio import _av, _ogg_pages, _vorbis
from shardaudio.audio._ogg_clip import OggClip

RATE, SECONDS = 16000, 20
PLAIN_AAC = "m4a -aac_pns 0"


@functools.cache
def bursts(kind, seconds=SECONDS):
    """A tone with bursts of noise, which make encoders switch blocks and substitute noise."""
    sound, rng = signal(seconds * RATE, 2), np.random.default_rng(0)
    sound += rng.normal(0, 0.1, sound.shape) * (np.arange(sound.shape[1]) % 5000 < 2500)
    extension, _, options = kind.partition(" ")
    fast = "-aac_coder fast" if extension in ("m4a", "mp4") else ""
    return convert(encode(sound, "wav"), extension, f"{options} {fast}")


@pytest.fixture
def decoded(monkeypatch):
    """The frames of each block that a codec gives."""
    counts, read_packets, to_floats = [], OggClip._read_packets, _av.to_floats

    def counted_read(self, first, decode, start, out):
        read_packets(self, first, lambda some, n: counts.append(n) or decode(some, n), start, out)

    monkeypatch.setattr(OggClip, "_read_packets", counted_read)
    monkeypatch.setattr(_av, "to_floats", lambda f: counts.append(f.samples) or to_floats(f))
    return counts


def check_crops_are_slices(data, crops=12):
    whole, rng = sa.load(data)[0], random.Random(0)
    frames = whole.shape[1]
    windows = [(0, 1), (1, 1024), (frames - 1, 1), (frames - 3000, 3000), (frames, 5)]
    windows += [(rng.randrange(frames), rng.randrange(9000)) for _ in range(crops)]
    for start, count in windows:
        assert torch.equal(sa.load(data, start, count)[0], whole[:, start : start + count])


def segments(tmp_path, name, data, spans):
    tar = write(tmp_path / "a.tar", tar_bytes([(f"x.{name}", data)]))
    rows = [{"path": "x.wav", "offset": start, "duration": length} for start, length in spans]
    manifest = write(tmp_path / "m.json", json.dumps(rows).encode())
    return [sample[name][0] for sample in sa.WebDataset(tar).join(manifest).decode("audio")]


@pytest.mark.parametrize(
    "kind",
    [
        "ogg -c:a libvorbis -ar 8000",
        "ogg -c:a libvorbis -ar 44100 -q:a 9",
        "ogg -c:a libvorbis -ar 44100 -b:a 48k -minrate 48k -maxrate 48k",
        "ogg -c:a vorbis -strict -2",
        "opus -b:a 12k",
        "opus -ar 8000 -frame_duration 120",
        "opus -ar 48000 -frame_duration 2.5",
    ],
)
def test_ogg_has_libsndfiles_samples_and_a_crop_is_a_slice(kind):
    data = bursts(kind, 3)
    np.testing.assert_allclose(sa.load(data)[0], reference(data), rtol=0, atol=2e-6)
    check_crops_are_slices(data)


@pytest.mark.parametrize("kind", ["ogg -c:a libvorbis -q:a 10", "opus -b:a 200k"])
@pytest.mark.parametrize("has_kernel", [True, False])
def test_packets_may_run_over_several_pages(kind, has_kernel, monkeypatch):
    clean = bursts(kind, 1)
    first, *rest = packets_of(clean)
    whole, data = sa.load(clean)[0], paged([first, *rest[:9], b"", *rest[9:]], 1)
    if not has_kernel:
        monkeypatch.setattr(_ogg_pages, "available_backends", lambda: ("soundfile",))
    assert torch.equal(sa.load(data, 0, RATE)[0], whole)
    check_crops_are_slices(data)


def test_a_header_amid_vorbis_is_an_error_for_a_crop_too():
    packets = packets_of(bursts("ogg -c:a libvorbis -q:a 10", 1))
    with pytest.raises(sa.AudioError, match="two files joined"):
        sa.load(paged([*packets[:9], packets[1], *packets[9:]], 1), 15000, 9)


def test_vorbis_copied_from_webm_has_exact_crops():
    data = convert(bursts("webm -c:a libvorbis -ar 44100", 3), "ogg", "-c copy")
    check_like_ffmpeg(data)
    check_crops_are_slices(data)


@pytest.mark.parametrize(
    ("at", "value"),
    [
        (10, (317).to_bytes(2, "little")),  # the pre-skip
        *((12, rate.to_bytes(4, "little")) for rate in (11025, 22050, 44100, 96000)),
        (16, (-1500).to_bytes(2, "little", signed=True)),  # the gain
    ],
)
def test_opus_follows_its_header_as_libsndfile_does(at, value):
    first, *rest = pages_of(bursts("opus", 1))
    data = edited(first, 28 + at, value) + b"".join(rest)
    np.testing.assert_allclose(sa.load(data)[0], reference(data), rtol=0, atol=2e-6)


def test_opus_that_states_no_rate_keeps_its_whole_band():
    clean = recording("opus")
    first, *rest = pages_of(clean)
    audio, rate = sa.load(edited(first, 28 + 12, bytes(4)) + b"".join(rest))
    assert rate == 48000
    assert torch.equal(audio, sa.load(clean)[0])


@pytest.mark.parametrize("kind", ["ogg -c:a libvorbis", "opus"])
def test_damage_under_a_right_crc_raises_our_error_or_none(kind):
    pages, rng, errors = pages_of(bursts(kind, 1)), random.Random(0), 0
    for _ in range(150):
        index = rng.randrange(len(pages))
        body = 27 + pages[index][26]
        at = rng.choice([rng.randrange(body, len(pages[index])), body, -rng.randrange(2, 12)])
        page = edited(pages[index], at, rng.randbytes(1))
        data = b"".join([*pages[:index], page, *pages[index + 1 :]])
        try:
            assert sa.load(data)[0].shape[1] == sa.info(data).num_frames
        except sa.AudioError:
            errors += 1
    assert errors > 10


@pytest.mark.parametrize("kind", ["ogg -c:a libvorbis", "opus"])
def test_a_crop_notices_damage_anywhere_in_ogg(kind):
    data = bursts(kind)
    pages, at = pages_of(data), len(data) // 2
    for damaged, cause in [
        (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "CRC"),
        (b"".join(pages[:5] + pages[6:]), "missing"),
        (b"".join(pages[:-1]), "truncated"),
    ]:
        for start in (0, (SECONDS - 3) * RATE):
            with pytest.raises(sa.AudioError, match=cause):
                sa.load(damaged, start, 100)


def test_vorbis_whose_pages_were_renumbered_around_a_hole_is_an_error():
    pages = pages_of(bursts("ogg -c:a libvorbis", 6))
    del pages[4]
    data = b"".join(edited(page, 18, n.to_bytes(4, "little")) for n, page in enumerate(pages))
    with pytest.raises(sa.AudioError, match="frames are missing"):
        sa.load(data)


@pytest.mark.parametrize("kind", ["ogg -c:a libvorbis", PLAIN_AAC, "m4a -c:a alac"])
def test_a_late_crop_costs_its_own_length(kind, decoded):
    data = bursts(kind)
    audio = sa.load(data, 17 * RATE, RATE)[0]
    assert RATE <= sum(decoded) < 6 * RATE
    assert torch.equal(audio, sa.load(data)[0][:, 17 * RATE : 18 * RATE])


@pytest.mark.parametrize("rate", ["12k", "96k"])
def test_a_random_crop_of_opus_seeks_while_load_stays_exact(rate, decoded, tmp_path):
    data = bursts(f"opus -b:a {rate}")
    whole = sa.load(data)[0]
    assert torch.equal(sa.load(data, 17 * RATE, 99)[0], whole[:, 17 * RATE : 17 * RATE + 99])
    # A ramp, cropped alike, tells where each crop starts.
    ramp = encode(np.arange(SECONDS * RATE, dtype=np.float32)[None] / 2**20, "wav", subtype="FLOAT")
    members = [(f"{n}.{name}", d) for n in range(6) for name, d in (("opus", data), ("wav", ramp))]
    dataset = sa.WebDataset(write(tmp_path / "a.tar", tar_bytes(members)), seed=0)
    crops = [(s["opus"][0], s["wav"][0]) for s in dataset.decode(sa.Audio(crop_seconds=1))]
    decoded.clear()
    batches = list(dataset.audio_batches(1, field="opus", crop_seconds=1))
    assert sum(decoded) < 6 * 4 * RATE
    crops += [(batch["audio"][0], batch["wav"][0][0]) for batch in batches]
    for audio, times in crops:
        start = round(float(times[0, 0]) * 2**20)
        np.testing.assert_allclose(audio, whole[:, start : start + RATE], rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("kind", "error"),
    [("ogg -c:a libvorbis", 0), ("opus -b:a 12k", 0.01), ("m4a", 0), (PLAIN_AAC, 0)],
)
def test_the_segments_of_a_recording_cost_a_few_decodes_in_all(kind, error, decoded, tmp_path):
    data, name = bursts(kind), kind.split()[0]
    found = segments(tmp_path, name, data, [(n / 2, 0.5) for n in range(2 * SECONDS)])
    assert sum(decoded) < 4 * SECONDS * RATE
    whole = sa.load(data)[0][:, : SECONDS * RATE]
    np.testing.assert_allclose(torch.cat(found, dim=1), whole, rtol=0, atol=error)


@pytest.mark.parametrize(
    ("kind", "copy"),
    [
        ("m4a", ""),
        (PLAIN_AAC, ""),
        (PLAIN_AAC, "-ss 1.3"),
        (f"{PLAIN_AAC} -use_editlist 0 -ar 22050", ""),
        ("m4a -profile:a aac_main", ""),
        ("m4a -c:a alac", ""),
        (f"mp4 {PICTURES} -c:v mpeg4 -aac_pns 0", ""),
    ],
)
def test_m4a_tells_its_length_from_its_ends_and_a_crop_is_a_slice(kind, copy, decoded):
    data = convert(bursts(kind), "m4a", "-c copy", copy) if copy else bursts(kind)
    frames = sa.info(data).num_frames
    assert 0 < sum(decoded) < frames / 5
    assert torch.equal(sa.load(data)[0], torch.from_numpy(_av.AvClip(data, "MP4", "mp4")._samples))
    check_crops_are_slices(data, 5)


def test_m4a_with_uneven_times_is_counted_by_decoding():
    data = convert(convert(bursts(f"{PLAIN_AAC} -ar 44100", 3), "mka", "-c copy"), "m4a", "-c copy")
    check_like_ffmpeg(data)
    check_crops_are_slices(data, 5)


def test_a_wrong_header_of_m4a_gives_the_length_that_decodes_or_an_error():
    clean, rng = bursts(f"{PLAIN_AAC} -movflags faststart", 3), random.Random(0)
    fields = [clean.index(box) + at for box in (b"mdhd", b"elst", b"stts") for at in range(8, 28)]
    for at in fields:
        data = clean[:at] + rng.randbytes(1) + clean[at + 1 :]
        try:
            expected = _av.AvClip(data, "MP4", "mp4")
        except sa.AudioError:
            with pytest.raises(sa.AudioError):
                sa.load(data)
        else:
            assert sa.info(data) == expected.meta
            assert np.array_equal(sa.load(data, 30000, 999)[0], expected._samples[:, 30000:30999])


def test_a_cut_in_m4a_whose_audio_states_no_size_is_noticed():
    clean = bursts(f"{PLAIN_AAC} -movflags faststart", 3)
    at = clean.index(b"mdat") - 4
    data = clean[:at] + bytes(4) + clean[at + 4 :]
    assert sa.info(data) == sa.info(clean)
    for size in (len(data) - 1, len(data) // 2):
        with pytest.raises(sa.AudioError, match="truncated"):
            sa.info(data[:size])


def test_pack_seeks_to_a_segment_of_opus(decoded, tmp_path):
    data = bursts("opus -b:a 96k")
    write(tmp_path / "talk.opus", data)
    row = {"audio_filepath": "talk.opus", "offset": 17, "duration": 1}
    manifest = write(tmp_path / "m.jsonl", json.dumps(row).encode())
    report("pack", manifest, tmp_path / "out/a.tar", "--format", "wav", "--workers", "1")
    assert RATE <= sum(decoded) < 2 * RATE
    (wav,) = (member for name, member in members_in(tmp_path / "out") if name.endswith("wav"))
    expected = sa.load(data, 17 * RATE, RATE)[0]
    np.testing.assert_allclose(sa.load(wav)[0], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("extension", ["ogg", "webm"])
def test_stereo_vorbis_has_libsndfiles_samples_also_as_older_pyav_reads_it(extension, monkeypatch):
    """FFmpeg's own encoder makes the zero magnitudes that its SSE code got wrong."""
    monkeypatch.setattr(_av, "_SOUND_VORBIS_SINCE", (1000,))
    monkeypatch.setattr(_vorbis, "_idle_decoders", {})
    ogg = bursts("ogg -c:a vorbis -strict -2", 3)
    samples, expected = sa.load(convert(ogg, extension, "-c copy"))[0], reference(ogg)
    np.testing.assert_allclose(samples[:, :40000], expected[:, :40000], rtol=0, atol=2e-6)
