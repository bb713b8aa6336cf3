"""`pixserve run` and MODEL on a real S3 server."""

import hashlib
import json
import threading
from pathlib import Path

import pytest
import torch
from PIL import Image

import pixserve
from pixserve.archiver import remote
from pixserve.files.plan import plan_run
from pixserve.files.runner import run_locally
from pixserve.handlers import errors
from pixserve.s3 import S3Object
from tests.contract.gates import QUICK
from tests.s3_server import s3  # noqa: F401
from tests.support import ROOT, UPSCALER, decibels, noise, pixels_of, quickly, saved

# ruff: noqa: F811


def run(inputs, output, **options):
    return pixserve.run(UPSCALER, inputs, output, **QUICK, **options)


def texts(places):
    return sorted(map(str, places))


def animation(frames):
    more = [Image.fromarray(noise(8, 8, seed)) for seed in range(1, frames)]
    return saved(noise(8, 8), "GIF", save_all=True, append_images=more)


def test_a_folder_and_a_prefix_give_the_same_results_in_every_direction(s3, tmp_path):
    files = {name: saved(noise(8, 9 + i, i)) for i, name in enumerate(
        ["a.png", "a.jpg", "deep/b c+%é#?.png", "no-suffix", ".hidden.png", ".git/c.png"]
    )}  # fmt: skip
    files |= {"notes.txt": b"words", "empty.png": b"", "moves.gif": animation(3)}
    for name, content in files.items():
        (path := tmp_path / "in" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content)
        s3.put(f"in/{name}", content)
    s3.put("in2/beside.png", files["a.png"])
    local = run(tmp_path / "in", tmp_path / "out")
    expected = {p.relative_to(tmp_path / "out").as_posix(): p.read_bytes() for p in local.written}
    assert len(expected) == 5

    for source, out in [
        (s3.uri("in"), s3.uri("one")),
        (tmp_path / "in", s3.uri("two/")),
        (s3.uri("in/"), tmp_path / "three"),
    ]:
        read = Path.read_bytes if isinstance(out, Path) else s3.read
        report, top = run(source, out), f"{str(out).rstrip('/')}/"
        assert {str(each).removeprefix(top): read(each) for each in report.written} == expected
        assert [each.name for each in report.failed] == ["empty.png"]
        again = run(source, out)
        assert (texts(again.skipped), again.written) == (texts(report.written), [])


def test_one_object_can_have_its_result_named(s3, tmp_path):
    photo = s3.put("a.png", saved(pixels := noise(16, 16)))
    assert texts(run(photo, s3.uri("b.webp")).written) == [s3.uri("b.webp")]
    assert s3.client.head_object(Bucket=s3.bucket, Key="b.webp")["ContentType"] == "image/webp"
    run(photo, tmp_path / "b.png")
    assert decibels(tmp_path / "b.png", quickly()(pixels)) > 50
    run(photo, s3.uri("folder"))
    assert s3.keys() == ["a.png", "b.webp", "folder/a.png"]


def test_no_object_is_lost(s3):
    s3.put("in/a.jpg", saved(noise(8, 8)))
    s3.put("in/out/a.png", b"an original")
    (result,) = run(s3.uri("in/a.jpg"), s3.uri("in/out")).written
    assert s3.read(s3.uri("in/out/a.kept-1.png")) == b"an original"
    first = s3.read(result)
    s3.put("in/a.jpg", saved(noise(8, 8, 1)))
    report = run(s3.uri("in"), s3.uri("in/out"))
    assert texts(report.moved.values()) == [s3.uri("in/out/a.kept-2.png")]
    assert s3.read(s3.uri("in/out/a.kept-2.png")) == first != s3.read(result)
    assert not run(s3.uri("in"), s3.uri("in/out"), output_width=9).moved, "its own earlier result"
    with pytest.raises(errors.FileError, match="would overwrite the input"):
        run(s3.uri("in/out/a.kept-1.png"), s3.uri("in/out/a.kept-1.png"))


def test_objects_that_change_during_a_run(s3):
    for name in "abc":
        s3.put(f"in/{name}.png", saved(noise(8, 8)))
    plan = plan_run([s3.uri("in")], s3.uri("out"), None, None)
    s3.put("in/a.png", saved(noise(8, 8, 1)))
    s3.client.delete_object(Bucket=s3.bucket, Key="in/b.png")
    s3.put("out/c.png", b"somebody else's")
    report = run_locally(quickly(), plan, False)
    assert texts(report.failed) == [s3.uri("in/a.png"), s3.uri("in/b.png")]
    assert s3.read(s3.uri("out/c.kept-1.png")) == b"somebody else's"


def test_an_object_that_cannot_be_looked_at_fails_alone(s3, monkeypatch):
    s3.put("in/a.png", saved(noise(8, 8)))
    s3.put("in/b.gif", animation(2))
    walk = S3Object.walk

    def walk_and_delete(self):
        found = list(walk(self))
        if found:
            s3.client.delete_object(Bucket=s3.bucket, Key="in/b.gif")
        return iter(found)

    monkeypatch.setattr(S3Object, "walk", walk_and_delete)
    report = run(s3.uri("in"), s3.uri("out"))
    assert (s3.keys("out"), texts(report.failed)) == (["out/a.png"], [s3.uri("in/b.gif")])


def test_a_run_stops_while_s3_is_away_and_goes_on_later(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    for number in range(30):
        s3.put(f"in/{number}.jpg", saved(noise(8, 8, number)))
    run(s3.uri("in/7.jpg"), tmp_path)
    plan = plan_run([s3.uri("in")], str(tmp_path), None, None)
    with s3.stopped():
        report = run_locally(quickly(), plan, False)
        with pytest.raises(errors.FileError, match=r"Cannot .*Could not connect"):
            run(s3.uri("in"), tmp_path)
    assert (len(report.skipped), len(report.failed), len(report.unfinished)) == (1, 1, 28)
    assert len(run(s3.uri("in"), tmp_path).written) == 29


def test_reads_and_writes_wait_for_s3_together(s3, monkeypatch):
    def together(method):
        meeting = threading.Barrier(8, timeout=30)
        return lambda *arguments: (meeting.wait(), method(*arguments))[1]

    for number in range(8):
        s3.put(f"in/{number}.png", saved(noise(8, 8)))
    monkeypatch.setattr(S3Object, "read", together(S3Object.read))
    monkeypatch.setattr(S3Object, "write", together(S3Object.write))
    assert len(run(s3.uri("in"), s3.uri("out")).written) == 8


def test_a_name_that_s3_cannot_hold_fails_alone(s3, tmp_path):
    for name in "caf\udce9.png", "z.png":
        (tmp_path / name).write_bytes(saved(noise(8, 8)))
    report = run(tmp_path, s3.uri())
    assert s3.keys() == ["z.png"] and "UTF-8" in str(*report.failed.values())


def test_a_released_result_is_no_input_and_is_not_lost(s3):
    v1 = ROOT / "tests/compat/v1"
    s3.put("a.jpg", (v1 / "photo.png").read_bytes())
    old = (v1 / "s3-result.png").read_bytes()
    s3.put("a.png", old, **json.loads((v1 / "s3-result.json").read_text()))
    assert texts(run(s3.uri(), s3.uri()).written) == [s3.uri("a.png")]
    assert old in [s3.read(s3.uri(key)) for key in s3.keys("a")]
    assert texts(run(s3.uri(), s3.uri()).skipped) == [s3.uri("a.png")]


@pytest.mark.parametrize(
    ("source", "variables", "said"),
    [
        ("s3://{}/in/absent.png", {}, "There is nothing at"),
        ("s3://absent/in", {}, "Cannot list s3://absent/in: .*does not exist"),
        ("s3://key:s3cret@host/in", {}, "names no bucket"),
        ("s3://", {}, "names no bucket"),
        ("s3:/{}/in", {}, "s3://BUCKET/KEY as text"),
        ("gs://{}/in", {}, "starts with gs://"),
        ("s3://{}/in", {"AWS_SECRET_ACCESS_KEY": "s3cret"}, "credentials are wrong"),
        ("s3://{}/in", {"AWS_ENDPOINT_URL": "s3cret"}, "AWS_ENDPOINT_URL is no URL"),
    ],
)
def test_a_mistake_is_named(s3, tmp_path, monkeypatch, source, variables, said):
    good = s3.put("in/a.png", saved(noise(8, 8)))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(errors.PixserveError, match=said) as refused:
        run([source.format(s3.bucket), good], tmp_path / "out")
    assert "s3cret" not in str(refused.value) and not (tmp_path / "out").exists()


def test_a_model_is_fetched_once_and_again_when_its_object_changes(s3, tmp_path, empty_cache):
    uri, pixels = s3.put("models/x#2.pt", UPSCALER.read_bytes()), noise(16, 16)
    assert (pixels_of(quickly(uri)(pixels)) == pixels_of(quickly()(pixels))).all()
    before = (path := remote.fetch(uri)).stat()
    assert remote.fetch(uri).stat().st_ino == before.st_ino
    torch.save({"other": torch.ones(1)}, other := tmp_path / "other.pt")
    s3.put("models/x#2.pt", other.read_bytes())
    assert remote.fetch(uri).read_bytes() == other.read_bytes()
    assert path.read_bytes() == UPSCALER.read_bytes(), "a server may still be using it"
    assert remote.fetch(f"{uri}#sha256={hashlib.sha256(other.read_bytes()).hexdigest()}").is_file()
    with pytest.raises(errors.ModelError, match="its SHA-256 is"):
        remote.fetch(f"{uri}#sha256={'0' * 64}")
    with pytest.raises(errors.ModelError, match="no such object"):
        remote.fetch(s3.uri("models/absent.pt"))


def test_a_model_of_several_objects(s3, empty_cache):
    uri = s3.put("ir/net.xml", b"<net/>")
    with pytest.raises(errors.ModelError, match=r"net\.bin: net\.xml needs it"):
        remote.fetch(uri)
    for weights in b"first", b"retrained":
        s3.put("ir/net.bin", weights)
        assert remote.fetch(uri).with_suffix(".bin").read_bytes() == weights
    s3.put("ir/deep/labels.txt", b"cat")
    s3.put("ir2/beside.txt", b"dog")
    for prefix in "ir", "ir/":
        folder = remote.fetch(s3.uri(prefix))
        found = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*.*"))
        assert (folder.name, found) == ("ir", ["deep/labels.txt", "net.bin", "net.xml"])
