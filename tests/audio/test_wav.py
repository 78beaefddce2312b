import struct

import numpy as np
import pytest
import soundfile
from support.ffmpeg import check_like_ffmpeg, recording
from support.outside import program, shared_files
from support.sounds import ID3V1, encode, reference, signal

import shardaudio as sa

SAMPLES = signal(3000, 2)
CLEAN = encode(SAMPLES, "wav")
DATA_AT = CLEAN.index(b"data")


def with_data_size(data, size):
    at = data.index(b"data") + 4
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


@pytest.mark.parametrize(
    ("subtype", "encoding", "bits", "dtype"),
    [
        ("PCM_U8", "PCM_U", 8, "uint8"),
        ("PCM_16", "PCM_S", 16, "int16"),
        ("PCM_24", "PCM_S", 24, "int32"),
        ("PCM_32", "PCM_S", 32, "int32"),
        ("FLOAT", "PCM_F", 32, "float32"),
        ("DOUBLE", "PCM_F", 64, "float32"),
        ("ULAW", "ULAW", 8, "float32"),
        ("ALAW", "ALAW", 8, "float32"),
    ],
)
@pytest.mark.parametrize("form", [{}, {"endian": "BIG"}, {"format": "WAVEX"}, {"format": "RF64"}])
def test_each_encoding_matches_libsndfile(subtype, encoding, bits, dtype, form):
    samples = np.random.default_rng(0).uniform(-1, 1, (3, 1001))
    data = encode(samples, "wav", subtype=subtype, **form)
    assert sa.info(data) == sa.AudioMetaData(16000, 1001, 3, bits, encoding)
    assert np.array_equal(sa.load(data)[0], reference(data))
    assert np.array_equal(sa.load(data, 77, 500)[0], reference(data)[:, 77:577])

    stored = sa.load(data, 5, normalize=False)[0].numpy()
    assert stored.dtype == dtype
    expected = (reference(data, "int16") >> 8) + 128 if dtype == "uint8" else reference(data, dtype)
    assert np.array_equal(stored, expected[:, 5:])


@pytest.mark.parametrize("path", shared_files("data/wav-forms/*.wav"))
def test_scipys_files_match_libsndfile(path):
    expected, rate = soundfile.read(path, dtype="float32", always_2d=True)
    audio, our_rate = sa.load(path)
    assert our_rate == rate
    assert np.array_equal(audio, expected.T)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFEFFC, 0x7FFFFFFF, 0xFFFFFFFF, 2 * 10**9])
@pytest.mark.parametrize("subtype", ["PCM_16", "ULAW", "IMA_ADPCM"])
def test_a_placeholder_size_means_up_to_the_end(size, subtype):
    data = encode(SAMPLES, "wav", subtype=subtype)
    assert np.array_equal(sa.load(with_data_size(data, size))[0], reference(data))


@pytest.mark.parametrize("form", [[], ["-rf64", "always"]])
def test_what_ffmpeg_writes_to_a_pipe_is_read(form):
    piped = program("ffmpeg", "-i", "-", *form, "-f", "wav", "-", data=CLEAN)
    assert np.array_equal(sa.load(piped)[0], SAMPLES)


@pytest.mark.parametrize("tail", [b"LIST\4\0\0\0INFO", ID3V1, bytes(5000), b"junk\x10\0\0\0cut"])
def test_what_follows_the_audio_is_not_audio(tail):
    assert np.array_equal(sa.load(CLEAN + tail)[0], SAMPLES)


def test_an_empty_file_with_a_closing_chunk_is_empty():
    data = with_data_size(CLEAN[: DATA_AT + 8], 0) + b"LIST\4\0\0\0INFO"
    assert sa.load(data)[0].shape == (2, 0)


@pytest.mark.parametrize("chunk", [b"note\3\0\0\0abc\0", b"note\3\0\0\0abc"])
def test_an_odd_chunk_is_passed_with_or_without_its_pad_byte(chunk):
    assert np.array_equal(sa.load(CLEAN[:DATA_AT] + chunk + CLEAN[DATA_AT:])[0], SAMPLES)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (with_data_size(CLEAN, 4000), "states 4,000 of the 12,000"),
        (CLEAN * 2, "joined"),
        (with_data_size(CLEAN, 0xFFFFFFFF)[:-2], "middle of a frame"),
        (CLEAN[:22] + b"\0\0" + CLEAN[24:], "0 channels"),
    ],
    ids=["size too small", "joined", "streamed and cut", "no channels"],
)
def test_a_header_that_would_lose_audio_is_an_error(data, cause):
    with pytest.raises(sa.AudioError, match=cause):
        sa.load(data)


def as_24_bits_in_4_bytes(samples):
    """`samples` are the bytes of two channels."""
    fmt = struct.pack("<IHHIIHH", 16, 1, 2, 16000, 128000, 8, 24)
    body = b"WAVEfmt " + fmt + b"data" + struct.pack("<I", len(samples)) + samples
    return b"RIFF" + struct.pack("<I", len(body)) + body


@pytest.mark.parametrize(
    "store",
    [
        pytest.param(lambda values: values << 8, id="at the top"),
        pytest.param(lambda values: values, id="at the bottom, with the sign"),
        pytest.param(lambda values: values & 0xFFFFFF, id="at the bottom"),
        pytest.param(lambda values: values.astype("<f4"), id="as Cool Edit's floats"),
    ],
)
def test_24_bits_in_4_bytes_are_found_where_they_stand(store):
    values = (SAMPLES * 2**23).astype("<i4") + np.arange(3000, dtype="<i4") % 256
    data = as_24_bits_in_4_bytes(store(values.T).tobytes())
    assert np.array_equal(sa.load(data)[0], values / 2**23)
    assert np.array_equal(sa.load(data, 70, 9)[0], values[:, 70:79] / 2**23)


def test_packed_24_bits_under_a_block_align_of_4_are_an_error():
    packed = encode(SAMPLES, "wav", subtype="PCM_24")[-SAMPLES.size * 3 :]
    with pytest.raises(sa.AudioError, match="block align"):
        sa.load(as_24_bits_in_4_bytes(packed))


@pytest.mark.parametrize("blocks", [1, 6, 7])
def test_gsm_ends_with_its_last_block(blocks):
    source = signal(320 * blocks)
    for data in (
        recording("wav -c:a libgsm_ms -ar 8000", 1, 6 * 320 * blocks),
        encode(source, "wav", 8000, "GSM610"),
    ):
        assert sa.info(data).num_frames == 320 * blocks
        check_like_ffmpeg(data)
