"""Mixed good and bad requests from 8 clients against two models, with workers killed on the way."""

import argparse
import logging
import logging.handlers
import queue
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from pixserve.archiver.model import resolve
from pixserve.handlers.host import telemetry
from pixserve.serving.server import Server
from tests.soak import judge
from tests.soak.cases import MAX_PIXELS, MODELS, make_cases
from tests.soak.load import CLIENTS, WORKERS, Load
from tests.support import UPSCALER, one_weight_model, quickly

BATCH_SIZES = dict(zip(MODELS, (1, 3), strict=True))


def start(engine, folder):
    def model(name, weights, code=None, **settings):
        settings |= {"workers": WORKERS[name], "batch_size": BATCH_SIZES[name]}
        settings |= {"precision": "fp32", "max_pixels": MAX_PIXELS}
        return resolve(weights, folder, name=name, model_file=code, settings=settings)

    negative = one_weight_model(folder, "return self.gain - image")
    models = [
        model(MODELS[0], UPSCALER),
        model(MODELS[1], *negative, runtime="torch", range="0..1"),
    ]
    return Server(models, port=0, engine=engine)


def count_retries():
    retries = queue.Queue()
    logger = logging.getLogger("pixserve.client")
    logger.addHandler(logging.handlers.QueueHandler(retries))
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    return retries


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--engine", choices=["torchserve", "ray"], default="torchserve")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    telemetry.switch_off()

    cases, retries = make_cases(given.requests, given.seed), count_retries()
    with tempfile.TemporaryDirectory() as folder, start(given.engine, Path(folder)) as server:
        load = Load(server, cases, BATCH_SIZES)
        started = time.monotonic()
        outcomes = load.run()
        seconds = time.monotonic() - started

    upscale = quickly(threads=1)  # on a busy machine, more would wait for each other

    def right_result(case):
        return np.asarray(upscale(case.pixels)) if case.model == MODELS[0] else 255 - case.pixels

    words = judge.verdicts(outcomes, load.kills, right_result)
    print(f"{given.engine}: {len(cases):,} requests from {CLIENTS} clients in {seconds:.0f} s")
    for through_client, title in ((False, "Raw HTTP"), (True, "pixserve.Client")):
        pairs = zip(outcomes, words, strict=True)
        counts = Counter(word for o, word in pairs if o.through_client == through_client)
        print(f"{title}: {', '.join(f'{count:,} {word}' for word, count in counts.most_common())}")
    print(f"Workers killed: {len(load.kills)}. Retries by pixserve.Client: {retries.qsize()}")
    if load.memory and None not in load.memory:
        low, high = min(load.memory) / 1e6, max(load.memory) / 1e6
        spread = judge.spread(load.memory)
        print(f"The long-lived worker after warm-up: {low:.0f} to {high:.0f} MB ({spread:.1%})")
    found = judge.breaches(len(cases), outcomes, words, load.kills, load.memory)
    print(*found[:20], f"FAILED: {len(found)} breaches" if found else "Passed", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
