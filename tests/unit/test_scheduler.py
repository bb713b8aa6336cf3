"""The pipeline: what overlaps, what waits, what passes, and what is left after a failure."""

import random
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import pytest

from pixserve.handlers import Picture
from pixserve.handlers.core.model import Call, Ticket
from pixserve.handlers.errors import BadRequest, Cancelled
from pixserve.handlers.models.files import call_for
from pixserve.handlers.scheduling.scheduler import DEPTH, Observer, Scheduler
from pixserve.handlers.scheduling.work import Declined, Room, Stream, Task, decoded
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker
from pixserve.serving.ray.scaling import Scaler
from pixserve.serving.torchserve.counters import Counters
from tests.support import eventually, noise, one_weight_model, pixels_of, quickly, saved

WAIT = 60


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    weights, code = one_weight_model(tmp_path_factory.mktemp("same"), "return image * self.gain")
    return quickly(weights, model_file=code, range="0..1")


class Steps(Observer):
    """Calls `before` with the ids of the tasks that the model is about to work for."""

    def __init__(self, before):
        self.before = before

    @contextmanager
    def stepping(self, tasks):
        self.before([task.ticket.id for task in tasks])
        yield


@contextmanager
def computing(scheduler):
    with ThreadPoolExecutor(1) as thread:
        loop = thread.submit(scheduler.run_until, stop := Future())
        try:
            yield
        finally:
            stop.set_result(None)
        loop.result()


def submit(scheduler, work, name="", **options):
    future = Future()
    scheduler.submit(Task(work, lambda _, got: future.set_result(got), Ticket(name), **options))
    return future


def call(seed=0, side=8):
    return Call({"image": Picture(noise(side, side, seed))})


def one(seed=0, side=8):
    return (yield call(seed, side))["image"].rgb


def request(name, pixels):
    return Request({"body": saved(pixels)}, ticket=Ticket(name))


def test_one_is_decoded_and_one_encoded_while_another_is_computed(same):
    meeting = threading.Barrier(3, timeout=WAIT)

    def encoding():
        yield call()
        meeting.wait()

    def decoding():
        meeting.wait()
        yield call()

    met = []
    observer = Steps(lambda ids: ids == ["computed"] and not met and met.append(meeting.wait()))
    with computing(scheduler := Scheduler(same, observer)):
        first = submit(scheduler, encoding())
        eventually(lambda: meeting.n_waiting)
        ends = [first, submit(scheduler, one(), "computed"), submit(scheduler, decoding())]
        assert [type(end.result(WAIT)) for end in ends] == [type(None), np.ndarray, type(None)]


def test_a_classifiers_photo_is_resized_on_a_codecs_thread(tmp_path, monkeypatch):
    weights, code = one_weight_model(tmp_path, "return image.mean((2, 3)) * self.gain")
    model = quickly(
        weights, model_file=code, range="0..1", labels=["r", "g", "b"], input_size="8x8"
    )
    expected = model.complete(call_for(model, pixels := noise(30, 40)))
    threads, resize = [], model._values
    monkeypatch.setattr(
        model, "_values", lambda photo: threads.append(threading.current_thread()) or resize(photo)
    )

    def work(given):
        try:
            return (yield given)
        except BadRequest as error:
            return str(error)

    with computing(scheduler := Scheduler(model)):
        calls = call_for(model, pixels), Call({"image": np.zeros((1, 5))})
        good, bad = [submit(scheduler, work(each)).result(WAIT) for each in calls]
    np.testing.assert_equal(good, expected)
    assert [each.name[:5] for each in threads] == ["codec"] and "expected" in bad


def test_a_lone_small_task_never_leaves_the_computing_thread(same):
    def threads():
        before = threading.get_ident()
        yield call()
        return {before, threading.get_ident()}

    assert Scheduler(same).run(threads()) == {threading.get_ident()}


def test_large_pictures_are_decoded_only_as_there_is_room(same):
    scheduler, file = Scheduler(same), saved(np.zeros((1100, 1100, 3), np.uint8))
    scheduler.most_pixels, held, counts = 3 * 10**6, set(), []

    def work(number):
        picture = yield from decoded(
            lambda limits: call_for(same, file, limits=limits), same.limits
        )
        held.add(number)
        counts.append(len(held))
        yield picture
        held.remove(number)

    with computing(scheduler):
        ends = [submit(scheduler, work(number)) for number in range(4)]
        assert [end.result(WAIT) for end in ends] == [None] * 4
    assert counts == [1] * 4


def test_a_short_task_has_room_while_a_long_one_holds_it_all(same):
    release = threading.Event()

    def holding(is_short):
        yield Room(10**10, is_short)
        return is_short or release.wait(WAIT)

    with computing(scheduler := Scheduler(same)):
        long = submit(scheduler, holding(False))
        assert submit(scheduler, holding(True), is_short=True).result(WAIT) is True
        release.set()
        assert long.result(WAIT) is True


def test_a_short_request_runs_between_the_steps_of_a_long_one_and_never_inside_them():
    model, order, depths, replies = quickly(memory_mb=16), [], set(), {}
    large, small = noise(200, 240), noise(16, 16, 1)

    def before(ids):
        order.extend(ids)
        depths.add(len(list(traceback.walk_stack(None))))
        if not replies:
            replies["large"] = worker.submit(request("large", large), only_if_short=True)
            replies["short"] = worker.submit(request("short", small), only_if_short=True)
        elif ids == ["long"] and "short" not in order:
            time.sleep(0.05)

    worker = Worker(model, observer=Steps(before))
    (long,) = worker.answer([request("long", large)])
    assert order[0] == order[-1] == "long" and set(order) == {"long", "short"} and len(depths) == 1
    assert isinstance(replies["large"].result(0).error, Declined)
    assert np.array_equal(pixels_of(long.body), model(large))
    assert np.array_equal(pixels_of(replies["short"].result(0).body), model(small))


def test_the_model_may_be_changed_between_any_two_tasks_and_never_during_one():
    events = []
    observer = Steps(lambda ids: events.append(ids[0]))
    observer.between_runs = lambda: events.append("idle")
    scheduler = Scheduler(quickly(memory_mb=16), observer)
    for name in "ab":
        scheduler.run(one(side=200), Ticket(name))
    assert [name for name, _ in groupby(events)] == ["idle", "a", "idle", "b", "idle"]


def test_requests_that_come_one_by_one_are_batched():
    worker = Worker(quickly(batch_size=3))
    worker.batch(3, delay_ms=1000 * WAIT)
    with computing(worker.scheduler):
        replies = [worker.submit(request(str(seed), noise(16, 16, seed))) for seed in range(6)]
        assert [each.result(WAIT).headers["X-Pixserve-Batch"] for each in replies] == ["3"] * 6


@pytest.mark.parametrize("is_gathered", [False, True])
def test_only_a_servers_own_batch_waits_past_the_delay_for_a_slow_decoder(same, is_gathered):
    batches, has_run = [], threading.Event()
    scheduler = Scheduler(same, Steps(lambda ids: (batches.append(ids), has_run.set())))
    scheduler.turns.batch_size, scheduler.turns.delay = 2, 0.002

    def slow():
        has_run.wait(0.3 if is_gathered else WAIT)
        yield call()

    works = {"quick": one(), "slow": slow()}.items()
    ends = [submit(scheduler, w, name, waits_for_batch=not is_gathered) for name, w in works]
    for end in ends:
        scheduler.run_until(end)
    assert batches[0] == (["quick", "slow"] if is_gathered else ["quick"])


def test_what_waits_is_cancelled_or_recalled_while_the_model_is_busy(same):
    entered, release = threading.Event(), threading.Event()
    scheduler = Scheduler(same, Steps(lambda _: (entered.set(), release.wait(WAIT))))
    with computing(scheduler):
        begun = submit(scheduler, one(), "begun")
        entered.wait(WAIT)
        ends = [submit(scheduler, one(), name) for name in ("cancelled", "recalled")]
        scheduler.cancel("cancelled")
        for name in "recalled", "begun":
            scheduler.recall(name)
        assert [type(end.result(WAIT)) for end in ends] == [Cancelled, Declined]
        release.set()
        assert np.array_equal(begun.result(WAIT), noise(8, 8))


@pytest.mark.parametrize("failing", [None, "read", "write", "interrupt"])
def test_a_stream_keeps_its_order_holds_few_frames_and_stops_at_a_failure(same, failing):
    read, written = [], []

    def calls():
        for seed in range(20):
            assert len(read) - len(written) < DEPTH
            read.append(1 // ((failing, seed) != ("read", 7)))
            yield call(seed)

    def write(outputs):
        time.sleep(0.002 / ((failing, len(written)) != ("write", 7)))
        written.append(outputs["image"].rgb)

    def work():
        try:
            yield Stream(calls(), write)
        finally:
            at_the_end.append((len(read), len(written)))

    def before(_):
        if failing == "interrupt" and len(written) > 3 and not at_the_end:
            raise KeyboardInterrupt

    scheduler, at_the_end = Scheduler(same, Steps(before)), []
    if failing:
        with pytest.raises(KeyboardInterrupt if failing == "interrupt" else ZeroDivisionError):
            scheduler.run(work())
    else:
        scheduler.run(work())
    assert np.array_equal(scheduler.run(one()), noise(8, 8))
    assert at_the_end == [(len(read), len(written))] and (len(written) == 20) == (not failing)
    assert np.array_equal(written, [noise(8, 8, seed) for seed in range(len(written))])


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_tasks_ends_and_each_gets_its_own_result(same, seed):
    chance, scheduler = random.Random(seed), Scheduler(same)
    scheduler.most_pixels, scheduler.turns.batch_size = 10, 1 + seed

    def work(number, kind, room):
        made = []
        for part in range(3 if kind == "parts" else kind != "stream"):
            yield from [Room(room, number % 2)] * bool(room)
            (each := call(number)).span = (0, (part + 1) / 3 if kind == "parts" else 1)
            made.append((yield each))
        if kind == "stream":
            yield Room(room)
            yield Stream((call(number) for _ in range(4)), made.append)
        return all(np.array_equal(each["image"].rgb, noise(8, 8, number)) for each in made)

    with computing(scheduler):
        ends, cancelled = [], set()
        for number in range(60):
            kind, room = chance.choice(["one", "parts", "stream"]), chance.choice([0, 4, 20])
            flags = {name: chance.random() < 0.5 for name in ("is_short", "is_small")}
            ends.append(submit(scheduler, work(number, kind, room), str(number), **flags))
            if chance.random() < 0.3:
                cancelled.add(victim := chance.randint(max(0, number - 5), number))
                scheduler.cancel(str(victim))
            time.sleep(chance.choice([0, 0.003]))
        for number, end in enumerate(ends):
            outcome = end.result(WAIT)
            assert outcome is True or (number in cancelled and isinstance(outcome, Cancelled))


def test_replicas_follow_a_lasting_need_and_go_after_two_idle_minutes():
    scaler, batches = Scaler(1, 4), {5: 9, **dict.fromkeys(range(10, 20), 2.5)}
    seen = [scaler.replicas_for(batches.get(second, 0), second) for second in range(150)]
    assert seen == [1] * 13 + [3] * 127 + [1] * 10


def test_torchserves_counts_add_up_with_the_gateways():
    counters = Counters()
    counters.count_request("m", 0.5)
    (ours,) = [x for x in counters.added_to(b"").decode().split("\n") if "requests_total" in x]
    series, kind = ours.split()[0], "# TYPE ts_inference_requests_total counter"
    merged = counters.added_to(f"{kind}\n{series} 2.0\nOther 1\n".encode()).decode()
    assert merged.startswith(f"{kind}\n{series} 3.0\nOther 1\n") and merged.count(series) == 1
