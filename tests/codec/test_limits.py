"""Scans, segments, chunks and parts each have a limit, which is checked before any pixel."""

import pytest
from PIL import Image

from pixserve.handlers.errors import BadRequest, TooLarge
from pixserve.handlers.images.decode import screen
from pixserve.handlers.wire.forms import parts_of
from tests import bloated
from tests.codec.files import distance, read

FORM = "multipart/form-data; boundary=x"


@pytest.mark.parametrize(("make", "within", "past", "word"), bloated.FILES)
def test_a_file_is_read_up_to_the_limit_and_refused_past_it(make, within, past, word, monkeypatch):
    assert read(make(within)).width in {4, 8, 32}
    data = make(past)
    monkeypatch.setattr(Image.core, "new", None)  # so that any decoding fails in another way
    with pytest.raises(TooLarge, match=rf"over [\d,]+ {word}, "):
        read(data)


@pytest.mark.parametrize(("make", "within", "past", "word"), bloated.FILES)
def test_screening_refuses_only_what_decoding_would(make, within, past, word):
    sizes, sound = [], make(within)
    for data in (sound, sound[:40], sound[:20] + bytes(99), b"not a picture"):
        screen(data, sizes.append)
    assert sizes == [len(sound), 40, 119]
    with pytest.raises(TooLarge, match=rf"over [\d,]+ {word}, "):
        screen(make(300_001 if make is bloated.tiff_strips else past), sizes.append)


@pytest.mark.parametrize(
    "extra",
    [b"\xff" * 10**6, b"\xff\xfe\0\2" + b"junk" * 10**6, b"\xff\xe1\0\x0cExif\0\0II*\0" * 5000],
    ids=["padding", "junk", "EXIF"],
)
def test_what_lies_between_a_jpegs_tables_changes_nothing(extra):
    assert distance(read(bloated.jpeg_with(extra)).rgb, read(bloated.jpeg_with(b"")).rgb) == 0


def test_a_form_has_limits_on_its_parts_and_their_headers():
    assert len(parts_of(bloated.form(100), FORM)) == 100
    for count in (101, 102, 10**5):
        with pytest.raises(BadRequest, match="over 100 fields"):
            parts_of(bloated.form(count), FORM)
    with pytest.raises(BadRequest, match="over 32 parameters"):
        parts_of(bloated.form(1, b'Content-Disposition: a; b="' + b";" * 9000), FORM)
