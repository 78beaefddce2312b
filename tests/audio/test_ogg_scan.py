"""The kernel's scan of Ogg pages, against the reader in Python and pages made bit by bit."""

import random

import numpy as np
import pytest
from support.ogg import edited, paged, pages_of

from shardaudio.audio._ogg_pages import OggStream, read_links
from shardaudio.errors import AudioError

SIZES = (0, 1, 2, 30, 254, 255, 256, 510, 700)


def in_python(data):
    ((pages,),) = read_links(data)
    return OggStream.of_pages(pages)


def random_file(rng):
    packets = [rng.randbytes(rng.choice(SIZES)) for _ in range(rng.randrange(1, 12))]
    return packets, paged(packets, rng.choice([1, 2, 3, 7, 255]))


@pytest.mark.parametrize("read", [OggStream.scan, in_python])
def test_each_packet_is_found_wherever_pages_split_it(read):
    rng = random.Random(0)
    for _ in range(60):
        packets, data = random_file(rng)
        packets, stream = list(filter(None, packets)), read(data)
        assert stream.heads.tolist() == [
            (packet + b"\0")[1] + 256 * packet[0] for packet in packets
        ]
        for first in range(len(packets)):
            assert list(stream.packets(first)) == packets[first:]


def test_the_crc_holds_on_pages_of_any_size_and_fails_for_any_wrong_bit():
    rng = random.Random(0)
    for size in [*range(40), *range(290, 320), 443, 598, 599, 600, 4000, 255 * 255 - 1]:
        data = paged([rng.randbytes(size)])
        assert OggStream.scan(data)
        for at in range(0, len(data), 1 + size // 1000):
            wrong = bytes([data[at] ^ 1 << rng.randrange(8)])
            assert OggStream.scan(data[:at] + wrong + data[at + 1 :]) is None


def test_what_the_scan_takes_is_what_python_reads():
    """The pages get their right CRC after the change, so that the scan goes on past it."""
    rng, taken = random.Random(0), 0
    for _ in range(1500):
        pages = pages_of(paged([rng.randbytes(rng.choice([0, 1, 9, 255])) for _ in range(4)], 2))
        index, value = rng.randrange(len(pages)), bytes([rng.choice([0, 1, 2, 4, 5, 255])])
        page = pages[index] + rng.randbytes(rng.choice([0, 0, 0, 1]))
        pages[index] = edited(page, rng.randrange(min(len(page), 31)), value)
        data = b"".join(pages)
        if stream := OggStream.scan(data[: rng.choice([None, rng.randrange(len(data))])]):
            taken += 1
            expected = in_python(stream.data)
            assert stream.data == expected.data
            assert np.array_equal(stream.counts, expected.counts)
            assert np.array_equal(stream.heads, expected.heads)
    assert 100 < taken < 1000


def test_a_page_that_continues_no_packet_is_an_error():
    pages = pages_of(paged([b"a", b"b", b"c"], 1))
    data = pages[0] + edited(pages[1], 5, b"\1") + pages[2]
    assert OggStream.scan(data) is None
    with pytest.raises(AudioError, match="page is missing"):
        in_python(data)
