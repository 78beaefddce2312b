"""A fix names an option as its reader types it."""

import pytest
from support.command import clip, make_files, report
from support.shards import tar_bytes, write

import shardaudio as sa


@pytest.mark.parametrize(
    ("labels", "in_command", "in_python"),
    [
        (b"colour,size\nred,big\n", "pass one as --on.", "pass one as on=."),
        (b"id,text\nx/a,one\nx/a,two\n", "pass --many,", "pass many=True"),
        (b"path,text\ny/a.wav,one\n", "pass --match name", "pass match='name'"),
        (b"id,text\nx/a,one,two\n", "--delimiter and --columns", "delimiter= and columns="),
    ],
)
def test_one_fault_gets_the_fix_that_suits_each(labels, in_command, in_python, tmp_path):
    shard = write(tmp_path / "s.tar", tar_bytes([("x/a.wav", clip())]))
    labels = write(tmp_path / "labels.csv", labels)
    assert (
        in_command
        in report("verify", shard, "--labels", labels, status=1)["problems"][0]["message"]
    )
    with pytest.raises(sa.ShardAudioError) as caught:
        list(sa.WebDataset(shard).join(labels))
    assert in_python in str(caught.value)


def test_a_worker_leaves_out_a_fix_that_only_python_has(tmp_path):
    make_files(tmp_path, {f"{n}.tar": tar_bytes([(f"{n}.txt", b"caf\xe9")]) for n in range(2)})
    problems = report("verify", tmp_path / "*.tar", "--workers", 2, status=1)["problems"]
    assert [problem["message"].endswith("with iconv.") for problem in problems] == [True, True]


def test_a_name_from_the_data_is_not_reworded(tmp_path):
    manifest = write(tmp_path / "m.csv", b"path,text\nstorage_options/a.wav,one\n")
    problems = report("pack", manifest, tmp_path / "a.tar", status=1)["problems"]
    assert "'storage_options/a.wav'" in problems[0]["message"]


def test_the_advice_on_a_channel_can_be_followed(tmp_path):
    write(tmp_path / "a.wav", clip(channels=2))
    manifest = write(tmp_path / "m.csv", b"path,channel\na.wav,5\n")
    problems = report("pack", manifest, tmp_path / "a.tar", status=1)["problems"]
    assert "pass --segments channel= to keep it" in problems[0]["message"]
    assert report("pack", manifest, tmp_path / "a.tar", "--segments", "channel=")["samples"] == 1
