"""The released Python names, their arguments, and what they give back."""

import dataclasses
import io
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageOps

import pixserve
from pixserve.handlers import Picture, Pipeline, Settings, errors
from tests.compat.released import (
    CLASSIFIER_FACTS,
    GENERATOR_FACTS,
    PLAIN,
    SCRIPT,
    V1,
    breaks,
    broken_members,
    find,
    released,
)
from tests.support import decibels, one_weight_model, photo, pixels_of, saved, write


@pytest.fixture(scope="module")
def model():
    return pixserve.load(**PLAIN)


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0, **rest: None, False),
        (lambda a, *, c=2, **rest: None, True),
        (lambda a, new=0, b=1, *, c=2, **rest: None, True),
        (lambda a, b=5, *, c=2, **rest: None, True),
        (lambda a, b, *, c=2, **rest: None, True),
        (lambda a, *, b=1, c=2, **rest: None, True),
        (lambda a, b=1, *, c=2, new, **rest: None, True),
        (lambda a, b=1, *, c=2: None, True),
    ],
    ids=["grown", "gone", "moved", "default", "required", "keyword", "new", "closed"],
)
def test_the_comparison_allows_only_new_optional_arguments(now, is_broken):
    assert bool(breaks("(a, b=1, *, c=2, **rest)", now)) == is_broken


@pytest.mark.parametrize("module", released()["exports"])
def test_exports(module):
    assert set(released()["exports"][module]) <= set(find(f"{module}:__all__"))


def test_names_and_arguments():
    faults = []
    for name, text in released()["names"].items():
        try:
            thing = find(name)
        except (ImportError, AttributeError) as error:
            faults.append(f"{name}: {error}")
        else:
            faults += [] if text == "attribute" else [f"{name}: {f}" for f in breaks(text, thing)]
    assert faults == []


@pytest.mark.parametrize("name", released()["dataclasses"])
def test_dataclass_fields_keep_their_places(name):
    old = released()["dataclasses"][name]
    assert [field.name for field in dataclasses.fields(find(name))][: len(old)] == old


@pytest.mark.parametrize("name", released()["errors"])
def test_errors(name):
    kind, old = getattr(errors, name), released()["errors"][name]
    assert issubclass(kind, getattr(errors, old["base"], Exception))
    assert issubclass(kind, pixserve.PixserveError)
    assert kind.status == old["status"]
    assert kind("why").as_json() == {"code": old["status"], "type": name, "message": "why"}


def test_load_gives_a_pipeline(model):
    assert isinstance(model, Pipeline) and isinstance(model.settings, Settings)
    assert broken_members("load of a generator", model) == []
    facts = model.describe()
    assert facts.keys() >= GENERATOR_FACTS
    known = {"task": "pictures", "architecture": "SRVGGNetCompact", "scale": 2, "range": "0..1"}
    assert facts.items() >= (known | PLAIN | {"large_images": "exact bands"}).items()


def test_a_pipeline_takes_every_form_of_image(model):
    path, expected = V1 / "photo.png", V1 / "s3-result.png"
    with Image.open(path) as opened:
        for image in (path, str(path), path.read_bytes(), opened, pixels_of(path)):
            result = model(image)
            assert isinstance(result, Image.Image) and decibels(result, expected) > 50
    assert model(path, 32).size == model(path, max_side=32).size == (64, 48)


def test_a_pipelines_steps_add_up_to_its_call(model):
    picture, expected = model.decode(saved(photo())), model(photo())
    assert isinstance(picture, Picture) and np.array_equal(picture.rgb, photo())
    stepwise = model.postprocess(model.inference(model.preprocess(picture)))
    for result in (model.process(picture), stepwise, *model.inference_together([picture])):
        assert decibels(result.to_pil(), expected) > 50
    assert model.most_together(picture) >= 1
    assert model.warnings() == model.describe()["warnings"]


def test_the_fingerprint_follows_what_changes_a_result(model):
    assert pixserve.load(**PLAIN).fingerprint == model.fingerprint
    assert pixserve.load(max_side=16, **PLAIN).fingerprint != model.fingerprint


def test_picture():
    rgb, alpha = np.full((2, 3, 3), 257 * 9, np.uint16), np.full((2, 3), 257 * 7, np.uint16)
    picture = Picture(rgb, alpha, {"A": "1"})
    assert (picture.height, picture.width) == (2, 3)
    assert picture.to_array()[0, 0].tolist() == [257 * 9] * 3 + [257 * 7]
    assert picture.to_pil().getpixel((0, 0)) == (9, 9, 9, 7)
    assert picture.noting({"B": "2"}).notes == {"A": "1", "B": "2"}
    assert picture.notes == {"A": "1"}
    assert Picture(rgb).to_pil().mode == "RGB"


def test_load_of_a_classifier():
    model = pixserve.load(V1 / "classifier.mar")
    assert broken_members("load of a classifier", model) == []
    assert model.describe().keys() >= CLASSIFIER_FACTS
    assert model.describe()["task"] == "classes"
    outputs = model.infer({"image": np.full((1, 3, 8, 8), 0.5, np.float32)})
    assert outputs["scores"].tolist() == [[0.5] * 3]


def test_load_of_a_script(tmp_path):
    model = pixserve.load(script=write(tmp_path / "mirror_script.py", SCRIPT))
    assert broken_members("load of a script", model) == []
    assert np.array_equal(model(saved(photo())), ImageOps.mirror(Image.fromarray(photo())))


def test_the_keywords_that_name_files(tmp_path):
    body = "return image * self.gain * float(Path(__file__).with_name('gain.txt').read_text())"
    weights, code = one_weight_model(tmp_path, body, "from pathlib import Path")
    files = {
        "model_file": code,
        "extra_files": [write(tmp_path / "gain.txt", "0.5")],
        "requirements": write(tmp_path / "requirements.txt", "numpy"),
        "config": write(tmp_path / "settings.yaml", "range: 0..1\nmax_side: 4"),
    }
    archive = pixserve.build(weights, tmp_path / "out/half.mar", **files, **PLAIN)
    for path in (weights, code, tmp_path / "gain.txt"):
        path.unlink()
    assert archive == tmp_path / "out/half.mar"
    assert "requirements.txt" in zipfile.ZipFile(archive).namelist()
    result = pixserve.load(archive)(np.full((8, 8, 3), 100, np.uint8))
    assert np.array_equal(result, np.full((4, 4, 3), 50))


def test_run_reports_what_was_written_skipped_and_failed(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    (source / "a.png").write_bytes(saved(photo()))
    (source / "b.png").write_bytes(saved(photo())[:200])
    first = pixserve.run("upscale-x2", source, out, format="jpeg", quality=80, **PLAIN)
    assert broken_members("run", first) == []
    assert (first.written, first.skipped) == ([out / "a.jpg"], [])
    assert list(first.failed) == [source / "b.png"]
    assert isinstance(first.failed[source / "b.png"], errors.CorruptImage)
    assert Image.open(io.BytesIO((out / "a.jpg").read_bytes())).format == "JPEG"
    second = pixserve.run("upscale-x2", [source], out, format="jpeg", quality=80, **PLAIN)
    assert (second.written, second.skipped) == ([], [out / "a.jpg"])


def test_check_reports_findings(tmp_path):
    write(tmp_path / "code/inference.py", "def model_fn(folder):\n    return undefined\n")
    report = pixserve.check(tmp_path)
    assert broken_members("check", report) == []
    assert not report.ok and not report.answered
    finding = next(finding for finding in report.findings if finding.severity == "error")
    assert broken_members("finding", finding) == []
    assert (finding.file, finding.line) == ("code/inference.py", 2)
    objects, as_json = released()["objects"], report.as_json()
    assert as_json.keys() >= objects["check"].keys() - {"as_json"}
    assert as_json["findings"][0].keys() >= objects["finding"].keys()
