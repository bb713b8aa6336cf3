"""`pixserve.Client` against a real server."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from pixserve.client.payloads import as_image
from pixserve.handlers import errors
from tests.support import noise, photo, pixels_of, saved
from tests.web.models import LABELS, TOKEN, twice

DEEP = np.random.default_rng(0).integers(0, 2**16, (20, 30, 3), np.uint16)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(photo(), "JPEG", exif=exif)


def cmyk():
    Image.fromarray(photo()).convert("CMYK").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


FILES = {
    "turned": turned(),
    "profile": saved(photo(), icc_profile=imagecodecs.cms_profile("adobergb")),
    "alpha": saved(np.dstack([photo(), noise(40, 56)[..., 0]])),
    "cmyk": cmyk(),
    "deep grey": saved(DEEP[..., 0]),
    "deep colour": imagecodecs.png_encode(DEEP),
}


def test_every_kind_of_image_goes_in(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(photo()))
    with server.client("twice") as client, path.open("rb") as file:
        for image in (path, str(path), path.read_bytes(), file, photo(), Image.fromarray(photo())):
            assert np.array_equal(client(image), twice(photo()))


@pytest.mark.parametrize("name", FILES)
def test_a_pil_image_gives_what_its_file_gives(server, name):
    client, file = server.client("twice"), FILES[name]
    result = client(Image.open(io.BytesIO(file)))
    assert np.array_equal(result, client(file))
    assert result.mode == ("RGBA" if name == "alpha" else "RGB")
    assert (result.width < result.height) == (name == "turned")
    if name == "profile":
        assert not np.array_equal(result, twice(photo()))
    if name == "deep colour":
        assert np.array_equal(result, twice(np.round(DEEP / 257)))


def test_options(server):
    client = server.client("twice")
    rough, fine = (client(photo(), format="jpeg", quality=quality) for quality in (5, 95))
    assert rough.format == "JPEG" and sum(rough.quantization[0]) > sum(fine.quantization[0])
    assert client(photo(), format="npy", max_side=14).size == (28, 20)


def test_a_reply_over_pillows_limit_opens(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(as_image(saved(noise(40, 56))), noise(40, 56))
    assert Image.MAX_IMAGE_PIXELS == 100


def test_classify_and_infer(server):
    client = server.client("colours")
    found = client.classify(np.full((9, 9, 3), (51, 0, 204), np.uint8))
    assert [(each.label, each.index) for each in found] == [(LABELS[i], i) for i in (2, 0, 1)]
    assert found[0].score == pytest.approx(0.8)

    batch = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)
    for arrays in (batch, {"image": batch}, batch.tolist()):
        scores, *_ = client.infer(arrays).values()
        assert scores.dtype == np.float32 and np.allclose(scores, batch.mean((2, 3)))


def test_ping_and_models(server):
    assert server.client(token=None).ping() is True
    assert sorted(server.client().models()) == ["colours", "twice"]


@pytest.mark.parametrize(
    ("options", "call", "kind", "words"),
    [
        ({"token": "wrong"}, lambda c: c(bytes(3 * 10**6)), errors.Unauthorized, "token"),
        ({"ca_file": None}, lambda c: c(photo()), errors.ServerError, "ca_file"),
        ({"model": "nobody"}, lambda c: c(photo()), errors.NotFound, "twice"),
        ({"model": None}, lambda c: c(photo()), errors.BadRequest, "twice"),
        ({"model": None}, lambda c: c.infer([1]), errors.BadRequest, "twice"),
        ({}, lambda c: c(saved(photo())[:300]), errors.CorruptImage, "PNG"),
        ({}, lambda c: c("no-such.png"), errors.FileError, "no-such.png"),
        ({}, lambda c: c(photo(), quality=0), errors.BadRequest, "quality"),
        ({}, lambda c: c.classify(photo()), errors.UnsupportedMedia, "`predict`"),
        ({"model": "colours"}, lambda c: c(photo()), errors.UnsupportedMedia, "`classify`"),
        ({"model": "colours"}, lambda c: c.infer([[1.0, 2.0]]), errors.BadRequest, "expected"),
        ({"model": "colours"}, lambda c: c.infer([[1], []]), errors.BadRequest, "rectangular"),
    ],
)
def test_mistakes_raise_their_own_class(server, options, call, kind, words):
    with pytest.raises(kind, match=words):
        call(server.client(**{"model": "twice", **options}))


def test_threads_share_a_client_and_each_gets_its_own_result(server):
    images = [noise(16, 16, seed) for seed in range(48)]
    with ThreadPoolExecutor(16) as pool:  # more than the server lets wait
        results = pool.map(server.client("twice"), images)
    assert np.array_equal(list(map(pixels_of, results)), list(map(twice, images)))


def test_it_never_imports_torch(server):
    code = f"""if True:
        import sys, pixserve
        from PIL import Image
        client = pixserve.Client({server.url!r}, "twice", {TOKEN!r}, ca_file=sys.argv[1])
        print(client(Image.new("RGB", (8, 9))).size, "torch" in sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", code, server.certificate], text=True)
    assert output == "(16, 18) False\n"
