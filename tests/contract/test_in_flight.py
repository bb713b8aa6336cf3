"""Several requests in one worker, on both engines."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import pixserve
from tests.contract.gates import QUICK, archive
from tests.contract.long_work import HELD, Holding, marked
from tests.servers import ENGINES, metric, post
from tests.support import eventually, noise, pixels_of, saved, write

HANDLER = """
    import threading
    from pixserve.handlers import ImageHandler

    class Own(ImageHandler):
        def initialize(self, context):
            self.kept, self.thread = context, threading.get_ident()
            super().initialize(context)

        def postprocess(self, picture):
            seen = [each.get_request_header(0, "X-Who") for each in (self.context, self.kept)]
            seen += [threading.get_ident() == self.thread]
            self.context.set_response_header(0, "X-Seen", json.dumps(seen))
            return picture
"""
HANDLE = """
        def handle(self, data, context):
            context.set_response_header(0, "X-Handled", "yes")
            return super().handle(data, context)
"""


@pytest.fixture(scope="module", params=ENGINES)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model, source = Holding(folder), "    import json" + HANDLER
    own = model.settings | {"workers": 2}
    models = [
        archive(folder / "same.mar", model.weights, own, model_file=model.code),
        archive(
            folder / "hooks.mar",
            settings=QUICK | {"batch_size": 2},
            handler=write(folder / "hooks/own.py", source),
        ),
    ]
    if request.param == "torchserve":
        handler = write(folder / "handle/own.py", source + HANDLE)
        models.append(archive(folder / "handle.mar", handler=handler))
    with pixserve.serve(models, engine=request.param, port=0) as running:
        running.model = model
        yield running


def test_hooks_keep_their_thread_and_see_their_own_request(server):
    for name in set(server.names) - {"same"}:

        def ask(number, name=name):
            return post(server, name, saved(noise(8, 8 + number)), headers={"X-Who": str(number)})

        with ThreadPoolExecutor(8) as clients:
            for number, reply in enumerate(clients.map(ask, range(32))):
                assert json.loads(reply.headers["X-Seen"]) == [str(number), str(number), True]
                assert pixels_of(reply.content).shape == (16, 16 + 2 * number, 3)
                assert ("X-Handled" in reply.headers) == (name == "handle")


def is_returned(server, pixels):
    return np.array_equal(pixels_of(post(server, "same", saved(pixels)).content), pixels)


def test_no_request_stays_behind_long_work_while_another_worker_is_free(server):
    server.model.close()
    with ThreadPoolExecutor(9) as clients:
        try:
            long = clients.submit(is_returned, server, marked(HELD))
            others = [clients.submit(is_returned, server, noise(700, 700, n)) for n in range(8)]
            assert all(each.result(60) for each in others) and not long.done()
        finally:
            server.model.open()
        assert long.result()


def test_those_that_a_dead_worker_held_ahead_of_their_turn_are_still_answered(server):
    server.model.close()
    with ThreadPoolExecutor(8) as clients:
        try:
            held = []
            for times in 1, 2:
                held.append(clients.submit(post, server, "same", saved(marked(HELD))))
                server.model.held(times)
            others = [clients.submit(is_returned, server, noise(20, 20, n)) for n in range(6)]
            eventually(lambda: metric(server, "PixserveQueued", ModelName="same") == 6)
            psutil.Process(server.model.calls()[0][0]).kill()
        finally:
            server.model.open()
        assert all(each.result() for each in others) and held[1].result().ok
        assert held[0].result().ok or held[0].result().json()["type"] == "WorkerDied"
