"""A full disk, a corrupt cache and a cut-off archive give a clear message and lose nothing."""

import logging
import os
import random
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from pixserve import cli
from pixserve.archiver.requirements import install_missing
from pixserve.serving.gateway import log
from tests.contract.gates import archive
from tests.served.test_scripts import tiny_wheel
from tests.servers import ping, post, serve_command, worker_processes
from tests.support import PIXSERVE, decibels, eventually, files_below, noise, photo, saved, write

QUICK = ["--set", "runtime=torch", "--set", "precision=fp32"]


class SmallDisk:
    """A real tmpfs in a namespace of its own. `pixserve` runs in there; we look in by `view`."""

    def __init__(self, path, holder):
        self.path, self.view = path, Path(f"/proc/{holder.pid}/root{path}")
        enter = ["nsenter", "-t", str(holder.pid), "-U", "-m", "--preserve-credentials"]
        self.pixserve = [*enter, *PIXSERVE]

    def fill(self, leaving=0):
        with suppress(OSError), (self.view / "filler").open("ab") as file:
            file.write(bytes(shutil.disk_usage(self.view).free - leaving))

    def command(self, *words, **variables):
        environment = os.environ | {key: str(value) for key, value in variables.items()}
        words = [*self.pixserve, *map(str, words)]
        return subprocess.run(words, env=environment, capture_output=True, text=True)

    def names(self):
        return sorted(path.name for path in self.view.iterdir())


@pytest.fixture
def disk(tmp_path_factory):
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("a small disk needs Linux's unshare and nsenter")
    # Short, or the server would take another temp folder.
    path = tmp_path_factory.mktemp("d")
    mount = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && cat'
    with subprocess.Popen(
        ["unshare", "-rm", "sh", "-c", mount, path], stdin=-1, stdout=-1
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine does not let a user mount a tmpfs")
        yield SmallDisk(path, holder)


def files_in(folder):
    return [path for path in files_below(folder) if path.stat().st_size]


def assert_says(done, *hints):
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert all(hint in done.stderr for hint in hints), done.stderr


@pytest.mark.parametrize("name", ["model.mar", "out.png"])
def test_a_full_disk_leaves_the_earlier_result_whole(disk, tmp_path, name):
    (disk.view / name).write_bytes(b"earlier")
    (tmp_path / "in.png").write_bytes(saved(noise(99, 99)))
    disk.fill(leaving=8192)
    words = (
        ["build", "upscale-x2"] if ".mar" in name else ["run", "upscale-x2", tmp_path / "in.png"]
    )
    assert_says(disk.command(*words, *QUICK, "-o", disk.path / name), name, "No space", "Make room")
    assert disk.names() == ["filler", name] and (disk.view / name).read_bytes() == b"earlier"


@pytest.mark.parametrize("action", ["serve", "serve an archive", "build"])
def test_a_full_temp_folder_is_named_and_left_clean(disk, tmp_path, action):
    disk.fill(leaving=2**16)
    model = archive(tmp_path / "m.tar.gz") if "archive" in action else "upscale-x2"
    flags = ["-o", tmp_path / "m.mar"] if action == "build" else ["--port", "0"]
    assert_says(disk.command(action.split()[0], model, *flags, TMPDIR=disk.path), "TMPDIR")
    assert disk.names() == ["filler"] and not (tmp_path / "m.mar").exists()


@pytest.mark.slow
def test_a_server_outlives_a_disk_that_fills(disk, tmp_path):
    places = {"TMPDIR": str(disk.path), "PIXSERVE_CACHE": str(disk.path / "cache")}
    with (
        (tmp_path / "errors").open("w") as errors,
        serve_command(
            *(*QUICK, "--log-file", disk.path / "log"),
            program=disk.pixserve,
            env=os.environ | places,
            stderr=errors,
        ) as server,
    ):
        disk.fill()
        assert all(post(server, "x" * 300).status_code == 404 for _ in range(40))
        refused = disk.command("replace", "upscale-x2", "--port", server.port)
        assert_says(refused, "No space", "Nothing was replaced")
        worker_processes(server.pid)[0].kill()
        eventually(lambda: "A worker died" in (tmp_path / "errors").read_text())
        assert post(server, "upscale-x2", saved(photo())).ok and ping(server).ok
        (disk.view / "filler").unlink()
        post(server, "later")
        eventually(lambda: "/predictions/later 404" in (disk.view / "log").read_text())
    said = (tmp_path / "errors").read_text()
    assert said.count("Serving goes on") == 1 and "Traceback" not in said


def test_the_log_is_bounded(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(log, "FILE_BYTES", 2000)
    caplog.set_level(logging.INFO, "pixserve")
    with log.logging_to(tmp_path / "log"):
        for number in range(200):
            log.log_request("::1", "GET", f"/{number}?a", 400, 0, 1, "E", "a\nb" * 9999)
    sizes = [path.stat().st_size for path in tmp_path.iterdir()]
    assert len(sizes) == 5 and max(sizes) <= 2000
    assert " GET /199 400 0B 1ms E: a\\nb" in (tmp_path / "log").read_text().splitlines()[-1]


@pytest.mark.slow
def test_a_corrupt_or_full_cache_changes_no_result(disk, tmp_path):
    def run(cache, name):
        words = ["run", "upscale-x2", tmp_path / "in.png", "-o", tmp_path / name]
        done = disk.command(*words, "--set", "runtime=onnxruntime", PIXSERVE_CACHE=cache)
        assert done.returncode == 0, done.stderr
        assert decibels(tmp_path / name, tmp_path / "first.png") > 60
        return done.stderr

    pytest.importorskip("onnxruntime")
    (tmp_path / "in.png").write_bytes(saved(photo()))
    run(tmp_path / "cache", "first.png")
    files = files_in(tmp_path / "cache")
    for path in files:
        path.write_bytes(path.read_bytes()[::-1])
    said = run(tmp_path / "cache", "second.png")
    assert files and all(f"{path} in the cache is damaged" in said for path in files)
    disk.fill()
    run(disk.path, "third.png")
    assert files_in(disk.view) == [disk.view / "filler"]


def test_damaged_packages_are_installed_again(tmp_path, empty_cache, caplog):
    wanted = write(tmp_path / "r.txt", f"--no-index\n{tiny_wheel(tmp_path)}")
    module = install_missing(wanted) / "tiny_requirement.py"
    module.write_text("VALUE = 8")
    assert install_missing(wanted) == module.parent and module.read_text() == "VALUE = 7"
    assert "in the cache is damaged" in caplog.text


@pytest.mark.parametrize("name", ["m.mar", "m.tar.gz"])
def test_an_archive_cut_off_anywhere_says_so(tmp_path, capsys, name):
    whole = archive(tmp_path / name).read_bytes()
    ends = [len(whole) - lost for lost in (1, 4, 8, 9, 22, 100)]
    for length in [4, 30, *ends, *random.Random(0).sample(range(4, len(whole)), 6)]:
        (tmp_path / name).write_bytes(whole[:length])
        for words in (["serve", "--port", "0"], ["build", "-o", str(tmp_path / "new.mar")]):
            assert cli.main([*words, str(tmp_path / name)]) == 1
            said = capsys.readouterr().err
            assert name in said and "cut off" in said, length
    assert not (tmp_path / "new.mar").exists()
