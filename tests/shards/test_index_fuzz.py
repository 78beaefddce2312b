"""Whatever an index's bytes have become, `Shards` gives the right samples or one of our errors.

SHARDAUDIO_FUZZ_EXAMPLES=20000 makes a long run of it, with a new seed each time.
"""

import contextlib
import json
import os
import struct
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shards import clip_members, members_of, tar_bytes, write, zip_bytes

import shardaudio as sa
from shardaudio.index._beside import Checksums, index_beside
from shardaudio.index._store import portable_index
from shardaudio.storage._address import Address
from shardaudio.storage._checked import CheckedFile, pack

pytestmark = pytest.mark.filterwarnings("ignore:.*no longer protect")

EXAMPLES = int(os.environ.get("SHARDAUDIO_FUZZ_EXAMPLES", 0))
fuzz = settings(max_examples=EXAMPLES or 30, derandomize=not EXAMPLES)

KEYS = [f"k{n:02}" for n in range(24)]  # Their index spans more than one checked block.
MEMBERS = [member for key in KEYS for member in clip_members(key, 50, extension="wav")]

places = st.floats(0, 1, exclude_max=True)
edits = st.lists(
    st.tuples(
        places,
        st.sampled_from([0, 1, 1, 1, 2, 8, 600, 10**6]),
        st.binary(max_size=9) | st.sampled_from([b"\xff" * 8, b"\xff" * 40, bytes(8), b"\x7f"]),
        st.booleans(),
    ),
    min_size=1,
    max_size=3,
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 600) | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


def edited(data, changes):
    for place, length, new, keeps_size in changes:
        at = int(place * len(data))
        data = data[:at] + new + data[at + (len(new) if keeps_size else length) :]
    return data


class Corpus:
    def __init__(self, folder, data):
        self.url, self.cache = write(folder / "s", data), folder / "cache"
        self.index, self._index = Path(f"{self.url}.saidx"), portable_index(Address.of(self.url))
        self.reset()

    def reset(self):
        for path in [self.index, *self.cache.glob("*")]:
            path.unlink(missing_ok=True)
        write(self.index, self._index)
        assert KEYS[0] in self.open()
        (self.key_table,) = self.cache.iterdir()

    def open(self):
        return sa.Shards(self.url, index_dir=self.cache, workers=1)

    def use_in_every_way(self):
        with contextlib.suppress(sa.ShardAudioError):
            if beside := index_beside(Address.of(self.url)):
                Checksums(beside.index).is_damaged(512, b"", b"")
            ds = self.open()
            assert len(ds.durations) == len(ds)
            for which in [*range(len(ds)), *KEYS[::5]]:
                with contextlib.suppress(sa.ShardAudioError, KeyError):
                    ds[which], ds.info(which), sa.load(ds.open(which))


@pytest.fixture(scope="module", params=["tar", "zip"])
def indexed(request, tmp_path_factory):
    data = (
        tar_bytes(MEMBERS) if request.param == "tar" else zip_bytes(MEMBERS, zipfile.ZIP_DEFLATED)
    )
    return Corpus(tmp_path_factory.mktemp("fuzz"), data)


def payload_of(path):
    file = CheckedFile(path.read_bytes())
    return file.read(0, file.size)


@fuzz
@given(changes=edits, name=st.sampled_from(["index", "key_table"]), is_open=st.booleans())
def test_any_damage_gives_the_right_samples(indexed, changes, name, is_open):
    indexed.reset()
    ds, path = indexed.open(), getattr(indexed, name)
    assert KEYS[3] in ds
    write(path, edited(path.read_bytes(), changes))
    ds = ds if is_open else indexed.open()
    assert members_of(ds[key] for key in KEYS) == MEMBERS
    assert ds.durations.tolist() == [50 / 16000] * len(KEYS)


@fuzz
@given(changes=edits, name=st.sampled_from(["index", "index", "index", "key_table"]))
def test_a_forged_file_with_valid_crcs_gives_no_crash(indexed, changes, name):
    indexed.reset()
    path = getattr(indexed, name)
    write(path, pack(edited(payload_of(path), changes)))
    indexed.use_in_every_way()


@fuzz
@given(place=places, value=values)
def test_a_forged_header_gives_no_crash(indexed, place, value):
    indexed.reset()
    payload = payload_of(indexed.index)
    end = 4 + int.from_bytes(payload[:4], "little")
    header = json.loads(payload[4:end])
    slots = [(owner, name) for owner in (header, header["origin"]) for name in owner]
    owner, name = slots[int(place * len(slots))]
    owner[name] = value
    text = json.dumps(header).encode()
    write(indexed.index, pack(struct.pack("<I", len(text)), text, payload[end:]))
    indexed.use_in_every_way()
