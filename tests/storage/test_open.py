import io
import os
import traceback

import fsspec
import pytest
import webdataset
from support.server import serve
from support.shards import keys_of, tar_bytes, write, zip_bytes

import shardaudio as sa

MEMBERS = [("a.txt", b"1" * 200_000), ("b.txt", b"2")]
TAR, ZIP = tar_bytes(MEMBERS), zip_bytes(MEMBERS)


def report(dataset, error=sa.StorageError):
    with pytest.raises(error) as caught:
        list(dataset)
    return "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize("data", [TAR, ZIP], ids=["tar", "zip"])
def test_every_kind_of_url_is_read(data, tmp_path, monkeypatch):
    path = write(tmp_path / "a shard", data)
    outer = write(tmp_path / "outer.zip", zip_bytes([("in.tar", data)]))
    fsspec.filesystem("memory").pipe("/open/a.tar", data)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    monkeypatch.setitem(sa.gopen_schemes, "mine", lambda url, mode, size: io.BytesIO(data))
    with serve({"/a.tar": data}) as base:
        for url in [
            path,
            "~/a shard",
            f"file://{path}",
            (tmp_path / "a shard").as_uri(),
            f"pipe:cat '{path}'",
            "-",
            "memory://open/a.tar",
            f"zip://in.tar::{outer}",
            f"{base}/a.tar",
            "mine://a",
        ]:
            assert keys_of(sa.WebDataset(url)) == ["a", "b"], url


def test_storage_options_reach_the_filesystem(tmp_path):
    outer = write(tmp_path / "outer.zip", zip_bytes([("s/0.tar", TAR), ("s/1.tar", ZIP)]))
    dataset = sa.WebDataset("zip://s/*.tar", storage_options={"fo": outer})
    assert keys_of(dataset) == ["a", "b", "a", "b"]


def test_a_missing_shard_and_a_folder_are_explained(tmp_path):
    assert "none.tar: no such file" in report(
        sa.WebDataset(tmp_path / "none.tar"), FileNotFoundError
    )
    assert "*.tar" in report(sa.WebDataset(tmp_path))
    assert "nonesuch" in report(sa.WebDataset("nonesuch://a.tar"))


def test_a_command_that_fails_is_an_error_even_after_a_whole_archive(tmp_path):
    path = write(tmp_path / "a.tar", TAR)
    assert "exit status 3" in report(sa.WebDataset(f"pipe:cat {path}; exit 3"))


@pytest.mark.parametrize("batched", [False, True])
def test_leaving_early_ends_the_command(batched, corpus, tmp_path):
    dataset = sa.WebDataset(f"pipe:echo $$ > {tmp_path}/pid; cat {corpus[0][0]}; exec sleep 60")
    samples = iter(dataset.audio_batches(1) if batched else dataset)
    next(samples)
    del samples
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_command_is_read_where_pipes_cannot_be_polled(tmp_path, monkeypatch):
    monkeypatch.delattr("selectors.PollSelector")
    path = write(tmp_path / "a.tar", TAR)
    assert keys_of(sa.WebDataset(f"pipe:cat {path}", timeout=30)) == ["a", "b"]


def test_without_locks_the_cache_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("shardaudio.storage._remote.HAS_LOCKS", False)
    fsspec.filesystem("memory").pipe("/unlocked/a.tar", TAR)
    with pytest.warns(RuntimeWarning, match="file locks"):
        assert keys_of(sa.WebDataset("memory://unlocked/a.tar", cache_dir=tmp_path)) == ["a", "b"]
    assert not os.listdir(tmp_path)


def test_a_files_name_is_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "pipe:touch ran.tar", TAR)
    dataset = sa.WebDataset("*.tar")
    assert keys_of(dataset) == ["a", "b"]
    os.remove("pipe:touch ran.tar")
    assert "no such file" in report(dataset)
    assert not os.path.exists("ran.tar")


def test_wds_secure_forbids_commands(monkeypatch):
    monkeypatch.setattr(webdataset.utils, "enforce_security", True)
    assert "WDS_SECURE" in report(sa.WebDataset("pipe:true"))


def test_http_failures_give_the_status_and_no_credentials():
    secret = "hunter" + "2"
    with serve({"/ok.tar": TAR, "/cut.tar": TAR[:900], "/denied.tar": 403}) as base:
        url = base.replace("//", f"//me:{secret}@") + "/%s.tar?signature=" + secret
        assert {sample["__url__"] for sample in sa.WebDataset(url % "ok")} == {f"{base}/ok.tar"}
        for name, cause in [("denied", "403"), ("none", "404"), ("cut", "truncated")]:
            text = report(sa.WebDataset(url % name), sa.ShardAudioError)
            assert f"{base}/{name}.tar" in text
            assert cause in text
            assert secret not in text


@pytest.mark.parametrize(
    "command",
    [
        "TOKEN=hunter2 cat {}",
        "true -H 'Authorization: Bearer hunter2'; cat {}",
        "true -uhunter2 --password=hunter2 'x://me:hunter2@h/a.tar?sig=hunter2' && cat {}",
    ],
)
def test_a_commands_secrets_reach_neither_samples_nor_errors(command, tmp_path):
    whole, cut = write(tmp_path / "whole.tar", TAR), write(tmp_path / "cut.tar", TAR[:900])
    dataset = sa.WebDataset(["pipe:" + command.format(path) for path in (whole, cut)])
    text = next(iter(dataset))["__url__"] + report(dataset, sa.TruncatedShardError)
    assert "hunter2" not in text
    assert "whole.tar" in text
    assert f"pipe:{'cat' if 'TOKEN' in command else 'true'} (shard 1)" in text
