"""What a row of Parquet or Arrow becomes, whoever wrote it and however."""

import datetime
import decimal
import io
import pickle
import random
import subprocess
import sys

import datasets
import numpy as np
import pyarrow as pa
import pytest
import soundfile
from support.shards import Collect, keys_of, write
from support.tables import (
    FORMS,
    arrow_bytes,
    contents,
    noise_rows,
    parquet_bytes,
    rows_of,
    samples_for,
    small_clip,
)

import shardaudio as sa
from shardaudio.formats.table import _arrow, _codecs

ROWS = rows_of(11)
FLAC, WAV = small_clip(1, 320, "flac"), small_clip(2, 320, "wav")
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
CODECS = ["none", "snappy", "gzip", "zstd", "brotli", "lz4"]


@pytest.fixture(params=[*FORMS, "large batches"])
def read(request, tmp_path, monkeypatch):
    """Writes rows, and gives their samples. `Shards` has to give the same."""
    if request.param == "large batches":
        monkeypatch.setattr(_arrow, "SMALL_GROUP_BYTES", 0)
    paths = (tmp_path / f"part-{number}.data" for number in range(100))

    def read(rows, handler=None, **options):
        url = write(next(paths), FORMS.get(request.param, arrow_bytes)(rows, 2))
        if handler is not None:
            return contents(sa.WebDataset(url, handler, **options))
        samples = contents(sa.WebDataset(url, **options))
        assert contents(sa.Shards(url, **options)) == samples
        return samples

    return read


def fields(sample):
    return [name for name in sample if name not in ("__key__", "meta")]


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 3},
        {"dictionary_pagesize_limit": 1, "write_batch_size": 2, "write_page_checksum": True},
        {"data_page_version": "2.0", "write_page_checksum": True},
        {"data_page_version": "2.0", "use_dictionary": False, "store_schema": False},
        {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"},
        {"version": "1.0", "write_page_index": True},
    ],
)
def test_every_layout_of_parquet_gives_the_same(compression, options, tmp_path):
    repeats = [{**row, "audio": ROWS[n % 2]["audio"]} for n, row in enumerate(rows_of(4, 11))]
    rows = [*ROWS[:3], *repeats, {"id": "none", "audio": None, "text": None}, *ROWS[3:]]
    url = write(tmp_path / "a", parquet_bytes(rows, 9, compression=compression, **options))
    expected = samples_for(rows)
    del expected[7]["flac"]
    assert contents(sa.WebDataset(url)) == expected
    shards, order = sa.Shards(url), random.Random(0).sample(range(len(rows)), len(rows))
    assert contents(shards[n] for n in order) == [expected[n] for n in order]


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize("held_bytes", [1 << 10, 16 << 20])
def test_a_page_of_many_pieces_gives_the_same(compression, held_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(_codecs, "_HELD_BYTES", held_bytes)
    rows, draw = noise_rows(9, 150_000), np.random.default_rng(0)
    rows[1]["audio"] = b"fLaC" + bytes(700_000)
    rows[3]["audio"] = b"fLaC" + draw.integers(0, 3, 300_000, np.uint8).tobytes()
    rows[7]["audio"] = rows[0]["audio"]
    level = {"compression_level": 1} if compression in ("gzip", "brotli") else {}
    url = write(tmp_path / "a", parquet_bytes(rows, compression=compression, **level))
    assert contents(sa.WebDataset(url)) == samples_for(rows)
    shards = sa.Shards(url)
    assert contents(shards[n] for n in reversed(range(9))) == samples_for(rows)[::-1]


def test_snappy_that_refers_far_back_is_unpacked_whole():
    """Google's writer never does that, but the format allows it."""
    data = random.Random(0).randbytes(_codecs.PIECE_BYTES)
    literal = b"\xf8" + (len(data) - 1).to_bytes(3, "little") + data
    block = _codecs._varint(len(data) + 64) + literal + b"\xff" + len(data).to_bytes(4, "little")
    expected = pa.decompress(block, len(data) + 64, "snappy", asbytes=True)
    page = _codecs.Unpacked("SNAPPY", lambda at, n: block[at : at + n], len(block), len(expected))
    assert page.read_at(0, len(expected)) == expected == data + data[:64]


@pytest.mark.parametrize("form", ["stream", "file"])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_arrow_in_either_form_and_from_a_pipe(form, compression, tmp_path):
    url = write(tmp_path / "a.tar", FORMS[form](ROWS, 4, compression=compression))
    for source in (url, f"pipe:cat {url}"):
        assert contents(sa.WebDataset(source)) == samples_for(ROWS)


def test_it_gives_the_rows_that_datasets_gives(tmp_path):
    columns = {
        "speech": ([row["audio"] for row in ROWS[:3]], datasets.Audio(decode=False)),
        "picture": ([{"bytes": PNG, "path": "a.png"}] * 3, datasets.Image(decode=False)),
        "label": (["no", "yes", None], datasets.ClassLabel(names=["no", "yes"])),
        "when": ([datetime.datetime(2020, 1, 2, 3)] * 3, datasets.Value("timestamp[us, tz=UTC]")),
        "words": ([[{"w": "a", "t": 0.5}], [], None], None),
        "grid": ([[[1.0, 2.0], [3.0, 4.0]]] * 3, datasets.Array2D((2, 2), "float32")),
        "extra": ([{"a": 1}, {"b": [2]}, None], datasets.Json()),
        "nothing": ([None] * 3, datasets.Value("null")),
    }
    word = {"w": datasets.Value("string"), "t": datasets.Value("float32")}
    features = {name: kind or datasets.List(word) for name, (_, kind) in columns.items()}
    values = {name: column for name, (column, _) in columns.items()}
    clips = pa.array(values.pop("speech"))  # To encode them itself, datasets needs torchcodec.
    others = datasets.Features({name: features[name] for name in values})
    table = datasets.Dataset.from_dict(values, others).data.table.append_column("speech", clips)
    dataset = datasets.Dataset(table.replace_schema_metadata()).cast(datasets.Features(features))
    dataset.to_parquet(tmp_path / "train.parquet")
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)

    expected = [
        {"__key__": f"c{n}", "flac": row.pop("speech")["bytes"], "meta": row}
        for n, row in enumerate(datasets.load_from_disk(tmp_path / "saved"))
    ]
    assert expected[1]["meta"]["label"] == 1
    for pattern in ("*.parquet", "saved/*.arrow"):
        assert contents(sa.WebDataset(str(tmp_path / pattern))) == expected
        assert contents(sa.Shards(str(tmp_path / pattern))) == expected
    batch = next(iter(sa.WebDataset(str(tmp_path / "*.parquet")).audio_batches(3)))
    assert batch["lengths"].tolist() == [160, 176, 192]
    assert batch["meta"] == [row["meta"] for row in expected]


@pytest.mark.parametrize("extension", ["flac", "wav", "mp3", "ogg", "aiff"])
def test_the_content_names_the_member(extension, read):
    file = io.BytesIO()
    soundfile.write(file, np.zeros(1600), 16000, format=extension)
    (sample,) = read([{"sound": {"bytes": file.getvalue(), "path": "a.opus"}}])
    assert sample == {"__key__": "a", extension: file.getvalue(), "meta": {}}


def test_several_audio_columns_and_others_of_bytes(read):
    picture, other = {"bytes": PNG, "path": None}, {"hash": b"\x01\x02", "id": "a"}
    rows = [
        {"clean": FLAC, "Noisy": {"bytes": WAV, "path": None}, "picture": picture, **other},
        {"clean": None, "Noisy": {"bytes": FLAC, "path": None}, "picture": None, **other},
    ]
    assert read(rows) == [
        {
            "__key__": "a",
            "clean.flac": FLAC,
            "Noisy.wav": WAV,
            "meta": {"picture": picture} | other,
        },
        {"__key__": "a", "Noisy.flac": FLAC, "meta": {"picture": None} | other},
    ]
    assert read(rows, columns=["clean", "hash"])[0] == {
        "__key__": "a",
        "flac": FLAC,
        "meta": {"hash": b"\x01\x02"},
    }
    assert read(rows, columns=["id"])[0] == {"__key__": "a", "meta": {"id": "a"}}


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()])
def test_each_type_of_bytes_and_a_column_that_allows_no_null(kind, read):
    schema = pa.schema([pa.field("data", kind, nullable=False), ("path", pa.large_string())])
    table = pa.table({"data": [FLAC, WAV, FLAC], "path": ["x/a.b.flac", "b", "c"]}, schema)
    assert [(s["__key__"], s[fields(s)[0]]) for s in read(table)] == [
        ("a.b", FLAC),
        ("b", WAV),
        ("c", FLAC),
    ]


def test_a_list_of_clips_is_numbered(read):
    turns = [{"bytes": FLAC, "path": "a"}, None, {"bytes": WAV, "path": "b"}]
    samples = read([{"id": 1, "turns": turns}, {"id": 2, "turns": []}, {"id": 3, "turns": turns}])
    assert list(map(fields, samples)) == [["turns.0.flac", "turns.2.wav"], [], fields(samples[0])]
    assert samples[2]["turns.2.wav"] == WAV


@pytest.mark.parametrize("kind", [pa.float16(), pa.float32(), pa.float64()])
def test_floats_with_a_rate_are_audio(kind, read):
    def decoded(sample):
        tensor, rate = sa.load(sample["wav"])
        return tensor.tolist(), rate

    waves, rates = [[0.5, -1.5], [0.25], [0.0, 0.125, 1.0]], [8000, 16000, 44100]
    floats = pa.array(waves).cast(pa.list_(kind))
    expected = [([wave], rate) for wave, rate in zip(waves, rates, strict=True)]
    struct = pa.StructArray.from_arrays([floats, pa.array(rates)], ["array", "sampling_rate"])
    assert list(map(decoded, read(pa.table({"x": struct})))) == expected
    samples = read(pa.table({"audio": floats, "embedding": floats, "sample_rate": rates}))
    assert list(map(decoded, samples)) == expected
    assert samples[0]["meta"] == {"embedding": waves[0], "sample_rate": 8000}
    stereo = [[0.5, 0.25, 0.0], [-0.5, -0.25, 1.0]]
    assert decoded(read([{"array": stereo, "sr": 8000}])[0]) == (stereo, 8000)


def test_floats_without_a_rate_or_beside_a_clip_are_labels(read):
    assert read([{"audio": [0.5]}])[0]["meta"] == {"audio": [0.5]}
    assert fields(read([{"audio": FLAC, "xvector": [0.5], "sampling_rate": 8000}])[0]) == ["flac"]


@pytest.mark.parametrize(
    ("clip", "cause"),
    [
        ({"array": [0.5], "sampling_rate": None}, "None is no sample rate"),
        ({"array": [0.5, None], "sampling_rate": 8000}, "nulls or NaN"),
        ({"bytes": None, "path": "https://u:secret@h/a.wav"}, "'https://h/a.wav', and no bytes"),
    ],
)
def test_a_row_without_usable_audio_says_why_and_costs_no_other(clip, cause, read):
    good = {"bytes": WAV, "path": "a"} if "path" in clip else {"array": [0.5], "sampling_rate": 1}
    errors = Collect()
    rows = [{"id": n, "audio": clip if n == 1 else good} for n in range(3)]
    assert keys_of(read(rows, errors)) == ["0", "2"]
    (error,) = errors
    assert type(error) is sa.ShardError
    assert cause in str(error)
    assert "part-0.data, member '1." in str(error)


@pytest.mark.parametrize("clip", [{"bytes": None, "path": "a.wav"}, {"path": "a.wav"}])
def test_a_file_of_paths_alone_says_so(clip, read):
    with pytest.raises(sa.ShardError, match=r"a\.wav', and no bytes"):
        read([{"audio": clip}])


def test_the_key_is_the_id_or_the_stem_or_the_row(read):
    ids = ["a.b", "x/y", "a.b", "a.b", "", None, None]
    paths = [*["p.wav"] * 4, "C:\\d\\e.f.wav", "zip://z/g.wav::https://h/i.zip", None]
    rows = [
        {"id": id, "audio": {"bytes": (FLAC, WAV)[n % 2], "path": path}, "n": n}
        for n, (id, path) in enumerate(zip(ids, paths, strict=True))
    ]
    *keys, last = keys_of(read(rows))
    assert keys == ["a.b", "x/y", "a.b", "a.b", "e.f", "g"]
    assert (last[:7], last[-2:]) == ("part-0-", "-6")
    assert keys_of(read(rows, columns=["n"]))[:-1] == keys
    assert keys_of(read(rows, key_column="n", columns=["audio"])) == list("0123456")
    assert keys_of(read(rows[:5], key_column="audio")) == [*"pppp", "e.f"]
    with pytest.raises(sa.ShardError, match="its 'id' is empty"):
        read(rows, key_column="id")


def test_files_of_one_name_give_different_keys(tmp_path):
    for name, data in (("train", FLAC), ("test", WAV)):
        (tmp_path / name).mkdir()
        write(tmp_path / name / "0000.parquet", parquet_bytes([{"audio": data}] * 2))
    assert len(set(keys_of(sa.WebDataset(str(tmp_path / "*/0000.parquet"))))) == 4


@pytest.mark.parametrize("options", [{"key_column": "nope"}, {"columns": ["text", "nope"]}])
def test_an_unknown_column_is_named_with_the_known(options, read):
    with pytest.raises(sa.ShardError, match=r"no column 'nope'.*\['id', 'audio', 'text'\]"):
        read(ROWS, **options)


def test_other_columns_are_as_pyarrow_gives_them(read):
    table = pa.table(
        {
            "a.b": [{"c": [1, None]}, None, {"c": None}],
            "a": [{"b": 1}, {"b": 2}, {"b": 3}],
            "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
            "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
            "audio": [FLAC] * 3,
            "day": [datetime.date(2020, 1, 2)] * 3,
            "length": [datetime.timedelta(seconds=2)] * 3,
            "price": [decimal.Decimal("1.50")] * 3,
        }
    )
    assert [sample["meta"] for sample in read(table)] == table.drop(["audio"]).to_pylist()


def test_select_files_and_rename_files_see_a_row_as_files(tmp_path):
    url = write(tmp_path / "a", parquet_bytes(ROWS[:1]))
    (sample,) = contents(sa.WebDataset(url, select_files=lambda name: name != "u000.json"))
    assert list(sample) == ["__key__", "flac"]
    (sample,) = contents(sa.WebDataset(url, rename_files=lambda name: "x" + name))
    assert sample == samples_for(ROWS)[0] | {"__key__": "xu000"}


def test_nothing_in_a_schema_is_unpickled_or_run(read, tmp_path):
    calls = []

    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    class Registered(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            calls.append(serialized)
            return cls(storage, "test.registered")

    def column(name):
        marks = {"ARROW:extension:name": name, "ARROW:extension:metadata": pickle.dumps(Touches())}
        return pa.field(name, pa.int64(), metadata=marks)

    names = ["test.registered", "arrow.py_extension_type"]
    notes = dict.fromkeys(("pandas", "huggingface"), pickle.dumps(Touches()))
    table = pa.table([[1], [2]], schema=pa.schema(map(column, names), notes))
    pa.register_extension_type(Registered(pa.int64(), "test.registered"))
    try:
        assert read(table)[0]["meta"] == dict(zip(names, [1, 2], strict=True))
    finally:
        pa.unregister_extension_type("test.registered")
    assert not calls
    assert not (tmp_path / "touched").exists()


def test_without_pyarrow_the_error_says_what_to_install(tmp_path):
    code = "import sys, shardaudio.cli as c; sys.modules['pyarrow'] = None; c.main(sys.argv[1:])"
    words = [sys.executable, "-c", code, "ls", write(tmp_path / "a", parquet_bytes(ROWS))]
    assert (
        "pip install 'shardaudio[parquet]'"
        in subprocess.run(words, capture_output=True, text=True).stderr
    )
