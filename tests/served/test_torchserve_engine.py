"""What only the TorchServe engine has: its ports, its Java process, and others' handlers."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests

import pixserve
from pixserve.handlers.errors import ServerError
from tests.contract.gates import QUICK, archive
from tests.servers import is_alive, metric, ping, post, worker_processes
from tests.support import eventually, photo, saved, write

PNG = saved(photo())
THEIRS = """
    import json, time
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def handle(data, context):
        if data is None:
            return None
        asked = context.get_request_header(0, "X-Do")
        if asked == "raise":
            raise ValueError
        if asked == "refuse":
            raise PredictionException("No, thanks", 418)
        if asked == "sleep":
            time.sleep(6)
        if asked == "stream":
            for piece in "abc":
                send_intermediate_predict_response([piece], context.request_ids, "", 200, context)
            return ["d"]
        context.set_response_header(0, "their_header", "kept")
        headers = context.get_all_request_header(0)
        fields = {k: v.decode() if isinstance(v, bytearray) else v for k, v in data[0].items()}
        return [json.dumps([fields, headers["explain"], headers["url_path"]])]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`up` takes no request until it has two."""
    folder = tmp_path_factory.mktemp("engine")
    pairs = archive(folder / "a.mar", settings=QUICK | {"batch_size": 2, "batch_delay_ms": 60_000})
    write(folder / "m/theirs.py", THEIRS)
    write(folder / "m/config.yaml", "clientTimeoutInMills: 5000")
    model = {
        "modelName": "m",
        "modelVersion": "2.5",
        "handler": "theirs.py",
        "configFile": "config.yaml",
    }
    write(folder / "m/MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
    with pixserve.serve({"up": pairs, "theirs": folder / "m"}, port=0) as running:
        yield running


def test_java_has_no_port_that_takes_a_prediction_over_http(server):
    listening = {
        c.laddr.port for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"
    }
    config = Path(psutil.Process(server.pid).cwd(), "config.properties").read_text()
    grpc = {int(port) for port in re.findall(r"grpc_\w+_port=(\d+)", config)}
    assert listening == {int(server.management_url.rpartition(":")[2]), *grpc}
    assert requests.post(f"{server.management_url}/predictions/theirs", b"x").status_code == 404


@pytest.mark.parametrize(
    ("path", "request_", "seen"),
    [
        ("/predictions/theirs", {"json": {"a": 1}}, [{"body": {"a": 1}}, "False", ""]),
        ("/predictions/theirs/2.5/x/y?q=1", {"data": "z"}, [{"body": "z"}, "False", "x/y"]),
        ("/explanations/theirs", {"data": "z"}, [{"body": "z"}, "True", ""]),
        ("/v1/models/theirs:explain", {"data": "z"}, [{"body": "z"}, "True", ""]),
        ("/theirs/predict?q=1", {"data": "z"}, [{"q": "1", "body": "z"}, "False", ""]),
        (
            "/models/theirs/invoke",
            {"data": {"t": "u"}, "files": {"f": ("f.json", "[1]", "application/json")}},
            [{"t": "u", "f": [1]}, "False", ""],
        ),
    ],
)
def test_anothers_handler_gets_what_torchserve_would_give_it(server, path, request_, seen):
    reply = requests.post(server.url + path, **request_)
    assert reply.json() == seen and reply.headers["their_header"] == "kept"


def test_anothers_handler_may_stream_fail_or_outlast_its_time(server):
    def told_to(action):
        return post(server, "theirs", b"x", headers={"X-Do": action})

    streamed, refused = told_to("stream"), told_to("refuse")
    assert (streamed.text, streamed.headers["Transfer-Encoding"]) == ("abcd", "chunked")
    assert (refused.status_code, refused.json()["message"]) == (418, "No, thanks")
    assert told_to("raise").json()["type"] == "InferenceError"
    assert "clientTimeoutInMills" in told_to("sleep").json()["message"]
    assert told_to("nothing").ok


def test_no_port_fetches_a_url(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        bait.setblocking(False)
        url = {"url": f"http://127.0.0.1:{bait.getsockname()[1]}/m.war", "model_name": "theirs"}
        for route in ("/models", "/workflows"):
            for base in (server.url, server.management_url):
                assert not requests.post(base + route, params=url, timeout=60).ok
        assert requests.post(f"{server.url}/invocations", "{}", params=url, timeout=60).ok
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_worker_killed_while_it_fills_a_batch_loses_no_request(server, caplog):
    def counted():
        return metric(server, "ts_inference_requests_total", model_name="up") or 0

    before, (worker,) = counted(), server.worker_pids("up")
    with ThreadPoolExecutor(2) as clients:
        alone = clients.submit(post, server, "up", PNG)
        eventually(lambda: counted() > before)
        counted()  # a round trip more, as the request is counted before it is queued
        psutil.Process(worker).kill()
        assert alone.result().json()["type"] == "WorkerDied"
        pair = [clients.submit(post, server, "up", PNG) for _ in range(2)]
    assert [reply.result().status_code for reply in pair] == [200, 200]
    assert "A worker died" in caplog.text


@pytest.mark.slow
def test_anothers_worker_that_was_stopped_is_replaced(server):
    (worker,) = server.worker_pids("theirs")
    psutil.Process(worker).suspend()
    eventually(lambda: server.worker_pids("theirs") not in ([], [worker]))
    assert post(server, "theirs", b"x").ok


def test_a_model_scaled_to_nothing_refuses_at_once(server):
    def scale(workers):
        options = {"min_worker": workers, "synchronous": "true"}
        assert requests.put(f"{server.management_url}/models/theirs", params=options).ok

    scale(0)
    eventually(lambda: ping(server).status_code == 503)
    assert "no workers" in post(server, "theirs", b"x").json()["message"]
    scale(1)
    eventually(lambda: ping(server).ok and post(server, "theirs", b"x").ok)


def test_the_death_of_java_ends_the_wait_and_leaves_nothing(server):
    """It ends the server, so it comes last."""
    workers = worker_processes(server.pid)
    psutil.Process(server.pid).kill()
    with pytest.raises(ServerError, match="TorchServe ended with"):
        server.wait()
    assert ping(server).json()["status"] == "Unhealthy"
    assert post(server, "theirs", b"x").json()["type"] == "ModelUnavailable"
    server.stop()
    assert len(workers) == 2 and eventually(lambda: not any(map(is_alive, workers)))
