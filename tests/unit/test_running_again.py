"""What a second `run` takes for done, what it keeps, and which files it finds."""

import hashlib
import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import pixserve
from pixserve.cli import main
from pixserve.handlers.host.files import write_atomically
from tests.support import UPSCALER, noise, one_weight_model, photo, pixels_of, quickly, saved, write

QUICK = {"runtime": "torch", "precision": "fp32"}
JOURNAL = ".pixserve-run.jsonl"
ENGINES = ["local", pytest.param("ray", marks=pytest.mark.slow)]


def put(path, seed):
    """Every such file has the same size and time, as a camera with no clock writes them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saved(noise(8, 8, seed), "BMP"))
    os.utime(path, (315532800, 315532800))
    return path


def run(inputs, out, model=UPSCALER, engine="local", **options):
    options |= {"workers": 1} if engine == "ray" else {}
    return pixserve.run(model, inputs, out, engine=engine, **QUICK | options)


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != JOURNAL)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_second_card_at_the_same_path_gets_results_and_the_first_keeps_its_own(tmp_path, engine):
    card, out = tmp_path / "card", tmp_path / "out"
    put(card / "IMG_1.bmp", 1)
    run(card, out)
    first = (out / "IMG_1.png").read_bytes()
    second = put(card / "IMG_1.bmp", 2)
    assert run(card, out, engine=engine).moved == {out / "IMG_1.png": out / "IMG_1.kept-1.png"}
    assert (out / "IMG_1.kept-1.png").read_bytes() == first
    assert np.array_equal(pixels_of(out / "IMG_1.png"), quickly()(second))
    assert run(card, out).skipped == [out / "IMG_1.png"]


def test_files_are_known_by_content_and_not_by_place_or_time(tmp_path):
    out = tmp_path / "out"
    inputs = [put(tmp_path / "in" / name, 0) for name in ("a.bmp", "b.bmp")]
    run(inputs, out)
    before = (out / "b.png").stat()
    (out / "b.png").write_bytes(retouched := bytes(before.st_size))
    os.utime(out / "b.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime(out / "a.png", (0, 0))
    inputs[0].touch()
    report = run((tmp_path / "in").rename(tmp_path / "moved"), out)
    assert (report.skipped, report.written) == ([out / "a.png"], [out / "b.png"])
    assert (out / "b.kept-1.png").read_bytes() == retouched


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_journal_keeps_all_of_its_results(tmp_path, version):
    folder, out, lines = tmp_path / "in", tmp_path / "out", []
    out.mkdir()
    for name, seed in ("same", 1), ("rounded", 2), ("other", 3):
        result = np.array(quickly()(put(folder / f"{name}.bmp", seed)))
        result[0, 0] ^= name == "rounded"
        (path := out / f"{name}.png").write_bytes(saved(result))
        entry = {"version": version, "output": path.name, "recipe": hashlib.sha256().hexdigest()}
        entry |= {"input": f"../in/{name}.bmp"} if version == 2 else {}
        lines.append(entry | {"written": [path.stat().st_size, path.stat().st_mtime_ns]})
    (out / JOURNAL).write_text("\n".join(map(json.dumps, lines)))
    before = files_in(out)
    put(folder / "other.bmp", 4)
    report = run(folder, out)
    assert (len(report.skipped), report.written) == (2, [out / "other.png"])
    before["other.kept-1.png"] = before.pop("other.png")
    assert before.items() < files_in(out).items() and len(files_in(out)) == 4
    assert len(run(folder, out).skipped) == 3


RAMP = np.repeat(np.linspace(0, 255, 1400, dtype=np.uint8), 900 * 3).reshape(1400, 900, 3)
HALFWAY_TO_THE_MEDIAN = "return (image * self.gain + image.flatten(1).median()) / 2"
"""No bands can compute it, and each tile has another median."""


@pytest.mark.parametrize("engine", ENGINES)
def test_more_memory_redoes_what_was_tiled_and_nothing_else(tmp_path, engine):
    weights, code = one_weight_model(tmp_path, HALFWAY_TO_THE_MEDIAN)
    (folder := tmp_path / "in").mkdir()
    (folder / "large.png").write_bytes(saved(RAMP))
    (folder / "small.png").write_bytes(saved(photo()))

    def written(engine="local", **settings):
        options = {"model_file": code, "range": "0..1", **settings}
        report = run(folder, tmp_path / "out", weights, engine, **options)
        assert not report.failed
        return sorted(path.name for path in report.written)

    assert written(engine, memory_mb=20, tiles=True) == ["large.png", "small.png"]
    tiled = pixels_of(tmp_path / "out/large.png")
    assert written(memory_mb=20, tiles=True) == written(memory_mb=18, tiles=True) == []
    assert written(memory_mb=1000) == ["large.png"]
    exact = pixels_of(tmp_path / "out/large.png").astype(int)
    assert abs(exact - (RAMP / 2 + 127 / 2)).max() <= 1 < abs(exact - tiled).max()
    assert written(memory_mb=2000) == written(memory_mb=20, tiles=True) == []
    assert sorted(files_in(tmp_path / "out")) == ["large.png", "small.png"]


def test_more_memory_does_not_go_on_from_a_clips_tiled_segments(tmp_path):
    weights, code = one_weight_model(tmp_path, HALFWAY_TO_THE_MEDIAN)
    first, second = Image.fromarray(RAMP), Image.fromarray(RAMP[::-1])
    first.save(source := tmp_path / "a.tif", save_all=True, append_images=[second])
    options = {"model_file": code, "range": "0..1", "tiles": True}
    (target := tmp_path / "out/a.tif").mkdir(parents=True)  # so that only the segments are made
    assert run(source, target.parent, weights, memory_mb=20, **options).failed
    target.rmdir()
    assert run(source, target.parent, weights, memory_mb=1000, **options).written == [target]
    assert abs(pixels_of(target) - (RAMP / 2 + 127 / 2)).max() <= 1


def test_links_are_followed_and_loops_are_named(tmp_path, capsys):
    folder, out = tmp_path / "in", tmp_path / "out"
    put(folder / "day/a.bmp", 0)
    put(tmp_path / "elsewhere/b.bmp", 1)
    links = {"best.bmp": "day/a.bmp", "today": "day", "shared": "../elsewhere", "day/up": ".."}
    links |= {"above": "..", "x.bmp": "y.bmp", "y.bmp": "x.bmp", "unmounted": "../nowhere"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    flags = ["--set", "runtime=torch", "--set", "precision=fp32"]
    words = ["run", "upscale-x2", str(folder), str(folder / "best.bmp"), "-o", str(out), *flags]
    assert main(words) == 1
    assert sorted(files_in(out)) == ["best.png", "day/a.png", "shared/b.png", "today/a.png"]
    printed = capsys.readouterr()
    assert "4 written, 2 failed" in printed.out
    assert all(f"/{name}'" in printed.err for name in ("up", "above", "x.bmp", "unmounted"))


def test_links_among_links_do_not_multiply(tmp_path):
    for level in range(20):
        (tmp_path / f"{level}").mkdir()
        for name in "ab":
            (tmp_path / f"{level}/{name}").symlink_to(f"../{level + 1}")
    put(tmp_path / "20/deep.bmp", 0)
    assert len(run(tmp_path / "0", tmp_path / "out").written) == 2


def test_a_killed_writers_file_is_removed_and_a_live_ones_is_not(tmp_path):
    out = tmp_path / "out"
    run(put(tmp_path / "in/deep/a.bmp", 0).parents[1], out)
    killed = """if True:
        import os, pathlib, sys
        from pixserve.handlers.host.files import write_atomically
        with write_atomically(pathlib.Path(sys.argv[1])):
            os.kill(os.getpid(), 9)
    """
    status = subprocess.run([sys.executable, "-c", killed, out / "deep/b.png"]).returncode
    assert status == -signal.SIGKILL and list(out.rglob("*.part"))
    write(out / ".film.part", "a download")
    with write_atomically(out / "deep/live.png") as file:
        run(tmp_path / "in", out)
        file.write(b"whole")
    assert sorted(files_in(out)) == [".film.part", "deep/a.png", "deep/live.png"]


SCRIPT = """
    import io, sys
    from PIL import Image

    def load_model(path):
        pass

    def predict(model, payload):
        picture = Image.open(io.BytesIO(payload))
        if picture.width == 9:
            sys.exit(3)
        picture.save(file := io.BytesIO(), "WEBP", quality=30)
        return file.getvalue()
"""


@pytest.mark.parametrize("engine", ENGINES)
def test_a_scripts_own_file_is_written_as_it_is(tmp_path, engine):
    source, out = put(tmp_path / "in/a.bmp", 0), tmp_path / "out"
    (exits := tmp_path / "in/0.png").write_bytes(saved(photo(9, 9)))
    Image.open(source).save(own := io.BytesIO(), "WEBP", quality=30)
    script = write(tmp_path / "script.py", SCRIPT)
    report = run(source.parent, out, engine=engine, script=script)
    assert files_in(out) == {"a.webp": own.getvalue()}
    assert "script.py line 11" in str(report.failed[exits])
    assert run(source.parent, out, script=script).skipped == [out / "a.webp"]
    for name in "named.webp", "named.png":
        run(source, tmp_path / name, script=script)
    assert (tmp_path / "named.webp").read_bytes() == own.getvalue()
    with Image.open(tmp_path / "named.png") as converted:
        assert converted.format == "PNG"
        assert np.array_equal(converted, pixels_of(own.getvalue()))
    in_place = run(tmp_path / "named.webp", f"{tmp_path}/", script=script)
    assert "overwrite the input" in str(in_place.failed[tmp_path / "named.webp"])
    assert (tmp_path / "named.webp").read_bytes() == own.getvalue()
