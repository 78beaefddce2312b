"""Whether an index from an earlier release is wrong about its shard.

Without `listing` in its header, it was made without regard to a zip's Unicode Path fields, and
without a tar's members of unknown type. Before `listing` 3, its clips were measured by a decoder
that knew fewer formats, and got the lengths of some wrong. Most such indexes are right all the
same, so they are checked with a few reads, and built again only where there is doubt.
"""

from __future__ import annotations

import contextlib

from ..audio._probe import has_audio_extension
from ..errors import ShardError
from ..formats._detect import open_archive
from ..formats._keys import Naming
from ..storage._ranges import Ranges, Window, buffered
from ._format import IndexedMember, ShardIndex

_BUFFER_BYTES = 1 << 14
_PLAIN_WAV_ENCODINGS = ("PCM_S", "PCM_U", "PCM_F", "ULAW", "ALAW")


def is_outdated(index: ShardIndex, ranges: Ranges, is_remote: bool) -> bool:
    """Whether indexing the shard today could give other members or other metadata."""
    if not index.is_measured_right:
        members = (member for entry in index.entries() for member in entry.members)
        if any(map(needs_measuring, members)):
            return True
    return not index.is_listed_right and lacks_members(index, ranges, is_remote)


def needs_measuring(member: IndexedMember) -> bool:
    """For an index before `listing` 3. Only FLAC and plain WAV were always measured alike."""
    audio, extension = member.audio, member.field.rpartition(".")[2]
    if audio is None:
        return has_audio_extension(member.field)
    if extension == "flac":
        return audio.encoding != "FLAC"
    if extension != "wav" or audio.encoding not in _PLAIN_WAV_ENCODINGS:
        return True
    has_room_for_4_bytes = member.extent.size >= 4 * audio.num_frames * audio.num_channels
    return audio.bits_per_sample == 24 and has_room_for_4_bytes


def lacks_members(index: ShardIndex, ranges: Ranges, is_remote: bool) -> bool:
    """For an index without `listing`."""
    naming = Naming("last-dot" if index.origin.keys == "last-dot" else "first-dot")
    listed = [
        (f"{key}.{member.field}", member.extent)
        for key, members in index.entries()
        for member in members
    ]
    stream = buffered(Window(ranges, 0, index.origin.size), _BUFFER_BYTES)
    # Reading reports damage, for the samples that it hits.
    with contextlib.suppress(ShardError), open_archive(stream) as archive:
        return archive.differs_from(listed, naming, is_remote)
    return False
