"""The shared cases: small ordinary and damaged files, each with its right result."""

import json

import pytest
import torch
from support.outside import SHARED, shared
from support.shards import Collect, keys_of, tar_bytes, write

import shardaudio as sa

REFUSED_LABELS = {
    "other-folder": "other folders.*match='name'",
    "two-claims": "also fits the key 'train/x'",
    "two-cases": "also fits the key 'aB3x'",
    "second-file": "an earlier join.*columns=",
    "tab-in-text": "line 2 has 7 cells",
    "line-break-in-text": "line 3 .*line break",
}


def cases(folder):
    listing = SHARED / "cases" / folder / "expected.jsonl"
    rows = map(json.loads, listing.read_text().splitlines()) if listing.exists() else [{"file": ""}]
    return [pytest.param(row, id=row.get("file") or row.get("folder")) for row in rows]


def check_error(action, name, word):
    with pytest.raises(sa.ShardAudioError) as caught:
        action()
    _, found, rest = str(caught.value).partition(name)
    assert found
    assert word.lower() in rest.lower()


@pytest.mark.parametrize("case", cases("audio"))
def test_audio_case(case, backend):
    folder = shared("cases/audio")
    path = folder / case["file"]
    if "error" in case:
        check_error(lambda: sa.load(path), case["file"], case["error"])
        return
    audio, rate = sa.load(path)
    clean = sa.load(folder / "clean.wav")[0]
    assert (sa.info(path).num_frames, rate) == (audio.shape[1], 16000)
    if "same_as" in case:
        assert torch.equal(audio, clean)
    elif "close_to" in case:
        assert 0 <= audio.shape[1] - clean.shape[1] < 1024
        assert torch.cosine_similarity(audio[:, : clean.shape[1]], clean) > 0.9
    elif "frames" in case:
        assert audio.shape[1] == case["frames"]
    else:
        assert audio.shape[1] >= case["min_seconds"] * rate


@pytest.mark.parametrize("case", cases("recordings"))
def test_recording_case(case, tmp_path):
    folder, name = shared("cases/recordings"), case["file"]
    member = f"a.{name.rpartition('.')[2]}"
    shard = write(tmp_path / "x.tar", tar_bytes([(member, (folder / name).read_bytes())]))
    expected, rate = sa.load(folder / case.get("like", "source.wav"))
    errors = Collect()
    batches = list(sa.WebDataset(shard).audio_batches(1, sample_rate=rate, handler=errors))
    if "error" in case or (errors and "or_error" in case):
        assert not batches
        assert [member in str(error) for error in errors] == [True]
        return
    audio = batches[0]["audio"][0]
    if "min_seconds" in case:
        assert audio.shape[1] >= case["min_seconds"] * rate
        return
    assert abs(audio.shape[1] - expected.shape[1]) <= case.get("slack", 20)
    frames = min(audio.shape[1], expected.shape[1]) - 2
    likeness = [
        torch.cosine_similarity(audio[:, start : start + frames], expected[:, 1 : 1 + frames])
        for start in range(3)
    ]
    assert likeness[1].min() > 0.9
    assert likeness[1].sum() == max(each.sum() for each in likeness)


@pytest.mark.parametrize("case", cases("shards"))
def test_shard_case(case):
    path = shared("cases/shards") / case["file"]
    dataset = sa.WebDataset(path, **case.get("options", {})).decode("audio")
    word = case.get("error", case.get("or_error"))
    if word is not None:
        check_error(lambda: list(dataset), case["file"], word)
        return
    samples = list(dataset)
    assert keys_of(samples) == case["keys"]
    for index, sample in enumerate(samples):
        assert sample["flac"][0].shape == (1, 2000 + 100 * index)
        assert sample["json"] == {"n": index, "text": "café 語"}


@pytest.mark.parametrize("case", cases("archives"))
@pytest.mark.parametrize("reader", [sa.WebDataset, sa.Shards])
def test_archive_case(case, reader):
    assert keys_of(reader(shared("cases/archives") / case["file"])) == case["keys"]


@pytest.mark.parametrize("case", cases("labels"))
def test_label_case(case):
    folder = shared("cases/labels") / case["folder"]

    def joined():
        dataset = sa.WebDataset(folder / "shard.tar")
        for name in case["join"]:
            dataset = dataset.join(folder / name)
        return list(dataset.decode("audio"))

    if case.get("error") or case["folder"] in REFUSED_LABELS:
        assert case.get("error") or case["or_error"]
        with pytest.raises(sa.ShardAudioError, match=REFUSED_LABELS[case["folder"]]):
            joined()
    elif "texts" in case:
        assert [sample["meta"][case["column"]] for sample in joined()] == case["texts"]
    else:
        (whole,) = sa.WebDataset(folder / "shard.tar").decode("audio")
        for sample, part in zip(joined(), case["audio"], strict=True):
            expected = whole["wav"][0][[part["channel"]], part["first_frame"] :]
            assert torch.equal(sample["wav"][0], expected[:, : part["frames"]])
