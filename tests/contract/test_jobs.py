"""Long work on both engines: cancelling, giving way, jobs, and clips over HTTP."""

import base64
import json
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest
import requests
from PIL import Image

import pixserve
from pixserve.client import NotFound
from pixserve.handlers import errors
from tests.clips.media import heard, levels_apart, panning, played, shown, video
from tests.clips.streams import dvd
from tests.contract.gates import QUICK, Gate, archive, gated
from tests.contract.long_work import CRASHES, HELD, SLOW, Holding, kill_everything, marked, starved
from tests.contract.stores import place
from tests.servers import metric, serve_command
from tests.support import eventually, noise, photo, pixels_of, quickly, saved

TOKEN = "a-token-for-tests"
LATER = {"Prefer": "respond-async"}
PNG, LONG = saved(photo()), saved(marked(HELD, 60, 80))


SLOW_SETUPS = [
    pytest.param(s, marks=pytest.mark.slow) for s in ("torchserve-s3", "ray-sqlite", "ray-postgres")
]


@pytest.fixture(scope="module", params=["torchserve-sqlite", "torchserve-postgres", *SLOW_SETUPS])
def setup(request):
    return request.param.split("-")


@pytest.fixture(scope="module")
def running(setup, tmp_path_factory):
    engine, kind = setup
    folder = tmp_path_factory.mktemp(engine)
    model = Holding(folder)
    own = model.settings | {"segment_frames": 5, "max_bytes": 200_000}
    models = [
        archive(folder / "same.mar", model.weights, own, model_file=model.code),
        archive(folder / "up.mar", settings=QUICK | {"memory_mb": 100, "batch_size": 4}),
        gated(folder / "gated.mar"),
    ]
    options = {"engine": engine, "token": TOKEN, "jobs_max_mb": 30}
    with (
        place(kind, folder) as jobs,
        pixserve.serve(models, port=0, **options, **jobs.options) as server,
    ):
        server.model, server.jobs, server.folder = model, jobs, folder
        yield server


@pytest.fixture
def server(running):
    def call(method, path, data=None, headers=(), **more):
        headers = {"Authorization": f"Bearer {TOKEN}", **dict(headers)}
        return requests.request(
            method, running.url + path, data=data, headers=headers, timeout=300, **more
        )

    running.call, running.client = call, pixserve.Client(running.url, "same", TOKEN)
    running.model.close()
    yield running
    running.model.open()
    for job in {job for job, _ in running.jobs.files()}:
        with suppress(NotFound):  # the files of a request that has just ended
            running.client.delete(job)


def submit(server, body, model="same", headers=(), **more):
    reply = server.call("POST", f"/predictions/{model}", body, LATER | dict(headers), **more)
    assert reply.status_code == 202, reply.text
    return reply.headers["Location"]


def ended(server, job):
    return eventually(lambda: "finished_at" in (now := server.call("GET", job).json()) and now, 300)


def lossless(path, frames, **more):
    return video(path, frames, "ffv1", pixels="bgr0", **more)


def abandon(server, body, until):
    head = f"POST /predictions/same HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {TOKEN}\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        until()


def is_free(server):
    """Only a free worker answers this, since it is no short request."""
    large = saved(np.zeros((1100, 1100, 3), np.uint8))
    return server.call("POST", "/predictions/same", large).ok


def test_work_stops_when_its_caller_leaves_and_the_worker_lives_on(server, tmp_path):
    workers = server.worker_pids("same")
    clip = lossless(tmp_path / "in.mkv", [marked(0), marked(HELD)]).read_bytes()
    for times, body in enumerate([LONG, clip], 1):
        abandon(server, body, until=lambda: server.model.held(times))  # noqa: B023
        assert is_free(server)
    assert server.worker_pids("same") == workers
    assert eventually(lambda: "clip" not in server.jobs.names())


def many_slow_pictures(server):
    """A long request that pauses between its pictures. Returns whether they came out right."""
    pictures = [marked(SLOW, 8, 8, seed) for seed in range(32)]
    sent = [{"b64": base64.b64encode(saved(each)).decode()} for each in pictures]
    made = server.call("POST", "/v1/models/same:predict", json={"instances": sent}).json()
    files = (base64.b64decode(each["b64"]) for each in made["predictions"])
    return np.array_equal([pixels_of(file) for file in files], pictures)


def test_no_request_enters_a_network_while_another_is_inside(server):
    with ThreadPoolExecutor() as threads:
        long = threads.submit(server.call, "POST", "/predictions/same", LONG)
        server.model.held()
        short = threads.submit(server.call, "POST", "/predictions/same", PNG)
        time.sleep(1.5)
        assert len(server.model.calls()) == 1
        server.model.open()
        for reply, sent in [(long, LONG), (short, PNG)]:
            assert np.array_equal(pixels_of(reply.result().content), pixels_of(sent))


def test_short_requests_pass_long_work_which_still_comes_out_right(server):
    with ThreadPoolExecutor() as threads:
        long = threads.submit(many_slow_pictures, server)
        server.model.held(mark=SLOW)
        large = threads.submit(is_free, server)
        for seed in range(3):
            short = noise(20 + seed, 30, seed)
            assert (
                pixels_of(server.call("POST", "/predictions/same", saved(short)).content) == short
            ).all()
        assert server.call("POST", "/predictions/same", b"no image").status_code == 415
        assert ended(server, submit(server, PNG))["status"] == "succeeded"
        assert not long.done() and not large.done()
        server.model.open()
        assert long.result() and large.result()


@pytest.mark.slow
def test_work_in_bands_finishes_under_a_stream_of_short_requests_with_any_batch_size(server):
    large, answered = noise(1500, 1500), 0
    job = submit(server, saved(large), "up")
    with ThreadPoolExecutor(6) as threads:
        seen = []
        while (now := server.call("GET", job).json())["status"] in {"queued", "running"}:
            replies = list(
                threads.map(lambda _: server.call("POST", "/predictions/up", PNG), range(6))
            )
            assert {reply.content for reply in replies} == {replies[0].content} and replies[0].ok
            answered += now["status"] == "running" and 0 < now["progress"] < 0.9
            seen.append(now["progress"])
    assert now["status"] == "succeeded", now.get("error")
    assert answered > 1 and seen == sorted(seen)
    due = quickly(memory_mb=100)(large)
    assert (
        levels_apart([pixels_of(server.call("GET", f"{job}/result").content)], [pixels_of(due)])
        < 0.01
    )


def test_a_job_from_its_start_to_its_removal(server):
    job = submit(
        server, LONG, headers={"Prefer": "wait=10, Respond-Async"}, params={"format": "webp"}
    )
    server.model.held()
    assert server.call("GET", job).json()["status"] == "running"
    early = server.call("GET", f"{job}/result")
    assert early.status_code == 409 and "running" in early.json()["message"]
    for method, path in [
        ("GET", job),
        ("DELETE", job),
        ("GET", f"{job}/result"),
        ("GET", f"{job}/events"),
    ]:
        assert requests.request(method, server.url + path).status_code == 401
    with server.call("GET", f"{job}/events", stream=True) as stream:
        assert stream.headers["Content-Type"] == "text/event-stream"
        events = (
            json.loads(line[6:]) for line in stream.iter_lines(1) if line.startswith(b"data: ")
        )
        assert next(events)["status"] == "running"
        server.model.open()
        *_, last = events
    assert (last["status"], last["progress"], last["result"]) == ("succeeded", 1, f"{job}/result")
    plain = server.call("POST", "/predictions/same?format=webp", LONG)
    result = server.call("GET", f"{job}/result")
    assert (result.content, result.headers["Content-Type"]) == (plain.content, "image/webp")
    assert result.headers["X-Pixserve-Runtime"] == plain.headers["X-Pixserve-Runtime"]
    assert metric(server, "PixserveJobs", ModelName="same", Status="succeeded") == 1
    assert TOKEN.encode() not in b"".join(
        p.read_bytes() for p in server.folder.glob("*/jobs.sqlite*")
    )
    assert server.call("DELETE", job).ok
    assert server.call("GET", job).status_code == 404 and not server.jobs.files()


def test_a_result_by_range(server):
    ended(server, job := submit(server, saved(noise(200, 300))))
    whole = server.call("GET", f"{job}/result")
    size, tag = len(whole.content), whole.headers["ETag"]
    for asked, part in [
        ("0-0", slice(1)),
        ("7-", slice(7, None)),
        ("-9", slice(-9, None)),
        (f"5-{size + 9}", slice(5, None)),
    ]:
        reply = server.call(
            "GET", f"{job}/result", headers={"Range": f"bytes={asked}", "If-Range": tag}
        )
        first, last = range(size)[part][0], range(size)[part][-1]
        assert (reply.status_code, reply.content) == (206, whole.content[part])
        assert reply.headers["Content-Range"] == f"bytes {first}-{last}/{size}"
    past = server.call("GET", f"{job}/result", headers={"Range": f"bytes={size}-"})
    assert (past.status_code, past.headers["Content-Range"]) == (416, f"bytes */{size}")
    for headers in [
        {"Range": "bytes=0-1,5-6"},
        {"Range": "bytes=9-2"},
        {"Range": "bytes=0-1", "If-Range": '"x"'},
    ]:
        assert server.call("GET", f"{job}/result", headers=headers).content == whole.content
    assert server.call("HEAD", f"{job}/result").headers["Content-Length"] == str(size)


def test_conditions_on_a_result(server):
    ended(server, job := submit(server, PNG))
    whole = server.call("GET", result := f"{job}/result")
    tag = whole.headers["ETag"]
    for headers, status in [
        ({"If-None-Match": tag}, 304),
        ({"If-None-Match": f'"other", W/{tag}', "Range": "bytes=0-0"}, 304),
        ({"If-None-Match": "*"}, 304),
        ({"If-None-Match": '"other"'}, 200),
        ({"If-Match": f'"other", {tag}'}, 200),
        ({"If-Match": "*"}, 200),
        ({"If-Match": f"W/{tag}"}, 412),
        ({"If-Match": '"other"', "If-None-Match": tag}, 412),
    ]:
        for method in ("GET", "HEAD"):
            reply = server.call(method, result, headers=headers)
            assert reply.status_code == status, headers
            if status == 304:
                assert reply.headers["ETag"] == tag and "Content-Length" not in reply.headers
    head = server.call("HEAD", result, headers={"Range": "bytes=0-0"})
    assert (head.status_code, head.headers["Content-Length"]) == (200, str(len(whole.content)))
    for headers in ({"If-Match": '"other"'}, {"If-None-Match": "*"}):
        assert server.call("DELETE", job, headers=headers).status_code == 412
    assert server.call("DELETE", job, headers={"If-Match": tag}).ok


def test_an_event_source_is_told_not_to_come_back_to_an_ended_job(server):
    ended(server, job := submit(server, PNG))
    lines = server.call("GET", f"{job}/events").text.splitlines()
    event = dict(line.split(": ", 1) for line in lines if line)
    assert json.loads(event["data"])["status"] == "succeeded"
    again = server.call("GET", f"{job}/events", headers={"Last-Event-ID": event["id"]})
    assert again.status_code == 204 and "Content-Length" not in again.headers


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        ([("Prefer", "respond-async"), ("prefer", "wait=10")], 202),
        ([("Prefer", 'note="a, respond-async, b"')], 200),
        ([("Accept", "image/png"), ("Accept", "text/html")], 200),
    ],
)
def test_header_lines_with_one_name_are_one_list(server, lines, status):
    with closing(HTTPConnection("127.0.0.1", server.port)) as link:
        link.putrequest("POST", "/predictions/same")
        for line in [*lines, ("Authorization", f"Bearer {TOKEN}"), ("Content-Length", len(PNG))]:
            link.putheader(*line)
        link.endheaders(PNG)
        assert link.getresponse().status == status


def test_cancelling_a_running_and_a_queued_job(server):
    workers, jobs = server.worker_pids("same"), [submit(server, LONG)]
    server.model.held()
    jobs += [submit(server, saved(np.zeros((1100, 1100, 3), np.uint8))) for _ in range(11)]
    assert metric(server, "PixserveQueued", ModelName="same") == 11
    for job in reversed(jobs):
        assert server.call("GET", job).json()["status"] == (
            "running" if job == jobs[0] else "queued"
        )
        assert server.call("DELETE", job).json()["status"] == "cancelled"
        assert server.call("GET", job).json()["status"] == "cancelled"
        assert server.call("GET", f"{job}/result").status_code == 409
    assert len(server.model.calls()) == 1 and "request" not in server.jobs.names()
    assert is_free(server) and server.worker_pids("same") == workers


def test_the_route_that_cancels_can_be_repeated_and_spares_a_result(server):
    done = submit(server, PNG)
    eventually(lambda: server.call("GET", done).json()["status"] == "succeeded")
    running = submit(server, LONG)
    server.model.held()
    for job, status in [(running, "cancelled"), (done, "succeeded")] * 2:
        assert server.call("POST", f"{job}/cancel").json()["status"] == status
    assert server.call("GET", f"{done}/result").ok and is_free(server)


def error_of(reply):
    """Without its id, which each request has for itself."""
    error = reply.json()
    assert error.pop("request_id") == reply.headers["X-Request-Id"]
    return error


def test_a_failed_job_has_the_reply_that_a_plain_request_gets(server):
    plain = server.call("POST", "/predictions/same", PNG[:100])
    now = ended(server, job := submit(server, PNG[:100]))
    assert (now["status"], now["error"]) == ("failed", error_of(plain))
    result = server.call("GET", f"{job}/result")
    assert (result.status_code, error_of(result)) == (400, error_of(plain))
    with pytest.raises(errors.CorruptImage):
        server.client.result(now["id"])


def test_any_model_and_dialect_can_be_a_job(server, tmp_path):
    with Gate(tmp_path) as gate:
        job = submit(server, gate.request, "gated")
        gate.entered()
        assert server.call("GET", job).json()["status"] == "running"
    ended(server, job)
    assert server.call("GET", f"{job}/result").json()["model"] == "first"
    body = json.dumps({"instances": [{"b64": base64.b64encode(PNG).decode()}]})
    job = server.call("POST", "/v1/models/up:predict", body, LATER).headers["Location"]
    ended(server, job)
    assert (
        server.call("GET", f"{job}/result").json()
        == server.call("POST", "/v1/models/up:predict", body).json()
    )


def test_an_idempotency_key_makes_a_repeated_submission_the_same_job(server):
    def send(content=PNG, key="one"):  # each form has a new boundary
        headers = LATER | {"Idempotency-Key": key}
        return server.call("POST", "/predictions/same", None, headers, files={"image": content})

    with ThreadPoolExecutor(4) as threads:
        (job,) = {reply.headers["Location"] for reply in threads.map(lambda _: send(), range(8))}
    ended(server, job)
    assert send().headers["Location"] == job and len(server.model.calls()) == 1
    other = send(saved(noise(9, 9)))
    assert other.status_code == 422 and "Idempotency-Key" in other.json()["message"]
    assert send(key="two").headers["Location"] != job
    server.call("DELETE", job)
    assert send().headers["Location"] != job


def test_a_full_store_refuses_new_jobs_until_there_is_room(server):
    body = PNG + bytes(12 * 2**20)
    with Gate(server.folder) as gate:
        jobs = [submit(server, gate.request.encode() + b" " * len(body), "gated") for _ in range(2)]
        refused = server.call("POST", "/predictions/up", body, LATER)
        assert (refused.status_code, refused.json()["type"]) == (507, "StoreFull")
        assert "--jobs-max-mb" in refused.json()["message"]
        assert server.call("POST", "/predictions/up", 3 * body, LATER).status_code == 413
        server.call("DELETE", jobs[1])
        assert ended(server, submit(server, body, "up"))["status"] == "succeeded"


def test_a_video_comes_back_as_a_video_however_it_is_sent(server, tmp_path):
    clip = video(tmp_path / "in.mp4", panning(12), sound="aac")
    content, before = clip.read_bytes(), played(clip)
    ended(server, job := submit(server, None, files={"frames": (None, "all"), "file": content}))
    replies = [
        server.call("GET", f"{job}/result"),
        server.call("PUT", "/predictions/same", content),
        server.call("POST", "/predictions/same", content, {"Content-Type": "video/mp4"}),
        server.call("POST", "/predictions/same", None, files={"file": content}),
        server.call("POST", "/predictions/same", json={"file": base64.b64encode(content).decode()}),
    ]
    for reply in replies:
        assert (reply.headers["Content-Type"], reply.headers["X-Pixserve-Frames"]) == (
            "video/mp4",
            "12",
        )
        after = played(reply.content)
        assert after.sound == before.sound and after.times.tolist() == before.times.tolist()
        assert levels_apart(before.pixels, after.pixels) < 2
    webm = server.call(
        "POST", "/predictions/up?output_scale=0.5&typo=1", content, {"Accept": "video/webm"}
    )
    assert (
        played(webm.content).pixels[0].shape == (24, 32, 3)
        and webm.headers["X-Pixserve-Ignored"] == "typo"
    )
    first = server.call("POST", "/predictions/same", content, {"Accept": "image/png"})
    assert levels_apart([pixels_of(first.content)], before.pixels[:1]) < 0.5
    assert first.headers["X-Pixserve-Frames"] == "first of 12"


def test_an_animation_gives_all_its_frames_unless_one_is_asked_for(server, tmp_path):
    first, *rest = map(Image.fromarray, panning(7))
    first.save(tmp_path / "in.gif", save_all=True, append_images=rest, duration=70)
    content = (tmp_path / "in.gif").read_bytes()
    plain = server.call("POST", "/predictions/same?frames=first", content)
    assert (plain.headers["Content-Type"], plain.headers["X-Pixserve-Frames"]) == (
        "image/png",
        "first of 7",
    )
    now = server.call("POST", "/predictions/same", content)
    assert now.headers["Content-Type"] == "image/gif"
    assert levels_apart(shown(now.content).pixels, shown(content).pixels) == 0
    assert server.client.result(server.client.submit(tmp_path / "in.gif")) == now.content
    with pytest.raises(errors.BadRequest, match='frames="first"'):
        server.client.predict(content)
    assert np.array_equal(server.client.predict(content, frames="first"), pixels_of(plain.content))
    wrong = server.call("POST", "/predictions/same?frames=all&format=jpeg", content)
    assert wrong.status_code == 400 and "holds one" in wrong.json()["message"]


def test_an_old_video_comes_back_as_an_mp4_however_it_is_sent(server, tmp_path):
    content = (clip := dvd(tmp_path / "in.vob")).read_bytes()
    replies = [
        server.call("PUT", "/predictions/same", content),
        server.call("POST", "/predictions/same", content, {"Content-Type": "video/mpeg"}),
        server.call("POST", "/predictions/same", None, files={"file": content}),
        server.call("POST", "/predictions/same", json={"file": base64.b64encode(content).decode()}),
    ]
    for reply in replies:
        assert reply.headers["Content-Type"] == "video/mp4" and heard(reply.content).codec == "aac"
        assert len(played(reply.content).pixels) == 15 and "X-Pixserve-Interlaced" in reply.headers
    job = server.client.submit(clip, format="mkv", codec="lossless")
    made = played(server.client.result(job))
    assert (made.first.format.name, made.sound) == ("bgr0", played(clip).sound)
    unfit = server.call("POST", "/predictions/same?codec=prores", content)
    assert unfit.status_code == 400 and "cannot hold" in unfit.json()["message"]


def test_only_a_video_may_be_larger_than_max_bytes(server, tmp_path):
    clip = lossless(tmp_path / "in.mkv", [noise(200, 300, seed) for seed in range(4)])
    content = clip.read_bytes()
    refused = server.call("POST", "/predictions/same", content)
    assert refused.status_code == 413 and "Content-Type: video/mp4" in refused.json()["message"]
    assert server.call("POST", "/predictions/same", content, {"Content-Type": "video/webm"}).ok
    job = server.client.submit(clip, format="apng", strength=1)
    assert len(shown(server.client.result(job, tmp_path / "out.png")).pixels) == 4
    for headers in (LATER, {"Content-Type": "video/mp4"}):
        for sent in (
            {"data": PNG + bytes(len(content))},
            {"files": {"a": PNG + bytes(len(content))}},
        ):
            assert (
                server.call("POST", "/predictions/same", headers=headers, **sent).status_code == 413
            )


def test_a_damaged_video_is_refused_and_leaves_nothing(server, tmp_path):
    content = video(tmp_path / "in.mp4", panning(12)).read_bytes()[:-50]
    reply = server.call("POST", "/predictions/same", content)
    assert (reply.status_code, reply.json()["type"]) == (400, "CorruptImage")
    assert ended(server, submit(server, content))["error"] == error_of(reply)
    assert eventually(lambda: not server.jobs.files())


def test_the_client_waits_with_progress_and_cancels(server, tmp_path):
    frames = [marked(HELD * (number == 7), seed=number) for number in range(12)]
    client, seen = server.client, []
    job = client.submit(clip := lossless(tmp_path / "in.mkv", frames), format="apng")
    server.model.held()
    with pytest.raises(errors.ServerError, match="still running"):
        client.wait(job, seen.append, timeout=0.5)
    assert 7 / 12 * 0.99 <= seen[-1] < 8 / 12
    server.model.open()
    assert client.wait(job.id, seen.append).progress == seen[-1] == 1 and seen == sorted(seen)
    assert client.cancel(job).status == "succeeded"
    assert levels_apart([each[..., :3] for each in shown(client.result(job)).pixels], frames) == 0
    server.model.close()
    job = client.submit(clip)
    server.model.held()
    assert client.cancel(job).status == "cancelled" and is_free(server)
    with pytest.raises(errors.Cancelled):
        client.result(job, tmp_path / "none.mkv")
    with pytest.raises(errors.BadRequest, match="strength"):
        client.submit(clip, strenght=0.5)
    assert not (tmp_path / "none.mkv").exists()


def test_a_job_that_keeps_killing_its_worker_fails_with_the_cause_and_others_succeed(server):
    jobs = [submit(server, body) for body in (saved(marked(CRASHES)), PNG)]
    with starved(server._child.process.pid):  # so that a worker dies before the gateway hears of it
        killer, other = (ended(server, job) for job in jobs)
    assert (killer["status"], killer["error"]["type"]) == ("failed", "WorkerDied")
    assert "3 times" in killer["error"]["message"] and other["status"] == "succeeded"
    assert [mark for _, mark in server.model.calls()].count(CRASHES) == 3


def test_long_work_outlives_a_short_request_that_kills_their_worker(server):
    with ThreadPoolExecutor() as threads:
        long = threads.submit(many_slow_pictures, server)
        server.model.held(mark=SLOW)
        fatal = server.call("POST", "/predictions/same", saved(marked(CRASHES)))
        assert fatal.json()["type"] == "WorkerDied"
        server.model.open()
        assert long.result()


def test_a_clip_outlives_the_process_that_cuts_it(server, tmp_path):
    frames = [marked(HELD * (number == 7), seed=number) for number in range(12)]
    job = server.client.submit(lossless(tmp_path / "in.mkv", frames), format="apng")
    server.model.held()
    family = psutil.Process(server._child.process.pid).children()
    (cutter,) = [each for each in family if each.cmdline()[-1:] == ["FFmpeg"]]
    cutter.kill()
    server.model.open()
    assert len(shown(server.client.result(job)).pixels) == 12


def test_fields_that_were_ignored_still_are(server, tmp_path):
    gif, clip = saved(photo(), "GIF"), video(tmp_path / "live.mov", panning(2)).read_bytes()
    fields = {"image": gif, "motion": clip, "frames": (None, "30"), "smoothing": (None, "1")}
    reply = server.call("POST", "/predictions/same", files=fields)
    assert pixels_of(reply.content).shape == (40, 56, 3)
    assert all(name in reply.headers["X-Pixserve-Ignored"] for name in fields.keys() - {"image"})


@pytest.fixture
def own_place(setup, tmp_path):
    with place(setup[1], tmp_path) as jobs:
        yield jobs


def test_after_kill_9_of_everything_a_restart_finishes_every_job(setup, own_place, tmp_path):
    model = Holding(tmp_path)
    own = model.settings | {"segment_frames": 5}
    packed = archive(tmp_path / "same.mar", model.weights, own, model_file=model.code)
    words = [packed, "--engine", setup[0], *own_place.flags]
    frames = [marked(HELD if number == 12 else number + 1, seed=number) for number in range(18)]
    clip = lossless(tmp_path / "in.mkv", frames, sound="aac")
    with serve_command(*words) as first:
        client = pixserve.Client(first.url)
        done = client.wait(client.submit(PNG, idempotency_key="done"))
        halted = client.submit(clip, format="mp4")
        model.held()
        queued = client.submit(np.zeros((1100, 1100, 3), np.uint8))
        kill_everything(first.pid)
    model.close()
    model.open()
    with serve_command(*words, "--workers", "2") as second:
        client = pixserve.Client(second.url)
        assert client.submit(PNG, idempotency_key="done").id == done.id
        assert (pixels_of(client.result(done)) == photo()).all()
        assert pixels_of(client.result(queued)).shape == (1100, 1100, 3)
        resumed = played(client.result(halted))
        marks = [mark for _, mark in model.calls() if 0 < mark <= len(frames)]
        assert sorted(marks) == [11, 12, 14, 15, 16, 17, 18]
        model.close()
        again = client.submit(clip, format="mp4")
        # While one worker is held in the third segment, the other does the fourth.
        eventually(lambda: {HELD, 18} <= {mark for _, mark in model.calls()}, 300)
        model.open()
        unbroken = played(client.result(again))
    assert resumed.times.tolist() == unbroken.times.tolist() == played(clip).times.tolist()
    assert resumed.sound == unbroken.sound == played(clip).sound
    assert levels_apart(resumed.pixels, unbroken.pixels) < 1


@pytest.mark.slow
def test_stored_jobs_run_or_wait_for_their_model_and_results_expire(tmp_path):
    ours, stranded = "c" * 32, "d" * 32
    created = time.time() + 600  # however long the server takes to start
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database, database:
        database.execute("CREATE TABLE jobs (id TEXT PRIMARY KEY, record TEXT NOT NULL)")
        database.execute("PRAGMA user_version = 1")
        for key, model in (ours, "upscale-x2"), (stranded, "gone"):
            record = {"id": key, "model": model, "headers": {}, "created": created}
            record["request_bytes"] = len(PNG)
            database.execute("INSERT INTO jobs VALUES (?, ?)", (key, json.dumps(record)))
            (tmp_path / key).mkdir()
            (tmp_path / key / "request").write_bytes(PNG)
    for name, file in [("a" * 32, "request"), ("b" * 32, "notes.txt")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / file).touch()
    with pixserve.serve(port=0, jobs_dir=tmp_path, jobs_keep_seconds=20, **QUICK) as server:
        assert not (tmp_path / ("a" * 32)).exists() and (tmp_path / ("b" * 32)).exists()
        waiting = requests.get(f"{server.url}/jobs/{stranded}").json()
        assert pixels_of(pixserve.Client(server.url).result(ours)).shape == (80, 112, 3)
        assert "no model gone" in waiting["waiting_because"]
        with pytest.raises(errors.FileError, match="another server uses it"):
            pixserve.serve(port=0, jobs_dir=tmp_path, **QUICK)
        eventually(lambda: not (tmp_path / ours).exists())
        assert "expired" in requests.get(f"{server.url}/jobs/{ours}").json()["message"]
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(errors.FileError, match="format 3"):
        pixserve.serve(port=0, jobs_dir=tmp_path, **QUICK)


@pytest.mark.parametrize("engine", ["torchserve", "ray"])
@pytest.mark.slow
def test_the_variable_of_settings_raises_the_gateways_limit_too(engine, monkeypatch):
    monkeypatch.setenv("PIXSERVE_SET", '{"max_bytes": 1000000}')
    with pixserve.serve(port=0, engine=engine, max_bytes=2000, **QUICK) as server:
        client, file = pixserve.Client(server.url), saved(noise(300, 300))
        assert client(file).size == (600, 600)
        assert client.wait(client.submit(file)).status == "succeeded"
