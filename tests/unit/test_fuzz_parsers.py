"""Seeded fuzzing of each parser that we wrote. PIXSERVE_FUZZ_RUNS makes it longer.

Whatever the bytes are, a parser gives a result or one of our own errors.
tests/formats/test_fuzz.py does the same for the tensor dialects.
"""

import base64
import gzip
import io
import json
import os
import random
import tarfile
import tempfile
import zipfile
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import ImageCms

from pixserve.archiver.chain_file import read_chain
from pixserve.archiver.config_file import read_settings
from pixserve.archiver.finding import ModelSpec
from pixserve.archiver.unpacking import unpack
from pixserve.checking.log_sources import read_log
from pixserve.checking.logs import diagnose
from pixserve.files.journal import NAME, FolderJournal
from pixserve.handlers.blobs import sniff
from pixserve.handlers.core.settings import Settings
from pixserve.handlers.errors import PixserveError, TooLarge
from pixserve.handlers.images.decode import decode
from pixserve.handlers.loading.source import Source
from pixserve.handlers.loading.state_dicts import check_choice, state_dicts
from pixserve.handlers.models.labels import read_labels
from pixserve.handlers.torchserve.frontend import parse_properties
from pixserve.handlers.wire.body import unwrap
from pixserve.handlers.wire.compression import inflated
from pixserve.handlers.wire.forms import parts_of
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.wire.options import request_choices
from pixserve.serving.gateway.routes import find_route
from tests import bloated
from tests.codec.files import cmyk_profile, exif, noise, npy, saved, with_chunks, with_profile

RUNS = int(os.environ.get("PIXSERVE_FUZZ_RUNS", 600))
PIXELS = noise(12, 16, 3)
PNG, DEEP = saved(PIXELS, "PNG"), imagecodecs.png_encode(noise(12, 16, 3, dtype=np.uint16))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PROFILE = PROFILE.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
EDGES = [b"\0", b"\xff", b"\xff" * 4, bytes(4), b"\x7f\xff\xff\xff", b"9" * 5000, b"\n", b"\r\n"]
EDGES += [bytes([byte]) for byte in b"\"',;:=*%&[]{}-#!\\\t\x80"]


def mutated(seed, rng):
    data = bytearray(seed)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = (rng.randrange(len(data) + 1) for _ in range(2))
        piece = rng.choice([rng.randbytes(1), rng.choice(EDGES), data[other : other + 30], b""])
        data[at : at + rng.choice([len(piece), len(piece), 0, 9])] = piece
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def picture(data, _=None):
    def admit(width, height):
        if width * height > 10_000:
            raise TooLarge("large")

    result = decode(data, admit)
    assert result.rgb.shape[2] == 3 and result.rgb.dtype in (np.uint8, np.uint16)


def with_any_profile(data, _):
    """A damaged profile never costs the picture."""
    try:
        picture(with_profile(DEEP, data))
    except PixserveError:
        pytest.fail("the picture was refused")


def from_file(read, name):
    def parse(data, folder):
        (folder / name).write_bytes(data)
        read(folder / name)

    return parse


def unpacked(path):
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        unpack(path, Path(folder))
    assert list(path.parent.iterdir()) == [path]


def archives():
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/b.txt", "text" * 9)
    with tarfile.open(fileobj=(tarred := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a/b.txt"))
    return [zipped.getvalue(), tarred.getvalue()[:1024], gzip.compress(tarred.getvalue(), mtime=0)]


def latin(data):
    return data.decode("latin-1")


def options(data, _):
    accept, _, rest = latin(data).partition("|")
    request_choices({"quality": data[-3:]}, {"accept": accept, "x-pixserve-max-side": rest[:-3]})


def setting(data, _):
    key, _, value = latin(data).partition("=")
    Settings().updated({key: value})


NESTED = b'Content-Disposition: form-data; name="f"\r\nContent-Type: multipart/mixed; boundary=y'
LOG = (
    b"Traceback (most recent call last):\n  File \"a.py\", line 3, in f\nOSError: No such file: 'a'"
)


def any_model(model, settings, **files):
    """A mutated name could be a URL, so nothing is looked up."""
    return ModelSpec("m", Source(Path("m.pt")), Settings().updated(settings))


PARSERS = {
    "PNG": (picture, [PNG, DEEP, with_chunks(DEEP, cICP=b"\t\x10\0\1", eXIf=exif(6)[6:])]),
    "JPEG": (
        picture,
        [saved(PIXELS, "JPEG", exif=exif(6)), saved(PIXELS, "JPEG", progressive=True)[:-2]],
    ),
    "GIF": (picture, [saved(PIXELS // 128, "GIF", transparency=0, comment=b"a")]),
    "WebP": (picture, [saved(PIXELS, "WEBP", exif=exif(3))]),
    "AVIF": (picture, [saved(PIXELS, "AVIF")]),
    "BMP": (picture, [saved(noise(3, 3, 4), "BMP"), bloated.bmp_empty_runs(2)]),
    "TIFF": (
        picture,
        [
            bloated.tiff_strips(1),
            imagecodecs.tiff_encode(noise(3, 3, 3, dtype=np.uint16), compression="lzw"),
        ],
    ),
    "npy": (picture, [npy(PIXELS[:2, :5]), npy(np.ones((5, 5), np.float32))]),
    "ICC": (with_any_profile, [PROFILE, cmyk_profile()]),
    "sniffing": (
        lambda data, _: sniff.describe(data) + sniff.advice(data),
        [PNG[:40], b"<html>", b"PK\3\4"],
    ),
    "form": (
        lambda data, _: parts_of(data, "multipart/form-data; boundary=x"),
        [
            bloated.form(2, b"Content-Disposition: form-data; name*=utf-8''a%41; filename=\"b\""),
            bloated.form(1, NESTED).replace(
                b"\nv\r", b"\n" + bloated.form(1).replace(b"--x", b"--y") + b"\r"
            ),
        ],
    ),
    "form's type": (
        lambda data, _: parts_of(bloated.form(1), "multipart/form-data;" + latin(data)),
        [b' boundary="x"', b"boundary*=utf-8''x"],
    ),
    "wrapped image": (
        lambda data, _: unwrap({"body": data}),
        [
            b'{"image": "data:image/png;base64,%b", "format": "png"}' % base64.b64encode(PNG[:30]),
            b"image=iVBORw0KGgo%3D&quality=5",
        ],
    ),
    "gzip": (
        lambda data, _: inflated(Request({"body": data}, {"content-encoding": "gzip"}), 999),
        [gzip.compress(b"a" * 99, mtime=0)],
    ),
    "options": (options, [b"image/webp;q=0.9, */*;q=0.1|512 80"]),
    "route": (
        lambda data, _: find_route(latin(data)),
        [b"/v2/models/a/versions/1/infer", b"/v1/models/a:predict"],
    ),
    "setting": (
        setting,
        [
            b"range=-1..1",
            b"model_args={a: 1}",
            b"mean=[0.5, 1, 2]",
            b"labels=[a, b]",
            b"input_size=3x4",
            b"max_side=1,000",
            b"device=cuda:0",
            b"inputs={a: {kind: integer, default: 1, min: 0, choices: [1]}, b: 2}",
            b"inputs={m: {fill: black}, s: {max_side: 9}}",
        ],
    ),
    "config": (
        from_file(read_settings, "c.yaml"),
        [b"batchSize: 2\npixserve:\n  version: 1\n  range: 0..1\n  labels: [a, b]\n"],
    ),
    "chain": (
        from_file(lambda path: read_chain(path, {}, any_model), "c.yaml"),
        [
            b"workers: 2\nsteps:\n- upscale-x2\n",
            b"steps: [{model: upscale-x2, name: a, from: {b: c}, params: {d: 1}}]",
        ],
    ),
    "query": (
        lambda data, _: request_choices({}, {"pixserve-query": latin(data)}, ["sigma"]),
        [b"sigma=1&output_scale=3%2F2&strength=.5&metadata=keep&x=%C3%A9"],
    ),
    "labels": (
        from_file(read_labels, "l.csv"),
        [b'id,label\n1,"a, b"\n2,c\n', b"0: a\n1: b", b'{"0": ["n1", "a"]}'],
    ),
    "properties": (lambda data, _: parse_properties(latin(data)), [b"a=b\\\n c\n#d\ne: f"]),
    "log": (
        from_file(lambda path: diagnose(read_log(str(path))), "log"),
        [
            LOG,
            json.dumps([{"message": LOG.decode()}]).encode(),
            b'timestamp,message\n1,"%b"' % LOG.replace(b'"', b'""'),
        ],
    ),
    "journal": (
        from_file(lambda path: FolderJournal(path.parent).record_of(path.with_name("a")), NAME),
        [b'{"version": 3, "output": "a", "recipe": "r", "written": [1, 2], "result": "b"}'],
    ),
    "archive": (from_file(unpacked, "m.mar"), archives()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PARSERS)
def test_any_bytes_give_a_result_or_our_own_error(name, tmp_path):
    (parse, seeds), rng = PARSERS[name], random.Random(name)
    for seed in seeds:
        parse(seed, tmp_path)
    for _ in range(RUNS):
        data = mutated(rng.choice(seeds), rng)
        try:
            parse(data, tmp_path)
        except PixserveError as error:
            assert str(error) and "Traceback" not in str(error)
        except Exception as error:
            pytest.fail(f"{error!r} from {data[:600]!r}")


def test_any_tree_of_tensors_is_searched_for_weights():
    rng = random.Random(0)
    words = ["ema", "module", "G", "step", "a", "_orig_mod", "shadow_params", "#0", ""]

    def tree(depth):
        if not depth or rng.random() < 0.5:
            return rng.choice([torch.ones(rng.randrange(3)), torch.tensor(1), [torch.ones(2)], 1])
        keys = (".".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(rng.randrange(5)))
        return {key: tree(depth - 1) for key in keys}

    for _ in range(RUNS * 5):
        try:
            found = state_dicts(tree(4), Path("w.pt"))
        except PixserveError:
            continue
        check_choice(found[0], found, Path("w.pt"))
