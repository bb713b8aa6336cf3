"""An unexpected exception is laid at the door of whoever's code raised it."""

import pytest

import pixserve
from pixserve.cli import main
from tests.clips.test_all_frames import several
from tests.support import UPSCALER, one_weight_model, photo, saved, write

QUICK = {"runtime": "torch", "precision": "fp32", "range": "0..1"}
HOOK = """
    from pixserve.handlers import ImageHandler

    class Hook(ImageHandler):
        def inference(self, picture):
            return {}
"""


def failure(tmp_path, model=UPSCALER, **options):
    (source := tmp_path / "a.png").write_bytes(saved(photo(11, 13)))
    return str(pixserve.run(model, source, tmp_path / "out.png", **QUICK, **options).failed[source])


@pytest.mark.parametrize("part", ["wire.messages.encode_as", "models.pictures.finished"])
def test_a_bug_of_ours_says_so(tmp_path, monkeypatch, part):
    monkeypatch.setattr(f"pixserve.handlers.{part}", None)
    said = failure(tmp_path)
    assert said.startswith(f"pixserve itself failed in {part.split('.')[1]}.py line ")
    assert "TypeError" in said and "model" not in said


class Stricter:
    """As a class of a library's next release might be."""

    def __init__(self):
        pass


@pytest.mark.parametrize("part", ["conversion.Animation", "animation_writer.Stills"])
def test_a_bug_of_ours_in_a_clip_says_the_same(tmp_path, monkeypatch, part):
    monkeypatch.setattr(f"pixserve.handlers.clips.{part}", Stricter)
    (source := tmp_path / "a.gif").write_bytes(several("GIF"))
    error = pixserve.run(UPSCALER, source, tmp_path / "out.gif", **QUICK).failed[source]
    assert "pixserve itself failed in conversion.py line " in str(error)


def test_a_bug_of_ours_in_a_command_says_so(monkeypatch, capsys):
    monkeypatch.setattr("pixserve.api.build_model", None)
    assert main(["build", "upscale-x2", "-o", "never.mar"]) == 1
    assert "pixserve itself failed in api.py line" in capsys.readouterr().err


def test_a_model_and_a_hook_keep_their_own_faults(tmp_path):
    body = "return image * self.gain if image.shape[-1] != 13 else image.view(7)"
    weights, code = one_weight_model(tmp_path, body)
    said = failure(tmp_path, weights, model_file=code)
    assert said.startswith("The model failed on this input: net.py line 7")
    for number, result in enumerate(["1 / 0", "picture.noting(5)"]):
        said = failure(tmp_path, handler=write(tmp_path / f"hook{number}.py", HOOK.format(result)))
        assert f"hook{number}.py line 6" in said and "pixserve itself" not in said
