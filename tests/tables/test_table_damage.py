"""Cuts, changed bytes and claims, in Parquet and Arrow."""

import contextlib
import io
import random
import struct
import tracemalloc

import pyarrow as pa
import pytest
from support.command import findings, report
from support.shards import Collect, keys_of, write
from support.tables import (
    FORMS,
    arrow_bytes,
    contents,
    noise_rows,
    parquet_bytes,
    rows_of,
    samples_for,
)

import shardaudio as sa
from shardaudio.formats._keys import Naming
from shardaudio.index._reading import read_shard

ROWS = rows_of(9)
KEYS = [row["id"] for row in ROWS]
PLAIN = {"compression": "none", "use_dictionary": False, "write_statistics": False}


def changed(data, part):
    at = data.index(part) + len(part) - 1
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@contextlib.contextmanager
def limits(**values):
    before = sa.limits(**values)
    try:
        yield
    finally:
        sa.limits(**before)


@pytest.mark.parametrize("form", FORMS)
def test_any_cut_is_a_truncation_after_whole_rows(form, tmp_path):
    data = FORMS[form](ROWS, 3)
    for size in {*range(6, 30), *range(30, len(data), 97), *range(len(data) - 20, len(data))}:
        errors = Collect()
        url = write(tmp_path / "a", data[:size])
        samples = contents(sa.WebDataset(url, errors, empty_check=False))
        assert samples == samples_for(ROWS)[: len(samples)]
        assert [(type(error), error.url) for error in errors] == [(sa.TruncatedShardError, url)]
    with pytest.raises(sa.TruncatedShardError):
        sa.Shards(url)


def test_a_struct_that_is_longer_than_its_fields_does_not_abort(tmp_path):
    node = struct.pack("<qq", len(ROWS), 0)
    data = arrow_bytes([{"audio": row["audio"]} for row in ROWS])
    data = data.replace(3 * node, node + struct.pack("<qq", -1, 0) + node)
    with pytest.raises(sa.ShardError, match="damaged"):
        list(sa.WebDataset(write(tmp_path / "a", data)))


def test_two_joined_streams_do_not_pass_for_the_first(tmp_path):
    with pytest.raises(sa.ShardError, match="were two files joined"):
        list(sa.WebDataset(write(tmp_path / "a", 2 * arrow_bytes(ROWS))))


@pytest.mark.parametrize("options", [PLAIN, {}, {"data_page_version": "2.0", **PLAIN}])
def test_a_page_whose_checksum_fails_costs_only_its_rows(options, tmp_path):
    rows = noise_rows(9, 300)
    data = parquet_bytes(rows, 3, write_page_checksum=True, **options)
    url, errors = write(tmp_path / "a", changed(data, rows[4]["audio"][100:120])), Collect()
    assert keys_of(sa.WebDataset(url, errors)) == KEYS[:3] + KEYS[6:]
    assert [(error.member[:4], "CRC" in str(error)) for error in errors] == [
        (key, True) for key in KEYS[3:6]
    ]
    assert len(report("verify", url, "--workers", 1, status=1)["problems"]) >= 3


def test_the_checksums_of_other_columns_are_checked_too(tmp_path):
    data = parquet_bytes(ROWS, 3, write_page_checksum=True, **PLAIN)
    errors = Collect()
    url = write(tmp_path / "a", changed(data, "café 4".encode()))
    assert keys_of(sa.WebDataset(url, errors)) == KEYS[:3] + KEYS[6:]
    (error,) = errors
    assert "CRC" in str(error)
    assert "rows 3 to 5" in str(error)


@pytest.mark.parametrize(
    "make", [lambda: parquet_bytes(ROWS, 3, **PLAIN), lambda: arrow_bytes(ROWS)]
)
def test_an_index_gives_checksums_to_a_file_without(make, tmp_path):
    data = make()
    url = write(tmp_path / "a", data)
    report("index", url, "--workers", 1)
    assert contents(sa.WebDataset(url)) == samples_for(ROWS)
    assert keys_of(sa.WebDataset(url, key_column="text", columns=["audio"]))[0] == "café 0"
    assert sa.Shards(url, columns=["text"])["u004"]["meta"] == {"text": "café 4"}
    data = changed(changed(data, ROWS[2]["audio"]["bytes"]), "café 7".encode())
    url, errors = write(tmp_path / "a", data), Collect()
    assert keys_of(sa.WebDataset(url, errors)) == [*KEYS[:2], *KEYS[3:7], KEYS[8]]
    assert [error.member for error in errors] == ["u002.flac", "u007.json"]
    assert len(findings(report("verify", url, "--workers", 1, status=1))) == 2
    for key in ("u002", "u007"):
        with pytest.raises(sa.ShardError, match="CRC"):
            sa.Shards(url)[key]


@pytest.mark.parametrize("failure", [sa.StorageError, KeyboardInterrupt])
@pytest.mark.parametrize("column", ["audio", "text"])
def test_a_failure_beneath_pyarrow_is_not_taken_for_damage(failure, column):
    class Failing(io.BytesIO):
        def read(self, count=-1):
            if 3_000_000 < self.tell() < 4_000_000:
                raise failure
            return super().read(count)

    rows = [{column: row["audio"]} for row in noise_rows(50, 100_000)]
    rows = rows if column == "audio" else [{column: row[column].hex()} for row in rows]
    data = parquet_bytes(rows, compression="zstd", use_dictionary=False, write_batch_size=4)
    with pytest.raises(failure):
        list(read_shard(Failing(data), Naming(), {}))


def test_text_that_is_no_utf8_costs_its_row(tmp_path):
    data, errors = parquet_bytes(ROWS, **PLAIN).replace("é 4".encode(), b"\xff\xff 4"), Collect()
    assert keys_of(sa.WebDataset(write(tmp_path / "a", data), errors)) == KEYS[:4] + KEYS[5:]
    assert len(errors) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: parquet_bytes(rows, 2),
        lambda rows: parquet_bytes(rows, 2, compression="zstd", data_page_version="2.0"),
        lambda rows: parquet_bytes(rows, 2, store_schema=False, **PLAIN),
        lambda rows: arrow_bytes(rows, 2),
        lambda rows: FORMS["file"](rows, 2, compression="lz4"),
    ],
)
def test_any_changed_byte_gives_samples_or_our_errors(make, tmp_path):
    rows = [{**row, "audio": {"bytes": b"fLaC!", "path": "a"}, "l": [1]} for row in ROWS[:3]]
    data, draw, kinds = make(rows), random.Random(0), set()
    for _ in range(150):
        damaged, errors = bytearray(data), Collect()
        damaged[draw.randrange(len(data))] = draw.choice([0, 1, 0x7F, 0xFF, draw.randrange(256)])
        list(sa.WebDataset(write(tmp_path / "a", damaged), errors, empty_check=False))
        kinds.update(map(type, errors))
    assert {sa.ShardError} <= kinds <= {sa.ShardError, sa.TruncatedShardError}


@pytest.mark.parametrize(
    "make",
    [
        lambda big: parquet_bytes([{"audio": big}], compression="zstd"),
        lambda big: parquet_bytes([{"audio": b"a", "text": big.decode()}], compression="zstd"),
        lambda big: parquet_bytes(pa.table({"a": pa.nulls(len(big), pa.int8())}), len(big)),
        lambda big: parquet_bytes(pa.table({"a": pa.nulls(1, pa.binary(len(big)))})),
        lambda big: arrow_bytes([{"audio": big}], compression="zstd"),
        lambda big: arrow_bytes(pa.table({"a": pa.nulls(len(big))})),
    ],
)
def test_a_bomb_is_refused_by_its_claim(make, tmp_path):
    url = write(tmp_path / "a", make(bytes(2_000_000)))
    with limits(decompressed_bytes=1_000_000), pytest.raises(sa.ShardError, match="bomb"):
        next(iter(sa.WebDataset(url)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "limit", [{"header_bytes": 100}, {"member_bytes": 100}, {"name_length": 3}, {"json_depth": 1}]
)
def test_our_limits_apply(form, limit, tmp_path):
    url = write(tmp_path / "a", FORMS[form](ROWS))
    with limits(**limit), pytest.raises(sa.ShardError, match=next(iter(limit))):
        next(iter(sa.WebDataset(url)))


@pytest.mark.parametrize(
    "make",
    [
        parquet_bytes,
        lambda rows: parquet_bytes(rows, compression="zstd", use_dictionary=False),
        lambda rows: parquet_bytes(rows, compression="lz4"),
        arrow_bytes,
    ],
)
def test_one_large_row_group_is_never_held(make, tmp_path):
    url = write(tmp_path / "a", make(noise_rows(200, 200_000)))
    next(iter(sa.WebDataset(url)))
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        held = [pa.total_allocated_bytes() - before for _ in sa.WebDataset(url)]
        assert len(held) == 200
        assert max(held) + tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()
