import base64
import json
from urllib.parse import quote_from_bytes, urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixserve.handlers.errors import BadRequest, NotAcceptable
from pixserve.handlers.wire.body import unwrap
from pixserve.handlers.wire.options import Options, request_choices
from tests.support import noise, saved

PNG = saved(noise(9, 9))
B64 = base64.b64encode(PNG).decode()


@pytest.mark.parametrize(
    "fields",
    [
        {"body": bytearray(PNG)},
        {"whatever": PNG, "comment": b"hello"},
        {"body": PNG, "model_name": b"m"},
        {"body": {"image": B64}},
        {"body": {"data": {"b64": B64}, "id": "abcd"}},
        {"body": json.dumps({"file": f"data:image/png;base64,{B64}"}).encode("utf-8-sig")},
        {"body": json.dumps({"file": B64}).encode("utf-16")},
        {"body": json.dumps([B64])},
        {"body": json.dumps(B64)},
        {"body": f"data:image/png;base64,{B64}\n"},
        {"body": "data:image/png," + quote_from_bytes(PNG)},
        {"body": base64.encodebytes(PNG)},
        {"body": base64.urlsafe_b64encode(PNG).rstrip(b"=")},
        {"body": urlencode({"image": B64}).encode()},
        {"image": B64.replace("+", " ").encode()},
    ],
)
def test_the_image_is_found(fields):
    assert unwrap(fields)[0] == PNG


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"body": b""}, "no image"),
        ({}, "no image"),
        ({"body": {"image": 3}}, "no image"),
        ({"a": PNG, "b": PNG}, "2 images"),
        ({"body": b'{"image": '}, "not valid JSON"),
        ({"body": b"[" * 50_000}, "nested too deeply|not valid JSON"),
        ({"body": b"[" + b"1," * 200_000 + b"1]"}, "over 100,000 values"),
        ({"body": {"image": "https://example.invalid/a.png"}}, "never opens"),
        ({"image": b"photo.jpg"}, "never opens"),
        ({"body": "data:image/png;base64,@@@"}, "not valid base64"),
        ({"\ufffdPNG\r\n": b"x"}, "--data-binary"),
    ],
)
def test_a_body_without_one_image_is_explained(fields, hint):
    with pytest.raises(BadRequest, match=hint):
        unwrap(fields)


JSON = st.recursive(
    st.none() | st.integers() | st.text() | st.just(B64),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.just("format"), inner),
)


@given(JSON | st.binary(), st.text())
def test_any_request_gives_bytes_or_a_4xx(body, accept):
    try:
        data, options = unwrap({"body": body})
        request_choices(options, {"accept": accept})
    except BadRequest as error:
        assert "\n" not in str(error)
    else:
        assert isinstance(data, bytes | bytearray) and data


@pytest.mark.parametrize(
    ("accept", "format"),
    [
        ("", "png"),
        ("*/*", "png"),
        ("image/*", "png"),
        ("IMAGE/JPEG", "jpeg"),
        ("image/jpeg, */*", "jpeg"),
        ("image/png;q=0.1, image/webp", "webp"),
        ("image/png;q=0, image/*", "jpeg"),
        ("application/x-npy", "npy"),
        ("application/json, text/plain, */*", "png"),
        ("application/json", "json"),
    ],
)
def test_accept_picks_the_format(accept, format):
    assert request_choices({}, {"accept": accept}).options.format == format


def test_an_impossible_accept_is_406():
    with pytest.raises(NotAcceptable, match="image/png"):
        request_choices({}, {"accept": "text/csv"})


def test_options_come_from_every_place_in_order():
    headers = {
        "accept": "image/webp",
        "x-amzn-sagemaker-custom-attributes": "trace=1, format=npy;quality=10,max_side=7",
        "x-pixserve-quality": "20",
        "x-pixserve-format": "png",
    }
    _, in_body = unwrap({"file": PNG, "Format": b"JPG"})
    assert request_choices(in_body, headers).options == Options("jpeg", 20, 7)


@pytest.mark.parametrize(
    ("headers", "hint"),
    [({"x-pixserve-qualty": "9"}, "mean quality"), ({"x-pixserve-quality": "101"}, "1 to 100")],
)
def test_a_bad_option_is_explained(headers, hint):
    with pytest.raises(BadRequest, match=hint):
        request_choices({}, headers)
