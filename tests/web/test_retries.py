"""The client's retries and errors, against a server that misbehaves to order."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from pixserve.client import Client, transport
from pixserve.handlers import errors

DONE = (200, {}, b"done")
DROPPED, SILENT = "dropped", "silent"
CUT_SHORT = (200, {"Content-Length": "99"}, b"half")


def refusal(kind, **headers):
    return kind.status, headers, json.dumps(kind("the cause").as_json()).encode()


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn, and then the last one for ever."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen, replies = self.server.seen, self.server.replies
        seen.append((self.path, self.headers.get("Authorization"), body))
        reply = replies[min(len(seen), len(replies)) - 1]
        if reply == SILENT:
            self.rfile.read()
        elif reply != DROPPED:
            status, headers, content = reply
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def stub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The client's clock moves only when it sleeps."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr(transport, "time", clock)
    return slept


def test_passing_faults_are_retried_with_the_whole_body(stub, pauses):
    passing = map(refusal, (errors.Overloaded, errors.WorkerDied, errors.ModelUnavailable))
    stub.replies = [*passing, DROPPED, CUT_SHORT, (502, {}, b"<html>"), DONE]
    assert Client(f"{stub.url}/prefix/", "a b/c", " secret\n").invoke(b"photo") == b"done"
    assert stub.seen == [("/prefix/predictions/a%20b%2Fc", "Bearer secret", b"photo")] * 7
    assert len(pauses) == 6


@pytest.mark.parametrize("limit", ["retry_seconds", "timeout"])
def test_pauses_grow_with_jitter_to_a_cap_and_end_in_time(stub, pauses, limit):
    stub.replies = [refusal(errors.Overloaded)]
    with pytest.raises(errors.Overloaded, match="the cause"):
        Client(stub.url, **{"retry_seconds": 1000, limit: 60}).invoke(b"")
    ceilings = [min(0.1 * 2**turn, 5) for turn in range(len(pauses))]
    assert all(top / 2 <= pause <= top for pause, top in zip(pauses, ceilings, strict=True))
    assert len(set(pauses)) == len(pauses) and 55 <= sum(pauses) < 60


@pytest.mark.parametrize(("asked", "least"), [("7", 7), ("soon", 0), ("-3", 0)])
def test_retry_after_is_waited_out(stub, pauses, asked, least):
    stub.replies = [refusal(errors.Overloaded, Retry_After=asked), DONE]
    assert Client(stub.url).invoke(b"") == b"done"
    assert least < pauses[0] <= least + 0.1


def test_a_retry_after_beyond_the_deadline_fails_at_once(stub, pauses):
    stub.replies = [refusal(errors.Overloaded, Retry_After="3600"), DONE]
    with pytest.raises(errors.Overloaded):
        Client(stub.url).invoke(b"")
    assert not pauses


def test_a_request_that_kills_workers_is_given_up(stub):
    stub.replies = [refusal(errors.WorkerDied)]
    with pytest.raises(errors.WorkerDied):
        Client(stub.url).invoke(b"")
    assert len(stub.seen) == 3


def test_a_rate_limit_is_waited_out(stub):
    stub.replies = [refusal(errors.RateLimited), DONE]
    Client(stub.url).invoke(b"")
    assert len(stub.seen) == 2


FINAL = [kind for kind in errors.BadRequest.__subclasses__() if kind is not errors.RateLimited]


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        *((refusal(k), k, "the cause") for k in FINAL),
        *((refusal(k), k, "the cause") for k in (errors.InferenceError, errors.OutOfMemory)),
        ((413, {}, b""), errors.TooLarge, "413"),
        ((403, {}, b"[1]"), errors.Forbidden, "403"),
        ((418, {}, b""), errors.BadRequest, "418"),
        ((404, {}, b'{"type": "SystemExit", "message": "gone"}'), errors.NotFound, "gone"),
        ((504, {}, b"<html>"), errors.ServerError, "504"),
    ],
)
def test_other_errors_keep_their_class_and_are_never_retried(stub, reply, kind, words):
    stub.replies = [reply, DONE]
    with pytest.raises(kind, match=words) as raised:
        Client(stub.url).invoke(b"")
    assert type(raised.value) is kind and len(stub.seen) == 1


def test_a_redirect_is_not_followed(stub):
    stub.replies = [(307, {"Location": f"{stub.url}/elsewhere"}, b""), DONE]
    client = Client(stub.url, token="secret")
    with pytest.raises(errors.ServerError, match="elsewhere") as raised:
        client.invoke(b"")
    assert len(stub.seen) == 1 and "secret" not in f"{raised.value} {client!r}"


def test_silence_ends_at_the_timeout_with_no_retry(stub, pauses):
    stub.replies = [SILENT]
    with pytest.raises(errors.ServerError, match=r"no answer in 0\.2 s"):
        Client(stub.url, timeout=0.2).invoke(b"")
    assert not pauses


def test_a_refused_connection_is_retried_but_not_by_ping(pauses):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        client = Client(f"http://127.0.0.1:{unheard.getsockname()[1]}", retry_seconds=2)
        assert client.ping() is False and not pauses
        with pytest.raises(errors.ServerError, match=r"refused.*server is running"):
            client.models()
    assert len(pauses) >= 4


@pytest.mark.parametrize(
    "given",
    [
        {"url": "127.0.0.1:8080"},
        {"url": "http://me:secret@127.0.0.1"},
        {"url": "http://127.0.0.1:port"},
        {"token": "secret\r\nX: y"},
        {"timeout": 0},
        {"ca_file": __file__},
        {"ca_file": "no-such.pem"},
    ],
)
def test_bad_arguments_are_named_and_secrets_are_not(given):
    with pytest.raises((errors.SettingsError, errors.FileError)) as raised:
        Client(**given)
    assert next(iter(given)) in str(raised.value).lower() and "secret" not in str(raised.value)


def a_job(status):
    return json.dumps({"id": "7", "status": status, "progress": 1}).encode()


def test_a_download_that_breaks_off_goes_on_and_is_written_whole_or_not_at_all(stub, tmp_path):
    client, finished = Client(stub.url), (200, {}, a_job("succeeded"))
    half = (200, {"Content-Length": str(2**20 + 4)}, bytes(2**20))
    stub.replies = [finished, half, (206, {}, b"rest")]
    assert client.result("7", tmp_path / "out").read_bytes() == bytes(2**20) + b"rest"
    stub.seen.clear()
    stub.replies = [finished, half, DONE]
    with pytest.raises(errors.ServerError, match="hides ranges"):
        client.result("7", tmp_path / "other")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_submission_is_sent_whole_at_every_try(stub, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"content")
    stub.replies = [DROPPED, (202, {}, a_job("queued"))]
    assert Client(stub.url).submit(tmp_path / "clip.mp4").id == "7"
    assert [body for *_, body in stub.seen] == [b"content"] * 2
    stub.replies = [DONE]
    with pytest.raises(errors.ServerError, match="has no jobs"):
        Client(stub.url).submit(b"photo")
