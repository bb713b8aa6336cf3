import numpy as np
import pytest
from PIL import Image

from pixserve.handlers.errors import CorruptImage, UnsupportedMedia
from pixserve.handlers.images.decode import SUFFIXES, decode, from_pil
from tests.codec.files import distance, read, rgba
from tests.viewer import DATA, assert_looks_like, needs_data, valid_images

pytestmark = needs_data
IMAGES = DATA / "images"


@pytest.mark.parametrize("path", valid_images(IMAGES), ids=lambda path: path.name)
def test_a_valid_file_looks_as_in_a_viewer(path):
    if path.parent.name == "heic":
        pytest.importorskip("pillow_heif")
    admitted = []
    picture = decode(path.read_bytes(), lambda *size: admitted.append(size))
    assert_looks_like(rgba(picture), path)
    assert admitted == [(picture.width, picture.height)]
    assert path.suffix in SUFFIXES
    assert "Profile" not in picture.notes


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("xc1n0g08 xc9n2c08", "colour type that does not exist"),
        ("xd0n2c08 xd3n2c08 xd9n2c08", "bit depth"),
        ("xcsn0g01", "IDAT chunk fails its checksum"),
        ("xhdn0g08", "IHDR chunk fails its checksum"),
        ("xdtn0g01", "no pixel data"),
        ("xcrn0g04 xlfn0g04 xs1n0g01 xs2n0g01 xs4n0g01 xs7n0g01", "damaged signature"),
    ],
)
def test_a_corrupt_file_names_its_fault_and_the_fix(names, cause):
    for name in names.split():
        with pytest.raises((CorruptImage, UnsupportedMedia), match=f"{cause}.* again"):
            read((IMAGES / "pngsuite_corrupt" / f"{name}.png").read_bytes())


@pytest.mark.parametrize(
    "path",
    [path for path in valid_images(IMAGES) if path.parent.name not in ("pngsuite", "exif", "mpo")],
    ids=lambda path: path.name,
)
def test_a_truncated_file_is_refused(path):
    data = path.read_bytes()
    for kept in (20, len(data) // 3, len(data) * 9 // 10):
        with pytest.raises((CorruptImage, UnsupportedMedia)):
            read(data[:kept])


def test_every_orientation_shows_the_same_scene():
    scenes = [
        read(path.read_bytes()).rgb[::16, ::16].astype(int)
        for path in sorted(IMAGES.glob("exif/*.jpg"))
    ]
    assert len(scenes) == 9
    assert max(np.abs(scene - scenes[1]).mean() for scene in scenes) < 5


@pytest.mark.parametrize(
    ("name", "frames"),
    [
        ("gif/iss634.gif", "first of 42"),
        ("webp/iss634.webp", "first of 42"),
        ("avif/star.avifs", "first of 5"),
        ("tiff/multipage.tiff", "first of 3"),
        ("mpo/sugarshack.mpo", "first of 2"),
        ("gif/hopper.gif", None),
    ],
)
def test_several_frames_are_noted(name, frames):
    assert read((IMAGES / name).read_bytes()).notes.get("Frames") == frames


@pytest.mark.parametrize("name", ["photos/astronaut.png", "jpeg/flower2.jpg"])
def test_an_srgb_profile_changes_no_pixel(name):
    assert distance(read((IMAGES / name).read_bytes()).rgb, Image.open(IMAGES / name)) == 0


@pytest.mark.parametrize("name", ["photos/rocket.jpg", "pngsuite/g25n2c08.png"])
def test_the_viewer_rejects_unmanaged_colour_and_from_pil_manages_it(name):
    image = Image.open(IMAGES / name)
    with pytest.raises(AssertionError, match="colour is off"):
        assert_looks_like(np.asarray(image.convert("RGBA")), IMAGES / name)
    assert_looks_like(rgba(from_pil(image)), IMAGES / name)
