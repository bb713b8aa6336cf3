"""`pixserve run --engine ray`, on a Ray of its own."""

import pytest

import pixserve
from pixserve.handlers import errors
from tests.contract.gates import QUICK
from tests.s3_server import s3  # noqa: F401
from tests.support import UPSCALER, command, decibels, noise, pixels_of, quickly, saved, write

ON_RAY = {"engine": "ray", "workers": 1, **QUICK}


@pytest.mark.slow
def test_a_folder_gives_what_the_local_run_gives_and_resumes(tmp_path):
    source, ours, local = tmp_path / "in", tmp_path / "ray", tmp_path / "local"
    (source / "deep").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "a.jpg", "deep/b.png", "caf\udce9.png"]):
        (source / name).write_bytes(saved(noise(16, 20 + seed, seed)))
    (source / "cut.png").write_bytes(saved(noise(16, 16))[:100])
    (source / "large.png").write_bytes(saved(noise(64, 64)))

    expected = pixserve.run(UPSCALER, source, local, max_bytes=5000, **QUICK)
    report = pixserve.run(UPSCALER, source, ours, max_bytes=5000, **ON_RAY)
    names = sorted(path.relative_to(local) for path in expected.written)
    assert len(names) == 4 and sorted(path.relative_to(ours) for path in report.written) == names
    for name in names:
        assert decibels(ours / name, local / name) >= 50
    assert len(expected.failed) == 2
    assert {k: repr(v) for k, v in report.failed.items()} == {
        k: repr(v) for k, v in expected.failed.items()
    }

    for path in report.failed:
        path.unlink()
    done = command("run", UPSCALER, source, "-o", ours, "--engine", "ray", "--workers", 2,
                   "--set", "precision=fp32")  # fmt: skip
    assert (done.returncode, done.stdout.strip()) == (0, f"{ours}: 4 already done")
    assert len(pixserve.run(UPSCALER, source, ours, **QUICK).skipped) == 4, "also without Ray"


@pytest.mark.slow
def test_an_s3_prefix_in_and_out_and_resumed(s3):  # noqa: F811
    pictures = {"a": noise(16, 16, 1), "x/b": noise(16, 24, 2)}
    for name, pixels in pictures.items():
        s3.put(f"in/{name}.jpg", saved(pixels))
    places = s3.uri("in"), s3.uri("in/out")
    report = pixserve.run(UPSCALER, *places, **ON_RAY)
    results = [s3.uri(f"in/out/{name}.png") for name in pictures]
    assert (sorted(map(str, report.written)), report.failed) == (results, {})
    for uri, pixels in zip(results, pictures.values(), strict=True):
        assert decibels(s3.read(uri), quickly()(pixels)) >= 50
    for options in ON_RAY, QUICK:
        again = pixserve.run(UPSCALER, *places, **options)
        assert (sorted(map(str, again.skipped)), again.written) == (results, [])


@pytest.mark.slow
def test_a_file_that_kills_its_worker_fails_alone(tmp_path):
    script = """
        import io, os
        from PIL import Image
        def load_model(path): return None
        def predict(model, payload):
            image = Image.open(io.BytesIO(payload))
            return os._exit(1) if image.width == 13 else image
    """
    (tmp_path / "in").mkdir()
    for width in range(10, 18):
        (tmp_path / f"in/{width}.png").write_bytes(saved(noise(8, width)))
    script = write(tmp_path / "fragile.py", script)
    report = pixserve.run(UPSCALER, tmp_path / "in", tmp_path / "out", script=script, **ON_RAY)
    assert {k.name: type(v) for k, v in report.failed.items()} == {"13.png": errors.WorkerDied}
    assert sorted(pixels_of(path).shape[1] for path in report.written) == [
        10,
        11,
        12,
        *range(14, 18),
    ]


@pytest.mark.slow
def test_a_model_that_cannot_load_ends_the_run(tmp_path):
    script = write(tmp_path / "s.py", "def load_model(path): 1 / 0\ndef predict(model, body): pass")
    (tmp_path / "a.png").write_bytes(saved(noise(8, 8)))
    with pytest.raises(errors.ModelUnavailable, match="ZeroDivisionError"):
        pixserve.run(UPSCALER, tmp_path / "a.png", tmp_path / "b.png", script=script, **ON_RAY)
