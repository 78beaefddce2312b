"""The kernel's reader of tar headers, against tarfile. It also runs sanitized, and for Arm."""

import random
import tarfile

import pytest

from shardaudio.audio._kernel import read_tar_header

NAMES = ["a.wav", "é" * 48 + ".wav", "d" * 155 + "/" + "n" * 100, "\udcff.wav"]


def header_of(name, size):
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry.tobuf(tarfile.USTAR_FORMAT, "utf-8", "surrogateescape")


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
@pytest.mark.parametrize("size", [0, 12345, 8**11 - 1])
def test_it_reads_what_tarfile_writes(name, size):
    assert read_tar_header(bytes(7) + header_of(name, size), 7, True) == (name, ord("0"), size)


def test_any_wrong_bit_outside_the_checksum_is_noticed():
    header = header_of("d/a.wav", 12345)
    for at in [*range(148), *range(156, 512)]:
        wrong = header[:at] + bytes([header[at] ^ 1 << at % 8]) + header[at + 1 :]
        assert read_tar_header(wrong, 0, True) is None


def test_a_size_is_tarfiles_or_is_left_to_python():
    rng, header, taken = random.Random(0), header_of("a.wav", 0), 0
    for _ in range(600):
        field = bytes(rng.choices(b"0 78-_\0\x80", [9, 2, 9, 1, 1, 1, 2, 1], k=12))
        if found := read_tar_header(header[:124] + field + header[136:], 0, False):
            taken += 1
            assert found[2] == tarfile.nti(field)
    assert 50 < taken < 500
