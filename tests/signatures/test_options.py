"""The result's size, strength and metadata, and fields that are not understood."""

import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from PIL.ExifTags import IFD, Base

import pixserve
from pixserve.handlers.images import metadata
from tests.signatures.networks import PLAIN, ask
from tests.support import UPSCALER, decibels, photo, pixels_of, quickly, saved
from tests.viewer import DATA, needs_data, valid_images

PHOTO = photo()
PNG = saved(PHOTO)
XMP = b"""<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
 xmlns:tiff="http://ns.adobe.com/tiff/1.0/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 xmlns:ps="http://ns.adobe.com/photoshop/1.0/" xmlns:cam="http://ns.google.com/photos/1.0/camera/"
 tiff:Orientation="6" ps:ICCProfile="Display P3" ps:City="Z\xc3\xbcrich" cam:MotionPhoto="1">
<tiff:ImageWidth>56</tiff:ImageWidth><xmp:Thumbnails>old pixels</xmp:Thumbnails>
<xmp:Rating>5</xmp:Rating></rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>"""


@pytest.fixture(scope="module")
def model():
    return quickly()


@pytest.mark.parametrize(
    ("query", "size"),
    [
        ("output_width=28", (20, 28)),
        ("output_height=100", (100, 140)),
        ("output_width=30&output-height=31", (31, 30)),
        ("output_scale=1.5", (60, 84)),
        ("output_scale=3&max_side=28", (60, 84)),
        ("output_scale=0.001", (1, 1)),
    ],
)
def test_the_results_size(model, query, size):
    assert pixels_of(ask(model, PNG, pixserve_query=query).body).shape[:2] == size


@pytest.mark.parametrize(
    ("query", "status", "said"),
    [
        ("output_width=90000", 413, "max_output_pixels"),
        ("output_scale=2&output_width=9", 400, "not both"),
        ("output_scale=0", 400, "output_scale is '0'"),
        ("strength=50", 400, "a number from 0 to 1"),
        ("strict=1&qualty=3", 400, "qualty (did you mean quality?)"),
    ],
)
def test_a_bad_option_is_refused(model, query, status, said):
    reply = ask(model, PNG, pixserve_query=query)
    assert reply.status == status and said in str(reply.error)


def test_strength_blends_with_the_input_at_the_results_size(model):
    whole = pixels_of(model(PHOTO)).astype(float)
    plain = pixels_of(Image.fromarray(PHOTO).resize((112, 80), Image.Resampling.LANCZOS))
    before = pixels_of(model(PHOTO, strength=0)).astype(float)
    assert np.abs(before - plain).max() <= 1  # torch's filter rounds otherwise than Pillow's
    assert np.abs(model(PHOTO, strength=0.25) - (whole / 4 + before * 0.75)).max() <= 0.5


def test_what_is_not_understood_is_named_and_the_request_succeeds(model):
    fields = {"file": PNG, "qualty": b"3", "csrf": b"x\r\ny", "metadata": b'{"album": 7}'}
    reply = ask(model, fields, pixserve_query="width=9&model_name=m&a%0D%0Ab=1")
    assert pixels_of(reply.body).shape == (80, 112, 3)
    assert reply.http_headers()["X-Pixserve-Ignored"] == (
        "width (did you mean output_width?), a??b, qualty (did you mean quality?), csrf, "
        "metadata (did you mean metadata=keep?)"
    )
    again = ask(model, ask(model, {"file": PNG, "format": b"json"}).body)
    assert again.status == 200 and "X-Pixserve-Ignored" not in again.headers
    rows = {"instances": [{"image": PHOTO.tolist(), "key": 7}], "signature_name": "", "sigm": 1}
    assert ask(model, json.dumps(rows).encode()).headers["X-Pixserve-Ignored"] == "sigm, key"


def from_a_camera(format):
    exif = Image.Exif()
    exif.update({Base.Orientation: 6, Base.Make: "Acme", Base.ImageWidth: 56})
    exif[IFD.Exif] = {Base.ExifImageWidth: 56, Base.ColorSpace: 65535, Base.MakerNote: b"preview"}
    exif[IFD.Exif][Base.DateTimeOriginal] = "2024:05:01 12:00:00"
    exif[IFD.GPSInfo] = {1: "N", 2: (47.0, 22.0, 0.0)}
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return saved(PHOTO, format, exif=exif.tobytes(), xmp=XMP, dpi=(300, 300), icc_profile=profile)


@pytest.mark.parametrize("format", ["png", "jpeg", "webp"])
def test_kept_metadata_holds_nothing_stale(model, format):
    source = from_a_camera("JPEG")
    body = ask(model, source, pixserve_query=f"metadata=keep&format={format}").body
    image = Image.open(io.BytesIO(body))
    exif, xmp = image.getexif(), image.info["xmp"]
    assert dict(exif.get_ifd(IFD.Exif)) == {
        Base.DateTimeOriginal: "2024:05:01 12:00:00",
        Base.ExifImageWidth: 80,
        Base.ExifImageHeight: 112,
        Base.ColorSpace: 1,
    }
    assert (exif[Base.Make], exif[Base.Orientation], image.size) == ("Acme", 1, (80, 112))
    assert Base.ImageWidth not in exif and exif.get_ifd(IFD.GPSInfo)[2] == (47, 22, 0)
    assert "Zürich".encode() in xmp and b"<xmp:Rating>5<" in xmp
    assert not any(x in xmp for x in (b"Orientation", b"Width", b"P3", b"old pixels", b"Motion"))
    assert "icc_profile" not in image.info
    assert format == "webp" or np.allclose(image.info["dpi"], 300, atol=0.01)
    stripped = ask(model, source, pixserve_query=f"format={format}").body
    assert b"Acme" not in stripped and b"xmp" not in stripped


def test_python_and_run_keep_it_too(model, tmp_path):
    (source := tmp_path / "in.webp").write_bytes(from_a_camera("WEBP"))
    assert model(source, metadata="keep").getexif()[Base.Make] == "Acme"
    pixserve.run(UPSCALER, source, tmp_path / "out.jpg", metadata="keep", output_width=20, **PLAIN)
    result = Image.open(tmp_path / "out.jpg")
    assert (result.getexif()[Base.Make], result.size) == ("Acme", (20, 28))


@needs_data
def test_real_files_keep_their_camera_and_lose_their_thumbnail(model):
    cameras = thumbnails = 0
    for path in valid_images(DATA / "images"):
        if path.parent.name not in {"exif", "jpeg", "mpo", "heic", "avif", "webp", "tiff"}:
            continue
        kept, plain = (
            model(path, max_side=24, metadata=how, frames="first") for how in ("keep", "strip")
        )
        exif = kept.getexif()
        assert decibels(kept, plain) > 99 and exif.get(Base.Orientation, 1) == 1, path
        assert not exif.get_ifd(IFD.IFD1), path
        if path.parent.name != "heic":
            old = Image.open(path).getexif()
            assert exif.get(Base.Model) == old.get(Base.Model), path
            cameras, thumbnails = (
                cameras + (Base.Model in old),
                thumbnails + bool(old.get_ifd(IFD.IFD1)),
            )
    assert cameras and thumbnails


@given(st.data())
def test_damaged_metadata_is_dropped_and_never_fails_a_request(data):
    file = bytearray(from_a_camera("JPEG"))
    for _ in range(data.draw(st.integers(1, 8))):
        file[data.draw(st.integers(30, file.find(b"ICC_PROFILE") - 5))] = data.draw(
            st.integers(0, 255)
        )
    kept, notes = metadata.read(bytes(file))
    assert metadata.resized(kept, 3, 4).exif or not kept.exif
    assert set(notes) <= {"Metadata"}


def test_a_header_says_what_was_dropped(model):
    bomb = b'<!DOCTYPE x [<!ENTITY a "aaaa">]><x>&a;</x>'
    reply = ask(model, saved(PHOTO, "JPEG", xmp=bomb), pixserve_query="metadata=keep")
    assert reply.headers["X-Pixserve-Metadata"] == "XMP is damaged, and was dropped"


def test_metadata_is_kept_from_a_file_that_numpy_has_wrapped(model):
    np.save(wrapped := io.BytesIO(), np.array(from_a_camera("JPEG")))
    body = ask(model, wrapped.getvalue(), pixserve_query="metadata=keep").body
    assert Image.open(io.BytesIO(body)).getexif()[Base.Make] == "Acme"
