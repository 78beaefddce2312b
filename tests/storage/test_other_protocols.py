"""SFTP against a real server, and the refusals of other filesystems."""

import fsspec
import pytest
from support.remote import random_members, report
from support.shards import members_of, tar_bytes

import shardaudio as sa
from shardaudio.shardlists import expand_urls

MEMBERS = random_members(12)
pytestmark = pytest.mark.usefixtures("hasty")


@pytest.fixture
def sftp(tmp_path):
    pytest.importorskip("paramiko")
    from support.sftp import SftpServer

    for name in "xy":
        (tmp_path / "corpus" / name).mkdir(parents=True)
        (tmp_path / "corpus" / name / "a.tar").write_bytes(tar_bytes(MEMBERS))
    with SftpServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dropped_sftp_connection_is_made_again(workers, sftp):
    samples = sa.WebDataset(f"{sftp.url}/corpus/x/a.tar", storage_options=sftp.options)
    loader = sa.WebLoader(samples, batch_size=None, num_workers=workers)
    sftp.cuts = [1, 300_000, 550_000]
    assert members_of(loader) == MEMBERS
    assert not sftp.cuts
    sftp.hang_up()  # as between epochs
    assert members_of(loader) == MEMBERS


def test_many_shards_share_a_few_sftp_logins(sftp, tmp_path):
    for number in range(24):
        (tmp_path / f"{number}.tar").write_bytes(tar_bytes([MEMBERS[number % 12]]))
    url = sftp.url + "/{0..23}.tar"
    samples = sa.WebDataset(url, storage_options=sftp.options, shardshuffle=False)
    assert members_of(samples) == 2 * MEMBERS
    assert len(sftp.sockets) <= 8


def test_random_access_outlasts_an_sftp_hang_up(sftp):
    shards = sa.Shards(f"{sftp.url}/corpus/x/a.tar", storage_options=sftp.options, workers=1)
    for number in (3, 7):
        sftp.hang_up()
        assert members_of([shards[number]]) == [MEMBERS[number]]


def test_an_sftp_listing_that_is_cut_hides_no_shard(sftp):
    urls = [f"{sftp.url}/corpus/{name}/a.tar" for name in "xy"]
    for folder in ("/corpus", "/corpus/y"):
        sftp.fails_listing.add(folder)
        assert expand_urls(f"{sftp.url}/corpus/*/a.tar", sftp.options) == urls
        assert not sftp.fails_listing
        sftp.hang_up()


def test_sftp_refusals_are_final(sftp, tmp_path):
    (tmp_path / "private.tar").write_bytes(b"1")
    wrong = sftp.options | {"password": "wrong-password"}
    for name, options, words in [
        ("corpus/x/a.tar", wrong, "Authentication failed"),
        ("private.tar", sftp.options, "PermissionError"),
        ("none.tar", sftp.options, "not found"),
    ]:
        text = report(sa.WebDataset(f"{sftp.url}/{name}", storage_options=options))
        assert words in text
        assert "attempts" not in text
        assert options["password"] not in text


class Forbidding(fsspec.AbstractFileSystem):
    """Raises what gcsfs does for a 403: an OSError with no number, status or cause."""

    calls = 0

    def ls(self, path, *args, **kwargs):
        raise OSError(f"Forbidden: b/{path}/o\nThe caller has no storage.objects.list access.")

    def info(self, path, **kwargs):
        Forbidding.calls += path.endswith("a.tar")
        self.ls(path)


def test_a_403_of_gcsfs_is_final_and_has_its_status():
    fsspec.register_implementation("forbidding", Forbidding, clobber=True)
    with pytest.raises(sa.StorageError, match="access was denied") as caught:
        list(sa.WebDataset("forbidding://bucket/a.tar"))
    assert (caught.value.status, Forbidding.calls) == (403, 1)
