"""Ogg as recorders and editors leave it."""

import itertools

import numpy as np
import pytest
import torch
from support.ffmpeg import check_like_ffmpeg, convert, recording
from support.ogg import edited, pages_of
from support.sounds import ID3V1, encode, id3v2, signal

import shardaudio as sa
from shardaudio.audio._encode import encode_audio

SHORT_PAGES = "-page_duration 100000"
CODECS = {
    "opus": f"opus {SHORT_PAGES}",
    "vorbis": f"ogg -c:a libvorbis {SHORT_PAGES}",
    "flac": f"oga -c:a flac {SHORT_PAGES}",
    "speex": f"spx -ar 16000 {SHORT_PAGES}",
}
ENDS = 4


def with_positions_moved(data, shift):
    pages = pages_of(data)
    for index, page in enumerate(pages[2:], 2):
        position = int.from_bytes(page[6:14], "little") + shift
        pages[index] = edited(page, 6, position.to_bytes(8, "little", signed=True))
    return b"".join(pages)


def check_same(data, clean):
    audio = sa.load(clean)[0]
    assert torch.equal(sa.load(data)[0], audio)
    assert sa.info(data).num_frames == audio.shape[1]


def order_of(audio, source):
    """For each channel, the source's that it is most like."""
    return (np.asarray(audio)[:, : source.shape[1]] @ source.T).argmax(axis=1).tolist()


@pytest.fixture(params=CODECS)
def clean(request):
    return recording(CODECS[request.param], 1)


def test_a_clean_file_has_ffmpegs_samples(clean):
    check_like_ffmpeg(clean, atol=1e-3)


def test_sound_after_an_end_flag_is_read(clean):
    pages = pages_of(clean)
    for index in (2, 4):
        pages[index] = edited(pages[index], 5, bytes([pages[index][5] | ENDS]))
    check_same(b"".join(pages), clean)
    with pytest.raises(sa.AudioError, match="truncated"):
        sa.load(b"".join(pages[:-1]))


@pytest.mark.parametrize("filler", [bytes(700), b"\xffjunk Ogg" * 30])
def test_filler_between_pages_is_passed_over_but_hides_no_lost_page(clean, filler):
    pages = pages_of(clean)
    check_same(filler.join(pages) + filler, clean)
    with pytest.raises(sa.AudioError, match="page is missing"):
        sa.load(b"".join([*pages[:4], filler, *pages[5:]]))


def test_id3_tags_are_passed_over(clean):
    check_same(id3v2() + clean + ID3V1, clean)


def test_a_cut_at_or_near_any_page_is_noticed(clean):
    for end in itertools.accumulate(map(len, pages_of(clean)[:-1])):
        for size in (end - 1, end, end + 2, end + 30):
            with pytest.raises(sa.AudioError, match="truncated"):
                sa.load(clean[:size])


@pytest.mark.parametrize("shift", [-312, -8, 1, 312, 960, 48000 * 3600])
def test_opus_has_the_same_samples_wherever_its_positions_start(shift):
    clean = recording(CODECS["opus"])
    check_same(with_positions_moved(clean, shift), clean)


@pytest.mark.parametrize("milliseconds", [2.5, 20, 60])
def test_opus_copied_from_webm_keeps_its_pre_skip(milliseconds):
    data = convert(recording(f"webm -frame_duration {milliseconds}"), "opus", "-c copy")
    direct = sa.load(recording(f"opus -frame_duration {milliseconds}"))[0]
    audio = sa.load(data)[0]
    assert 0 <= audio.shape[1] - direct.shape[1] < 48 * milliseconds
    assert torch.equal(audio[:, : direct.shape[1]], direct)


@pytest.mark.parametrize("codec", ["opus", "vorbis"])
@pytest.mark.parametrize(
    ("options", "input_options"),
    [("-ss 0.71", ""), ("-ss 0.71 -t 0.3", ""), ("", "-ss 0.71"), ("-output_ts_offset 99", "")],
)
def test_a_part_cut_out_by_copying_has_ffmpegs_samples(codec, options, input_options):
    whole = recording(CODECS[codec], 1, 3 * 48000)
    check_like_ffmpeg(convert(whole, "ogg", f"-c copy {options}", input_options))


@pytest.mark.parametrize("codec", CODECS)
def test_a_chain_is_its_links_in_turn(codec):
    links = [recording(CODECS[codec], 2, frames) for frames in (20000, 48000, 20000)]
    data, expected = b"".join(links), torch.cat([sa.load(link)[0] for link in links], dim=1)
    assert torch.equal(sa.load(data)[0], expected)
    assert sa.info(data).num_frames == expected.shape[1]
    first = sa.info(links[0]).num_frames
    for start, count in [(first - 5, 10), (first, 1), (9, expected.shape[1] - 20)]:
        assert torch.equal(sa.load(data, start, count)[0], expected[:, start : start + count])
    for cut in (data[:-9], b"".join(pages_of(links[0])[:-1]) + links[1]):
        with pytest.raises(sa.AudioError, match="truncated"):
            sa.load(cut)


def test_a_chain_whose_rate_changes_is_an_error():
    with pytest.raises(sa.AudioError, match=r"chain.*1 at 8000 Hz and 1 at 16000 Hz"):
        sa.load(encode(signal(900), "ogg", 8000) + encode(signal(900), "ogg", 16000))


@pytest.mark.parametrize("channels", range(3, 9))
@pytest.mark.parametrize(
    "kind",
    [
        "ogg -c:a libvorbis",
        "opus -mapping_family 1",
        "opus -mapping_family 255",
        "webm -mapping_family 1",
        "webm -mapping_family 255",
    ],
)
def test_channels_come_in_wavs_order(kind, channels):
    source = signal(9600, channels)
    if channels > 5:
        source[3] = np.sin(np.arange(9600) * 0.008) / 4  # This channel keeps only low tones.
    extension, _, options = kind.partition(" ")
    layout = ["3.0", "quad", "5.0", "5.1", "6.1", "7.1"][channels - 3]
    options += f" -af channelmap={'|'.join(map(str, range(channels)))}:{layout}"
    data = convert(encode(source, "wav", 48000), extension, options)
    audio = sa.load(data)[0]
    assert order_of(audio, source) == list(range(channels))
    assert torch.equal(sa.load(data, 5000, 1)[0], audio[:, 5000:5001])


@pytest.mark.parametrize("format", ["ogg", "opus"])
@pytest.mark.parametrize("channels", [3, 6, 8])
def test_ffmpeg_finds_the_channels_that_we_write_in_order(format, channels):
    source = signal(9600, channels)
    if channels > 5:
        source[3] = np.sin(np.arange(9600) * 0.008) / 4
    data = encode_audio(source, 48000, format).data
    assert order_of(sa.load(convert(data, "wav"))[0], source) == list(range(channels))
