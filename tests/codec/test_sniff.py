import pytest

from pixserve.handlers.blobs import sniff
from pixserve.handlers.errors import UnsupportedMedia
from tests.codec.files import read


@pytest.mark.parametrize(
    ("head", "description", "advice"),
    [
        (b"", "empty", "finished"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><svg>", "an HTML web page", "raw file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer", "git lfs pull"),
        (b'<?xml version="1.0"?>\n<svg>', "an SVG drawing", "Export"),
        (b"%PDF-1.7", "a PDF document", "Export"),
        (b"PK\3\4" + bytes(26) + b"photo.jpg", "a zip archive", "Unpack"),
        (b"PK\3\4" + bytes(26) + b"archive/data.pkl", "a PyTorch checkpoint", ""),
        (b"\0\0\0\x18ftypisom\0\0\0\0isommp42", "a video", "frame"),
        (b"II*\0\x10\0\0\0CR\2\0", "a camera RAW", "Export"),
        (b'{"error": 1}', "JSON", ""),
        (b"iVBORw0KGgoAAAA", "base64 text", "Decode"),
        ("BMW or café".encode()[:-1], "plain text", ""),
        (b"\1\2\3\xfe", "of an unknown kind", ""),
    ],
)
def test_a_file_that_is_no_image_is_named(head, description, advice):
    assert (sniff.describe(head), sniff.image_format(head)) == (description, None)
    assert advice in sniff.advice(head)
    assert bool(advice) == bool(sniff.advice(head))
    with pytest.raises(UnsupportedMedia, match=f"^The file is {description}. .*{advice}"):
        read(head)


def test_avif_is_told_from_heic_by_any_of_its_brands():
    assert sniff.image_format(b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif") == "avif"
    assert sniff.describe(b"\0\0\0\x18ftypmif1\0\0\0\0mif1heicavif") == "a HEIC image"
