"""For each of our readers: seeds, and a check that must hold for any bytes at all.

Each check fails on an error that is not ours, and on a result that another reader contradicts.
"""

import contextlib
import gc
import io
import json
import stat
import struct
import tarfile
import tempfile
import warnings
import zipfile

import av
import numpy as np
import soundfile

from shardaudio import limits
from shardaudio.audio._render import Rendering
from shardaudio.errors import ShardAudioError
from shardaudio.formats._detect import open_archive
from shardaudio.formats._groups import bring_together
from shardaudio.formats._keys import Naming
from shardaudio.formats._text import decode_text, parse_json
from shardaudio.index._reading import pick_samples, read_shard
from shardaudio.storage._stream import adapt

from .shards import COMPRESSORS, tar_bytes, zip_bytes
from .sounds import ID3V1, encode, id3v2, probe, signal

MEMBERS = [("d/a.x", b"1" * 600), ("d/a.y", b""), ("d/b.x", b"22"), ("c.x", b"3"), ("d/b.y", b"4")]
LINKS = [("e.x", (tarfile.LNKTYPE, "c.x")), ("d/f.x", (tarfile.SYMTYPE, "a.x"))]
WITHOUT_SHORT_CUT = Naming(select_files=lambda path: True)


def without_padding(tar):
    return tar[: -(-len(tar.rstrip(b"\0")) // 512) * 512 + 1024]


def tar_seeds():
    long = [("é" * 60 + name, data) for name, data in MEMBERS[:3]]
    prefixed = [("p" * 120 + "/" + name, data) for name, data in MEMBERS]
    plain = [
        without_padding(tar_bytes(members, format))
        for members, format in [
            (MEMBERS, tarfile.USTAR_FORMAT),
            ([("d", (tarfile.DIRTYPE, "")), *sorted(MEMBERS)], tarfile.PAX_FORMAT),
            (prefixed, tarfile.USTAR_FORMAT),
            (MEMBERS[:4] + LINKS, tarfile.GNU_FORMAT),
            (long, tarfile.GNU_FORMAT),
            (long + MEMBERS[2:], tarfile.PAX_FORMAT),
        ]
    ]
    return [*plain, plain[0] * 2, *(compress(plain[0]) for compress in COMPRESSORS.values())]


def mend_checksums(data):
    """So that mutations of a header reach the code behind its checksum."""
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data.startswith(b"ustar", at + 257):
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def files_of(data, seekable):
    with open_archive(adapt(io.BytesIO(data), seekable=seekable)) as archive:
        return [(name, archive.read()) for name in archive.names(lambda n: [[*range(len(n))]])]


def outcome(stream, naming, **options):
    """All that a reader gives, with each error as its text."""
    results = []
    try:
        for mark, result in read_shard(stream, naming, {}, **options):
            results.append((mark, list(result.items()) if type(result) is dict else str(result)))
    except ShardAudioError as error:
        results.append((type(error), str(error)))
    return results


def check_samples(data):
    """A file's samples are its members, grouped, and marks find them again."""
    naming = Naming()
    with tempfile.TemporaryFile() as file, contextlib.suppress(ShardAudioError):
        file.write(data)
        file.flush()

        def opened():
            file.seek(0)
            return io.BufferedReader(io.FileIO(file.fileno(), closefd=False))

        def read(reader, *args, **options):
            return list(reader(opened(), naming, {}, *args, **options))

        assert outcome(opened(), naming) == outcome(opened(), WITHOUT_SHORT_CUT)
        found = read(read_shard)
        if not found or not all(isinstance(sample, dict) for _, sample in found):
            return
        try:
            assert read(pick_samples, [mark for mark, _ in found[::2]]) == found[::2]
            assert read(read_shard, start=found[-1][0]) == found[-1:]
        except ShardAudioError as error:
            raise AssertionError("a mark fails in a shard that reads well") from error
        files = files_of(data, seekable=True)
        groups = bring_together([name for name, _ in files], naming)
        contents = [[files[index][1] for index in group] for group in groups]
        assert [list(sample.values())[1:] for _, sample in found] == contents


def check_tar(data):
    data = mend_checksums(data) if len(data) % 7 else data
    check_samples(data)
    try:
        ours = files_of(data, seekable=False)
    except ShardAudioError:
        return
    try:
        with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as tar:
            entries = [entry for entry in tar if not entry.name.endswith("/")]  # v7's folders
            theirs = {tar.extractfile(entry).read() for entry in entries if entry.isreg()}
    except Exception:
        return
    # tarfile passes over a header with any malformed field, also one that we do not need.
    if sum(entry.isreg() for entry in entries) == len(ours) and not tar.pax_headers:
        assert {content for _, content in ours} == theirs


def zip_seeds():
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA
    link = zipfile.ZipInfo("e.x")
    link.external_attr = stat.S_IFLNK << 16
    seeds = [zip_bytes(MEMBERS, method, zip64) for method in methods for zip64 in (False, True)]
    return [*seeds, zip_bytes([*MEMBERS, (link, b"c.x")])]


def check_zip(data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check_samples(data)
        try:
            ours = files_of(data, seekable=True)
        except ShardAudioError:
            return
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                theirs = [
                    None if stat.S_ISLNK(entry.external_attr >> 16) else archive.read(entry)
                    for entry in archive.infolist()
                ]
        except Exception:
            return
    if data.startswith(b"PK"):
        assert all(b in (a, None) for (_, a), b in zip(ours, theirs, strict=True))


def wav_seeds():
    subtypes = "PCM_U8 PCM_16 PCM_24 PCM_32 FLOAT DOUBLE ULAW ALAW IMA_ADPCM MS_ADPCM".split()  # noqa: SIM905
    seeds = [encode(signal(40, 2), "wav", subtype=subtype) for subtype in subtypes]
    seeds += [encode(signal(40, 3), "wav", format=form) for form in ("WAVEX", "RF64")]
    seeds += [encode(signal(40), "wav", subtype=s, endian="BIG") for s in ("PCM_24", "FLOAT")]
    plain = seeds[1]
    streamed = plain[:40] + struct.pack("<I", 0xFFFFFFFF) + plain[44:]
    return [*seeds, streamed, id3v2(20) + plain + ID3V1, plain + b"LIST\x04\0\0\0INFO"]


def check_wav(data):
    if b"WAVE" not in data[:64]:
        return
    try:
        clip, rendering = probe(data), Rendering()
        meta = clip.meta
        with np.errstate(all="ignore"):
            ours = rendering.render(clip, rendering.window(meta, 0, meta.num_frames))
    except ShardAudioError:
        return
    start = meta.num_frames // 3
    with np.errstate(all="ignore"):
        crop = rendering.render(clip, rendering.window(meta, start, start))
    assert np.array_equal(crop, ours[:, start : 2 * start], equal_nan=True)
    integers = clip.read_integers(0, meta.num_frames)
    assert integers is None or integers.shape == ours.shape
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            is_alike = (file.channels, file.frames) == ours.shape and (
                file.subtype.startswith("PCM") == (meta.encoding in ("PCM_S", "PCM_U"))
            )
            theirs = file.read(dtype="float32", always_2d=True).T if is_alike else None
    except Exception:
        return
    if is_alike and data.count(b"data") == data.count(b"fmt ") == 1:
        assert np.array_equal(ours, theirs, equal_nan=True)


def through_ffmpeg(container, codec):
    """FFmpeg's own writer, on a file that it can go back in."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        stream = file.add_stream(codec, 16000, layout="mono", bit_rate=24000)
        frame = av.AudioFrame.from_ndarray(signal(1500), "fltp", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def audio_seeds():
    """Every other format whose header or framing is read in Python."""
    seeds = [encode(signal(100, 2), extension) for extension in ("sph", "aiff", "au", "w64", "caf")]
    seeds += [encode(signal(1500), extension) for extension in ("ogg", "opus")]
    flac, mp3 = encode(signal(9000) * 0.002, "flac"), encode(signal(1500), "mp3")
    without_length = flac[:22] + bytes(20) + flac[42:]
    seeds += [flac, without_length, mp3, id3v2(20) + flac + ID3V1, id3v2(20) + mp3 * 2 + ID3V1]
    forms = ("ipod", "aac"), ("ipod", "alac"), ("adts", "aac"), ("asf", "wmav2"), ("ogg", "flac")
    seeds += [through_ffmpeg(*form) for form in forms]
    gc.collect()  # PyAV's encoders leave garbage with threads, on which a forked test would hang.
    return seeds


@contextlib.contextmanager
def limited(**values):
    before = limits(**values)
    try:
        yield
    finally:
        limits(**before)


def check_audio(data):
    """A clip that decodes fills its stated length, and a crop of it is a slice."""
    rendering = Rendering()
    with limited(decoded_samples=1 << 20), np.errstate(all="ignore"):
        try:
            clip = probe(data)
            meta = clip.meta
            ours = rendering.render(clip, rendering.window(meta, 0, meta.num_frames))
        except ShardAudioError:
            return
        assert meta.sample_rate > 0
        assert meta.num_channels > 0
        start = meta.num_frames // 3
        crop = rendering.render(clip, rendering.window(meta, start, start))
        if meta.bits_per_sample:
            assert np.array_equal(crop, ours[:, start : 2 * start], equal_nan=True)


def text_seeds():
    text = json.dumps({"a": ['café 語 ["\\', {"b": [[1.5, None]]}]}, ensure_ascii=False)
    encodings = "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"
    return [b"[" * 7 + b"]" * 7, *(text.encode(encoding) for encoding in encodings)]


def depth_of(value):
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


def check_text(data):
    """JSON that `json` reads is refused exactly if it is nested too deeply."""
    try:
        text = decode_text(data)
    except ShardAudioError:
        return
    if 0 not in data and not data.startswith((b"\xff\xfe", b"\xfe\xff")):
        assert text == data.decode("utf-8-sig")
    try:
        depth = depth_of(json.loads(text, object_pairs_hook=lambda pairs: [v for _, v in pairs]))
    except (ValueError, RecursionError):
        return
    with limited(json_depth=5):
        try:
            parse_json(text)
        except ShardAudioError:
            assert depth > 5
        else:
            assert depth <= 5


TARGETS = {
    "tar": (tar_seeds, check_tar),
    "zip": (zip_seeds, check_zip),
    "wav": (wav_seeds, check_wav),
    "audio": (audio_seeds, check_audio),
    "text": (text_seeds, check_text),
}
