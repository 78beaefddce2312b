"""Edits Ogg pages without the package's own code."""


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
