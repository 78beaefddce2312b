"""The names of a zip's members."""

from __future__ import annotations

import contextlib
import re
import struct
import zlib

_UNICODE_PATH = b"up"
# In Shift-JIS, GBK and Big5, the second byte of a character may be that of a backslash.
_SURE_BACKSLASH = re.compile(rb"(?<![\x81-\xfe])\\")


def decode_name(stored: bytes) -> str:
    """macOS writes UTF-8 without saying so, and PowerShell puts backslashes after folders."""
    try:
        return stored.decode("utf-8").replace("\\", "/")
    except UnicodeDecodeError:
        return _SURE_BACKSLASH.sub(b"/", stored).decode("cp437")


def unicode_path(extra: bytes, stored_name: bytes) -> str:
    """The name in the Unicode Path field (APPNOTE 4.6.9) among a header's extra fields, if any.

    The field holds the CRC of the stored name, and is void if the member was renamed since.
    """
    while _UNICODE_PATH in extra:
        end = 4 + int.from_bytes(extra[2:4], "little")
        tag, body, extra = extra[:2], extra[4:end], extra[end:]
        if tag == _UNICODE_PATH and body[:5] == struct.pack("<BI", 1, zlib.crc32(stored_name)):
            with contextlib.suppress(UnicodeDecodeError):
                return body[5:].decode("utf-8").replace("\\", "/")
    return ""
