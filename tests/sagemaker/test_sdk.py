"""The real SDK v2, against moto, into AWS's real toolkit and TorchServe."""

import json
import os
import subprocess

import numpy as np
import pytest

import pixserve
from pixserve.sagemaker.images import image_uri
from tests.sagemaker.cloud import ROLE
from tests.support import ANIMEGAN, EXPECTED, ROOT, decibels, write
from tests.toolkit import venv_with
from tests.viewer import DATA, needs_data

SDK_PINS = ("sagemaker==2.257.7",)
OPT_OUT = """
    SchemaVersion: '1.0'
    SageMaker:
      PythonSDK:
        Modules:
          TelemetryOptOut: true
"""


@needs_data
@pytest.mark.slow
def test_pytorch_model_deploys_our_archive_and_predicts(cloud, tmp_path):
    photo, expected, _ = EXPECTED[0]
    archive = pixserve.build(ANIMEGAN, tmp_path / "model.tar.gz", precision="fp32")
    (empty := tmp_path / "empty").mkdir()
    config = str(write(tmp_path / "sdk.yaml", OPT_OUT))
    arguments = [archive, next(DATA.rglob(photo)), ROLE, tmp_path]
    user = subprocess.run(
        [venv_with(SDK_PINS), ROOT / "tests/sagemaker/sdk_user.py", *arguments],
        cwd=empty,
        env=os.environ | {"PYTHONPATH": str(ROOT), "SAGEMAKER_USER_CONFIG_OVERRIDE": config},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert user.returncode == 0, user.stderr

    for result in (
        np.load(tmp_path / "default.npy"),
        tmp_path / "ours.png",
        tmp_path / "queued.png",
    ):
        assert decibels(result, DATA / "expected" / expected) >= 80
    kinds = [name.split(":")[-1].split("/")[0] for name in cloud.inventory() if "arn:" in name]
    assert sorted(kinds) == sorted(["endpoint", "endpoint-config", "model"] * 2)
    for region, uris in json.loads((tmp_path / "uris.json").read_text()).items():
        assert [image_uri(region, gpu) for gpu in (False, True)] == uris
