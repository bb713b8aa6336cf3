"""Sends the cases from several clients at once, and kills workers along the way."""

import io
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import urllib3

from pixserve.client import Client
from pixserve.handlers.errors import PixserveError
from tests.servers import is_alive
from tests.soak.cases import MODELS, wrapped
from tests.soak.judge import Kill, Outcome
from tests.support import eventually, pixels_of

CLIENTS = 8
WORKERS = dict(zip(MODELS, (2, 1), strict=True))
"""One model has a worker to fall back on. The other loses its only one."""
KILLS = 8
WARM_UP = 0.2
TIMEOUT_SECONDS = 300


class Load:
    def __init__(self, server, cases, capacity):
        self.server, self.cases, self.capacity = server, cases, capacity
        self.kills, self.memory = [], []
        self._long_lived = psutil.Process(server.worker_pids(MODELS[0])[0])
        self._waiting, self._lock = iter(cases), threading.Lock()
        self._victims, self._killed = itertools.cycle(MODELS), set()
        self._step = max(10, len(cases) // (KILLS + 1) + 1)
        self._watchers = ThreadPoolExecutor()

    def run(self):
        """Half of the clients are `pixserve.Client`. The others never retry."""
        with self._watchers, ThreadPoolExecutor(CLIENTS) as pool:
            shares = pool.map(self._work, (number % 2 == 0 for number in range(CLIENTS)))
            return list(itertools.chain.from_iterable(shares))

    def _work(self, through_client):
        send = (_through_client if through_client else _raw)(self.server.url)
        outcomes = []
        while case := self._next():
            started = time.monotonic()
            try:
                result = send(case)
            except Exception as error:
                result = {"message": repr(error)}
            outcomes.append(Outcome(case, through_client, started, time.monotonic(), **result))
        return outcomes

    def _next(self):
        with self._lock:
            case = next(self._waiting, None)
            if case is None:
                return None
            if case.number >= WARM_UP * len(self.cases):
                alive = is_alive(self._long_lived)
                self.memory.append(self._long_lived.memory_info().rss if alive else None)
            # The last victim's successor is awaited a little early, so that a kill meets traffic.
            if case.number % self._step == int(0.8 * self._step):
                eventually(self._all_are_back, TIMEOUT_SECONDS)
            elif case.number and case.number % self._step == 0:
                self._kill(next(self._victims))
            return case

    def _all_are_back(self):
        return all(len(self._living(model)) >= count for model, count in WORKERS.items())

    def _living(self, model):
        return set(self.server.worker_pids(model)) - self._killed

    def _kill(self, model):
        victim = psutil.Process(min(self._living(model) - {self._long_lived.pid}))
        self._killed.add(victim.pid)
        sent = time.monotonic()
        victim.kill()

        def record():
            eventually(lambda: not is_alive(victim))
            self.kills.append(Kill(model, sent, time.monotonic(), self.capacity[model]))

        self._watchers.submit(record)


def _raw(url):
    pool = urllib3.PoolManager(retries=False, timeout=TIMEOUT_SECONDS)

    def send(case):
        body, headers = wrapped(case)
        reply = pool.request("POST", url + case.route.format(case.model), body, headers=headers)
        if reply.status != 200:
            said = reply.json()
            assert said["code"] == reply.status, said
            return {"error": said["type"], "message": said["message"]}
        if case.options.get("format") == "npy":
            return {"pixels": np.load(io.BytesIO(reply.data))}
        return {"pixels": pixels_of(reply.data)}

    return send


def _through_client(url):
    kept = {model: Client(url, model, timeout=TIMEOUT_SECONDS) for model in MODELS}

    def send(case):
        try:
            client = kept.get(case.model) or Client(url, case.model)
            return {"pixels": np.asarray(client(case.file, **case.options))}
        except PixserveError as error:
            return {"error": type(error).__name__, "message": str(error)}

    return send
