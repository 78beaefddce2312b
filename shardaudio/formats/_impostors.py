"""Names the files that turn up where a shard should be."""

from __future__ import annotations

import codecs
import re

REPLACEMENT_NOTE = b"shardaudio is replacing these shards"
_REPACK = "Unpack it, and pack its files as tar or zip"
_IMPOSTORS = {
    rb"(?is)\s*(<\?xml[^>]*>\s*)?<(!--|!doctype\s+html|html|head|body|meta|title|script|h1|div)": (
        "an HTML page, such as a login or error page. Download the shard again"
    ),
    rb"\s*<(\?xml|Error\b)": "XML, such as an S3 error reply. Download the shard again",
    rb'\s*(\[\s*)?\{\s*"': (
        "JSON, such as a server's error reply or a label file. Check the URL, and download the "
        "shard again"
    ),
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the shard with `git lfs pull`",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer. Fetch it with `git annex get`",
    rb"(?s)fLaC\x00|(RIF[FX]|RF64)....WAVE|OggS\x00|ID3[\x02-\x04]|NIST_1A\n": (
        "an audio file. Read it with shardaudio.load, or pack it into a tar"
    ),
    rb"\x1f\x8b\x08|PK\x03\x04": "gzip or zip data that was compressed again. Decompress it once",
    rb"7z\xbc\xaf\x27\x1c": f"a 7-Zip archive. {_REPACK}",
    rb"Rar!\x1a\x07": f"a RAR archive. {_REPACK}",
    rb"\x04\x22\x4d\x18": "LZ4 data. Decompress it, or read it as 'pipe:lz4 -dc FILE'",
    REPLACEMENT_NOTE: (
        "a note that a writer is replacing these shards, or was stopped while it did. Wait for it, "
        "or follow the note"
    ),
    rb"PAR1[\x00-\x1f]|ARROW1\x00|\xff{4}[\x00-\xff]{2}\x00\x00\x10\x00": (
        "Parquet or Arrow data that was compressed as a whole. Decompress it"
    ),
}
# Only the code is shown. The rest of such a reply may hold an access key.
_ERROR_CODE = re.compile(rb"<Code>([A-Za-z]{1,40})</Code>")


def describe_impostor(head: bytes) -> str | None:
    """What a file with these first bytes is, and what to do about it."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell saves text
        head = head.decode("utf-16", "replace").encode()
    head = head.removeprefix(codecs.BOM_UTF8)
    for pattern, description in _IMPOSTORS.items():
        if re.match(pattern, head):
            code = _ERROR_CODE.search(head)
            return f"{description} (the reply says {code[1].decode()})" if code else description
    return None
