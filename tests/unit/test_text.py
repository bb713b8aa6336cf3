"""Files read the same in every encoding in which people save them."""

import sys
import zipfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pixserve.handlers.blobs.text import as_text
from pixserve.handlers.models.labels import labels_inside

# Windows-1252 bytes that are also valid UTF-8, such as those of "Ã©", are read as UTF-8.
WORDS = st.lists(st.from_regex("[a-z]?[à-öÀ-ÖßœŠ€£°µ“”][a-z]?", fullmatch=True)).map("\r\n".join)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")) | WORDS)
@example(text="")
def test_unicode_is_read_with_a_bom_and_utf8_without(encoding, text):
    assert as_text(f"\ufeff{text}".encode(encoding)) == as_text(text.encode()) == text


@given(WORDS)
def test_short_accented_words_are_read_from_windows_1252(text):
    assert as_text(text.encode("cp1252")) == text


def test_empty_or_damaged_text_is_read_quietly(caplog):
    assert as_text(b"") == ""
    assert as_text(b"\x81\x00 OSError: no space\n").endswith(" OSError: no space\n")
    assert not caplog.records


def test_labels_inside_a_model_are_read_where_the_library_is_absent(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "bs4", None)
    with zipfile.ZipFile(tmp_path / "m.tflite", "w") as model:
        model.writestr("labels.txt", "\ufeffred\r\ngrün")
    assert labels_inside(tmp_path / "m.tflite") == ("red", "grün")
