"""`run` destroys no file in its output folder, and stops when that folder takes no more."""

import errno
import os
import random
import shutil

import numpy as np
import pytest

import pixserve
from pixserve.cli import main
from pixserve.files.plan import plan_run
from tests.support import noise, pixels_of, saved

QUICK = {"runtime": "torch", "precision": "fp32"}
FLAGS = ["--set", "runtime=torch", "--set", "precision=fp32"]


def put(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saved(noise(8, 8, seed), "JPEG" if path.suffix == ".jpg" else "PNG"))
    return path


def contents(folder):
    return {p.name: p.read_bytes() for p in folder.glob("[!.]*") if p.is_file()}


def test_an_original_in_a_results_place_is_moved_aside(tmp_path, capsys):
    cat, dog, original = (
        put(tmp_path / n, i) for i, n in enumerate(["cat.jpg", "dog.jpg", "cat.png"])
    )
    before = original.read_bytes()
    assert main(["run", "upscale-x2", str(cat), str(dog), "-o", str(tmp_path), *FLAGS]) == 0
    assert (tmp_path / "cat.kept-1.png").read_bytes() == before
    assert pixels_of(original).shape == (16, 16, 3)
    printed = capsys.readouterr()
    assert "cat.kept-1.png" in printed.err and "1 moved aside" in printed.out


def test_a_pipe_or_a_device_in_a_folder_is_named_and_left_out(tmp_path, caplog):
    folder = put(tmp_path / "in/cat.jpg", 0).parent
    os.mkfifo(folder / "pipe.png")
    (folder / "null.png").symlink_to(os.devnull)
    plan = plan_run([folder], str(tmp_path / "out"), None, None)
    assert [item.source.name for item in plan.items] == ["cat.jpg"]
    assert "pipe.png' is left out" in caplog.text


def test_namesakes_from_two_runs_both_survive_and_do_not_pile_up(tmp_path):
    folders, out = [put(tmp_path / f"{n}/IMG_1.jpg", n).parent for n in (1, 2)], tmp_path / "out"
    results = set()
    for folder in folders * 3:
        pixserve.run("upscale-x2", folder, out, **QUICK)
        results.add((out / "IMG_1.png").read_bytes())
        assert set(contents(out).values()) == results
    assert len(results) == 2 and len(contents(out)) == 3


def test_an_earlier_result_of_the_same_input_is_replaced_even_after_a_move(tmp_path):
    put(tmp_path / "a/in/x.jpg", 0)
    pixserve.run("upscale-x2", tmp_path / "a/in", tmp_path / "a/out", **QUICK)
    shutil.move(tmp_path / "a", tmp_path / "b")
    report = pixserve.run("upscale-x2", tmp_path / "b/in", tmp_path / "b/out", max_side=4, **QUICK)
    assert list(contents(tmp_path / "b/out")) == ["x.png"] and len(report.written) == 1


def test_a_retouched_result_and_a_link_survive_and_no_other_results_name_is_taken(tmp_path):
    inputs = [put(tmp_path / "in" / name, 0) for name in ("a.jpg", "a.kept-1.jpg", "b.jpg")]
    out, elsewhere = tmp_path / "out", put(tmp_path / "elsewhere.png", 1)
    pixserve.run("upscale-x2", inputs[0], f"{out}/", **QUICK)
    retouched = put(out / "a.png", 2).read_bytes()
    (out / "b.png").symlink_to(elsewhere)
    report = pixserve.run("upscale-x2", inputs, out, **QUICK)
    assert (out / "a.kept-2.png").read_bytes() == retouched
    assert (out / "b.kept-1.png").readlink() == elsewhere
    assert report.moved == {
        out / "a.png": out / "a.kept-2.png",
        out / "b.png": out / "b.kept-1.png",
    }


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_runs_and_edits_loses_a_file(tmp_path, seed):
    rng, out, must_survive = random.Random(seed), tmp_path / "out", set()
    names = ["a.jpg", "a.png", "A.jpg", "a.kept-1.jpg"]
    sources = [put(tmp_path / f"{n}" / rng.choice(names), n) for n in range(5)]
    for step in range(8):
        target = out / rng.choice(["a.png", "a.kept-1.png", "a.jpg.png"])
        if not target.exists():
            put(target, 100 + step)
        must_survive |= set(contents(out).values())
        pixserve.run("upscale-x2", rng.sample(sources, rng.randint(1, 3)), out, **QUICK)
        assert must_survive <= set(contents(out).values())


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EDQUOT])
def test_a_run_stops_at_the_first_write_that_its_folder_refuses(
    tmp_path, monkeypatch, capsys, number
):
    def refuse(_):
        if len(list(tmp_path.glob("out/*.png"))) >= 2:
            raise OSError(number, os.strerror(number))

    for n in range(20):
        put(tmp_path / f"in/{n:02}.jpg", n)
    monkeypatch.setattr(os, "fsync", refuse)
    assert main(["run", "upscale-x2", f"{tmp_path}/in", "-o", f"{tmp_path}/out", *FLAGS]) == 1
    printed = capsys.readouterr()
    assert printed.err.count(os.strerror(number)) == 1 and "02.png" in printed.err
    assert "2 written, 1 failed, 17 not done" in printed.out


@pytest.mark.slow
def test_a_run_on_ray_stops_too(tmp_path):
    for n in range(40):
        put(tmp_path / f"in/{n:02}.jpg", n)
    report = pixserve.run(
        "upscale-x2", tmp_path / "in", "/proc/out", engine="ray", workers=1, **QUICK
    )
    assert (len(report.failed), len(report.unfinished)) == (1, 39)


def test_a_name_that_cannot_be_written_stops_nothing_else(tmp_path):
    inputs = [put(tmp_path / f"in/{name}.jpg", 0) for name in "abc"]
    (tmp_path / "out/a.png").mkdir(parents=True)
    report = pixserve.run("upscale-x2", inputs, tmp_path / "out", **QUICK)
    assert list(report.failed) == inputs[:1] and len(report.written) == 2
    assert np.array_equal(*map(pixels_of, report.written))
