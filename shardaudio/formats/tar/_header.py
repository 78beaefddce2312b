"""The fields of ustar, GNU and pax headers. A malformed one raises ValueError."""

from __future__ import annotations

import zlib

try:
    from ...audio._kernel import read_tar_header as read_tar_header
except ImportError:  # Without a compiler, every header is read as an unusual one is.

    def read_tar_header(data: bytes, at: int, verify: bool, /) -> tuple[str, int, int] | None:
        return None


BLOCK = 512
NO_PLAIN_FILES = b"123456xXgDKLMSV"
"""The other type flags of POSIX and GNU tar. POSIX reads a member with any but these as a file."""
_ADLER_MODULUS = 65521


def offset_of(mark_offset: int) -> int:
    """A mark holds the number of its sample's first block, counted from 1. With 0, the start."""
    return max(mark_offset - 1, 0) * BLOCK


def parse_number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for 8 GiB and more
        return int.from_bytes(field[1:], "big")
    number = int(field.partition(b"\0")[0].strip() or b"0", 8)
    if number < 0:
        raise ValueError("negative number")
    return number


def checksum_holds(block: bytes) -> bool:
    field = block[148:156]
    try:
        stated = parse_number(field) - 8 * ord(" ")
    except ValueError:
        return False
    # Adler-32's low half is the byte sum, modulo 65521, at a tenth of the cost of sum().
    total = (zlib.adler32(block) & 0xFFFF) - (zlib.adler32(field) & 0xFFFF)
    if stated > 0 and (total - stated) % _ADLER_MODULUS == 0:
        return True
    # Old versions of tar summed signed bytes.
    return stated == sum(memoryview(block[:148] + block[156:]).cast("b")) != 0


def parse_text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def parse_name(block: bytes) -> str:
    name = parse_text(block[:100])
    if block[345] and block[257:263] == b"ustar\0":  # GNU keeps other things in the prefix field.
        return f"{parse_text(block[345:500])}/{name}"
    return name


def possible_names(block: bytes) -> list[str]:
    """The name in a cut or damaged header: as it stands, then with each one-byte repair that would
    make the checksum hold. Nothing, if the name is not all there."""
    name, terminator, _ = block[:100].partition(b"\0")
    if not name or not terminator or b"PaxHeader" in name or b"@LongLink" in name:
        return []
    if len(block) < BLOCK:
        return [parse_text(name)]
    try:
        excess = sum(block[:148] + b" " * 8 + block[156:]) - parse_number(block[148:156])
    except ValueError:
        return [parse_name(block)]
    repairs = [
        block[:at] + bytes([byte - excess]) + block[at + 1 :]
        for at, byte in enumerate(block[: len(name) + 1])
        if 0 <= byte - excess < 256
    ]
    return [parse_name(version) for version in (block, *repairs)]


def parse_pax(data: bytes) -> dict[bytes, bytes]:
    records = {}
    offset = 0
    while offset < len(data) and data[offset]:
        space = data.index(b" ", offset)
        end = offset + int(data[offset:space])
        if not space < end <= len(data) or data[end - 1] != ord("\n"):
            raise ValueError("malformed pax record")
        name, value = data[space + 1 : end - 1].split(b"=", 1)
        records[name] = value
        offset = end
    return records
