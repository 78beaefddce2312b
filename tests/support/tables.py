"""Parquet and Arrow files as pyarrow writes them."""

import functools
import random

import pyarrow as pa
import pyarrow.parquet as pq

from .command import clip

small_clip = functools.cache(clip)


def rows_of(count, first=0):
    return [
        {
            "id": f"u{n:03}",
            "audio": {"bytes": small_clip(n, 160 + 16 * n, "flac"), "path": f"clips/c{n}.flac"},
            "text": f"café {n}",
        }
        for n in range(first, first + count)
    ]


def noise_rows(count, size):
    """Their audio only starts like FLAC."""
    draw = random.Random(0)
    return [
        {"id": f"u{n:03}", "audio": b"fLaC" + draw.randbytes(size), "text": f"café {n}"}
        for n in range(count)
    ]


def _table(rows):
    return rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)


def parquet_bytes(rows, group=None, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(_table(rows), sink, row_group_size=group, **options)
    return sink.getvalue().to_pybytes()


def arrow_bytes(rows, group=None, form=pa.ipc.new_stream, **options):
    sink, table = pa.BufferOutputStream(), _table(rows)
    with form(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, group)
    return sink.getvalue().to_pybytes()


FORMS = {
    "parquet": parquet_bytes,
    "stream": arrow_bytes,
    "file": functools.partial(arrow_bytes, form=pa.ipc.new_file),
}


def contents(samples):
    return [
        {name: value for name, value in sample.items() if name not in ("__url__", "__local_path__")}
        for sample in samples
    ]


def samples_for(rows):
    """What `contents` should be for `rows_of` and `noise_rows`."""
    return [
        {
            "__key__": row["id"],
            "flac": row["audio"]["bytes"] if isinstance(row["audio"], dict) else row["audio"],
            "meta": {"id": row["id"], "text": row["text"]},
        }
        for row in rows
    ]
