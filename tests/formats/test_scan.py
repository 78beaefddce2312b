"""The fast scan of a local tar changes no sample, mark or error."""

import errno
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzz_targets import WITHOUT_SHORT_CUT, mend_checksums, outcome
from support.shards import members_of, tar_bytes, write

import shardaudio as sa
from shardaudio._limits import HEADER_BYTES
from shardaudio.formats._keys import Naming
from shardaudio.formats.tar._archive import TarArchive
from shardaudio.storage._local import Descriptor, open_local

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
MEMBERS = [
    (f"./d/{key:02}.{field}", bytes([key + 1]) * size)
    for key in range(40)
    for field, size in [("wav", 509 + key), ("json", key % 3)]
]
ODD = [
    ("d", (tarfile.DIRTYPE, "")),
    ("./d/07.link", (tarfile.SYMTYPE, "00.wav")),
    ("./d/07.JSON", b"a duplicate"),
    ("./d/07.txt", b"a stray"),
    ("./d/._07.wav", b"a side file"),
    ("__meta__/a.txt", b"metadata"),
    ("README", b"no sample"),
    ("a__b.wav", b"\0" * 2048),
    ("é.wav", b"a name in a pax record"),
    ("f" * 90 + "/" + "g" * 30 + ".wav", b"a long name"),
]


@pytest.mark.parametrize("format", FORMATS)
def test_only_the_last_sample_of_an_ordinary_tar_goes_the_long_way(format, tmp_path, monkeypatch):
    url = write(tmp_path / "x.tar", tar_bytes([ODD[0], *ODD[4:10], *MEMBERS], format))
    reads, read = [], TarArchive.read
    monkeypatch.setattr(TarArchive, "read", lambda self: reads.append(1) or read(self))
    assert members_of(sa.WebDataset(url)) == [*ODD[7:10], *MEMBERS]
    assert len(reads) == 2


@settings(max_examples=400)
@given(
    format=st.sampled_from(FORMATS),
    odd=st.lists(st.tuples(st.integers(0, len(MEMBERS)), st.sampled_from(ODD)), max_size=3),
    fault=st.sampled_from(["none", "cut", "bit", "mended bit", "zeros", "joined"]),
    step=st.integers(1, 2),
    chance=st.randoms(use_true_random=False),
)
def test_it_changes_nothing(format, odd, fault, step, chance, tmp_path_factory):
    members = MEMBERS.copy()
    for place, member in odd:
        members.insert(place, member)
    data = bytearray(tar_bytes(members, format))
    at = chance.randrange(len(data) // 512) * 512 + chance.choice([0, 5, 12, 124, 133, 156, 345])
    if fault == "cut":
        del data[at:]
    elif fault == "zeros":
        data[at : at + 2048] = bytes(2048)
    elif fault == "joined":
        data += tar_bytes([("z.wav", b"z")])
    elif fault != "none":
        data[at] ^= 1 << chance.randrange(8)
    data = mend_checksums(data) if fault == "mended bit" else data
    url = write(tmp_path_factory.getbasetemp() / "plain.tar", data)

    def compared(**options):
        with open_local(url) as one, open_local(url) as other:
            results = outcome(one, Naming(), **options)
            assert results == outcome(other, WITHOUT_SHORT_CUT, **options)
        return results

    if marks := [mark for mark, _ in compared() if isinstance(mark, tuple)]:
        compared(start=chance.choice(marks), is_wanted=lambda place: place % step == 0)


def test_a_failing_disk_loses_no_sample_that_was_read(tmp_path, monkeypatch):
    def readable(offset, count):
        """The bytes of member 11 have gone bad since the names were scanned."""
        if 11 * 2048 <= offset < 12 * 2048:
            raise OSError(errno.EIO, "Input/output error")
        return min(count, 11 * 2048 - offset) if offset < 11 * 2048 else count

    def failing_read(file, offset, count):
        return read(file, offset, readable(offset, count))

    def failing_read_into(file, offset, buffer):
        return read_into(file, offset, memoryview(buffer)[: readable(offset, len(buffer))])

    read, read_into = Descriptor.read, Descriptor.read_into
    monkeypatch.setattr(Descriptor, "read", failing_read)
    monkeypatch.setattr(Descriptor, "read_into", failing_read_into)
    monkeypatch.setattr("shardaudio.formats.tar._archive.count_if_sorted", lambda *_: 20)
    members = [(f"{key:02}.wav", b"1" * 1536) for key in range(20)]
    url, samples = write(tmp_path / "x.tar", tar_bytes(members)), []
    with pytest.raises(sa.StorageError, match="Input/output"):
        samples.extend(sa.WebDataset(url))
    assert members_of(samples) == members[:10]


def test_a_chain_of_pax_headers_is_held_to_the_limit(tmp_path, monkeypatch):
    entry = tarfile.TarInfo("a.wav")
    entry.mtime = 0.5
    chain = entry.tobuf(tarfile.PAX_FORMAT)[:1024] * 4
    url = write(tmp_path / "x.tar", chain + tar_bytes(MEMBERS))
    monkeypatch.setattr(HEADER_BYTES, "value", 2048)
    with pytest.raises(sa.ShardError, match="header_bytes"):
        list(sa.WebDataset(url))
