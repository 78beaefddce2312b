"""Archives that Python's writers do not make. Each call gives the same bytes."""

import io
import stat
import struct
import tarfile
import zipfile
import zlib


def typed_tar(members, format=tarfile.USTAR_FORMAT):
    """`members` holds (name, bytes, type flag)."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as tar:
        for name, data, flag in members:
            entry = tarfile.TarInfo(name)
            entry.size, entry.type = len(data), flag
            tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def unicode_field(name, stored_name):
    body = struct.pack("<BI", 1, zlib.crc32(stored_name)) + name.encode()
    return b"up" + struct.pack("<H", len(body)) + body


def windows_zip(members, encoding, field=unicode_field, in_local_header=True):
    """Names in a code page, as WinRAR and WinZip store them. A str in place of data is a link."""
    body = directory = b""
    for name, data in members:
        mode = stat.S_IFLNK if isinstance(data, str) else stat.S_IFREG
        data = data.encode(encoding) if isinstance(data, str) else data
        stored_name = name.encode(encoding)
        extra = field(name, stored_name)
        local_extra = extra if in_local_header else b""
        shared = struct.pack("<5H", 20, 0, zipfile.ZIP_STORED, 0, 33)
        shared += struct.pack("<3IH", zlib.crc32(data), len(data), len(data), len(stored_name))
        directory += b"PK\x01\x02\x14\x03" + shared
        directory += struct.pack("<4H2I", len(extra), 0, 0, 0, mode << 16, len(body))
        directory += stored_name + extra
        body += b"PK\x03\x04" + shared + struct.pack("<H", len(local_extra))
        body += stored_name + local_extra + data
    end = struct.pack("<4H2IH", 0, 0, len(members), len(members), len(directory), len(body), 0)
    return body + directory + b"PK\x05\x06" + end


STORED_SHARDS = {
    "windows.zip": windows_zip([("発表.txt", b"first"), ("音声.txt", b"second")], "cp932"),
    "ascii.zip": windows_zip([("a.txt", b"first"), ("b.txt", b"second")], "ascii"),
    "type-flag.tar": typed_tar(
        [
            ("a.txt", b"first", b"0"),
            ("b.txt", b"second", b"Z"),
            ("c.txt", b"third", b"0"),
            ("a.cls", b"1", b"0"),
        ]
    ),
}
"""tests/stored has an index of each, made before indexes had a `listing`."""
