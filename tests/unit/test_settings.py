import dataclasses

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pixserve.archiver.config_file import read_settings
from pixserve.handlers.backends.choice import BACKENDS
from pixserve.handlers.core.settings import RUNTIME_NAMES, Settings
from pixserve.handlers.errors import SettingsError
from pixserve.handlers.tuning.registry import TARGETS

KEYS = [field.name for field in dataclasses.fields(Settings)]
CLEAN = "range: -1..1\nmax_side: 1024\nalign_corners: false\n"


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("range", "0..255", "0..255"),
        ("range", " [-1, 1] ", "-1..1"),
        ("range", [0.0, 1.0], "0..1"),
        ("align_corners", "False", False),
        ("max_pixels", "50,000,000", 50_000_000),
        ("max_pixels", "5e7", 50_000_000),
        ("max_side", "none", None),
        ("device", "GPU:1", "cuda:1"),
        ("input_size", "640×480", "640x480"),
        ("model_args", "{scale: 4}", {"scale": 4}),
    ],
)
def test_values_are_read_as_people_type_them(key, typed, value):
    assert getattr(Settings().updated({key: typed}), key) == value


@pytest.mark.parametrize(
    ("key", "value", "hint"),
    [
        ("max_sidee", 5, "Did you mean max_side"),
        ("range", "0..2", "0..1, -1..1, 0..255"),
        ("max_side", 0, "from 1 up"),
        ("max_side", True, "whole number"),
        ("max_side", "1.000", "whole number"),
        ("memory_mb", "2GB", "whole number"),
        ("runtime", "tensorrt", "onnxruntime"),
    ],
)
def test_mistakes_name_the_fix(key, value, hint):
    with pytest.raises(SettingsError, match=hint):
        Settings().updated({key: value})


@given(st.sampled_from(KEYS), st.text() | st.integers() | st.floats() | st.booleans())
def test_any_value_is_refused_or_survives_storage(key, value):
    try:
        settings = Settings().updated({key: value})
    except SettingsError as error:
        assert key in str(error) and "\n" not in str(error)
    else:
        assert (
            Settings.from_stored(yaml.safe_load(yaml.safe_dump(settings.to_stored()))) == settings
        )


def test_a_newer_format_is_refused():
    with pytest.raises(SettingsError, match="Upgrade pixserve"):
        Settings.from_stored({"version": 2})


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(": ", ":\t").encode(),
        CLEAN.replace(": ", ":\xa0").encode(),
        CLEAN.replace("1024", "01024").encode(),
        CLEAN.replace("max_side", "Max-Side").encode(),
        f"# café\n---\n{CLEAN}".encode("cp1252"),
        ("maxWorkers: 1\npixserve:\n  version: 1\n  " + CLEAN.replace("\n", "\n  ")).encode(),
    ],
)
def test_a_config_file_as_saved_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    expected = Settings(range="-1..1", max_side=1024, align_corners=False)
    assert Settings().updated(read_settings(tmp_path / "c.yaml")) == expected


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("max_side: 1\nmax_side: 2", "line 2 .* twice"),
        ("max_side=3", "key: value"),
        ("range: [0,", "line 1"),
        ("max_side: 1\n---\nmax_side: 2", "several"),
        ("rnage: 0..1", "c.yaml: .*Did you mean range"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, text, hint):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(SettingsError, match=hint):
        read_settings(tmp_path / "c.yaml")


def test_every_runtime_can_be_asked_for():
    backends = {backend.name for able in BACKENDS.values() for backend in able}
    assert set(RUNTIME_NAMES) == {*TARGETS, *backends}
