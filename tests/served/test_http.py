"""The HTTP contract, against one real server."""

import base64
import io
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from PIL import Image

from pixserve.archiver.model import resolve
from pixserve.handlers.host.machine import usable_cores
from pixserve.serving.server import Server
from tests.servers import metric, ping, post, workers
from tests.support import eventually, noise, photo, pixels_of, saved, zoo
from tests.viewer import DATA, assert_looks_like, needs_data, valid_images

PNG = saved(photo())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")

    def model(name, network, **settings):
        _, weights, code = zoo(network, folder)
        settings |= {"runtime": "torch", "precision": "fp32", "range": "0..1", "max_bytes": 10**7}
        return resolve(weights, folder, name=name, model_file=code, settings=settings)

    models = [
        model("same", "Identity", max_reply_bytes=10**6 * 12),
        model("x4", "TimesFour", batch_size=3, batch_delay_ms=2000, max_reply_bytes=2 * 10**7),
    ]
    with Server(models, port=0) as running:
        before = [workers(running, name)[0]["pid"] for name in running.names]
        yield running
        assert [workers(running, name)[0]["pid"] for name in running.names] == before


def assert_error(reply, code, hint):
    assert (reply.status_code, reply.headers["Content-Type"]) == (code, "application/json")
    assert reply.json().keys() == {"code", "type", "message", "request_id"}
    assert reply.json()["code"] == code
    assert hint in reply.json()["message"]


def as_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    "request_",
    [
        {"body": PNG},
        {"body": PNG, "headers": {"Content-Type": "text/plain"}},
        {"body": PNG, "headers": {"Content-Type": "application/json"}},
        {"body": PNG, "headers": {"describe": "True"}},
        {"files": {"image": PNG}},
        {"files": {"any name": ("é.png", PNG, "image/png")}, "body": {"note": "hi"}},
        {"json": {"image": base64.b64encode(PNG).decode()}},
        {"json": {"data": "data:image/png;base64," + base64.b64encode(PNG).decode()}},
        {"body": {"image": base64.b64encode(PNG)}},
        {"body": as_npy(photo()), "headers": {"Content-Type": "application/x-npy"}},
        {"body": iter([PNG[:99], PNG[99:]])},
    ],
    ids=range(11),
)
def test_every_way_in_gives_a_png(server, request_):
    reply = post(server, "same", **request_)
    assert (reply.status_code, reply.headers["Content-Type"]) == (200, "image/png")
    assert np.array_equal(pixels_of(reply.content), photo())


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is absent")
@pytest.mark.parametrize("flags", ["--data-binary @a.png", "-F file=@a.png", "-T a.png"])
def test_curl_as_people_type_it(server, tmp_path, flags):
    pixels = noise(700, 700)  # over 1 MB, where curl first asks leave to send
    (tmp_path / "a.png").write_bytes(saved(pixels))
    words = ["curl", "-sf", *flags.split(), server.prediction_url("same")]
    assert np.array_equal(pixels_of(subprocess.check_output(words, cwd=tmp_path)), pixels)


def test_every_way_out(server):
    for accept, format in (("image/jpeg", "JPEG"), ("image/webp", "WEBP")):
        reply = post(server, "same", PNG, headers={"Accept": accept})
        assert reply.headers["Content-Type"] == accept
        assert Image.open(io.BytesIO(reply.content)).format == format
    reply = post(server, "same", PNG, headers={"Accept": "application/x-npy"})
    assert np.array_equal(np.load(io.BytesIO(reply.content)), photo())
    reply = post(server, "same", PNG, headers={"Accept": "application/json"})
    assert np.array_equal(pixels_of(base64.b64decode(reply.json()["image"])), photo())
    reply = post(server, "same", {"format": "jpeg", "max_side": "14"}, files={"f": PNG})
    assert pixels_of(reply.content).shape == (10, 14, 3) and "X-Pixserve-Resized" in reply.headers


def test_invocations(server):
    reply = requests.post(f"{server.url}/invocations?model_name=same", data=PNG)
    assert np.array_equal(pixels_of(reply.content), photo())


def test_errors_are_json_with_a_fix(server):
    assert_error(post(server, "same", b"<!doctype html><title>404</title>"), 415, "web page")
    assert_error(post(server, "same", PNG[:300]), 400, "PNG")
    assert_error(post(server, "same", PNG, headers={"Accept": "text/csv"}), 406, "image/png")
    assert_error(requests.get(server.prediction_url("same")), 405, "POST")
    assert 400 <= post(server, "same", as_npy(np.array([{}], object))).status_code < 500


def test_size_limits_leave_the_worker_alive(server):
    nine_megabytes = saved(noise(1730, 1730), compress_level=0)
    assert post(server, "same", nine_megabytes).status_code == 200
    assert_error(post(server, "same", nine_megabytes + bytes(2 * 10**6)), 413, "max_bytes")
    assert_error(post(server, "same", bytes(20 * 10**6)), 413, "max_bytes")
    assert_error(post(server, "x4", saved(noise(800, 800))), 413, "max_reply_bytes")


def test_a_batch_mixes_sizes_and_a_bad_item_fails_alone(server):
    long = saved(noise(512, 512), "JPEG")
    bodies = [long, b"some text", saved(noise(5, 7))]
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda body: post(server, "x4", body), bodies))
    assert [reply.status_code for reply in replies] == [200, 415, 200]
    assert [replies[i].headers["Content-Type"] for i in (0, 2)] == ["image/png"] * 2
    assert [pixels_of(replies[i].content).shape for i in (0, 2)] == [(2048, 2048, 3), (20, 28, 3)]
    assert len(replies[0].content) > 6_553_500


@needs_data
def test_every_valid_image_looks_as_a_viewer_shows_it(server):
    paths = valid_images(DATA / "images")
    assert len(paths) > 200
    for path in paths:
        headers = {"Content-Type": "image/jpeg", "X-Pixserve-Format": "png"}
        reply = post(server, "same", path.read_bytes(), headers=headers)
        assert reply.status_code == 200, (path.name, reply.text)
        result = Image.open(io.BytesIO(reply.content))
        assert not result.getexif() and "icc_profile" not in result.info
        assert_looks_like(np.asarray(result.convert("RGBA")), path)


@needs_data
def test_every_corrupt_image_is_a_clear_4xx(server):
    paths = sorted((DATA / "images/pngsuite_corrupt").glob("*.png"))
    assert len(paths) == 14
    for path in paths:
        reply = post(server, "same", path.read_bytes())
        assert reply.status_code in {400, 415} and "PNG" in reply.json()["message"], path.name


@needs_data
def test_every_page_comes_back_or_the_others_are_reported(server):
    content = (DATA / "images/tiff/multipage.tiff").read_bytes()
    reply = post(server, "same", content)
    assert reply.headers["Content-Type"] == "image/tiff"
    assert Image.open(io.BytesIO(reply.content)).n_frames == 3
    reply = post(server, "same", content, headers={"Accept": "image/png"})
    assert reply.headers["X-Pixserve-Frames"] == "first of 3"


def test_ping_and_describe(server):
    assert ping(server).json() == {"status": "Healthy"}
    assert requests.head(f"{server.url}/ping").status_code == 200
    described = requests.get(f"{server.management_url}/models/same?customized=true").json()[0]
    facts = described["customizedMetadata"]
    assert (facts["architecture"], facts["runtime"]) == ("Identity", "torch")
    assert facts["threads"] == usable_cores()


def test_the_handler_counts_stages_pixels_and_errors(server):
    def counts():
        return [
            metric(server, "PixserveOutputPixels", ModelName="x4") or 0,
            metric(server, "PixserveErrors", ModelName="x4", Type="NotAcceptable") or 0,
        ]

    post(server, "x4", PNG, headers={"Accept": "text/csv"})
    before = eventually(lambda: counts()[1] == 1 and counts())
    post(server, "x4", PNG)
    assert eventually(lambda: counts() == [before[0] + 16 * 40 * 56, 1], 10)
    assert metric(server, "PixserveStageTime", ModelName="x4", Stage="inference") > 0
