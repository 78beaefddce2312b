"""A real Ceph cluster, in memory and on loopback, with an S3 gateway.

    bucket = new_bucket({"a.tar": data})
    sa.WebDataset(bucket.url("a.tar"), storage_options=bucket.options)

The cluster starts on first use and ends with the process. Without Ceph, the test skips.
"""

import atexit
import functools
import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path

import pytest

KEY, SECRET = "dummy-key", "dummy-secret"
PROGRAMS = ["ceph", "ceph-mon", "ceph-osd", "monmaptool", "radosgw", "radosgw-admin"]
CONFIGURATION = """\
[global]
fsid = {cluster}
mon host = {monitor}
public addr = 127.0.0.1
cluster addr = 127.0.0.1
ms bind msgr1 = false
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
keyring = /dev/null
run dir = {folder}/run
crash dir = {folder}/run
admin socket =
log file = {folder}/$name.log
mon cluster log file = {folder}/cluster.log
mon data = {folder}/mon
mon data avail crit = 1
osd data = {folder}/osd
osd objectstore = memstore
memstore device bytes = 2147483648
osd pool default size = 1
osd pool default pg num = 1
osd pool default pgp num = 1
osd pool default pg autoscale mode = off
osd crush chooseleaf type = 0
paxos propose interval = 0.01
paxos min wait = 0.001
rgw data = {folder}/rgw
rgw frontends = beast endpoint=127.0.0.1:{port}
rgw thread pool size = 16
"""

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
_bucket_numbers = itertools.count()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def options_for(endpoint):
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}


def _stop(owner, daemons, folder):
    if os.getpid() == owner:
        for daemon in reversed(daemons):
            daemon.kill()
            daemon.wait()
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def gateway():
    """The endpoint's URL."""
    if not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs Ceph: apt-get install ceph-mon ceph-osd radosgw")
    folder, daemons = Path(tempfile.mkdtemp(prefix="ceph-")), []
    atexit.register(_stop, os.getpid(), daemons, folder)
    for name in ["mon", "osd", "rgw", "run"]:
        (folder / name).mkdir()
    cluster, disk, port = uuid.uuid4(), uuid.uuid4(), free_port()
    monitor = f"[v2:127.0.0.1:{free_port()}]"
    (folder / "ceph.conf").write_text(
        CONFIGURATION.format(cluster=cluster, monitor=monitor, folder=folder, port=port)
    )
    environment = {"PATH": os.environ["PATH"], "CEPH_CONF": str(folder / "ceph.conf")}
    where = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL}

    def run(command):
        result = subprocess.run(command.split(), capture_output=True, timeout=120, **where)
        assert result.returncode == 0, (command, result.stderr)

    def start(command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        daemons.append(subprocess.Popen(command.split(), **quiet, **where))

    run(f"monmaptool --create --fsid {cluster} --addv a {monitor} monmap")
    run("ceph-mon -i a --mkfs --monmap monmap")
    start("ceph-mon -i a -f")
    run(f"ceph osd new {disk}")
    run(f"ceph-osd -i 0 --mkfs --osd-uuid {disk}")
    start("ceph-osd -i 0 -f")
    run(f"radosgw-admin user create --uid=t --display-name=t --access-key={KEY} --secret={SECRET}")
    start("radosgw -f -n client.rgw")
    endpoint = f"http://127.0.0.1:{port}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(1200):
        try:
            direct.open(endpoint, timeout=5).close()
            return endpoint
        except OSError:
            time.sleep(0.1)
    raise RuntimeError(f"radosgw did not start:\n{(folder / 'client.rgw.log').read_text()}")


@functools.cache
def _client():
    import botocore.config
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        endpoint_url=gateway(),
        region_name="us-east-1",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(
            signature_version="s3v4", request_checksum_calculation="when_required", proxies={}
        ),
    )


class Bucket:
    """Reached through botocore, so that nothing under test takes part."""

    def __init__(self, name):
        self.name = name
        self.endpoint = gateway()
        self.options = options_for(self.endpoint)

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def signed_url(self, key, method="get_object"):
        return _client().generate_presigned_url(method, {"Bucket": self.name, "Key": key})

    def put(self, key, data):
        _client().put_object(Bucket=self.name, Key=key, Body=data)
        return self.url(key)

    def get(self, key):
        return _client().get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        _client().delete_object(Bucket=self.name, Key=key)

    def keys(self):
        listing = _client().list_objects_v2(Bucket=self.name)
        return [entry["Key"] for entry in listing.get("Contents", [])]

    def make_public(self):
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
        rule["Resource"] = f"arn:aws:s3:::{self.name}/*"
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        _client().put_bucket_policy(Bucket=self.name, Policy=policy)


def new_bucket(objects=None):
    """A bucket of its own for one test, holding {key: bytes}."""
    bucket = Bucket(f"bucket-{next(_bucket_numbers)}")
    _client().create_bucket(Bucket=bucket.name)
    for key, data in (objects or {}).items():
        bucket.put(key, data)
    return bucket
