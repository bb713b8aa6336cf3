"""The Python names and calls that the manuals show, and what they give back."""

import inspect
import io
import zipfile
from operator import attrgetter

import numpy as np
import pytest
from PIL import Image, ImageOps

import pixserve
from pixserve.handlers import errors
from tests.compat.released import PLAIN, SCRIPT, V1, V2
from tests.support import decibels, one_weight_model, photo, pixels_of, saved, write

# Each function's arguments by place, and then the keywords that it must name itself. The other
# files of this folder make the calls.
CALLS = {
    "load": ("model", ""),
    "run": ("model inputs output", "format quality engine address"),
    "build": ("model output", "engine"),
    "bench": ("model", "size"),
    "check": ("target", "endpoint workers memory_mb gpu sample content_type timeout"),
    "deploy": ("models", "name role region bucket sample skip_check port dry_run"),
    "delete": ("name", "region bucket"),
    "serve": (
        "models",
        "port host no_auth token token_file tls_cert tls_key drain_seconds metrics_port engine "
        "metrics_host address max_workers jobs_dir jobs_max_mb jobs_keep_seconds cors_origins",
    ),
    "Client": ("url model token", "ca_file timeout retry_seconds"),
    "Client.close": ("self", ""),
    "Predictor": ("endpoint_name", "region"),
    "Predictor.predict": ("self image", "format quality max_side target_model"),
    "Predictor.invoke": ("self body", "content_type accept target_model"),
    "Predictor.delete_model": ("self", ""),
    "Predictor.delete_endpoint": ("self", ""),
}
ERRORS = {
    400: "BadRequest CorruptImage",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    405: "MethodNotAllowed",
    406: "NotAcceptable",
    408: "RequestTimeout",
    409: "Conflict",
    413: "TooLarge",
    415: "UnsupportedMedia",
    416: "RangeNotSatisfiable",
    429: "RateLimited",
    500: "InferenceError ServerError",
    503: "ModelUnavailable Overloaded WorkerDied Cancelled",
    507: "OutOfMemory StoreFull",
}


@pytest.fixture(scope="module")
def model():
    return pixserve.load("upscale-x2", **PLAIN)


@pytest.mark.parametrize("name", CALLS)
def test_a_function_takes_the_arguments_that_it_took(name):
    by_place, keywords = (names.split() for names in CALLS[name])
    signature = inspect.signature(attrgetter(name)(pixserve))
    given = signature.bind(*by_place, **{key: key for key in keywords}).arguments
    assert given == {key: key for key in by_place + keywords}


def test_errors():
    for status, names in ERRORS.items():
        for kind in (getattr(errors, name) for name in names.split()):
            assert issubclass(kind, pixserve.PixserveError) and kind.status == status
            assert issubclass(kind, errors.BadRequest) == (status < 500)


def test_a_model_takes_every_form_of_image(model):
    path, expected = V1 / "photo.png", V1 / "s3-result.png"
    with Image.open(path) as opened:
        for image in (path, str(path), path.read_bytes(), opened, pixels_of(path)):
            result = model(image)
            assert isinstance(result, Image.Image) and decibels(result, expected) > 50


def test_a_call_takes_options_and_further_inputs(model):
    assert model(V1 / "photo.png", max_side=32).size == (64, 48)
    assert model(V1 / "photo.png", output_width=40).size == (40, 30)
    dim = pixserve.load(V2 / "net.pt", model_file=V2 / "net.py", range="0..1", **PLAIN)
    assert (pixels_of(dim(np.full((8, 8, 3), 100, np.uint8), amount=0.5)) == 40).all()


def test_convert(model, tmp_path):
    first, *rest = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue", "green"))
    first.save(tmp_path / "in.gif", save_all=True, append_images=rest)
    notes = model.convert(str(tmp_path / "in.gif"), str(tmp_path / "out.gif"), max_side=8)
    with Image.open(tmp_path / "out.gif") as made:
        assert (made.size, made.n_frames) == ((16, 16), 3) and "3" in notes["Frames"]


def test_a_classifier_infers():
    model = pixserve.load(V1 / "classifier.mar")
    outputs = model.infer({"image": np.full((1, 3, 8, 8), 0.5, np.float32)})
    assert outputs["scores"].tolist() == [[0.5] * 3]


def test_load_of_a_script(tmp_path):
    model = pixserve.load(script=write(tmp_path / "mirror_script.py", SCRIPT))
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
    assert (first.written, first.skipped, first.moved) == ([out / "a.jpg"], [], {})
    assert list(first.failed) == [source / "b.png"]
    assert isinstance(first.failed[source / "b.png"], errors.CorruptImage)
    assert Image.open(io.BytesIO((out / "a.jpg").read_bytes())).format == "JPEG"
    second = pixserve.run("upscale-x2", [source], out, format="jpeg", quality=80, **PLAIN)
    assert (second.written, second.skipped) == ([], [out / "a.jpg"])


def test_check_reports_findings(tmp_path):
    write(tmp_path / "code/inference.py", "def model_fn(folder):\n    return undefined\n")
    report = pixserve.check(tmp_path)
    assert not report.ok and not report.answered
    finding = next(finding for finding in report.findings if finding.severity == "error")
    assert (finding.file, finding.line) == ("code/inference.py", 2)
    as_json = report.as_json()
    assert as_json.keys() >= {"ok", "answered", "findings"}
    assert as_json["findings"][0].keys() >= {"severity", "file", "line", "cause", "fix"}
