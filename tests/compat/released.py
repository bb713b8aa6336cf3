"""What the releases 37e1369 and b6dcd03 promised: what their manuals show, and what they stored.

37e1369 wrote v1/, and b6dcd03 wrote v2/. The files that users write are as b6dcd03 read them. A
test in this folder that fails means that a user's code or files would break, so change the product,
and neither the test nor its files.
"""

import argparse
import json
import runpy
import sys
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import pytest

V1, V2 = Path(__file__).parent / "v1", Path(__file__).parent / "v2"
PLAIN = {"runtime": "torch", "precision": "fp32"}
ROLE = "arn:aws:iam::123456789012:role/serving"
SCRIPT = """
    import io
    from PIL import Image, ImageOps

    def load_model(path):
        return None

    def predict(model, payload):
        return ImageOps.mirror(Image.open(io.BytesIO(payload)))
"""
PROBE = """
    import pixserve.handlers
    from pixserve.handlers.errors import BadRequest


    class Probe(pixserve.handlers.ImageHandler):
        def initialize(self, context):
            self.steps = []
            super().initialize(context)

        def preprocess(self, picture):
            if picture.rgb.shape[1] == 13:
                raise BadRequest("Not that width.")
            if picture.rgb.shape[1] == 17:
                raise KeyError("a fault of the hook")
            self.steps = ["pre"]
            return super().preprocess(picture)

        def inference(self, picture):
            self.steps.append("run")
            return super().inference(picture)

        def postprocess(self, picture):
            return super().postprocess(picture).noting({"Steps": " ".join([*self.steps, "post"])})
"""


def stored(name):
    return json.loads((V1 / name).read_bytes())


def as_tar(archive, folder):
    """Packs the files of a .mar, unchanged, as the model.tar.gz that `deploy` uploads as it is."""
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder / "files")
    with tarfile.open(folder / "model.tar.gz", "w:gz") as tar:
        for path in (folder / "files").iterdir():
            tar.add(path, path.name)
    return folder / "model.tar.gz"


def status_of(*words):
    """Runs `python -m pixserve` in this process, which saves importing torch again."""
    line = ["pixserve", *map(str, words)]
    with mock.patch.object(sys, "argv", line), pytest.raises(SystemExit) as ended:
        runpy.run_module("pixserve", run_name="__main__")
    return ended.value.code or 0


class _Parsed(BaseException):
    pass


def parse_only(*words):
    """Gives the parser, the values and the unknown words of a command, which does not run."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *arguments, **options):
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse):
            raise _Parsed(parser, *parse(parser, *arguments, **options))

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_stop):
        # A harmless command goes first, so that a `deploy` can never run for real.
        for line in (["config"], list(words)):
            with pytest.raises(_Parsed) as stopped:
                status_of(*line)
    return stopped.value.args
