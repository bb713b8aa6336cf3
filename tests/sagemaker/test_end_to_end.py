"""Deploys whose own archives are served: by AWS's real toolkit, or on this machine."""

import shutil
import tarfile

import pytest

from pixserve.handlers import errors
from pixserve.sagemaker.deployment import delete, deploy
from tests.sagemaker.cloud import ROLE
from tests.support import decibels, photo, quickly, write

ON_AWS = {"instance_type": "ml.c5.xlarge", "role": ROLE}


def test_a_checked_archive_answers_under_the_toolkit(cloud, archive):
    predictor = deploy(archive, **ON_AWS)
    assert decibels(predictor.predict(photo()), quickly()(photo())) >= 45
    delete("upscale-x2")
    assert cloud.inventory() == []


def test_an_archive_that_fails_the_check_is_not_uploaded(cloud, tmp_path):
    with tarfile.open(tmp_path / "wrapped.tar.gz", "w:gz") as tar:
        tar.add(write(tmp_path / "inference.py", "def model_fn(:"), "code/inference.py")
    with pytest.raises(errors.ModelError, match=r"(?s)nothing was deployed.*inference\.py"):
        deploy(tmp_path / "wrapped.tar.gz", **ON_AWS)
    assert cloud.inventory() == []


@pytest.mark.slow
def test_several_models_share_an_endpoint_under_the_toolkit(cloud, archive, tmp_path):
    other = shutil.copy(archive, tmp_path / "other.tar.gz")
    predictor = deploy([archive, other], name="both", skip_check=True, **ON_AWS)
    assert predictor.predict(photo(40, 56), target_model="other").size == (112, 80)
    with pytest.raises(errors.BadRequest, match="target_model"):
        predictor.predict(photo())
    predictor.delete()
    assert cloud.inventory() == []


def test_a_local_endpoint_has_the_same_predictor_and_limits(archive):
    predictor = deploy(archive, instance_type="local", serverless=True, skip_check=True)
    try:
        assert predictor.predict(photo(40, 56), max_side=28).size == (56, 40)
        with pytest.raises(errors.TooLarge, match="4,194,304"):
            predictor.predict(photo(640, 640), format="npy")
    finally:
        predictor.delete()


@pytest.mark.slow
def test_a_local_script_may_refuse_the_test_image(tmp_path, caplog):
    script = """
        import json
        def load_model(path): return None
        def predict(model, payload): return str(sum(json.loads(payload)))
    """
    script = write(tmp_path / "adder.py", script)
    predictor = deploy("upscale-x2", script=script, instance_type="local", skip_check=True)
    try:
        assert "untested" in caplog.text
        assert b"5" in predictor.invoke(b"[2, 3]", content_type="application/json")
    finally:
        predictor.delete()
    with pytest.raises(errors.ServerError, match="has stopped"):
        predictor.invoke(b"[]")


@pytest.mark.slow
def test_a_scripts_warm_up_is_the_test_request(tmp_path, caplog):
    script = """
        import json
        def model_fn(folder): return None
        def transform_fn(model, body, content_type, accept):
            assert content_type == "application/json"
            return str(sum(json.loads(body)))
    """
    files = {"script": write(tmp_path / "adder.py", script)}
    files["warm_up"] = write(tmp_path / "numbers.json", "[2, 3]")
    deploy("upscale-x2", **files, instance_type="local", skip_check=True).delete()
    assert "a test request" in caplog.text and "untested" not in caplog.text
