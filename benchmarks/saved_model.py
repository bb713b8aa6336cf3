"""A small TensorFlow digit classifier on OpenVINO, beside TensorFlow's own runtime.

Both run in one process and take turns. A time is pixserve's whole answer to an npy body, with no
HTTP. TensorFlow is installed into a venv of its own.
"""

import io
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import pixserve
from benchmarks.harness import interleaved, seconds
from pixserve.handlers.host.machine import cpu_name
from tests.formats import graphs, with_tensorflow

ROUNDS = 9


def compare(folder):
    held_out = np.load(folder / "held-out.npz")
    models = {
        name: pixserve.load(folder / "digits", runtime=name) for name in ("openvino", "tensorflow")
    }
    print(f"{cpu_name()}, {models['openvino'].describe()['threads']} threads, medians of {ROUNDS}")

    def time_each(model, body, repeats):
        return seconds(lambda: [graphs.ask(model, body) for _ in range(repeats)]) / repeats

    for batch, repeats in ((1, 300), (50, 50)):
        body = graphs.npy(held_out["images"][:batch])
        sides = {name: partial(time_each, model, body, repeats) for name, model in models.items()}
        times = interleaved(sides, ROUNDS)
        for name, model in models.items():
            answer = np.load(io.BytesIO(graphs.ask(model, body).body))
            gap = np.abs(answer - held_out["probabilities"][:batch]).max()
            print(
                f"batch {batch:>2}  {model.describe()['runtime']:<10} {1000 * times[name]:6.2f} "
                "ms  "
                f"{times[name] / times['openvino']:.2f}x  differs by {gap:.0e}"
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        compare(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            with_tensorflow.make_models(scratch)
            print(with_tensorflow.run("-m", __spec__.name, scratch).stdout, end="")
