"""A server as a team puts it behind its app: a server file, tokens, a browser, logs and traces."""

import json
import os
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from werkzeug import Request, Response

import pixserve
from pixserve.handlers.errors import RateLimited
from pixserve.serving.ports import reserve
from tests.certificates import self_signed
from tests.servers import ENGINES, listening, metric, running
from tests.support import PIXSERVE, eventually, one_weight_model, photo, pixels_of, saved, write
from tests.web.browser import CHROMIUM, chromium

PNG = saved(photo())
TOKENS = "first: one\nsecond: two\nslow: {token: three, rate: 2/hour}\n"
# torch's own door to the driver is the lowest that can be faked without a GPU.
NETWORK = """
    import logging

    from pixserve.handlers.errors import BadRequest

    def lose_the_gpu():
        def fail(*_):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

        torch.cuda.is_available, torch.cuda.synchronize = lambda: True, fail
        fail()

    def lose_it_and_blame_the_request():
        torch.cuda.is_initialized = lambda: True
        try:
            lose_the_gpu()
        except RuntimeError as error:  # as a model of tensors does with any failure
            raise BadRequest(str(error)) from error
"""
FORWARD = """
    if image.shape[2:] == (11, 13):
        logging.getLogger("pixserve").warning("a hook's line")
    if image.shape[2:] == (13, 11):
        lose_the_gpu()
    if image.shape[2:] == (13, 17):
        lose_it_and_blame_the_request()
    return image * self.gain
"""
FETCH = """async ([url, token]) => {
    const canvas = new OffscreenCanvas(30, 20);
    canvas.getContext("2d").fillRect(0, 0, 9, 9);
    const headers = {Authorization: `Bearer ${token}`, "X-Request-Id": "from-a-page"};
    const reply = await fetch(url, {method: "POST", headers, body: await canvas.convertToBlob()});
    const bitmap = reply.ok && await createImageBitmap(await reply.blob());
    const content = bitmap ? bitmap.width : await reply.json();
    return [content, reply.headers.get("X-Request-Id"), reply.headers.get("X-Pixserve-Fit")];
}"""


def site(answer):
    return listening(Request.application(answer))


@pytest.fixture(scope="module", params=ENGINES)
def server(request, tmp_path_factory):
    """The app's own site is the collector of spans too."""
    folder, spans = tmp_path_factory.mktemp("web-app"), []

    def app(request):
        for resource in ExportTraceServiceRequest.FromString(request.data).resource_spans:
            spans.extend(resource.scope_spans[0].spans)
        return Response("" if request.data else "<!doctype html>", mimetype="text/html")

    one_weight_model(folder / "net", FORWARD, NETWORK)
    port, metrics = reserve("127.0.0.1", 0, 1)
    certificate, key = self_signed(folder)
    with site(app) as origin:
        file = f"""
            token-file: {write(folder / "tokens.yaml", TOKENS).name}
            tls_cert: {certificate.name}
            tls_key: {key.name}
            cors_origins: [{origin}/]
            jobs_dir: jobs
            log_format: json
            metrics_host: 127.0.0.2
            port: 1
            models:
              small:
                model: net/net.pt
                model_file: net/net.py
                range: 0..1
                max_side: 32
        """
        variables = {"PIXSERVE_PORT": port, "PIXSERVE_METRICS_PORT": metrics}
        variables |= {"PIXSERVE_SERVER_FILE": write(folder / "server.yaml", file)}
        variables |= {"OTEL_EXPORTER_OTLP_ENDPOINT": origin, "OTEL_BSP_SCHEDULE_DELAY": 50}
        words = ["serve", "--engine", request.param, "--set", "runtime=torch"]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with running([*PIXSERVE, *words], folder / "log", env=environment) as process:
            eventually(lambda: "Ready at" in (folder / "log").read_text() or process.poll(), 300)
            assert process.poll() is None, (folder / "log").read_text()
            yield SimpleNamespace(
                **{
                    "url": f"https://127.0.0.1:{port}",
                    "metrics_url": f"http://127.0.0.2:{metrics}",
                },
                **{"folder": folder, "certificate": certificate, "origin": origin, "spans": spans},
                port=port,
            )


def call(server, token, path="/predictions/small", body=PNG, method="POST", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    options = {"headers": headers, "verify": str(server.certificate), "timeout": 300}
    return requests.request(method, server.url + path, data=body, **options)


def logged(server, **wanted):
    def matching():
        lines = map(json.loads, (server.folder / "log").read_text().split("\n")[:-1])
        return [line for line in lines if wanted.items() <= line.items()]

    return eventually(matching)[0]


def test_a_model_has_its_settings_from_the_file(server):
    assert pixels_of(call(server, "one").content).shape == (23, 32, 3)


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_only_a_page_on_an_allowed_origin_gets_a_picture(server):
    url = f"{server.url}/predictions/small"
    with chromium() as browser, site(lambda _: Response("", mimetype="text/html")) as other:
        page = browser.new_context(ignore_https_errors=True).new_page()
        page.goto(server.origin)
        assert page.evaluate(FETCH, [url, "one"]) == [30, "from-a-page", "whole"]
        assert page.evaluate(FETCH, [url, "wrong"])[0]["type"] == "Unauthorized"
        page.goto(other)
        with pytest.raises(Exception, match="Failed to fetch"):
            page.evaluate(FETCH, [url, "one"])
    assert other in logged(server, error_type="Forbidden")["error"]
    assert "Access-Control-Allow-Origin" not in call(server, "one", Origin=other).headers


def test_a_requests_id_is_in_its_reply_its_error_and_both_logs(server):
    assert call(server, "two", body=saved(photo(11, 13)), X_Request_Id="mine").ok
    assert logged(server, request_id="mine", status=200)["token"] == "second"
    assert logged(server, request_id="mine", message="a hook's line")
    for token, status in ("one", 415), (None, 401):
        reply = call(server, token, body=b"%PDF-1.7 and so on", X_Request_Id='"not usable"')
        assert reply.json()["request_id"] == reply.headers["X-Request-Id"] != '"not usable"'
        assert logged(server, request_id=reply.headers["X-Request-Id"])["status"] == status


def test_a_rate_holds_one_token_back_and_no_other(server):
    replies = [call(server, "three") for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert 1700 < int(replies[2].headers["Retry-After"]) <= 1800
    assert call(server, "one").ok and call(server, "three", "/v2/models/small", None, "GET").ok
    with pytest.raises(RateLimited, match="2 an hour") as raised:
        pixserve.Client(server.url, token="three", ca_file=server.certificate).predict(PNG)
    assert logged(server, request_id=raised.value.request_id)["token"] == "slow"
    assert metric(server, "PixserveTokenRequests", Token="slow", Status=429) == 2


def test_a_job_and_its_key_belong_to_one_token(server):
    options = {"Prefer": "respond-async", "Idempotency_Key": "same"}
    first, again, other = (call(server, token, **options).json() for token in ("one", "one", "two"))
    assert first["id"] == again["id"] != other["id"]
    job = f"/jobs/{first['id']}"
    eventually(lambda: call(server, "one", f"{job}/result", None, "GET").ok)
    for method, tail in ("GET", ""), ("GET", "/result"), ("GET", "/events"), ("DELETE", ""):
        assert call(server, "two", job + tail, None, method).status_code == 404
    assert call(server, "one", job, None, "DELETE").ok


def test_a_removed_token_is_locked_out_and_no_other_request_fails(server):
    def keep_calling():
        statuses = set()
        while not done.is_set():
            statuses.add(call(server, "one").status_code)
        return statuses

    file, done = server.folder / "tokens.yaml", threading.Event()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_calling)
        try:
            file.write_text("first: one\n  second: [two")
            eventually(lambda: "that it still holds" in (server.folder / "log").read_text())
            assert call(server, "two").ok
            file.write_text("")  # as an editor does for a moment
            file.write_text(TOKENS.replace("second: two\n", ""))
            eventually(lambda: call(server, "two").status_code == 401)
        finally:
            done.set()
    assert other.result() == {200}
    file.write_text("# none are left")
    eventually(lambda: call(server, "one").status_code == 401)
    assert call(server, None).status_code == 401
    file.write_text(TOKENS)
    eventually(lambda: call(server, "two").ok)


def test_a_renewed_certificate_is_used_without_a_restart(server, tmp_path):
    for new in self_signed(tmp_path):
        new.replace(server.folder / new.name)
    renewed = server.certificate.read_text()
    eventually(lambda: ssl.get_server_certificate(("127.0.0.1", server.port)) == renewed)
    assert call(server, "one").ok


def test_a_request_continues_its_callers_trace(server):
    trace, parent, started = os.urandom(16), os.urandom(8), time.time_ns()
    assert call(server, "one", traceparent=f"00-{trace.hex()}-{parent.hex()}-01").ok
    (whole,) = eventually(lambda: [span for span in server.spans if span.parent_span_id == parent])
    stages = [span for span in server.spans if span.parent_span_id == whole.span_id]
    names = ["upload", "queue", "decode", "preprocess", "inference", "postprocess", "encode"]
    assert [span.name for span in stages] == [*names, "reply"] and whole.trace_id == trace
    times = [t for span in stages for t in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert times == sorted(times) and started < times[0] and times[-1] < time.time_ns()
    facts = {each.key: each.value.string_value for each in whole.attributes}
    assert (facts["pixserve.model"], facts["pixserve.token"]) == ("small", "first")
    assert (facts["http.route"], whole.name) == ("/predictions/{name}", "POST /predictions/{name}")


def test_health_and_versions_in_the_dialects(server):
    assert call(server, None, "/v2/health/ready", None, "GET").json()["ready"] is True
    for path in "/v1/models/small/versions/{}", "/v2/models/small/versions/{}":
        statuses = [call(server, "one", path.format(n), None, "GET").status_code for n in (1, 2)]
        assert statuses == [200, 404]


@pytest.mark.parametrize("width", [11, 17], ids=["500", "400"])
@pytest.mark.slow
def test_a_worker_that_has_lost_its_gpu_is_replaced(server, width):
    assert call(server, "one", body=saved(photo(13, width))).json()["type"] == "WorkerDied"
    assert call(server, "one").ok
