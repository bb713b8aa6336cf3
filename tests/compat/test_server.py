"""What clients see of one real server, on the default engine."""

import base64
import io
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import psutil
import pytest
import requests
from PIL import Image

import pixserve
from pixserve.handlers import errors
from tests.compat.released import PLAIN, PROBE, ROLE, V1, V2, as_tar
from tests.servers import is_alive
from tests.support import decibels, eventually, photo, pixels_of, saved, write
from tests.web.browser import CHROMIUM, chromium

TOKEN = "a-token-for-tests"
PNG = (V1 / "photo.png").read_bytes()
BASE64 = base64.b64encode(PNG).decode()
DOUBLED = V1 / "s3-result.png"
BLUE = np.full((8, 8, 3), (0, 51, 204), np.uint8)
ECHO = """
    import json
    import time
    from pathlib import Path

    def model_fn(folder):
        return None

    def transform_fn(model, body, content_type, accept, context):
        if gate := context.get_request_header(0, "X-Wait-For"):
            Path(f"{gate}.started").touch()
            while not Path(gate).exists():
                time.sleep(0.02)
        headers = context.get_all_request_header(0)
        seen = {
            "headers": {k: v for k, v in headers.items() if isinstance(v, str)},
            "asked for": context.get_request_header(0, "X-MiXed-case"),
            "types": [content_type, accept],
            "body": body if isinstance(body, str) else len(body),
        }
        return json.dumps(seen), "application/json"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Four models behind a token. Two are the release's own archives."""
    folder = tmp_path_factory.mktemp("models")
    probe = write(folder / "probe.py", PROBE)
    write(folder / "echo/code/inference.py", ECHO)
    write(folder / "echo/model-config.yaml", "pixserve: {max_queue: 1}")
    models = {
        "up": pixserve.build("upscale-x2", folder / "up.mar", handler=probe, **PLAIN),
        "old": V1 / "upscaler.mar",
        "colours": V1 / "classifier.mar",
        "echo": folder / "echo",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIXSERVE_TOKEN", TOKEN)
        running = pixserve.serve(models, port=0)
    with running:
        yield running


def call(server, method, path, data=None, headers=None, **more):
    headers = {"Authorization": f"Bearer {TOKEN}"} | (headers or {})
    url = server.url + path
    return requests.request(method, url, data=data, headers=headers, timeout=120, **more)


def post(server, data=None, headers=None, name="up", **more):
    return call(server, "POST", f"/predictions/{name}", data, headers, **more)


def kind_and_width(reply):
    assert reply.status_code == 200, reply.text
    image = Image.open(io.BytesIO(reply.content))
    assert reply.headers["Content-Type"] == image.get_format_mimetype()
    return image.format, image.width


def assert_error(reply, code, kind):
    assert (reply.status_code, reply.headers["Content-Type"]) == (code, "application/json")
    error = reply.json()
    assert (error["code"], error["type"]) == (code, kind) and error["message"]


def test_the_servers_address(server):
    assert server.prediction_url() == f"http://127.0.0.1:{server.port}/predictions/up"


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize(
    "path",
    [
        *("/predictions/up", "/predictions/up/", "/predictions/up/1.0", "/models/up/invoke"),
        *("/invocations?model_name=up", "/invocations/?model_name=up", "/up/predict"),
        *("/v1/models/up:predict", "/v2/models/up/infer", "/v2/models/up/infer/"),
    ],
)
def test_every_route_that_runs_a_model(server, method, path):
    reply = call(server, method, path, PNG)
    assert kind_and_width(reply) == ("PNG", 128)
    assert decibels(reply.content, DOUBLED) > 50


@pytest.mark.parametrize("slash", ["", "/"])
@pytest.mark.parametrize("version", ["", "/versions/1", "/versions/0"])
def test_routes_about_a_model(server, version, slash):
    def get(path):
        reply = call(server, "GET", path.format(f"models/colours{version}") + slash)
        assert reply.status_code == 200 and not reply.history
        return reply.json()

    status = get("/v1/{}")["model_version_status"][0]
    assert (status["version"], status["state"]) == ("1", "AVAILABLE")
    assert "serving_default" in get("/v1/{}/metadata")["metadata"]["signature_def"]["signature_def"]
    port = {"name": "image", "datatype": "FP32"}
    assert get("/v2/{}")["inputs"][0].items() >= port.items()
    assert get("/v2/{}/ready")["ready"] is True


def test_routes_about_the_server(server):
    listed = call(server, "GET", "/ui/models").json()["models"]
    assert sorted(model["name"] for model in listed) == sorted(server.names)
    assert "binary_tensor_data" in call(server, "GET", "/v2").json()["extensions"]


def test_routes_that_need_no_token(server):
    def get(path, method="GET"):
        reply = requests.request(method, server.url + path, timeout=60)
        assert reply.status_code == 200, path
        return reply

    for path, method in (("/ping", "GET"), ("/ping/", "GET"), ("/ping", "POST")):
        assert get(path, method).json() == {"status": "Healthy"}
    assert get("/ping", "HEAD").content == b""
    assert get("/v2/health/ready").json() == {"status": "Healthy", "ready": True}
    assert get("/v2/health/live").json() == {"live": True}
    for path in ("/", "/ui", "/ui/"):
        assert "text/html" in get(path).headers["Content-Type"]
    description = get("/openapi.json").json()
    assert description["openapi"].startswith("3.1")
    assert {"/ping", "/invocations"} <= description["paths"].keys()


def test_a_missing_token(server):
    reply = requests.post(server.prediction_url(), PNG, timeout=60)
    assert_error(reply, 401, "Unauthorized")
    assert reply.headers["WWW-Authenticate"] == "Bearer"


WAYS_IN = {
    "wrong type": {"data": PNG, "headers": {"Content-Type": "application/json"}},
    "curl": {"data": PNG, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
    "any field": {"files": {"anything": PNG}},
    "unknown field": {"files": {"image": PNG}, "data": {"note": "hello", "user_id": "7"}},
    "plain form": {"data": {"image": BASE64, "note": "hello"}},
    "base64": {"data": BASE64},
    "data URL": {"json": {"data": f"data:image/png;base64,{BASE64}"}},
    "deep JSON": {"json": {"a": {"b": {"c": BASE64}}, "note": "hello"}},
    "unknown query": {"data": PNG, "params": {"cache_buster": "7"}},
    "own attribute": {"data": PNG, "headers": {"X-Amzn-SageMaker-Custom-Attributes": "trace=7"}},
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in(server, way):
    reply = post(server, **WAYS_IN[way])
    assert kind_and_width(reply) == ("PNG", 128)
    assert decibels(reply.content, DOUBLED) > 50


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame_as_png_if_that_is_asked_for(server, format):
    frames = [Image.new("RGB", (16, 16), colour) for colour in ("red", "blue", "green")]
    frames[0].save(file := io.BytesIO(), format, save_all=True, append_images=frames[1:])
    assert Image.open(io.BytesIO(post(server, file.getvalue()).content)).n_frames == 3
    reply = post(server, file.getvalue(), headers={"Accept": "image/png"})
    assert kind_and_width(reply) == ("PNG", 32)
    assert reply.headers["X-Pixserve-Frames"] == "first of 3"
    result = Image.open(io.BytesIO(reply.content))
    assert result.n_frames == 1 and np.allclose(result.getpixel((16, 16)), (255, 0, 0), atol=20)


def test_a_json_reply_can_be_sent_on_as_a_request(server):
    envelope = post(server, PNG, {"Accept": "application/json"}).json()
    assert envelope.items() >= {"content_type": "image/png", "width": 128, "height": 96}.items()
    assert decibels(base64.b64decode(envelope["image"]), DOUBLED) > 50
    assert kind_and_width(post(server, json=envelope)) == ("PNG", 256)


def test_npy_goes_in_and_out(server):
    np.save(file := io.BytesIO(), pixels_of(PNG))
    reply = post(server, file.getvalue(), {"Accept": "application/x-npy"})
    assert reply.headers["Content-Type"] == "application/x-npy"
    assert decibels(np.load(io.BytesIO(reply.content)), DOUBLED) > 50


def test_the_sources_of_options_from_weakest_to_strongest(server):
    headers = {"Accept": "application/json, image/webp"}
    assert kind_and_width(post(server, PNG, headers)) == ("WEBP", 128)
    headers["X-Amzn-SageMaker-Custom-Attributes"] = "format=jpeg,max_side=48"
    assert kind_and_width(post(server, PNG, headers)) == ("JPEG", 96)
    headers |= {"X-Pixserve-Format": "png", "X-Pixserve-Max-Side": "32"}
    assert kind_and_width(post(server, PNG, headers)) == ("PNG", 64)
    options = {"format": "jpeg", "max_side": 16}
    assert kind_and_width(post(server, options, headers, files={"f": PNG})) == ("JPEG", 32)
    assert kind_and_width(post(server, None, headers, json=options | {"f": BASE64})) == ("JPEG", 32)


def test_options_in_the_query_string_of_invocations(server):
    path = "/invocations?model_name=up&format=jpeg&max_side=32&quality="
    rough, fine = (call(server, "POST", path + quality, PNG) for quality in ("5", "95"))
    assert kind_and_width(rough) == kind_and_width(fine) == ("JPEG", 64)
    assert len(rough.content) < len(fine.content)


def test_reply_headers(server):
    headers = post(server, PNG).headers
    assert headers["X-Pixserve-Runtime"].startswith("torch fp32 on ")
    assert headers["X-Pixserve-Fit"] == "whole"
    stages = {timing.strip().split(";dur=")[0] for timing in headers["Server-Timing"].split(",")}
    assert stages >= {"decode", "preprocess", "inference", "postprocess", "encode"}
    assert "X-Pixserve-Resized" not in headers
    assert "X-Pixserve-Resized" in post(server, PNG, {"X-Pixserve-Max-Side": "32"}).headers
    damaged = post(server, saved(photo(), icc_profile=b"no profile" * 20))
    assert damaged.headers["X-Pixserve-Profile"].startswith("ignored")
    floats = post(server, saved(np.linspace(0, 7.5, 64, dtype="float32").reshape(8, 8), "TIFF"))
    assert floats.headers["X-Pixserve-Levels"] == "scaled from 0..7.5"


REFUSALS = {
    "no image": ("POST", "/predictions/up", b"", {}, 400, "BadRequest"),
    "no name": ("POST", "/invocations", PNG, {}, 400, "BadRequest"),
    "option": ("POST", "/predictions/up", PNG, {"X-Pixserve-Quality": "0"}, 400, "BadRequest"),
    "hook refuses": ("POST", "/predictions/up", saved(photo(13, 13)), {}, 400, "BadRequest"),
    "cut off": ("POST", "/predictions/up", PNG[:200], {}, 400, "CorruptImage"),
    "token": ("POST", "/predictions/up", PNG, {"Authorization": "Bearer x"}, 401, "Unauthorized"),
    "model": ("POST", "/predictions/down", PNG, {}, 404, "NotFound"),
    "route": ("GET", "/nowhere", None, {}, 404, "NotFound"),
    "method": ("GET", "/predictions/up", None, {}, 405, "MethodNotAllowed"),
    "accept": ("POST", "/predictions/up", PNG, {"Accept": "text/csv"}, 406, "NotAcceptable"),
    "pixels": ("POST", "/predictions/old", saved(photo(101, 100)), {}, 413, "TooLarge"),
    "pdf": ("POST", "/predictions/up", b"%PDF-1.7\n\xff\x00", {}, 415, "UnsupportedMedia"),
    "hook fails": ("POST", "/predictions/up", saved(photo(17, 17)), {}, 500, "InferenceError"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_errors_are_json(server, case):
    *request, code, kind = REFUSALS[case]
    assert_error(call(server, *request), code, kind)


def test_a_wrong_method_is_told_the_right_ones(server):
    allowed = call(server, "GET", "/predictions/up").headers["Allow"]
    assert {"POST", "PUT"} <= set(allowed.replace(",", " ").split())


@pytest.mark.parametrize(
    "path", ["/v1/models/colours:predict", "/v2/models/colours/infer", "/v2/models/down/infer"]
)
def test_tensor_routes_repeat_the_message_under_error(server, path):
    error = call(server, "POST", path, json={"instances": [[1, 2]]}).json()
    assert error["error"] == error["message"] and error["code"] in {400, 404}


def test_a_request_is_answered_in_its_dialect(server):
    def send(*body, **more):
        return post(server, *body, name="colours", **more)

    ones = np.ones((1, 3, 8, 8), int)
    assert send(json={"instances": ones.tolist()}).json() == {"predictions": [[1, 1, 1]]}
    assert send(json={"inputs": ones.tolist()}).json() == {"outputs": [[1, 1, 1]]}
    csv = send(",".join("1" * ones.size), {"Content-Type": "text/csv"})
    assert list(map(float, csv.text.split(","))) == [1, 1, 1]
    tensor = {"name": "image", "datatype": "FP32", "shape": ones.shape, "data": [1] * ones.size}
    scores = {"name": "scores", "datatype": "FP32", "shape": [1, 3], "data": [1, 1, 1]}
    assert send(json={"inputs": [tensor]}).json()["outputs"][0].items() >= scores.items()
    best = send(saved(BLUE)).json()["predictions"][0]
    assert best == {"label": "blue", "index": 2, "score": pytest.approx(0.8, abs=1e-3)}
    [picture] = post(server, json={"instances": [{"b64": BASE64}]}).json()["predictions"]
    assert decibels(base64.b64decode(picture["b64"]), DOUBLED) > 50


def test_grpc_takes_an_image(server):
    import grpc

    def field(number, content):
        """A protobuf field of fewer than 128 bytes, which spares generating the stubs."""
        return bytes([number << 3 | 2, len(content)]) + content

    request = field(1, b"colours") + field(3, field(1, b"data") + field(2, saved(BLUE)))
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        method = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
        # The release ignored the token here, which let any local user run a guarded model.
        metadata = [("authorization", f"Bearer {TOKEN}")]
        reply = channel.unary_unary(method)(request, timeout=60, metadata=metadata)
    assert json.loads(reply[reply.index(b'{"') :])["predictions"][0]["label"] == "blue"


def test_a_released_archive_gives_the_same_picture_through_its_hook(server):
    reply = post(server, PNG, name="old")
    assert reply.headers["X-Pixserve-Hook"] == "mirror"
    assert decibels(reply.content, V1 / "upscaler.png") > 50


def test_a_handlers_hooks_run_in_turn(server):
    assert post(server, PNG).headers["X-Pixserve-Steps"] == "pre run post"


def test_a_script_sees_headers_in_the_case_that_they_were_sent_in(server):
    sent = {"X-MiXed-case": "A b", "x-lower": "c", "Content-Type": "text/csv", "Accept": "a/b"}
    seen = post(server, "1,2", sent, name="echo").json()
    assert seen["headers"].items() >= sent.items()
    assert (seen["asked for"], seen["types"], seen["body"]) == ("A b", ["text/csv", "a/b"], "1,2")
    assert TOKEN not in json.dumps(seen)


def test_describe_model(server):
    def facts(name):
        url = f"{server.management_url}/models/{name}?customized=true"
        [model] = requests.get(url, timeout=60).json()
        assert [worker["pid"] for worker in model["workers"]] == server.worker_pids(name)
        return model["customizedMetadata"]

    assert facts("up").keys() >= {"runtime", "precision", "trials"}


METRICS = [
    *(f'{name} Level="Host"' for name in ("CPUUtilization", "DiskUsage", "DiskAvailable")),
    *(f'{name} Level="Host"' for name in ("DiskUtilization", "MemoryUsed", "MemoryAvailable")),
    'MemoryUtilization Level="Host"',
    'MemoryUsed Level="Workers"',
    *(f'Pixserve{name} ModelName="up"' for name in ("Images", "InputPixels", "OutputPixels")),
    *(f'Pixserve{name} ModelName="up"' for name in ("ReadyWorkers", "Queued")),
    *(f'PixserveRequestSeconds_{part} ModelName="up"' for part in ("count", "sum")),
    'PixserveRequestSeconds_bucket ModelName="up" le="+Inf"',
    *(
        f'PixserveStageTime ModelName="up" Stage="{stage}"'
        for stage in ("decode", "preprocess", "inference", "postprocess", "encode")
    ),
    'PixserveStageTime ModelName="echo" Stage="script"',
    'PixserveErrors ModelName="up" Type="CorruptImage"',
    'PixserveRefusals Type="Overloaded"',
    *(f'Requests{digit}XX Level="Host"' for digit in "245"),
    *(f'ts_{name}_latency_microseconds model_name="up"' for name in ("inference", "queue")),
    'ts_inference_requests_total model_name="up"',
    'HandlerTime ModelName="up"',
    'PredictionTime ModelName="up"',
]


def readings(server, wanted):
    """For each metric's name and labels, the sum of its samples, or None."""
    lines = requests.get(f"{server.metrics_url}/metrics", timeout=60).text.splitlines()
    sums = {}
    for text in wanted:
        name, *labels = text.split()
        found = [x for x in lines if x.startswith(name + "{") and all(w in x for w in labels)]
        sums[text] = sum(float(line.rpartition(" ")[2]) for line in found) if found else None
    return sums


def test_metric_names_and_labels(server):
    for body in (PNG, PNG[:200], saved(photo(17, 17))):
        post(server, body)
    post(server, PNG, name="echo")

    def missing():
        return [name for name, value in readings(server, METRICS).items() if value is None]

    try:
        eventually(lambda: not missing(), 40)
    finally:
        assert missing() == []


def test_a_request_is_counted_once(server):
    steps = {
        'Requests4XX Level="Host"': 1,
        'PixserveRefusals Type="NotFound"': 1,
        'ts_inference_requests_total model_name="old"': 1,
        'PixserveRequestSeconds_count ModelName="old"': 1,
        'PixserveImages ModelName="old"': 1,
        'PixserveOutputPixels ModelName="old"': 64 * 48,
    }
    before = readings(server, steps)
    assert [post(server, PNG, name=name).status_code for name in ("old", "down")] == [200, 404]

    def moved():
        return {k: (v or 0) - (before[k] or 0) for k, v in readings(server, steps).items()}

    try:
        eventually(lambda: moved() == steps, 10)
    finally:
        assert moved() == steps


def test_requests_2xx_counts_predictions(server):
    """A scrape counts too, so this sends more requests than it makes scrapes."""
    [before] = readings(server, ["Requests2XX"]).values()
    assert all(post(server, saved(BLUE), name="colours").ok for _ in range(10))
    [after] = readings(server, ["Requests2XX"]).values()
    assert 9 <= after - before <= 12


def test_a_full_queue_and_a_dead_worker_are_503s(server, tmp_path):
    def send(name):
        return post(server, b"x", {"X-Wait-For": str(tmp_path / name)}, name="echo")

    with ThreadPoolExecutor(3) as pool:
        try:
            held = pool.submit(send, "first")
            eventually((tmp_path / "first.started").exists)
            others = [pool.submit(send, "second") for _ in range(2)]
            refused = next(as_completed(others, 60)).result()
            psutil.Process(server.worker_pids("echo")[0]).kill()
            lost = held.result(60)
        finally:
            for name in ("first", "second"):
                (tmp_path / name).touch()
    assert_error(refused, 503, "Overloaded")
    assert int(refused.headers["Retry-After"]) >= 1
    assert_error(lost, 503, "WorkerDied")
    assert sorted(other.result().status_code for other in others) == [200, 503]


def test_client(server):
    with pixserve.Client(server.url, "up", TOKEN) as client:
        assert client.ping() is True
        assert sorted(client.models()) == sorted(server.names)
        for image in (V1 / "photo.png", PNG, io.BytesIO(PNG), pixels_of(PNG)):
            assert decibels(client(image), DOUBLED) > 50
        assert client.predict(PNG, format="jpeg", quality=50, max_side=32).size == (64, 48)
        assert client.invoke(PNG, content_type="image/png", accept="image/webp")[8:12] == b"WEBP"
        with pytest.raises(errors.CorruptImage):
            client.invoke(PNG[:200])
    with pixserve.Client(server.url, "colours", TOKEN) as client:
        best = client.classify(BLUE)[0]
        assert (best.label, best.index, round(best.score, 2)) == ("blue", 2, 0.8)
        assert client.infer(np.ones((1, 3, 8, 8), np.float32))["scores"].tolist() == [[1, 1, 1]]
    with pixserve.Client(server.url, "up") as client, pytest.raises(errors.Unauthorized):
        client(PNG)


def test_the_clients_jobs(server, tmp_path):
    with pixserve.Client(server.url, "up", TOKEN) as client:
        job, shares = client.submit(PNG, idempotency_key="once", format="webp"), []
        assert client.submit(PNG, idempotency_key="once", format="webp").id == job.id
        client.wait(job, progress=shares.append, timeout=120)
        done = client.job(job.id)
        assert (done.status, done.progress, done.error, shares[-1]) == ("succeeded", 1, None, 1)
        client.cancel(job)
        client.result(job, tmp_path / "out.webp")
        assert client.result(job) == (tmp_path / "out.webp").read_bytes()
        client.delete(job)
        with pytest.raises(errors.NotFound) as refused:
            client.job(job)
        assert refused.value.request_id


KEEP_JOB = """async ([key, job, bytes]) => {
    sessionStorage.setItem(key, JSON.stringify(job));
    const opening = indexedDB.open("pixserve", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    await new Promise((done) => (opening.onsuccess = done));
    const change = opening.result.transaction("files", "readwrite");
    const file = new File([new Uint8Array(bytes)], job.name);
    change.objectStore("files").put({ file, files: [] }, [job.savedAt, job.id]);
    await new Promise((done) => (change.oncomplete = done));
}"""


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
def test_the_playground_shows_a_job_that_an_earlier_page_saved(server):
    from tests.web.playground import downloaded, expect, finished, log_in, opened

    [(key, text)] = json.loads((V2 / "playground.json").read_bytes()).items()
    job = json.loads(text)
    started = post(server, PNG, job["request"]["headers"] | {"Prefer": "respond-async"})
    job |= {"id": started.json()["id"], "savedAt": int(time.time() * 1000)}
    with chromium() as browser, opened(browser, f"{server.url}/ping") as page:
        page.evaluate(KEEP_JOB, [key, job, list(PNG)])
        page.goto(f"{server.url}/ui")
        log_in(page, TOKEN)
        finished(page, job["name"])
        expect(page.get_by_label("Output width")).to_have_value("64")
        expect(page.locator("#before")).to_be_visible()
        assert pixels_of(downloaded(page)[1]).shape == (48, 64, 3)
        assert "POST" not in dict(page.sent)


def deploy(aws, server, name, archive, folder):
    """Deploys the files of a released archive as they are. The server answers for the endpoint."""
    aws.invoke = lambda body, headers: post(server, body, headers, name=name)
    options = {"role": ROLE, "instance_type": "ml.c5.xlarge", "sample": V1 / "photo.png"}
    return pixserve.deploy(as_tar(archive, folder), name=name, skip_check=True, **options)


def test_deploy_and_predictor(server, aws, tmp_path):
    deployed = deploy(aws, server, "old", V1 / "upscaler.mar", tmp_path)
    assert isinstance(deployed, pixserve.Predictor)
    predictor = pixserve.Predictor("old")
    assert decibels(predictor(V1 / "photo.png"), V1 / "upscaler.png") > 50
    assert predictor.predict(pixels_of(PNG), format="jpeg", quality=50, max_side=16).width == 32
    assert predictor.invoke(PNG, content_type="image/png", accept="image/webp")[8:12] == b"WEBP"
    predictor.delete()
    assert aws.client("sagemaker").list_endpoints()["Endpoints"] == []


def test_model_task_keeps_deploy_from_expecting_a_picture(server, aws, tmp_path):
    predictor = deploy(aws, server, "colours", V1 / "classifier.mar", tmp_path)
    assert json.loads(predictor.invoke(saved(BLUE)))["predictions"][0]["label"] == "blue"


def test_replace_wait_and_stop(server):
    """This ends the server, so it stays the last test."""
    server.replace("echo", V2 / "script.tar.gz", force=True)
    assert post(server, b"quiet", name="echo").text == "QUIET!"
    processes = [psutil.Process(pid) for pid in (server.pid, *server.worker_pids("echo"))]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.wait)
        try:
            assert post(server, PNG).ok and not waiting.done()
        finally:
            server.stop()
        assert waiting.result(60) is None
    eventually(lambda: not any(map(is_alive, processes)), 20)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.port), 5)
