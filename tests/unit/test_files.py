import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pixserve
from pixserve.cli import main
from pixserve.handlers.errors import FileError
from pixserve.handlers.host import files
from tests.support import photo, pixels_of, quickly, saved

QUICK = {"runtime": "torch", "precision": "fp32"}
FLAGS = ["--set", "runtime=torch", "--set", "precision=fp32"]


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    (folder / "trip").mkdir(parents=True)
    files = {
        "a.jpg": saved(photo(10, 12), "JPEG"),
        "a.png": saved(photo(14, 16)),
        "b é.JPEG": saved(photo(), "JPEG"),
        "trip/a.webp": saved(photo(), "WEBP"),
        "no-suffix": saved(photo()),
        "notes.txt": b"not a photo",
        "._a.jpg": b"macOS clutter",
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def listing(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("[!.]*") if p.is_file())


def test_a_folder_keeps_its_tree_and_its_namesakes_apart(photos, tmp_path):
    out = tmp_path / "out"
    assert not pixserve.run("upscale-x2", photos, out, **QUICK).failed
    assert listing(out) == ["a.jpg.png", "a.png.png", "b é.png", "no-suffix.png", "trip/a.png"]
    assert np.array_equal(pixels_of(out / "a.png.png"), quickly()(photos / "a.png"))
    assert pixels_of(out / "a.jpg.png").shape == (20, 24, 3)


def test_equal_names_from_two_folders_are_both_kept(photos, tmp_path):
    shutil.copy(photos / "a.png", photos / "trip/A.png")
    pixserve.run("upscale-x2", [photos / "a.png", photos / "trip/A.png"], tmp_path / "o", **QUICK)
    assert listing(tmp_path / "o") == ["A.png-2.png", "a.png.png"]


def test_failures_are_listed_while_the_rest_finishes(photos, tmp_path, capsys):
    (photos / "0 cut.png").write_bytes(saved(photo())[:200])
    inputs = [str(photos), str(tmp_path / "gone.png")]
    assert main(["run", "upscale-x2", *inputs, "-o", str(tmp_path / "out"), *FLAGS]) == 1
    printed = capsys.readouterr()
    assert "5 written, 2 failed" in printed.out and "7/7" in printed.err
    assert "0 cut.png" in printed.err and "gone.png" in printed.err
    assert len(listing(tmp_path / "out")) == 5


def test_a_second_run_does_only_what_changed(photos, tmp_path):
    out = tmp_path / "out"
    pixserve.run("upscale-x2", photos, out, **QUICK)
    (out / "b é.png").unlink()
    (out / "a.jpg.png").write_bytes(b"cut")
    (photos / "no-suffix").write_bytes(saved(photo(5, 5)))
    with (out / ".pixserve-run.jsonl").open("a") as journal:
        journal.write('\n{"version": 1, "outp')
    report = pixserve.run("upscale-x2", photos, out, **QUICK)
    assert sorted(p.name for p in report.written) == ["a.jpg.png", "b é.png", "no-suffix.png"]
    assert len(pixserve.run("upscale-x2", photos, out, **QUICK).skipped) == 5
    assert len(pixserve.run("upscale-x2", photos, out, max_side=4, **QUICK).written) == 5


def test_an_input_is_never_overwritten(photos, tmp_path):
    before = (photos / "a.png").read_bytes()
    os.link(photos / "a.png", tmp_path / "same.png")
    for output in (photos / "a.png", tmp_path / "same.png", photos):
        with pytest.raises(FileError, match="overwrite the input"):
            pixserve.run("upscale-x2", photos / "a.png", output, **QUICK)
    assert (photos / "a.png").read_bytes() == before


@pytest.mark.parametrize("inside", [".", "out"])
def test_results_among_the_inputs_are_not_run_again(photos, inside):
    for _ in range(2):
        report = pixserve.run("upscale-x2", photos / "trip", photos / "trip" / inside, **QUICK)
    assert (len(report.written), len(report.skipped)) == (0, 1)


def test_the_suffix_picks_the_format(photos, tmp_path):
    pixserve.run("upscale-x2", photos / "a.png", tmp_path / "new/one.JPG", **QUICK)
    with Image.open(tmp_path / "new/one.JPG") as image:
        assert (image.format, image.size) == ("JPEG", (32, 28))


def test_a_full_disk_leaves_the_old_file_whole(photos, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    target = tmp_path / "out/one.png"
    target.parent.mkdir()
    target.write_bytes(b"old")
    monkeypatch.setattr(files.os, "fsync", full)
    report = pixserve.run("upscale-x2", photos / "a.png", target, **QUICK)
    assert "No space left" in str(report.failed[photos / "a.png"])
    assert list(target.parent.iterdir()) == [target] and target.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("run upscale-x2 a.png -o o.png --set rang=0..1", "Did you mean range"),
        ("run upscale-x2 a.png -o o.png --set range", "KEY=VALUE"),
        ("run upscale-x2 a.png -o o.png --set port=1", "no setting"),
        ("run upscale-x2 a.png -o o.png --config c.yaml", "no file 'c.yaml'"),
        ("run upscale-x2 a.png -o o.psd", "Use one of .png"),
        ("run upscale-x2 a.png a.jpg -o o.png", "need a folder"),
        ("run upscale-x2 z.png -o o.png", "no file z.png"),
        ("run a.png a.png -o o.png", "is a PNG image, not a model"),
        ("run gone.pt a.png -o o.png", "no file or known model"),
        ("build upscale-x2 -o m.zip", "must end in .mar"),
        ("build upscale-x2 -o m.mar --name a/b", "cannot be part of a URL"),
        ("serve --host 0.0.0.0", "--no-auth"),
        ("serve --port 70000", "65535"),
        ("serve --workers 0", "workers"),
        ("serve upscale-x2 upscale-x2", "same name"),
    ],
)
def test_a_mistake_prints_its_fix_and_writes_nothing(photos, monkeypatch, capsys, words, hint):
    monkeypatch.chdir(photos)
    before = listing(Path())
    assert main(words.split()) == 1
    printed = capsys.readouterr().err
    assert hint in printed and "Traceback" not in printed
    assert listing(Path()) == before
