"""Label files as people save them give the rows of a clean one, or an error with the cause."""

import bz2
import contextlib
import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shards import COMPRESSORS, tar_bytes, zip_bytes

from shardaudio.errors import LabelError, ShardNotFoundError
from shardaudio.labels import _text
from shardaudio.labels._options import Reading
from shardaudio.labels._read import read_rows

ROWS = [
    {"id": "007", "text": "NA", "duration": 1.5, "snr": "12.5"},
    {"id": "1e3", "text": 'café, "語"; null', "duration": 0.25, "snr": "-3"},
    {"id": "c", "text": "", "duration": 2.0, "snr": "0.125"},
]


def table(separator=",", rows=ROWS, **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter=separator, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


CSV, TSV, SEMICOLONS = table(), table("\t"), table(";")
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
BY_ID = {row["id"]: {k: v for k, v in row.items() if k != "id"} for row in ROWS}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")

    def read(name, content, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [row.values for row in read_rows(str(folder / name), None, Reading.of(**options))]

    return read


SAME = {
    "clean.csv": CSV,
    "clean.tsv": TSV,
    "unquoted.tsv": "id\ttext\tduration\tsnr\n"
    + "".join("\t".join(map(str, row.values())) + "\n" for row in ROWS),
    "bars.csv": table("|"),
    "tabs.csv": TSV,
    "table.txt": CSV,
    "no-extension": TSV,
    "semicolons.csv": SEMICOLONS,
    "decimal-commas.csv": SEMICOLONS.replace(".", ","),
    "decimal-commas.tsv": TSV.replace(".", ","),
    "quoted-decimal-commas.csv": table(quoting=csv.QUOTE_ALL).replace(".", ","),
    "all-quoted.tsv": table("\t", quoting=csv.QUOTE_ALL),
    "title.csv": "Clips, second export\n\n" + CSV,
    "padded-title.csv": "Labels;;;\n;;;\n" + SEMICOLONS,
    "details.csv": "File,export.csv\nDuration,3 h\n\n" + CSV,
    "title.txt": "My labels\n" + TSV,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "empty-rows.csv": "\n" + CSV.replace("\n", "\n\n,,,\n  \n"),
    "capitals.CSV": CSV.replace("id,text,duration", "ID, Text ,DURATION"),
    "spare-separator.csv": CSV.replace("\n", ",\n"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "bom.csv": CSV.encode("utf-8-sig"),
    "excel.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be.csv": CSV.encode("utf-16-be"),
    "utf-32.csv": CSV.encode("utf-32"),
    "joined.csv": table(rows=ROWS[:1]).encode("utf-8-sig")
    + table(rows=ROWS[1:]).encode("utf-8-sig"),
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "lines-16.json": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "indented.json": "".join(json.dumps(row, indent=1) for row in ROWS),
    "by-id.json": json.dumps(BY_ID),
    "wrapped.json": json.dumps({"name": "corpus", "data": ROWS, "version": 2}),
    "unnamed-gzip.csv": gzip.compress(CSV.encode()),
    "streams.csv.gz": gzip.compress(CSV[:30].encode()) + gzip.compress(CSV[30:].encode()),
    **{f"a.jsonl.{name}": compress(JSONL.encode()) for name, compress in COMPRESSORS.items()},
    "corpus.zip": zip_bytes([("d/a.wav", b"RIFF"), ("d/metadata.csv", CSV.encode())]),
    "corpus.tar.bz2": bz2.compress(tar_bytes([("metadata.jsonl", JSONL.encode())])),
}


@pytest.mark.parametrize("name", SAME)
@pytest.mark.parametrize("piece_bytes", [7, 1 << 18])
def test_every_way_to_save_it_gives_the_same_rows(read, name, piece_bytes, monkeypatch):
    monkeypatch.setattr(_text, "_PIECE_BYTES", piece_bytes)
    assert read(name, SAME[name]) == ROWS


def test_a_column_answers_to_the_case_it_was_written_in(read):
    (row,) = read("a.csv", "ID,Speaker\na,b\n")
    assert (row["Speaker"], row.get("ID"), "Speaker" in row) == ("b", "a", True)
    (row,) = read("a.csv", "id,speaker id\na,b\n")
    assert (row["speaker_id"], row.get("speaker")) == ("b", None)


@pytest.mark.parametrize("cell", ["1.234,5", "1 234,5", "1\u202f234,5", "1,234.5", "1'234.5"])
def test_marks_between_thousands_are_dropped_where_they_leave_no_doubt(read, cell):
    rows = read("a.csv", f"id;offset;snr\na;0,5;0,5\nb;{cell};1.234,5\nc;2;n/a\n")
    assert [row["offset"] for row in rows] == [0.5, 1234.5, 2]
    assert [row["snr"] for row in rows] == ["0.5", "1234.5", "n/a"]


@pytest.mark.parametrize(("other", "cell"), [("2", "1.234"), ("0.5", "1.234"), ("0,5", "1,234")])
def test_three_decimals_are_no_thousands(read, other, cell):
    assert read("a.csv", f"id;offset\na;{cell}\nb;{other}\n")[0]["offset"] == 1.234


@pytest.mark.parametrize("header", ["path\ttext", "client_id\tpath\tsentence"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello', "plain", 'world"'],
        ['"Quoted whole."', '"So," he said', 'a 5" disk'],
        ["plain"] * 1500 + ['"late', "plain"],
    ],
)
def test_a_stray_quote_in_a_tsv_is_text(read, header, texts):
    first = "x\t" if "client" in header else ""
    lines = [header, *(f"{first}{n}.mp3\t{text}" for n, text in enumerate(texts))]
    assert [[*row.values()][-1] for row in read("a.tsv", "\n".join(lines))] == texts


@pytest.mark.parametrize("ends", [("\t\t", "\t1\t", "\t2\t"), ("", "", "\t2")])
def test_two_stray_quotes_take_in_no_rows_where_tabs_are_spare_or_trimmed(read, ends):
    content = 'id\ttext\tn\na\t"one{}\nb\ttwo{}\nc\tthree"{}\n'.format(*ends)
    assert [row["text"] for row in read("a.tsv", content)] == ['"one', "two", 'three"']


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("text", ['say "a"', "two\nlines, or; more", "a\tb|c"])
def test_quotes_that_a_writer_needed_are_removed_however_late(read, separator, text):
    rows = [{"id": f"u{n}", "text": text if n == 1400 else "plain"} for n in range(1500)]
    assert read("a.csv", table(separator, rows)) == rows


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("text", "007 NA\nb  one, name; two\tthree \nc\n", ["NA", "one, name; two\tthree", ""]),
        ("text", 'u1 "yes, text, no\nu2 a, b, c"\n', ['"yes, text, no', 'a, b, c"']),
        ("text", "a go\nb yes, stop, start\n", ["go", "yes, stop, start"]),
        ("text", "a\tstop\nb\tname\n", ["stop", "name"]),
        ("text", "u1 a\u2028b\x0cc\n", ["a\u2028b\x0cc"]),
        ("transcripts.txt", "1_2_3\tone two\n1_2_4\tname\n", ["one two", "name"]),
        ("a.txt", "my clip 1\tone\nmy clip 2\ttwo\n", ["one", "two"]),
        ("metadata.csv", 'LJ001-0001|"A, b|a b\nLJ001-0002|c d|c d"\n', ['"A, b', "c d"]),
        ("filelist.txt", "w/1.wav|4|one two\nw/2.wav|5|three\n", ["one two", "three"]),
        ("a.txt", "u1\t7\tone two\nu2\t8\tthree\n", ["one two", "three"]),
        ("a.csv", "a.wav,text\nb.wav,other\n", ["text", "other"]),
        ("a.tsv", "u1\tname\nu2\tfile\nu3\tx\n", ["name", "file", "x"]),
        ("a.csv", "c0|Go.|go\nc1|Stop.|stop\nc2|Name|file\n", ["Go.", "Stop.", "Name"]),
        ("a.csv", "c0|Name|text\nc1|Go|go\n", ["Name", "Go"]),
        ("a.csv", "u1|x y\nkey|Key\nu3|z\n", ["x y", "Key", "z"]),
        ("a.csv", "u1|go\nu2|from the, start, end\n", ["go", "from the, start, end"]),
        ("a.csv", "a.wav,one; two\nb.wav,three; four\n", ["one; two", "three; four"]),
        ("a.csv", "Labels;\nu0;\nu1;one\n", ["", "one"]),
        ("a.csv", '"u1"|"one"\n"u2"|"two"\n', ["one", "two"]),
        ("a.txt", "my clip.wav|one\nmy other.wav|two\n", ["one", "two"]),
        ("a.tsv", "1\ta.wav\tx y\tx | y\n2\tb.wav\tb c\tb | e n d | n a m e | c\n", ["x y", "b c"]),
        ("a.json", '{"a.wav": "one", "b.wav": "two"}', ["one", "two"]),
    ],
)
def test_files_without_a_header_give_an_id_and_a_text(read, name, content, expected):
    rows = read(name, content)
    assert [row["text"] for row in rows] == expected
    assert all(row["id"] in content for row in rows)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "name,file name\n", {"columns": ["id", "text"]}),
        ("a.csv", "id,text\nname,file name\n", {"columns": ["id", "text"]}),
        ("a", "name file name\n", {"columns": ["id", "text"]}),
        ("a", "name:file name\n", {"columns": ["id", "text"], "delimiter": ":"}),
        ("a", "id:text\nname:file name\n", {"delimiter": ":"}),
        ("a.csv", "id  text\nname file name\n", {"delimiter": " "}),
        ("a.jsonl", '{"id": "name", "Words": "file name"}', {"columns": {"words": "text"}}),
    ],
)
def test_delimiter_and_columns_settle_a_layout(read, name, content, options):
    assert read(name, content, **options) == [{"id": "name", "text": "file name"}]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("u1 a\nintro b\nu2 c\n", {"delimiter": " "}),
        ("x7Qa a\nAbCd b\n9zzK c\n", {}),
        ("u1.wav a\nintro.wav b\nu2.wav c\n", {}),
        ("speaker,id,text\ns1,x,a\nnot known,y,b\ns2,z,c\n", {}),
    ],
)
def test_a_first_cell_without_a_digit_may_be_a_row(read, content, options):
    name = "a.csv" if "," in content else "text"
    assert [row["text"] for row in read(name, content, **options)] == ["a", "b", "c"]


def test_the_last_of_the_columns_between_spaces_takes_the_rest(read):
    rows = read(
        "a.stm", "rec  A 0.5 1 one, two\n", columns=["file", "channel", "start", "end", "text"]
    )
    assert rows == [{"file": "rec", "channel": "A", "start": 0.5, "end": 1, "text": "one, two"}]


SIGNED = "https://user:SECRET@example.com/my clip.wav?Expires=1&Signature=SECRET"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"path,text\n{SIGNED},one,two\n"),
        ("a.csv", f"path,text\n{'x' * 58} {SIGNED},one,two\n"),
        ("a.csv", f"path,{SIGNED}&,{SIGNED}&\na.wav,b,c\n"),
        ("a.csv", b"path\nhttps://user:\xe9SECRET@example.com/a.wav"),
        ("a.csv", "path,text\nhttps://example.com/a.wav?t=SECRET,one,two\n"),
        ("a.json", f'["{SIGNED}"]'),
        ("a.json", f'{{"path": "{SIGNED}'),
        ("a.json", '{"path": "https://user:a"SECRET@example.com/a.wav"}'),
    ],
)
def test_an_error_shows_no_password_and_no_signature(read, name, content):
    with pytest.raises(LabelError) as caught:
        read(name, content)
    assert "sec" not in str(caught.value).lower()


def test_a_line_above_a_column_of_audio_files_is_a_header(read):
    (row,) = read("a.csv", "Unnamed: 0,where,text\n0,a.wav,one\n")
    assert row == {"unnamed: 0": "0", "where": "a.wav", "text": "one"}


def test_a_large_object_of_rows_is_read_in_pieces(read):
    rows = {f"{n:0100}": n * 1.5 for n in range(12_000)}
    assert {row["id"]: row["text"] for row in read("a.json", json.dumps(rows))} == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,text\na,café\n".encode("cp1252"), "line 2 is not in the UTF-8 or UTF-16"),
        ("a.csv", "id,text\n\na,one, two\n", "line 3 has 3 cells where the table has 2"),
        ("a.csv", "id,duration,text\na,1,5,one\n", "decimal comma"),
        ("a.csv", "id,text,speaker\na,b,c\nd,e", "line 3 .* truncated"),
        ("a.csv", 'id,text\na,"one\nb,two\n', "line 2 has a quote"),
        ("a.csv", 'path,text\na.wav,"one\nb.wav,two"\n', "line 2 has a quote"),
        ("a.csv", 'id,offset\na,"1,234"\n', "line 2 .*'1,234'.* decimals or thousands"),
        ("a.csv", "id;offset\na;0,5\nb;1.234\n", "line 3 .*'1.234'.* decimals or thousands"),
        ("a.tsv", "id\ttext\tn\tx\na\tone\ttwo\t1\t\n", "line 2 has 5 cells"),
        ("a.tsv", "id\ttext\tn\t\na\tone\t1\t\nb\tone\ttwo\t1\t\n", "line 3 has 5 cells"),
        ("a.tsv", "u1\tone\ttwo\t1\nu2\tx\t2\nu3\ty\t3\n", "line 1 has 4 cells"),
        ("a.txt", "u1\tx\t1\nu2\tone\ttwo\t2\nu3\ty\t3\n", "line 2 has 4 cells"),
        ("a.tsv", "id\ttext\tn\nu1\tone\ntwo\t1\nu2\tx\t2\n", "line 3 .*line break"),
        ("a.tsv", "id\ttext\tn\na\tone\ntwo more\t1\n", "line 3 .*line break"),
        ("a.tsv", "x\tpath\ttext\tn\nk\ta.wav\tone\ntwo\t1\n", "line 3 .*line break"),
        ("a.tsv", "id\ttext\tn\nu1\tone\n1984\t1\nu2\tx\t2\n", "line 3 .*line break"),
        ("a.tsv", "id\ttext\nu1\tone\ntwo\n", "line 3 .*line break"),
        ("transcripts.txt", "u1\tone\nand two\nu2\tx\n", "line 2 .*line break"),
        ("a.txt", "a.wav|one\nand two\nb.wav|x\n", "line 2 .*line break"),
        ("text", "u1 one\nand two\nthree\nu2 x\n", "line 2 .*'u1' and 'u2'.*line break"),
        ("a.csv", "path,text\n1.wav,one\nand two, three\n2.wav,x\n", "line 3 .*line break"),
        ("segments", "a rec 0 1 left 2\n", "line 1 is no segment"),
        ("a.csv", "id,Text,text\na,b,c\n", "two columns 'text'"),
        ("a.jsonl", JSONL[:-9], "line 3 .* not valid JSON"),
        ("a.json", JSONL.replace('"1e3"', "'1e3'"), "line 2 .* not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "truncated"),
        ("a.json", json.dumps(BY_ID)[:-1], "truncated"),
        ("a.json", '["a.wav"]', "JSON object"),
        ("a.json", '{"text": {"0": "x"}, "path": {"0": "a.wav"}}', "whole column 'path'"),
        ("a.jsonl", '{"id": ' + "[" * 500 + "]" * 500 + "}", "nested"),
        ("a.jsonl", '{"id": ' + "[" * 100_000, "recursion"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-5], "truncated"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-8] + bytes(8), "CRC"),
        ("a.csv", "<!DOCTYPE html><html>", "HTML"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.parquet", b"PAR1\x15\x04", "Parquet"),
        ("a.xlsx", zip_bytes([("xl/workbook.xml", b"")]), "workbook"),
        ("a.tar", tar_bytes([("a.txt", b"a b")]), "archive with no"),
        ("a.tar", tar_bytes([("1-2.trans.txt", b"a \xe9 b")]), "'1-2.trans.txt': line 1"),
        ("segments", "a rec 0\n", "line 1 is no segment"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_names_the_file_and_the_cause(read, name, content, cause):
    with pytest.raises(LabelError, match=f"{name}.*{cause}"):
        read(name, content)


@pytest.mark.parametrize("name", ["text", "a.json"])
def test_an_endless_row_is_refused(read, name):
    with pytest.raises(LabelError, match="line 1 starts a row of more than"):
        read(name, gzip.compress(b'["' * (name != "text") + b"a" * (40 << 20), 1))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ShardNotFoundError, match=r"gone\.csv"):
        list(read_rows(str(tmp_path / "gone.csv")))


WORDS = ["id", "text", "a.wav", "1,5", "offset", "sep=", "\0", "é", *'\n\n\r\t,;| "{}[]:1']
OPTIONS = [{}, {}, {"delimiter": " "}, {"delimiter": "|"}, {"columns": ["id", "text", "end"]}]


@given(st.lists(st.sampled_from(WORDS), max_size=30).map("".join), st.sampled_from(OPTIONS))
def test_any_text_gives_rows_or_our_error(read, text, options):
    for name in ("a.csv", "a.tsv", "a.json", "text"):
        with contextlib.suppress(LabelError):
            assert all(isinstance(row, dict) for row in read(name, text, **options))
