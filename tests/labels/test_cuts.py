"""Which rows cut their clip, in time and in channels, and that none does so twice."""

import json

import numpy as np
import pytest
from support.shards import keys_of, tar_bytes, write
from support.sounds import encode, reference, signal

import shardaudio as sa

RATE = 16000
SOUND = signal(2 * RATE, 2)
PART = SOUND[:, 8000:12000]


@pytest.fixture
def join(tmp_path):
    """Each file is a list of rows, or such a list and the options for its join."""

    def join(*files, sound=SOUND, key="talk", before=lambda dataset: dataset):
        tar = write(tmp_path / "a.tar", tar_bytes([(f"{key}.wav", encode(sound, "wav"))]))
        dataset = before(sa.WebDataset(tar))
        for number, file in enumerate(files):
            rows, options = file if isinstance(file, tuple) else (file, {})
            rows = [
                row if {"id", "path"} & set(row) else {"path": "talk.wav", **row} for row in rows
            ]
            path = write(tmp_path / f"{number}.json", json.dumps(rows).encode())
            dataset = dataset.join(path, **options)
        return dataset

    return join


def assert_heard(dataset, *expected):
    for sample, audio in zip(dataset.decode("audio"), expected, strict=True):
        np.testing.assert_array_equal(sample["wav"][0], audio)


@pytest.mark.parametrize(
    "row",
    [
        {"start": 0.5, "end": 0.75},
        {"id": "talk", "start": 0.5, "end": 0.75},
        {"Start Time": "0.5", "End Time": "0.75"},
        {"begin_time": 0.5, "end_time": 0.75, "duration": 0.25},
        {"start": 0.5, "duration": 0.25},
        {"start_ms": 500, "end_ms": 750},
        {"seg_start": "00:00:00,500", "seg_end": "0:00:00.75"},
        {"begin": 0.5, "finish": 0.75},
        {"start_offset": 0.5, "end_offset": 0.75},
        {"start_sample": 8000, "num_samples": 4000},
        {"from": 0.5, "to": 0.75},
        {"start_sample": 8000, "end_sample": 12000},
        {"start": 8000, "stop": 12000, "duration": 0.25},
        {"offset": 0.5, "dur": "0.25"},
        {"offset": 0.5, "length": 0.25},
        {"offset": 0.5, "seconds": 0.25},
        {"offset": 0.5, "ms": 250},
        {"offset": 0.5, "stop": 0.75},
        {"offset": 0.5, "end": 0.75, "length": 31},
        {"offset": 0.5, "end": 0.75, "duration": 0.25},
        {"offset": 0.5, "duration": 0.25, "start": 60, "end": 62},
        {"start": "0:00.5", "end": "00:00.75"},
        {"id": "u1", "wav": {"file": "talk.wav", "start": 8000, "stop": 12000}},
    ],
    ids=str,
)
def test_a_span_inside_its_clip_is_cut(join, row):
    assert_heard(join([row]), PART)
    assert_heard(join(([row], {"segments": False})), SOUND)


@pytest.mark.parametrize("row", [{"offset": None, "duration": 0.25}, {"start": "", "end": 0.25}])
def test_an_empty_offset_is_the_start(join, row):
    assert_heard(join([row]), SOUND[:, :4000])


@pytest.mark.parametrize(
    ("row", "segments"),
    [
        ({"t0": 0.5, "t1": 0.75}, ("t0", "t1")),
        ({"pos": 0.5, "Len": 0.25}, ["pos", "len"]),
        ({"pos": 500, "n": 250}, {"start": "pos", "duration": "n", "unit": "ms"}),
        ({"start": 8000, "stop": 12000}, {"start": "start", "end": "stop", "unit": "samples"}),
        ({"onset": 0.5, "offset": 0.75}, ("onset", "offset")),
        ({"start": 0.5, "end": 0.75, "duration": 2}, ("start", "end")),
        ({"start": 0.5, "end": 0.75, "channel": 9}, {"channel": None}),
    ],
)
def test_segments_names_the_columns(join, row, segments):
    assert_heard(join(([row], {"segments": segments})), PART)


@pytest.mark.parametrize(
    "row",
    [
        {"start": 71.5, "end": 73.5},
        {"offset": 71.5, "duration": 2},
        {"offset": 0.02, "duration": 2},
        {"start": 0, "end": 1.995},
        {"offset": 0, "duration": 0},
        {"start_time": 1},
        {"duration": 1, "length": 1},
        {"offset": None, "duration": None},
        {"from": "Alice", "to": "Bob"},
        {"onset": 30, "offset": 31},
        {"id": "talk", "path": "source.wav", "start": 60, "end": 61},
        {"id": "talk", "wav": {"file": "source.wav", "start": 80000, "stop": 112000}},
        {"chunk_start": 60, "chunk_end": 62},
        {"word_start": [0.1, 0.5], "word_end": [0.4, 0.9]},
        {"start_date": "2020-01-01", "end_date": "2020-01-02"},
        {"channel": "BBC 4"},
        {"channel": [0, 1]},
    ],
    ids=str,
)
def test_other_rows_leave_the_clip_whole(join, row):
    (sample,) = join([row])
    assert sample["wav"] == encode(SOUND, "wav")


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"start": 8000, "stop": 12000}], "passes the end.*segments=False"),
        ([{"start": 0.5, "end": 0.75, "duration": 2}], "disagree.*segments="),
        ([{"onset": 0.5, "offset": 0.75}], "may be a segment.*segments="),
        ([{"offset": 0.5, "end": 0.75, "duration": 2}], "disagree.*segments="),
        ([{"speech_start": 0.5, "speech_end": 0.75}], "may be a segment.*segments="),
        ([{"startTimestamp": 0.5, "stopTimestamp": 0.75}], "may be a segment.*segments="),
        ([{"vad_begin_ms": 500, "vad_end_ms": 750}], "may be a segment.*segments="),
        ([{"stime": 0.5, "etime": 0.75}], "may be a segment.*segments="),
        ([{"offset": 0.5, "frames": 4000}], "only one is in samples.*segments="),
        ([{"channel_selector": "agent"}], "'agent', which is no channel.*segments="),
        (([{"side": "agent"}], {"segments": {"channel": "side"}}), "'agent', which is no channel"),
        ([{"tmin": 0.5, "tmax": 0.75}], "may be a segment.*segments="),
        ([{"frame_offset": 8000, "num_frames": 4000}], "may be a segment.*segments="),
        ([{"offset": 0.5, "num_samples": 4000}], "only one is in samples.*segments="),
        ([{"start_frame": 10, "end_frame": 20}], "may be a segment.*segments="),
        ([{"id": "talk", "path": "source.wav", "start": 0.5, "end": 1}], "may be a segment"),
        ([{"start": "1 May", "end": "2 May"}], "no time.*segments=False"),
        ([{"offset": 0, "duration": 2}, {"offset": 2, "duration": 2}], "passes the end"),
        ([{"offset": 0, "duration": 0}, {"offset": 1, "duration": 1}], "empty"),
        ([{"start": 5, "end": 7, "n": n} for n in range(2)], "many=True"),
        ([{"channel": 2, "offset": 1}], "channel 2.* has 2"),
        (([{"a": 1}], {"segments": ("start", "end")}), "no column 'end'"),
    ],
)
def test_a_doubtful_span_is_refused(join, rows, words):
    with pytest.raises(sa.SampleError, match=words):
        list(join(rows))


@pytest.mark.parametrize("is_decoded", [False, True])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"channel": 1}, PART[1:]),
        ({"channel": "0"}, PART[:1]),
        ({"channel": "B"}, PART[1:]),
        ({"channel": [1, 0]}, PART[::-1]),
        ({"channel_selector": [1]}, PART[1:]),
        ({"channel_selector": "average"}, PART.mean(0, keepdims=True)),
    ],
)
def test_a_row_gets_its_channels(join, cells, expected, is_decoded):
    before = (lambda dataset: dataset.decode("audio")) if is_decoded else lambda dataset: dataset
    dataset = join([{"offset": 0.5, "duration": 0.25, **cells}], before=before)
    assert_heard(dataset, expected)
    np.testing.assert_array_equal(next(iter(dataset.audio_batches(1)))["audio"][0], expected)
    if not is_decoded:
        np.testing.assert_allclose(reference(next(iter(dataset))["wav"]), expected, atol=2**-15)


def test_each_side_of_a_call_is_a_sample(join, tmp_path):
    rows = [{"channel": n, "text": text} for n, text in enumerate(["Hello?", "Hi."])]
    assert keys_of(join(rows)) == ["talk-sub0", "talk-sub1"]
    assert_heard(join(rows, [{**row, "speaker": "x"} for row in rows]), SOUND[:1], SOUND[1:])
    segments = write(tmp_path / "segments", b"left talk 0.5 0.75 0\nright talk 0.5 0.75 1\n")
    assert_heard(join().join(segments), PART[:1], PART[1:])
    with pytest.raises(sa.SampleError, match=r"channel 1.* has 1"):
        list(join(rows, sound=SOUND[:1]))
    assert_heard(join(rows[1:], sound=SOUND[1:]), SOUND[1:])  # It is that side already.


def test_two_files_that_state_one_segment_cut_once(join):
    first = [{"offset": 0.5, "duration": 1, "n": 0}, {"offset": 0.25, "duration": 0.5, "n": 1}]
    second = [{"start": 0.25, "end": 0.75, "m": 1}, {"start": 0.5, "end": 1.5, "m": 0}]
    dataset = join(first, second, first)
    assert [(s["__key__"], s["meta"]["m"]) for s in dataset] == [("talk-sub0", 0), ("talk-sub1", 1)]
    assert_heard(dataset, SOUND[:, 8000:24000], SOUND[:, 4000:12000])
    assert_heard(join([{"offset": 0.5}], [{"offset": 0.5}]), SOUND[:, 8000:])
    assert_heard(join([{"offset": 0.5}], [{"offset": 0.5, "channel": 1}]), SOUND[1:, 8000:])
    with pytest.raises(sa.SampleError, match="already a segment"):
        list(join(first[:1], second[:1]))


def test_a_second_join_knows_what_the_first_did_with_segments(join):
    named = [{"t0": 0.5, "t1": 1.5}], {"segments": ("t0", "t1")}
    assert_heard(join(named, [{"x": 1}], [{"offset": 0.5, "duration": 1}]), SOUND[:, 8000:24000])
    labels = [{"start": 0.1, "end": 0.2}], {"segments": False}
    assert_heard(join(labels, [{"offset": 0.5, "duration": 0.25}]), PART)


def test_a_counter_does_not_lead_a_segment_to_another_clips_row(join):
    first = [{"id": 2, "path": "1.wav", "offset": 0.5}]
    (sample,) = join(first, [{"path": f"{n}.wav", "n": n} for n in (1, 2)], key="1")
    assert sample["meta"]["n"] == 1


def test_a_recordings_id_gives_way_to_its_segments(join, tmp_path):
    dataset = join()
    for name, text in {
        "reco2room": "talk hall",
        "segments": "u1 talk 0 1",
        "text": "u1 one",
    }.items():
        dataset = dataset.join(write(tmp_path / name, text.encode()))
    assert [(s["meta"]["room"], s["meta"]["text"]) for s in dataset] == [("hall", "one")]


def test_many_lists_the_rows_of_each_segment_and_the_events_of_a_clip(join):
    rows = [{"start": start, "end": start + 0.25, "n": n} for n, start in enumerate([0.5, 0, 0.5])]
    dataset = join((rows, {"many": True}))
    assert [[row["n"] for row in sample["meta"]] for sample in dataset] == [[0, 2], [1]]
    assert_heard(dataset, PART, SOUND[:, :4000])
    assert_heard(join((rows, {"many": True, "segments": False})), SOUND)
    assert_heard(join(([{"onset": n, "offset": n + 1} for n in range(2)], {"many": True})), SOUND)
