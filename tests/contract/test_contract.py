"""What a client sees, which is the same on both engines."""

import base64
import json
import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import count

import psutil
import pytest
import requests

import pixserve
from pixserve.handlers import errors
from pixserve.serving.gateway import openapi
from tests.certificates import self_signed
from tests.contract.gates import QUICK, Gate, archive, gated
from tests.servers import ENGINES, is_alive, metric, serve_command
from tests.support import (
    ANIMEGAN,
    EXPECTED,
    ROOT,
    decibels,
    eventually,
    photo,
    pixels_of,
    quickly,
    saved,
    write,
)
from tests.viewer import DATA, needs_data

TOKEN = "a-token-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
MAX_BYTES, MAX_QUEUE = 100_000, 2
PNG = saved(photo())
HOOKS = """
    def model_fn(folder):
        return None

    def transform_fn(model, body, content_type, accept, context):
        seen = [context.get_request_header(0, name) for name in ("X-Who", "Authorization")]
        context.set_response_header(0, "x_seen", f"by {seen[0]}")
        return seen
"""


@pytest.fixture(scope="module", params=["torchserve", "ray"])
def engine(request):
    return request.param


slow_on_ray = pytest.mark.parametrize("engine", ENGINES, indirect=True)


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    """Several models, behind TLS and a token. `call` sends it a request."""
    folder = tmp_path_factory.mktemp(engine)
    models = [
        archive(folder / "up.mar", settings=QUICK | {"max_bytes": MAX_BYTES}),
        gated(folder / "gated.tar.gz", max_queue=MAX_QUEUE, max_bytes=MAX_BYTES),
        archive(folder / "hooks.mar", settings={}, script=write(folder / "code/hooks.py", HOOKS)),
    ]
    if ANIMEGAN.exists():
        exact = {"runtime": "native", "precision": "fp32"}
        models.append(archive(folder / "anime.mar", ANIMEGAN, exact))
    cert, key = self_signed(folder)
    options = {"engine": engine, "port": 0, "token": TOKEN, "tls_cert": cert, "tls_key": key}
    with pixserve.serve(models, **options) as running:

        def call(method, path, data=None, headers=BEARER, **more):
            more |= {"data": data, "headers": headers, "verify": str(cert), "timeout": 300}
            return requests.request(method, running.url + path, **more)

        running.call = call
        yield running


def refusal(reply, error):
    """The message of a reply that must be this error."""
    assert (reply.status_code, reply.headers["Content-Type"]) == (error.status, "application/json")
    assert (reply.json()["code"], reply.json()["type"]) == (error.status, error.__name__)
    assert "Traceback" not in reply.text
    return reply.json()["message"]


def ask(server, body="{}"):
    return server.call("POST", "/predictions/gated", body)


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize(
    "path",
    [
        "/predictions/up",
        "/predictions/up/",
        "/predictions/up/1.0",
        "/models/up/invoke",
        "/invocations?model_name=up",
        "/up/predict",
    ],
)
def test_every_plain_route_gives_the_picture(server, method, path):
    reply = server.call(method, path, PNG)
    assert (reply.status_code, reply.headers["Content-Type"]) == (200, "image/png")
    assert decibels(reply.content, quickly()(photo())) >= 50
    assert "inference;dur=" in reply.headers["Server-Timing"]
    assert "torch" in reply.headers["X-Pixserve-Runtime"]


def test_options_come_from_headers_forms_and_json(server):
    def post(headers={}, **body):  # noqa: B006
        reply = server.call("POST", "/predictions/up", headers=BEARER | headers, **body)
        return reply.headers["Content-Type"], pixels_of(reply.content).shape[:2]

    small, encoded = (40, 56), base64.b64encode(PNG).decode()
    headers = {"Accept": "image/jpeg", "X-Pixserve-Max-Side": "28"}
    assert post(headers, data=PNG) == ("image/jpeg", small)
    assert post(files={"data": PNG}, data={"max_side": "28"}) == ("image/png", small)
    assert post(files={"data": (None, PNG)}) == ("image/png", (80, 112))
    assert post(json={"image": encoded, "format": "webp"}) == ("image/webp", (80, 112))
    as_curl_labels_it = {"Content-Type": "application/x-www-form-urlencoded"}
    assert post(as_curl_labels_it, data=PNG) == ("image/png", (80, 112))
    assert post(data=PNG, params={"format": "jpg", "max-side": 28}) == ("image/jpeg", small)
    assert post(data=iter([PNG[:100], PNG[100:]])) == ("image/png", (80, 112))


@pytest.mark.parametrize("version", ["", "/versions/1"])
def test_other_servers_routes(server, version):
    status = server.call("GET", f"/v1/models/up{version}").json()["model_version_status"][0]
    assert (status["version"], status["state"]) == ("1", "AVAILABLE")
    assert server.call("GET", f"/v2/models/up{version}/ready").status_code == 200
    assert server.call("GET", f"/v2/models/up{version}").json()["inputs"]
    assert server.call("GET", f"/v1/models/up{version}/metadata").json()["metadata"]
    instances = {"instances": [{"b64": base64.b64encode(PNG).decode()}]}
    reply = server.call("POST", f"/v1/models/up{version}:predict", json=instances)
    assert len(reply.json()["predictions"]) == 1
    tensor = {"name": "image", "datatype": "UINT8", "shape": [1, 16, 16, 3]}
    inputs = {"inputs": [tensor | {"data": photo(16, 16).ravel().tolist()}]}
    reply = server.call("POST", f"/v2/models/up{version}/infer", json=inputs)
    assert reply.json()["outputs"][0]["shape"] == [1, 32, 32, 3]


def test_a_client_cannot_set_the_gateways_own_headers(server):
    own = {
        "Pixserve-Route": "oip-metadata",
        "Pixserve-Spooled": '{"body": "MAR-INF/MANIFEST.json"}',
    }
    reply = server.call("POST", "/predictions/up", PNG, BEARER | own)
    assert reply.headers["Content-Type"] == "image/png"


@pytest.mark.parametrize(
    ("method", "path", "body", "error", "said"),
    [
        ("POST", "/predictions/up", b"", errors.BadRequest, "no image"),
        ("POST", "/predictions/up", PNG[:200], errors.CorruptImage, ""),
        ("POST", "/predictions/up", b"%PDF-1.7\n\xff\x00", errors.UnsupportedMedia, "PDF"),
        ("POST", "/predictions/up", b"/etc/photo.png", errors.BadRequest, "never opens"),
        ("POST", "/predictions/up", PNG + bytes(MAX_BYTES), errors.TooLarge, "max_bytes"),
        ("POST", "/predictions/up", bytes(5 * MAX_BYTES), errors.TooLarge, "max_bytes"),
        ("POST", "/predictions/gated", b"no JSON", errors.InferenceError, "gated.py"),
        ("POST", "/predictions/down", PNG, errors.NotFound, "gated"),
        ("POST", "/predictions/up/2.0", PNG, errors.NotFound, "1.0"),
        ("GET", "/v2/models/down/ready", None, errors.NotFound, "gated"),
        ("GET", "/v2/models/gated", None, errors.NotFound, "script"),
        ("POST", "/invocations", PNG, errors.BadRequest, "model_name"),
        ("GET", "/nowhere", None, errors.NotFound, ""),
        ("GET", "/models", None, errors.NotFound, ""),
        ("GET", "/ui/nothing.js", None, errors.NotFound, ""),
        ("GET", "/ui/..%2Fopenapi.json", None, errors.NotFound, ""),
        ("GET", "/predictions/up", None, errors.MethodNotAllowed, "POST"),
        ("DELETE", "/ping", None, errors.MethodNotAllowed, "GET"),
    ],
    ids=lambda value: f"{len(value)}B" if isinstance(value, bytes) else None,
)
def test_a_bad_request_fails_alone_and_says_why(server, method, path, body, error, said):
    assert said in refusal(server.call(method, path, body), error)
    assert server.call("POST", "/predictions/up", PNG).status_code == 200


def test_a_wrong_method_is_told_the_right_ones(server):
    assert server.call("GET", "/predictions/up").headers["Allow"] == "POST, PUT"
    assert server.call("DELETE", "/ping").headers["Allow"] == "GET, HEAD, POST"


@pytest.mark.parametrize("path", ["/v1/models/up:predict", "/v2/models/up/infer", "/v2/nowhere"])
def test_tensor_clients_find_the_message_under_error(server, path):
    error = server.call("POST", path, b"text").json()
    assert error["error"] == error["message"]


def test_a_script_reads_and_sets_headers_but_never_sees_the_token(server):
    reply = server.call("POST", "/predictions/hooks", b"x", BEARER | {"X-Who": "me"})
    assert reply.json() == ["me", None] and reply.headers["x_seen"] == "by me"
    assert reply.headers["X-Request-Id"] != ask(server).headers["X-Request-Id"]


@needs_data
def test_animegan_gives_the_expected_picture(server):
    source, expected, _ = EXPECTED[0]
    reply = server.call(
        "POST", "/predictions/anime", (DATA / "images/photos" / source).read_bytes()
    )
    assert decibels(reply.content, DATA / "expected" / expected) >= 80
    assert reply.headers["X-Pixserve-Runtime"].startswith("native fp32")


def test_health_needs_no_token(server):
    for method in ("GET", "POST"):
        assert server.call(method, "/ping/", headers={}).json() == {"status": "Healthy"}
    for method, path in [
        ("HEAD", "/ping"),
        ("GET", "/v2/health/live"),
        ("GET", "/v2/health/ready"),
    ]:
        assert server.call(method, path, headers={}).status_code == 200


def test_the_playground_needs_no_token(server):
    kinds = {"index.html": "text/html", "app.js": "javascript", "style.css": "text/css"}
    for name, kind in kinds.items():
        reply = server.call("GET", f"/ui/{name}", headers={})
        assert reply.content == (ROOT / "plugin/ui" / name).read_bytes()
        assert kind in reply.headers["Content-Type"]
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
        policy = reply.headers["Content-Security-Policy"]
        assert "'self'" in policy
        assert "unsafe" not in policy and "http" not in policy and "blob:" in policy
    for path in ("/", "/ui", "/ui/"):
        reply = server.call("GET", path, headers={})
        assert reply.content == (ROOT / "plugin/ui/index.html").read_bytes()
    assert server.call("GET", "/openapi.json", headers={}).json() == openapi.describe()
    names = [model["name"] for model in server.call("GET", "/ui/models").json()["models"]]
    assert names == sorted(server.names) and {"gated", "up"} < set(names)


@pytest.mark.parametrize("sent", [None, "Bearer wrong", f"Bearer {TOKEN}x", TOKEN, "Bearer \xe9"])
def test_the_rest_needs_the_token(server, sent):
    routes = ["/ui/models", "/v1/models/up", "/v2/models/up", "/v2/models/down/ready"]
    for method, path in [("POST", "/predictions/up"), *(("GET", path) for path in routes)]:
        reply = server.call(method, path, headers={"Authorization": sent})
        assert "gated" not in refusal(reply, errors.Unauthorized)
        assert reply.headers["WWW-Authenticate"].startswith("Bearer")


def test_tls_is_the_only_way_in(server):
    assert server.url.startswith("https://")
    with pytest.raises(requests.exceptions.SSLError):
        requests.get(f"{server.url}/ping", timeout=60)
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://127.0.0.1:{server.port}/ping", timeout=60)


def test_a_request_is_logged_and_counted(server, caplog):
    caplog.set_level(logging.INFO, "pixserve")
    server.call("POST", "/predictions/up", b"%PDF-1.7\n\xff\x00 a secret")
    server.call("POST", "/predictions/up", PNG)
    eventually(lambda: "415" in caplog.text and "200" in caplog.text.partition("415")[2])
    assert "secret" not in caplog.text and TOKEN not in caplog.text
    eventually(lambda: metric(server, "PixserveErrors", ModelName="up", Type="UnsupportedMedia"))
    assert eventually(lambda: metric(server, "PixserveOutputPixels", ModelName="up")) >= 80 * 112


def test_overload_is_refused_at_once_and_spares_other_models(server, tmp_path):
    with ThreadPoolExecutor(8) as clients, Gate(tmp_path) as gate:
        held = clients.submit(ask, server, gate.request)
        gate.entered()
        others = [clients.submit(ask, server, json.dumps({"echo": n})) for n in range(6)]
        finished = as_completed(others, timeout=300)
        for _ in range(len(others) - MAX_QUEUE):
            refusal(reply := next(finished).result(), errors.Overloaded)
            assert int(reply.headers["Retry-After"]) >= 1
        assert server.call("POST", "/predictions/up", PNG).status_code == 200
        assert server.call("GET", "/ping").status_code == 200
    assert held.result().status_code == 200
    queued = {n: other.result().json() for n, other in enumerate(others) if other.result().ok}
    assert [reply["echo"] for reply in queued.values()] == list(queued)
    assert len(queued) == MAX_QUEUE


def test_a_killed_worker_fails_only_its_own_request(server, tmp_path):
    with ThreadPoolExecutor(2) as clients, Gate(tmp_path) as gate:
        held = clients.submit(ask, server, gate.request)
        victim = gate.entered()
        assert server.worker_pids("gated") == [victim]
        waiting = clients.submit(ask, server)
        os.kill(victim, signal.SIGKILL)
        refusal(held.result(), errors.WorkerDied)
        assert "Retry-After" in held.result().headers
        assert server.call("POST", "/predictions/up", PNG).status_code == 200
        assert waiting.result().json()["pid"] != victim
    eventually(lambda: server.call("GET", "/ping").ok)


@slow_on_ray
def test_replacing_a_model_fails_no_request(server, tmp_path):
    replies, done = [], threading.Event()

    def keep_asking():
        for number in count():
            replies.append((number, ask(server, json.dumps({"echo": number}))))
            if done.wait(0.05):
                return

    old = psutil.Process(ask(server).json()["pid"])
    with ThreadPoolExecutor(1) as client:
        asking = client.submit(keep_asking)
        try:
            with pytest.raises(errors.ModelUnavailable, match=r"ZeroDivisionError"):
                server.replace("gated", gated(tmp_path / "broken.mar", load="1 / 0"))
            assert ask(server).json()["pid"] == old.pid
            assert server.call("GET", "/ping").status_code == 200
            second = gated(tmp_path / "second.mar", "'second'", max_queue=MAX_QUEUE)
            server.replace("gated", second)
            assert ask(server).json()["model"] == "second"
            eventually(lambda: not is_alive(old))
        finally:
            done.set()
        asking.result()
    assert [(n, reply.text) for n, reply in replies if reply.json().get("echo") != n] == []
    with pytest.raises(errors.PixserveError, match="gated"):
        server.replace("down", second)


@slow_on_ray
def test_sigterm_finishes_accepted_requests_and_leaves_nothing(engine, tmp_path):
    words = [gated(tmp_path / "only.mar"), "--engine", engine, "--drain-seconds", 300]
    with serve_command(*words) as process, ThreadPoolExecutor(1) as client, Gate(tmp_path) as gate:

        def invoke(body="{}"):
            return requests.post(f"{process.url}/invocations", body, timeout=300)

        held = client.submit(invoke, gate.request)
        gate.entered()
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        eventually(lambda: requests.get(f"{process.url}/ping", timeout=60).status_code == 503)
        refusal(refused := invoke(), errors.ModelUnavailable)
        assert refused.headers["Retry-After"] == "1"
        gate.open()
        assert held.result().json()["model"] == "first"
        assert process.wait(300) == 0
    eventually(lambda: not any(map(is_alive, family)))


@slow_on_ray
def test_a_model_that_cannot_load_ends_serve_with_its_cause(engine, tmp_path):
    broken = gated(tmp_path / "broken.mar", load="open('vocabulary.txt')")
    with pytest.raises(errors.ModelUnavailable, match=r"broken cannot serve.*vocabulary\.txt"):
        pixserve.serve(broken, engine=engine, port=0)
