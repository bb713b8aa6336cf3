import logging
import os
import threading
from functools import cache

import pytest
import requests
from botocore.loaders import create_loader
from werkzeug.serving import make_server

import pixserve
from pixserve.sagemaker import resources
from tests.sagemaker.cloud import REGION, Cloud
from tests.sagemaker.loopback import loopback_only

# Each session would otherwise spend a second on parsing SageMaker's API description.
shared_loader = cache(create_loader)


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "model.tar.gz"
    return pixserve.build("upscale-x2", path, runtime="torch", precision="fp32")


@pytest.fixture(scope="module")
def stand_in(archive):
    with pixserve.serve(archive, port=0) as server:
        yield server


@pytest.fixture
def cloud(tmp_path, monkeypatch, caplog):
    """An empty AWS account, to which this process and its children are pointed."""
    for key in [key for key in os.environ if key.startswith("AWS_")]:
        monkeypatch.delenv(key)
    caplog.set_level(logging.ERROR, "werkzeug")
    caplog.set_level(logging.INFO, "pixserve")
    monkeypatch.setattr(resources, "POLL_SECONDS", 0)
    monkeypatch.setattr("botocore.session.create_loader", shared_loader)
    cloud = Cloud(tmp_path)
    server = make_server("127.0.0.1", 0, cloud, threaded=True)
    cloud.url = f"http://127.0.0.1:{server.port}"
    variables = {
        "AWS_ENDPOINT_URL": cloud.url,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
        "BOTO_CONFIG": os.devnull,
    }
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with loopback_only(), cloud.servers:
        requests.post(f"{cloud.url}/moto-api/reset", timeout=60).raise_for_status()
        yield cloud
    server.shutdown()
    server.server_close()
