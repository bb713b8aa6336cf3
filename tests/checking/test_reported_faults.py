"""Faults from public bug reports, as `check` and `logs` name them."""

import json

import pytest

import pixserve
from pixserve.cli import main
from tests.support import write
from tests.viewer import CASES, needs_cases

FRAMES = 'Traceback (most recent call last):\n  File "/opt/ml/model/h.py", line 3, in f\n    g()\n'


def diagnosed(path, capsys):
    assert main(["logs", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@needs_cases
@pytest.mark.parametrize(
    ("log", "cause", "fix"),
    [
        ("log-batch/batch.log", "fewer or more replies", "one reply for each"),
        ("log-cut-traceback/caller.log", "no reply in time", "pixserve logs ENDPOINT"),
        ("log-cut-traceback/cut.log", "transformer.py line 12", "rest of the log"),
        ("log-functional-tensor/removed_module.log", "Version 0.17 removed", "torchvision<0.17"),
        ("log-libgl/libgl.log", "libGL.so.1", "opencv-python-headless"),
    ],
)
def test_each_reported_log_gets_its_one_cause(log, cause, fix, capsys):
    found = diagnosed(CASES / log, capsys)
    (root,) = [each for each in found if each["role"] == "root cause"]
    assert cause in root["cause"] and fix in root["fix"] and "memory" not in str(found)


@pytest.mark.parametrize(
    ("log", "shown"),
    [
        ("12:00 ValueError: no traceback came with me", "no traceback came with me"),
        (
            "java.lang.IllegalStateException: odd\n\tat a.B.c(B.java:1)",
            "IllegalStateException: odd",
        ),
        ("terminate called after throwing an instance of 'c10::Error'", "terminate called"),
        ("run.sh: line 2: 7 Illegal instruction (core dumped)", "Illegal instruction"),
        ("free(): invalid pointer", "invalid pointer"),
        ("Killed", "Killed"),
        (FRAMES + "StopIteration", "StopIteration"),
        (FRAMES + "pkg.NoSuchThing: gone", "NoSuchThing: gone"),
        (FRAMES + "BrokenPipeError: [Errno 32] Broken pipe", "Broken pipe"),
        (FRAMES, "cut off"),
        (
            FRAMES + "ImportError: cannot import name 'imread' from 'scipy.misc'",
            "scipy.misc.imread",
        ),
        ("OSError: libcudnn.so.8: cannot open shared object file", "system library libcudnn.so.8"),
        (
            f"{FRAMES}ModuleNotFoundError: No module named 'image_classifier'\n"
            f"{FRAMES}ModuleNotFoundError: No module named 'captum'",
            "`captum` is not installed",
        ),
    ],
)
def test_an_exception_or_an_abort_is_always_shown(tmp_path, capsys, log, shown):
    (found,) = diagnosed(write(tmp_path / "log", log), capsys)
    assert shown in found["cause"]


def test_a_quiet_log_has_no_fault_and_a_silent_loop_points_at_memory(tmp_path, capsys):
    assert not diagnosed(write(tmp_path / "log", "Model server started.\nErrors.Count:0"), capsys)
    loop = "java.lang.InterruptedException: null\nRetry worker: 9000 in 1 seconds."
    (found,) = diagnosed(write(tmp_path / "log", loop), capsys)
    assert "memory" in found["fix"]


def errors_of(report):
    return [f"{f.cause} {f.fix}" for f in report.findings if f.severity == "error"]


@needs_cases
def test_the_reported_archives():
    (batch,) = errors_of(pixserve.check(CASES / "check-batch/first_only.mar"))
    assert "batch of 4" in batch and "1 reply" in batch
    (removed,) = errors_of(pixserve.check(CASES / "check-removed-module/model.tar.gz"))
    assert "torchvision 0.21.0" in removed and "Version 0.17 removed it" in removed


def handled_by(folder, body):
    code = f"""
        import io, numpy
        from PIL import Image

        def handle(data, context):
            if data is None:
                return None
            images = [numpy.array(Image.open(io.BytesIO(row["body"]))) for row in data]
            {body}
    """
    model = {"modelName": "m", "handler": "h.py", "configFile": "c.yaml"}
    write(folder / "MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
    write(folder / "c.yaml", "batchSize: 3")
    return write(folder / "h.py", code).parent


@pytest.mark.parametrize(
    ("body", "severity", "cause"),
    [
        ("return [images[0].shape]", "error", "batch of 3 requests, the handler returned 1 reply"),
        ("return [images[0].shape] * len(data)", "error", "reply to another's request"),
        ("(only,) = images; return [only.shape]", "error", "fails on a batch of 3."),
        ("return [x.shape for x in numpy.stack(images)]", "warning", "photos of two sizes"),
    ],
)
@pytest.mark.slow
def test_check_tries_a_full_batch(tmp_path, body, severity, cause):
    (finding,) = pixserve.check(handled_by(tmp_path, body)).findings
    assert (finding.kind, finding.severity) == ("batch", severity) and cause in finding.cause


def test_an_empty_weights_file_fails_only_an_archive_that_opens_it(tmp_path):
    (tmp_path / "model.pt").touch()
    report = pixserve.check(handled_by(tmp_path, "return [x.shape for x in images]"))
    assert report.ok and [f.file for f in report.findings] == ["model.pt"]
    report = pixserve.check(handled_by(tmp_path, "return [numpy.load('model.pt')]"))
    assert any("empty" in text for text in errors_of(report))


def test_a_part_that_an_installed_package_lacks_is_named_with_its_version(tmp_path):
    import numpy

    (error,) = errors_of(pixserve.check(handled_by(tmp_path, "from numpy.gone import it")))
    assert f"numpy {numpy.__version__} is installed, but has no `numpy.gone`" in error
