"""A real S3 server on loopback: MinIO, whose program `minio` must be on PATH.

pixserve talks to S3 with boto3, which finds this server through the variables in `environment`.
Import the fixture `s3` into a test file:

    def test_it(s3):
        s3.client.put_object(Bucket=s3.bucket, Key="in/a.png", Body=b"...")
        assert s3.read(s3.uri("in/a.png")) == b"..."
        with s3.stopped():
            ...

A script can use `with S3Server(folder) as server`, and `server.new_bucket()`.
"""

import atexit
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from pixserve.serving.ports import reserve
from tests.support import eventually

MISSING = "needs `minio` on PATH, as from `conda install -c conda-forge minio-server`"
_KEY, _SECRET, _REGION = "testing", "testing-secret", "us-east-1"


class S3Server:
    """It checks signatures, and keeps its objects and its port when it is stopped and started."""

    def __init__(self, folder):
        self._folder, self._process, self._serials = Path(folder), None, count()
        self._address = f"127.0.0.1:{reserve('127.0.0.1', 0, 0)[0]}"
        self.url, self.bucket = f"http://{self._address}", None
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": _REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        once = Config(retries={"total_max_attempts": 1}, proxies={})
        session = boto3.Session(_KEY, _SECRET, region_name=_REGION)
        self.client = session.client("s3", endpoint_url=self.url, config=once)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Returns once objects can be written and read."""
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": _KEY,
            "MINIO_ROOT_PASSWORD": _SECRET,
            "MINIO_UPDATE": "off",  # or it asks its maker for a newer release
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        with (log := self._folder / "minio.log").open("w") as output:
            self._process = subprocess.Popen(
                ["minio", "server", "--quiet", "--address", self._address, self._folder / "data"],
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            eventually(lambda: self._process.poll() is not None or self._works())
            assert self._process.poll() is None, log.read_text()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """As a crash would."""
        self._process.kill()
        self._process.wait()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def new_bucket(self):
        """Makes an empty bucket, which `bucket` and `uri` then mean."""
        self.bucket = f"bucket-{next(self._serials)}"
        self.client.create_bucket(Bucket=self.bucket)
        return self.bucket

    def uri(self, key=""):
        return f"s3://{self.bucket}/{key}"

    def put(self, key, content, **labels):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content, **labels)
        return self.uri(key)

    def read(self, uri):
        bucket, _, key = str(uri).removeprefix("s3://").partition("/")
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2")
        found = pages.paginate(Bucket=self.bucket, Prefix=prefix).search("Contents[].Key")
        return sorted(filter(None, found))

    def _works(self):
        with suppress(BotoCoreError, ClientError):
            with suppress(self.client.exceptions.ClientError):
                self.client.create_bucket(Bucket="probe")
            self.client.put_object(Bucket="probe", Key="probe", Body=b"up")
            return self.read("s3://probe/probe") == b"up"
        return False


@cache
def _shared():
    """One for each process, since a fixture that is imported is set up again for each file."""
    folder = tempfile.mkdtemp(prefix="pixserve-s3-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    server = S3Server(folder)
    server.start()
    atexit.register(server.stop)
    return server


@pytest.fixture
def s3(monkeypatch):
    """The server with a new bucket. This process's boto3 and its children's are pointed at it."""
    if not shutil.which("minio"):
        pytest.skip(MISSING)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    server = _shared()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    server.new_bucket()
    return server
