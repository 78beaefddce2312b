"""Edits Ogg pages without the package's own code."""

import struct


def pages_of(data):
    return [b"OggS" + page for page in data.split(b"OggS")[1:]]


def edited(page, at=0, value=b""):
    """With `value` at that offset, and the right CRC."""
    page = bytearray(page)
    page[at : at + len(value)], page[22:26], crc = value, bytes(4), 0
    for byte in page:
        crc ^= byte << 24
        for _ in range(8):
            crc = (crc << 1) ^ (0x104C11DB7 if crc >> 31 else 0)
    page[22:26] = crc.to_bytes(4, "little")
    return bytes(page)


def paged(packets, segments=255, serial=7):
    """A stream of these packets, with so many segments on each page. No page states a position."""
    sizes = b"".join(
        b"\xff" * (len(packet) // 255) + bytes([len(packet) % 255]) for packet in packets
    )
    body, pages = b"".join(packets), []
    for number, at in enumerate(range(0, len(sizes), segments)):
        table = sizes[at : at + segments]
        flags = (sizes[at - 1] == 255 if at else 2) | 4 * (at + segments >= len(sizes))
        header = struct.pack("<5sBqIIIB", b"OggS", flags, -1, serial, number, 0, len(table))
        pages.append(edited(header + table + body[: sum(table)]))
        body = body[sum(table) :]
    return b"".join(pages)


def packets_of(data):
    packets = [b""]
    for page in pages_of(data):
        at = 27 + page[26]
        for size in page[27:at]:
            packets[-1] += page[at : at + size]
            packets += [b""] * (size < 255)
            at += size
    return packets[:-1]
