"""One `pixserve serve` as an operator runs it, which is the same on both engines."""

import io
import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests

from pixserve.serving.ports import reserve
from tests import bloated
from tests.codec.files import chunk
from tests.contract.gates import QUICK, Gate, archive, gated
from tests.servers import ENGINES, is_alive, metric, ping, post, serve_command
from tests.support import command, eventually, files_below, photo, pixels_of, saved

TOKEN = "a-secret-of-some-length"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
PNG = saved(photo())
LINE = r"\d{4}-\d\d-\d\dT[\d:.]{12}Z 127\.0\.0\.1 (\S+ \S+ \d{3}) "
LINE += r"\d+B \d+ms id=\S+(?: token=default)?(?: (\w+): .*)?"


@pytest.fixture(scope="module", params=ENGINES)
def server(request, tmp_path_factory):
    """`up` takes no request until it has two."""
    folder = tmp_path_factory.mktemp("operations")
    pairs = archive(folder / "a.mar", settings=QUICK | {"batch_size": 2, "batch_delay_ms": 60_000})
    models = [f"up={pairs}", f"gated={gated(folder / 'b.mar')}"]
    models += [f"brief={gated(folder / 'c.mar', stall_seconds=10)}"]
    (metrics,) = reserve("127.0.0.1", 0, 0)
    flags = ["--log-file", folder / "log", "--drain-seconds", 1, "--metrics-port", metrics]
    flags += ["--engine", request.param]
    with serve_command(*models, *flags, env=os.environ | {"PIXSERVE_TOKEN": TOKEN}) as process:
        assert process.metrics_url.endswith(f":{metrics}")
        process.log = folder / "log"
        process.gateway = psutil.Process(process.pid).children()[0]
        yield process


def ask(server, body="{}"):
    return post(server, "gated", body, headers=BEARER)


def head(path="/predictions/gated", length=2, more=f"Authorization: Bearer {TOKEN}\r\n"):
    size = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"POST {path} HTTP/1.1\r\nHost: x\r\n{size}\r\n{more}\r\n".encode()


@contextmanager
def sending(server, data):
    with socket.create_connection(("127.0.0.1", server.port), timeout=300) as connection:
        connection.sendall(data)
        yield connection


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply.status, json.load(reply)


@contextmanager
def logged(server, count):
    """Yields a list, which gets each new line's method, path and status, and its error."""

    def lines():
        return server.log.read_text().partition(mark)[2].split("\n")[1:-1]

    found, mark = [], f"/mark-{os.urandom(4).hex()}"
    requests.get(server.url + mark)
    eventually(lambda: mark in server.log.read_text())
    yield found
    eventually(lambda: len(lines()) >= count)
    found += [re.fullmatch(LINE, line).groups() for line in lines()]


def test_the_curl_line_works_and_the_token_is_kept_nowhere(server, tmp_path):
    options = {"shell": True, "cwd": tmp_path, "env": os.environ | {"PIXSERVE_TOKEN": TOKEN}}
    with subprocess.Popen(server.curl, **options) as curl:
        assert post(server, "up", PNG, headers=BEARER).ok
    assert curl.returncode == 0 and pixels_of(tmp_path / "out.png").shape == (320, 320, 3)
    files = [server.log, *files_below(server.gateway.cwd())]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]
    seen = [server.curl]
    for process in [server.gateway, *server.gateway.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):  # helpers come and go
            seen.append((process.cmdline(), process.environ()))
    assert len(seen) > 4 and TOKEN not in str(seen)


def test_each_request_is_one_line_whoever_answers_it(server):
    form = BEARER | {"Content-Type": "multipart/form-data; boundary=x"}
    with logged(server, 8) as lines:
        ask(server)
        ask(server, "no JSON")
        post(server, "gated", "{}", params={"token": TOKEN})
        post(
            server,
            "gated",
            "--x\r\nContent-Disposition: private\r\n\r\nphoto",
            headers=form,
        )
        post(server, "gated/9", "{}", headers=BEARER)
        for raw in (b"GET /a%1b[2Jb%0A HTTP/1.1\r\n\r\n", b"GET /%z HTTP/1.1\r\n\r\n", PNG):
            with sending(server, raw) as connection:
                reply_on(connection)
    assert sorted(lines, key=str) == [
        ("GET /%z 400", "BadRequest"),
        ("GET /a%1b[2Jb%0A 401", "Unauthorized"),
        ("GET /bad-request 400", "BadRequest"),
        ("POST /predictions/gated 200", None),
        ("POST /predictions/gated 400", "BadRequest"),
        ("POST /predictions/gated 401", "Unauthorized"),
        ("POST /predictions/gated 500", "InferenceError"),
        ("POST /predictions/gated/9 404", "NotFound"),
    ]
    assert not re.search(f"private|{TOKEN}", server.log.read_text())
    assert metric(server, "PixserveRefusals", Type="Unauthorized") >= 2


def test_a_refusal_does_not_wait_for_the_body(server):
    starts = {401: head(length=10**8, more=""), 413: head(length=10**9), 400: head(length=-1)}
    for status, start in starts.items():
        with sending(server, start) as connection:
            assert reply_on(connection)[0] == status


def test_a_large_file_past_a_limit_is_refused_without_a_worker(server):
    """The worker of `up` would wait a minute for a second request."""
    bloat = bloated.jpeg_comments(5 * 10**6)
    for body, said in ((bloat, "10,000 segments"), (PNG + bytes(110 * 10**6), "max_bytes")):
        reply = requests.post(f"{server.url}/predictions/up", body, headers=BEARER, timeout=50)
        assert reply.status_code == 413 and said in reply.json()["message"]
    assert ask(server, bloat).json()["type"] == "InferenceError"  # a script decides for itself


def test_a_large_file_arrives_whole_and_is_not_kept(server):
    padded = bloated.png_with(chunk(b"juNk", bytes(5 * 2**20)))
    url, options = f"{server.url}/predictions/up", {"headers": BEARER, "timeout": 300}
    with ThreadPoolExecutor(1) as client:
        form = client.submit(requests.post, url, {"format": "npy"}, files={"a": padded}, **options)
        plain = requests.post(url, padded, **options)
    assert (np.load(io.BytesIO(form.result().content)) == pixels_of(plain.content)).all()
    assert pixels_of(plain.content).shape == (48, 64, 3)
    assert ".part" not in {path.suffix for path in files_below(server.gateway.cwd())}


def test_a_refusal_reaches_a_client_that_sends_its_whole_body_and_then_closes(server):
    with sending(server, head(length=10**7, more="Connection: close\r\n") + bytes(10**7)) as client:
        assert reply_on(client)[0] == 401


@pytest.mark.parametrize(
    "start",
    [
        b"GET /" + b"a" * 9000 + b" HTTP/1.1\r\n\r\n",
        b"GET /ping HTTP/1.1\r\n" + b"A: bcdefghij\r\n" * 4000 + b"\r\n",
        b"GET /a\x1b[2J HTTP/1.1\r\n\r\n",
        b"CONNECT a:1 HTTP/1.1\r\n\r\n",
        b"POST /ping HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
    ],
    ids=["long URL", "long headers", "control character", "tunnel", "two lengths"],
)
def test_a_head_that_is_too_long_or_malformed_is_refused(server, start):
    with sending(server, start) as connection:
        assert "not valid HTTP" in reply_on(connection)[1]["message"]
    assert "\x1b" not in server.log.read_text()


def test_a_header_that_never_ends_is_cut_off(server):
    with sending(server, b"GET /ping HTTP/1.1\r\nA: ") as connection, pytest.raises(OSError):
        for _ in range(1000):
            connection.sendall(b"a" * 2**16)


def test_a_client_that_offers_http_2_is_answered_in_http_1(server):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    start = head(length=11, more=f"{offer}Authorization: Bearer {TOKEN}\r\n")
    with sending(server, start + b'{"echo": 1}') as connection:
        assert reply_on(connection)[1]["echo"] == 1
        connection.sendall(start)
        connection.sendall(b'{"echo": 2}')
        assert reply_on(connection)[1]["echo"] == 2


def test_a_body_of_unstated_length_is_cut_off_at_the_limit(server):
    with sending(server, head(length=None)) as connection:
        for _ in range(150):
            connection.sendall(b"100000\r\n" + bytes(2**20) + b"\r\n")
        assert reply_on(connection)[1]["type"] == "TooLarge"


def test_uploads_that_never_begin_take_no_room(server):
    with ExitStack() as uploads:
        for _ in range(20):
            uploads.enter_context(sending(server, head(length=64 * 2**20)))
        assert ask(server, " " * 10**7 + "{}").ok


def test_bodies_share_a_bounded_memory_and_leave_room_for_small_ones(server, tmp_path):
    large = head(length=10**8) + b" " * (10**8 - 2) + b"{}"
    with ThreadPoolExecutor(2) as clients, ExitStack() as uploads:
        with Gate(tmp_path) as gate:
            held = clients.submit(ask, server, gate.request)
            gate.entered()
            connections = [uploads.enter_context(sending(server, large)) for _ in range(7)]
            status, refusal = reply_on(connections[-1])
            assert (status, refusal["type"]) == (503, "Overloaded") and ping(server).ok
            waiting = metric(server, "PixserveQueued", ModelName="gated")
            small = clients.submit(ask, server)
            eventually(lambda: metric(server, "PixserveQueued", ModelName="gated") > waiting)
        assert held.result().ok and small.result().ok and reply_on(connections[0])[0] == 200


def test_a_few_small_requests_pass_each_large_one(server, tmp_path):
    def enqueue(body):
        waiting = metric(server, "PixserveQueued", ModelName="gated")
        connection = connections.enter_context(sending(server, head(length=len(body)) + body))
        eventually(lambda: metric(server, "PixserveQueued", ModelName="gated") > waiting)
        return connection

    with ThreadPoolExecutor(1) as client, ExitStack() as connections:
        with Gate(tmp_path) as gate:
            client.submit(ask, server, gate.request)
            gate.entered()
            for _ in range(3):  # an engine may be handed some before its worker is free
                enqueue(b"{}")
            sent = [enqueue(body) for body in [b" " * 2**19 + b"{}"] * 2 + [b"{}"] * 10]
        started = [reply_on(connection)[1]["started"] for connection in sent]
    assert sorted(range(12), key=started.__getitem__) == [*range(2, 10), 0, 10, 11, 1]


def test_stalled_uploads_give_way_to_one_that_moves(server):
    almost = head(length=10**8) + bytes(10**8 - 1)
    with ExitStack() as uploads:
        first, *_ = [uploads.enter_context(sending(server, almost)) for _ in range(5)]
        eventually(lambda: ask(server, " " * 10**8 + "{}").ok, 15)
        assert "stalled while other requests" in reply_on(first)[1]["message"]


@pytest.mark.slow
def test_replies_that_nobody_reads_leave_memory_and_still_arrive_whole(server):
    def memory():
        total = 0
        for process in psutil.Process(server.pid).children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_info().rss - process.memory_info().shared
        return total

    body, size = json.dumps({"padding": 5 * 10**7}).encode(), 5 * 10**7
    before = memory()
    with ExitStack() as clients:
        idle = [
            clients.enter_context(sending(server, head(length=len(body)) + body)) for _ in range(30)
        ]
        for connection in idle:
            connection.recv(1, socket.MSG_PEEK)
        assert ask(server).ok
        assert memory() - before < 24 * size
        replies = [reply_on(connection) for connection in idle]
    assert [(status, len(reply["echo"])) for status, reply in replies] == [(200, size)] * 30


@pytest.mark.parametrize(
    ("start", "said"),
    [
        (head(length=None) + b"1\r\na\r\n" * 20_000, "10,000 chunks"),
        (
            head(length=2) + b"{}" + b"GET /ping HTTP/1.1\r\n\r\n" * 200,
            "100 requests are pipelined",
        ),
    ],
    ids=["chunks", "pipelining"],
)
def test_a_flood_of_tiny_pieces_is_refused(server, start, said):
    with sending(server, start) as connection:
        assert said in reply_on(connection)[1]["message"]


def test_no_other_user_can_enter_the_servers_folder(server):
    top = Path(server.gateway.cwd())
    assert top.stat().st_mode & 0o077 == 0
    assert not [path for path in top.rglob("*") if path.is_dir() and path.stat().st_mode & 0o002]


@pytest.mark.parametrize("how", ["stopped", "held"])
@pytest.mark.slow
def test_a_frozen_worker_is_replaced(server, tmp_path, how):
    """The second way holds the interpreter between requests, when no watchdog runs."""
    pid = post(server, "brief", json.dumps({"hold": how == "held"}), headers=BEARER).json()["pid"]
    if how == "stopped":
        os.kill(pid, signal.SIGSTOP)
    eventually(lambda: not psutil.pid_exists(pid))
    eventually(lambda: post(server, "brief", "{}", headers=BEARER).ok)
    assert eventually(lambda: ping(server).ok)


def test_requests_sent_back_to_back_are_answered_in_order(server):
    bodies = [b'{"echo": 1}', b'{"echo": 2}']
    first, second = (head(length=len(body)) + body for body in bodies)
    last = b"GET /v2/health/live HTTP/1.1\r\nConnection: close\r\n\r\n"
    with sending(server, first + b"GET /ping HTTP/1.1\r\n\r\n" + second + last) as connection:
        replies = connection.makefile("rb").read()
    assert re.search(rb'(?s)"echo": 1.*Healthy.*"echo": 2.*"live":true}$', replies)


def test_a_client_that_leaves_gives_up_its_place(server, tmp_path):
    with ThreadPoolExecutor(1) as client, Gate(tmp_path) as gate, Gate(tmp_path) as never:
        held = client.submit(ask, server, gate.request)
        gate.entered()
        with sending(server, head(length=len(never.request)) + never.request.encode()):
            eventually(lambda: metric(server, "PixserveQueued", ModelName="gated") == 1)
        eventually(lambda: "POST /predictions/gated 499" in server.log.read_text())
    assert held.result().ok and ask(server).ok and not never.pids()


def test_replace_from_the_shell(server, tmp_path):
    def replace(model, *words):
        return command("replace", model, "--port", server.port, *words, cwd=tmp_path)

    broken = gated(tmp_path / "broken.mar", load="open('vocabulary.txt')")
    unnamed, failed = replace(broken), replace(broken, "--name", "gated")
    assert unnamed.returncode == 1 and "`--name`: up, gated, brief" in unnamed.stderr
    assert failed.returncode == 1 and re.fullmatch(r"error: .*vocabulary\.txt.*\n", failed.stderr)
    old = ask(server).json()
    assert old["model"] == "first" and ping(server).ok

    gated(tmp_path / "gated.mar", load="'second'")
    with ThreadPoolExecutor(3) as clients, Gate(tmp_path) as gate:
        held = clients.submit(ask, server, gate.request)
        gate.entered()
        waiting, replacing = clients.submit(ask, server), clients.submit(replace, "gated.mar")
        assert waiting.result().json()["model"] == "second"
    assert held.result().json()["model"] == "first" and replacing.result().returncode == 0
    assert eventually(lambda: not psutil.pid_exists(old["pid"]))
    # The three that serve, and the one that `--rollback` would bring back.
    assert [path.name for path in files_below(server.gateway.cwd())].count("MANIFEST.json") == 4


def test_a_request_that_outlasts_the_drain_is_told_so(server, tmp_path):
    """It ends the server, so it comes last."""
    family = server.gateway.children(recursive=True)
    with ThreadPoolExecutor(1) as client, Gate(tmp_path) as gate:
        held = client.submit(ask, server, gate.request)
        gate.entered()
        server.send_signal(signal.SIGINT)
        assert held.result().status_code == 503 and "--drain-seconds" in held.result().text
        assert server.wait(300) == 0
    assert not any(map(is_alive, family))
    done = command("replace", "upscale-x2", "--port", server.port)
    assert done.returncode == 1 and "No `pixserve serve` of yours" in done.stderr
