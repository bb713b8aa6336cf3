"""One file in each stored format.

test_server.py and test_other_hosts.py serve the archives, and open the playground's saved job.
tests/contract/test_job_storage.py opens the jobs folder, with its clip's segments.
"""

import json
import os
import shutil
import sys
import tarfile

import numpy as np
import pytest
import yaml

import pixserve
from pixserve.handlers.errors import FileError, TooLarge
from pixserve.serving.server_file import read_server_file
from pixserve.serving.tokens import Rate, Token, read_tokens
from tests.compat.released import PLAIN, V1, V2, status_of, stored
from tests.support import decibels, pixels_of, write

JOURNAL = ".pixserve-run.jsonl"


def test_an_archive_keeps_its_hook_and_its_settings():
    model = pixserve.load(V1 / "upscaler.mar")
    assert decibels(model(V1 / "photo.png"), V1 / "upscaler.png") > 50
    with pytest.raises(TooLarge):
        model(np.zeros((101, 100, 3), np.uint8))


def test_an_archives_settings_and_files_outlive_a_rebuild(tmp_path):
    def rebuilt(archive):
        with tarfile.open(pixserve.build(archive, tmp_path / "model.tar.gz")) as tar:
            config = yaml.safe_load(tar.extractfile("model-config.yaml"))
        return config["pixserve"].items(), config["pixserveFiles"].items()

    settings, _ = rebuilt(V1 / "upscaler.mar")
    kept = {"max_side": 32, "max_pixels": 10_000, "max_queue": 7, "batch_delay_ms": 5, **PLAIN}
    assert settings >= kept.items()
    settings, files = rebuilt(V2 / "script.tar.gz")
    assert ("max_queue", 7) in settings
    assert files >= {"script": "user-files/shout.py", "warm_up": "warm-up.txt"}.items()


@pytest.mark.parametrize("name", ["chain.yaml", "chain.mar"])
def test_a_chain_keeps_its_steps_wires_and_parameters(name):
    model = pixserve.load(V2 / name)
    assert decibels(model(V1 / "photo.png"), V2 / "chain.png") > 50
    # The mean of the picture, and of the picture times the file's 0.8 and `amount`.
    grey = np.full((8, 8, 3), 100, np.uint8)
    assert (pixels_of(model(grey)) == 70).all() and (pixels_of(model(grey, amount=1)) == 90).all()


def test_a_server_file_and_its_tokens():
    dim = {"model": str(V2 / "net.pt"), "model_file": str(V2 / "net.py"), "range": "0..1"}
    dim |= {"extra_files": [str(V2 / "gain.txt")], "max_side": 16, "workers": 2}
    assert read_server_file(V2 / "server.yaml") == {
        "port": 8123,
        "token_file": str(V2 / "tokens.yaml"),
        "cors_origins": ["https://app.example.com"],
        "drain_seconds": 7,
        "jobs_dir": str(V2 / "jobs"),
        "log_format": "json",
        "models": [
            {"name": "upscale", "model": "upscale-x2"},
            {"name": "chain", "model": str(V2 / "chain.yaml")},
            {"name": "dim", **dim},
        ],
    }
    assert read_tokens(V2 / "tokens.yaml") == (
        Token("backend", "c41e07d95ab3f628"),
        Token("website", "7fa2d0c68e1b5349", Rate(60, "minute")),
    )


def test_a_classifiers_archive_keeps_its_labels():
    ranking = pixserve.load(V1 / "classifier.mar")(np.full((8, 8, 3), (0, 51, 204), np.uint8))
    assert [(x["label"], x["index"]) for x in ranking] == [("blue", 2), ("green", 1)]
    assert [x["score"] for x in ranking] == pytest.approx([0.8, 0.2], abs=1e-3)


@pytest.mark.parametrize("name", ["upscaler.mar", "classifier.mar"])
def test_an_archive_passes_check(name, capsys):
    status = status_of("check", V1 / name, "--sample", V1 / "photo.png", "--json")
    report = json.loads(capsys.readouterr().out)
    assert (status, report["ok"], report["answered"]) == (0, True, True), report


@pytest.mark.parametrize(("release", "has_journal"), [(V1, True), (V2, True), (V2, False)])
def test_the_journal_marks_results_that_lie_among_their_inputs(tmp_path, release, has_journal):
    folder = shutil.copytree(release / "folder", tmp_path / "folder")
    # git keeps no times, and the journal knows a result by its size and its time.
    for entry in map(json.loads, (folder / JOURNAL).read_text().strip().splitlines()):
        os.utime(folder / entry["output"], ns=(entry["written"][1],) * 2)
    if not has_journal:
        (folder / JOURNAL).unlink()
    report = pixserve.run("upscale-x2", folder, folder, **PLAIN)
    done = {path.relative_to(folder).as_posix() for path in report.written + report.skipped}
    taken_for_inputs = {f"{stem}.{kind}.png" for stem in ("a", "deep/b") for kind in ("jpg", "png")}
    assert done == ({"a.png", "deep/b.png"} if has_journal else taken_for_inputs)
    assert decibels(folder / "a.png", release / "folder/a.png") > 50 and not report.moved


@pytest.fixture
def no_ray(tmp_path, monkeypatch):
    """Ray looks installed, but neither this process nor a child can start it."""
    write(tmp_path / "site/ray/__init__.py", "raise ImportError('This test must not start Ray.')")
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def test_the_recipe_marks_a_result_on_s3(aws, no_ray):
    def run_beside_a_result(**facts):
        result = (V1 / "s3-result.png").read_bytes()
        s3.put_object(Bucket="photos", Key="in/out/a.png", Body=result, **facts)
        # Every input is over max_bytes, so no work is left for Ray, whatever the fingerprint is.
        places = ("s3://photos/in", "s3://photos/in/out")
        return pixserve.run("upscale-x2", *places, engine="ray", max_bytes=100, **PLAIN)

    s3 = aws.client("s3")
    region = {"LocationConstraint": s3.meta.region_name}
    s3.create_bucket(Bucket="photos", CreateBucketConfiguration=region)
    s3.put_object(Bucket="photos", Key="in/a.png", Body=(V1 / "photo.png").read_bytes())
    report = run_beside_a_result(**stored("s3-result.json"))
    outcome = list(map(str, report.skipped)), list(map(str, report.failed))
    assert outcome in [(["s3://photos/in/out/a.png"], []), ([], ["s3://photos/in/a.png"])]
    with pytest.raises(FileError, match="overwrite"):
        run_beside_a_result()


@pytest.mark.parametrize("address", stored("downloads.json"), ids=["url", "sum", "file", "repo"])
def test_a_cached_download_needs_no_network(empty_cache, address):
    shutil.copytree(V1 / "downloads", empty_cache / "downloads")
    assert decibels(pixserve.load(address, **PLAIN)(V1 / "photo.png"), V1 / "downloads.png") > 50


@pytest.mark.parametrize(
    ("variable", "inner"), [("XDG_CACHE_HOME", "pixserve"), ("HOME", ".cache/pixserve")]
)
def test_the_cache_is_where_it_was(tmp_path, monkeypatch, variable, inner):
    for name in ("PIXSERVE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    shutil.copytree(V1 / "downloads", tmp_path / inner / "downloads")
    model = pixserve.load(stored("downloads.json")[0], **PLAIN)
    assert decibels(model(V1 / "photo.png"), V1 / "downloads.png") > 50


def inventory(aws):
    sagemaker, scaling = aws.client("sagemaker"), aws.client("application-autoscaling")
    return [
        sagemaker.list_endpoints()["Endpoints"],
        sagemaker.list_endpoint_configs()["EndpointConfigs"],
        sagemaker.list_models()["Models"],
        scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"],
        aws.client("logs").describe_log_groups()["logGroups"],
        aws.client("s3").list_buckets()["Buckets"],
    ]


def test_delete_removes_all_of_a_released_deployment(aws):
    from botocore import xform_name

    for service, operation, request in stored("deployment-requests.json"):
        if operation == "PutObject":
            is_record = request["Key"].endswith("/deployment.json")
            request["Body"] = (V1 / "deployment.json").read_bytes() if is_record else b"an archive"
        getattr(aws.client(service), xform_name(operation))(**request)
    aws.client("logs").create_log_group(logGroupName="/aws/sagemaker/Endpoints/old")
    assert all(inventory(aws))
    # The tags name neither the archive nor the log group, so those go only if the record is read.
    removal = pixserve.delete("old")
    assert not any(inventory(aws))
    assert removal.removed and removal.kept == []
