"""Progress, cancelling and pausing, in each way that a picture can run."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pixserve.handlers import Picture
from pixserve.handlers.blobs import framing
from pixserve.handlers.core.model import Call, Control, Ticket
from pixserve.handlers.core.smoothing import Smoothing
from pixserve.handlers.errors import Cancelled
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker
from pixserve.serving.jobs.intake import _Digest
from pixserve.serving.jobs.store import JobRecord
from tests.support import load_zoo, noise, photo, quickly, saved, write

WAYS = ["layers", "bands", "kernels", "tiles", "chain"]


def model_for(way, folder):
    if way == "tiles":
        return load_zoo("Attention", folder, memory_mb=16, tiles=True)[1]
    if way == "chain":
        return quickly(
            write(folder / "chain.yaml", "steps: [{model: upscale-x2}, {model: upscale-x2}]")
        )
    return quickly(**{"bands": {"memory_mb": 16}, "kernels": {"runtime": "native"}}.get(way, {}))


def run(model, pixels, control):
    outcome = model.outcome(Call({"image": Picture(pixels)}), control)
    return outcome if isinstance(outcome, BaseException) else outcome["image"]


@pytest.mark.parametrize("way", WAYS)
def test_progress_rises_and_other_work_can_run_at_every_pause(way, tmp_path, monkeypatch):
    monkeypatch.setattr("pixserve.handlers.core.steps.SLICE_SECONDS", 0)
    model, large, seen, small = model_for(way, tmp_path), noise(200, 240), [], []
    due, small_due = (run(model, pixels, Control()) for pixels in (large, photo(16, 24)))
    assert due.notes["Fit"].startswith(
        {"layers": "whole", "chain": "whole", "kernels": "bands"}.get(way, way)
    )

    control = Control(lambda: seen.append(control.done))
    for finished in model.run([Call({"image": Picture(large)})], control):
        assert not torch.is_inference_mode_enabled() and torch.tensor(1e-39) * 1 > 0
        if not finished and len(small) < 30:
            small.append(run(model, photo(16, 24), Control()))
    assert np.array_equal(finished[1]["image"].rgb, due.rgb)
    assert bool(small) == (way != "layers")
    assert all(np.array_equal(each.rgb, small_due.rgb) for each in small)
    assert seen == sorted(seen) and len(set(seen)) > 5 and seen[-1] == 1

    control = Control(on_progress=lambda: control.done > 0.3 and control.cancelled.set())
    assert isinstance(run(model, large, control), Cancelled) and control.done < 0.6


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_backend_is_stopped_inside_its_run_and_works_afterwards(runtime):
    model, has_returned = quickly(runtime=runtime), []
    before = run(model, photo(), Control()).rgb

    @contextmanager
    def computing():
        def keep_aborting():
            while not is_over.wait(0.005):
                control.abort_if_cancelled()

        is_over = threading.Event()
        control.cancelled.set()
        (thread := threading.Thread(target=keep_aborting)).start()
        try:
            yield
            has_returned.append(True)
        finally:
            is_over.set()
            thread.join()

    control = Control(computing=computing)
    assert isinstance(run(model, noise(700, 700), control), Cancelled) and not has_returned
    assert np.array_equal(run(model, photo(), Control()).rgb, before)


def test_the_encoding_of_a_result_is_cancelled_too():
    model, ticket = quickly(), Ticket("1")

    def leave(picture):
        ticket.is_cancelled = True
        return picture

    model.attach(SimpleNamespace(postprocess=leave, own_hooks={"postprocess"}))
    (reply,) = Worker(model).answer([Request({"body": saved(photo())}, ticket=ticket)])
    assert isinstance(reply.error, Cancelled) and ticket.done == 1


@pytest.mark.parametrize(("rows", "least", "most"), [(0, 0, 0), (4, 0.01, 0.1), (18, 0.85, 1)])
def test_statistics_follow_a_fade_and_hardly_a_change_in_one_corner(rows, least, most):
    smoothing, thumbnail = Smoothing(0.9, {}), np.zeros((18, 32, 3))
    for level in range(100):
        thumbnail = thumbnail.copy()
        thumbnail[:rows] = level
        smoothing.begin_frame(thumbnail)
        used = smoothing.blend(np.array([level / 100]))
    assert least <= used[0] <= most


def test_a_frame_to_smooth_does_not_join_a_batch():
    model = quickly(batch_size=4)
    calls = [Call({"image": Picture(photo())}) for _ in range(3)]
    calls[0].stream = SimpleNamespace(smoothing=Smoothing(0.9, {}))
    notes = {call: got["image"].notes for call, got in filter(None, model.run(calls, Control()))}
    assert [notes[call].get("Batch") for call in calls] == [None, "2", "2"]
    assert notes[calls[0]]["Fit"] == "bands"


def test_a_batch_goes_on_for_those_who_still_wait():
    calls = [
        Call({"image": Picture(photo(16, side))}, ticket=Ticket(str(n)))
        for n, side in enumerate([16, 16, 24])
    ]
    calls[0].ticket.is_cancelled = calls[2].ticket.is_cancelled = True
    outcomes = dict(filter(None, quickly().run(calls, Control())))
    assert outcomes[calls[1]]["image"].width == 32 and calls[1].ticket.done == 1
    assert isinstance(outcomes[calls[2]], Cancelled)


@given(st.dictionaries(st.text(), st.integers()), st.lists(st.binary()), st.floats(0, 0.999))
def test_a_message_comes_back_whole_or_not_at_all(head, blocks, share):
    message = framing.pack(head, blocks)
    assert framing.unpack(message) == (head, blocks)
    with pytest.raises(EOFError):
        framing.unpack(message[: int(share * len(message))])


@given(
    st.lists(st.binary(max_size=30), min_size=1, max_size=4), st.integers(1, 20), st.integers(1, 20)
)
def test_a_forms_digest_depends_on_neither_its_boundary_nor_its_pieces(parts, first, second):
    def digest(boundary, step, parts):
        total = _Digest(
            JobRecord("m", {"Content-Type": f"multipart/form-data; boundary={boundary}"})
        )
        body = f"\r\n--{boundary}\r\n".encode().join([b"", *parts, b""])
        for start in range(0, len(body), step):
            total.add(body[start : start + step])
        return total.finish()

    assert digest("7a1f09c2", first, parts) == digest("e4b6d8355ca9", second, parts)
    assert digest("7a1f09c2", first, parts) != digest(
        "7a1f09c2", first, [*parts[:-1], parts[-1] + b"x"]
    )
