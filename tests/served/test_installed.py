"""pixserve installed outside the checkout. Its dependencies are borrowed from this environment."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.servers import post, serve_command
from tests.support import ROOT, decibels, photo, quickly, saved


def run(*words, **options):
    return subprocess.run(
        list(map(str, words)), check=True, capture_output=True, text=True, **options
    )


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout's files as they are now, committed afresh."""
    folder = tmp_path_factory.mktemp("repository")
    ignored = [".*", "build", "dist", "*.egg-info", "*.so", "__pycache__"]
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*ignored), dirs_exist_ok=True)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-m.",
        cwd=folder,
    )
    return folder


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
@pytest.mark.slow
def test_it_serves_the_default(repository, tmp_path, route):
    target = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
        (target,) = tmp_path.glob("*.whl")
        tops = {name.split("/")[0].partition("-")[0] for name in zipfile.ZipFile(target).namelist()}
        assert tops == {"pixserve"}
    if route == "sdist":
        run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "-o", tmp_path, repository)
        (target,) = tmp_path.glob("*.tar.gz")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *flags, target, cwd=tmp_path)

    where = run(python, "-c", "import pixserve.handlers as h; print(h.__file__)", cwd=tmp_path)
    assert where.stdout.startswith(str(packages))
    program = [tmp_path / "venv/bin/pixserve"]
    assert list(packages.glob("pixserve/handlers/targets/cpu/*.so"))
    assert (packages / "pixserve-telemetry.pth").is_file()
    settings = ["--set", "runtime=native", "--set", "precision=fp32"]
    with serve_command(*settings, program=program, cwd=tmp_path) as server:
        reply = post(server, "upscale-x2", saved(photo()))
    assert reply.headers["X-Pixserve-Runtime"].startswith("native")
    assert decibels(reply.content, quickly()(photo())) > 45
