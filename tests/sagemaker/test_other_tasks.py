"""Models that make no pictures pass the check and a deploy's test request."""

import json

import pytest
import torch

import pixserve
from tests.support import photo, saved, write


def exported(folder, network, example):
    torch.onnx.export(network.eval(), (example,), folder / "net.onnx", dynamo=False)
    return folder / "net.onnx"


@pytest.mark.slow
def test_a_classifier_is_deployed(tmp_path):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))
    model = exported(tmp_path, network, torch.zeros(1, 3, 32, 32))
    labels = write(tmp_path / "labels.txt", "cat\ndog\n")
    predictor = pixserve.deploy(model, labels=str(labels), range="0..1", instance_type="local")
    try:
        best = json.loads(predictor.invoke(saved(photo())))["predictions"]
    finally:
        predictor.delete()
    assert {entry["label"] for entry in best} == {"cat", "dog"}


@pytest.mark.slow
def test_a_model_of_tensors_need_not_take_a_photo(tmp_path):
    model = exported(tmp_path, torch.nn.Linear(4, 2), torch.zeros(1, 4))
    archive = pixserve.build(model, tmp_path / "model.tar.gz")
    report = pixserve.check(archive)
    assert report.ok, report
    sample = write(tmp_path / "sample.json", '{"instances": [[1, 2, 3, 4]]}')
    assert pixserve.check(archive, sample=sample).answered
