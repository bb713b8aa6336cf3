"""The target `triton` round its kernels: tuning, graphs, batches and what happens if it fails."""

import json
import logging
import shutil
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import pixserve
from pixserve.handlers.core.model import Control
from pixserve.handlers.core.smoothing import Smoothing
from pixserve.handlers.core.steps import finish
from pixserve.handlers.errors import ModelError
from pixserve.handlers.execute.executable import Executable
from pixserve.handlers.execute.executor import Executor, reference_for
from pixserve.handlers.execute.footprint import Footprint
from pixserve.handlers.loading.binding import UNBOUND, Binding
from pixserve.handlers.targets.cuda.target import TritonTarget
from pixserve.handlers.tuning.choice import Choice, list_candidates
from tests import fake_graphs, networks
from tests.core.running import Planned, in_triton, needs_interpreter
from tests.fake_graphs import Recorded
from tests.support import decibels, noise, photo, quickly, result_for, write

pytestmark = [needs_interpreter, pytest.mark.usefixtures("empty_cache")]

CODE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 3, padding=1)
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, image{}):
        features = self.norm(self.first(image)).relu()
        features = features * features.mean((2, 3), keepdim=True).sigmoid()
        return {}
"""
PLAIN = "image + self.last(features) / 9"


def loaded(folder, result=PLAIN, parameters="", **options):
    code = write(folder / "net.py", CODE.format(parameters, result))
    exec(code.read_text(), scope := {})
    torch.manual_seed(0)
    torch.save(scope["Net"]().state_dict(), weights := folder / "net.pt")
    return quickly(weights, model_file=code, range="0..1", device="cpu", **options)


def executables(model, gpu):
    footprint = Footprint(model.network)
    return Executable(footprint, TritonTarget(model.network, "fp16", 1, gpu)), reference_for(
        footprint
    )


def run(executable, *pictures, binding=UNBOUND, smoothing=None):
    pixels = torch.from_numpy(np.stack(pictures))
    return finish(
        executable.run(pixels, binding, Control(stream=SimpleNamespace(smoothing=smoothing)))
    )[0].numpy()


@pytest.fixture
def graphs(monkeypatch):
    return fake_graphs.install(monkeypatch)


def test_a_size_that_recurs_is_replayed_and_a_new_one_compiles_nothing(tmp_path, graphs):
    ours, reference = executables(loaded(tmp_path), gpu := Recorded())
    run(ours, noise(9, 9))
    functions = set(gpu.loaded)
    for seed, size in enumerate([(12, 16), (7, 30), (12, 16), (12, 16), (12, 16)]):
        before, pixels = gpu.launches, noise(*size, seed=seed)
        assert decibels(run(ours, pixels)[0], run(reference, pixels)[0]) > 55
    assert [each.replays for each in graphs] == [3] and gpu.launches == before
    assert gpu.loaded == functions and len(ours.footprint.compiler._programs) == 1


def test_a_graph_never_replays_another_requests_parameter(tmp_path, graphs):
    model = loaded(tmp_path, f"{PLAIN} * amount", ", amount: float = 1.0")
    (ours, reference), pixels = executables(model, Recorded()), noise(12, 16)
    for amount in [0.5, 0.5, 0.5, 2.0, 2.0, 0.5]:
        made = (
            run(each, pixels, binding=Binding(values={"amount": amount}))
            for each in (ours, reference)
        )
        assert decibels(*(each[0] for each in made)) > 55
    assert [each.replays for each in graphs] == [3, 1]


def test_a_batch_gives_each_its_own_picture(tmp_path, graphs):
    ours, reference = executables(loaded(tmp_path), Recorded())
    assert (
        Executor(ours).most_together(12, 16, 2**30)
        > 5
        > Executor(ours).most_together(600, 600, 2**32)
    )
    for turn in range(3):
        pictures = [noise(12, 16, seed=5 * turn + index) // (1 + index) for index in range(5)]
        for result, pixels in zip(run(ours, *pictures), pictures, strict=True):
            assert decibels(result, run(reference, pixels)[0]) > 55
    assert [each.replays for each in graphs] == [2]


def test_without_graphs_it_goes_on_and_says_so_once(tmp_path, graphs, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: 1 / 0)
    (ours, reference), pixels = executables(loaded(tmp_path), Recorded()), noise(12, 16)
    for _ in range(4):
        assert decibels(run(ours, pixels)[0], run(reference, pixels)[0]) > 55
    assert caplog.text.count("slower without CUDA graphs") == 1


def test_a_clips_frames_get_smoothed_statistics(tmp_path, graphs):
    model, frames = loaded(tmp_path), [photo(24, 32), photo(24, 32) // 2]
    results = []
    for executable in executables(model, Recorded()):
        smoothing = Smoothing(0.9, {})
        for frame in frames:
            smoothing.begin_frame(np.zeros((4, 4, 3)))
            result = run(executable, frame, smoothing=smoothing)[0]
        results.append(result)
    assert decibels(*results) > 55 > 45 > decibels(result, run(executable, frame)[0])


class Choosy(Recorded):
    """It has each of a GPU's tilings, and those with 8 warps have the given fault."""

    def __init__(self, times=(), fault=None):
        super().__init__(times)
        self._fault = fault

    def suited(self, tilings):
        return tilings

    def load(self, function):
        if function.warps == 8 and self._fault == "does not fit":
            raise RuntimeError("out of resource: shared memory")
        if function.warps == 8 and self._fault == "is wrong":
            function = function._replace(
                text=function.text.replace("tap_", "0 * tap_").replace("    0 * ", "    ")
            )
        return super().load(function)


def tuned(gpu):
    """The ways that a convolution could have, and the one that it gets."""
    torch.manual_seed(0)
    layer, image = nn.Conv2d(3, 64, 3), torch.rand(1, 3, 9, 12)
    kernels = TritonTarget(in_triton().network, "fp16", 1, gpu)
    with kernels.tuning():
        result = (planned := Planned(layer, (9, 12), kernels))(image)
    torch.testing.assert_close(result, layer(image), atol=2e-3, rtol=0)
    found = planned.schedule.steps[-1].stage._layer
    return [way.label for way in found.ways], found.chosen.label


@pytest.mark.parametrize(
    ("times", "best"), [((3, 2, 4, 5), 1), ((3, 3, 3, 2), 3), ((3, 4, 4, 2.9), 0)]
)
def test_the_fastest_way_is_chosen_and_remembered(times, best):
    """cuDNN must be clearly faster, because it makes a plan for each size."""
    labels, chosen = tuned(Choosy(times))
    assert labels[3] == "cuDNN" and chosen == labels[best]
    assert tuned(again := Choosy([9, 9, 1, 9]))[1] == chosen and again.launches <= 2


@pytest.mark.parametrize("damage", [b"", b"[1]", b'{"a": {"b": null}}'])
def test_a_damaged_memory_of_choices_is_measured_again(empty_cache, damage):
    tuned(Choosy([1, 2, 3, 4]))
    (path,) = empty_cache.glob("choices/kernels-*.json")
    path.write_bytes(damage)
    labels, chosen = tuned(Choosy([4, 3, 1, 4]))
    assert chosen == labels[2] and len(json.loads(path.read_bytes())) == 1


@pytest.mark.parametrize(
    ("fault", "why"), [("does not fit", "shared memory"), ("is wrong", "drifts")]
)
def test_a_way_that_fails_is_dropped_with_one_line(fault, why, caplog):
    caplog.set_level(logging.INFO, "pixserve")
    labels, chosen = tuned(Choosy([3, 1, 5], fault))
    (line,) = caplog.messages
    assert "8 warps" in labels[1] and labels[1] in line and why in line and chosen == labels[2]


def test_if_every_way_fails_torch_computes_the_kernel(monkeypatch):
    monkeypatch.setattr(Choosy, "load", lambda *_: 1 / 0)
    assert tuned(Choosy())[1] == "torch"


@pytest.mark.parametrize("build", [networks.Style, networks.Gated, networks.Windowed])
def test_without_tensor_cores_a_library_gets_every_product(build):
    torch.manual_seed(0)
    gpu, module, image = Recorded(), build().eval(), torch.rand(1, 3, 16, 24)
    gpu.has_tensor_cores = False
    result = Planned(module, (16, 24), in_triton(0, gpu), 9)(image)
    torch.testing.assert_close(result, module(image), atol=2e-2, rtol=0)
    assert {each.name for each in gpu.loaded if "tl.dot" in each.text} <= {"attend"}


def test_an_overflow_that_a_sigmoid_would_hide_is_run_again_in_fp32(tmp_path):
    huge = "(image * 2).exp().exp().pow(2)"  # under 100 for a dark picture, and 2.6e6 for white
    model = loaded(tmp_path, f"(self.last(self.first({huge}).abs()) / 1e6).sigmoid()")
    ours, reference = executables(model, None)
    for level, runtime in (40, "triton fp16"), (255, "torch fp32"):
        pixels = torch.full((1, 8, 8, 3), level, dtype=torch.uint8)
        result, notes = finish(Executor(ours).run(pixels, UNBOUND, Control(), 2**30))
        assert notes["Runtime"].startswith(runtime)
        assert decibels(result[0].numpy(), run(reference, pixels[0])[0]) > 50


def test_auto_leaves_the_interpreter_alone_and_a_cpu_needs_it(monkeypatch):
    network = quickly(device="cpu").network
    tried = list_candidates(network, network.settings.updated({"runtime": "auto"}))
    assert "triton" not in str(tried)
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ModelError, match=r"needs a CUDA GPU, or `TRITON_INTERPRET=1`"):
        pixserve.load(runtime="triton", device="cpu")


@pytest.mark.parametrize("lack", ["Triton 3.2", "C compiler"])
def test_a_gpu_without_triton_or_a_compiler_says_that_it_is_slower(monkeypatch, lack):
    model = quickly(device="cpu")
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(shutil, "which", lambda _: None)
    if lack != "C compiler":
        monkeypatch.setattr(metadata, "version", lambda _: "3.1.0")
    monkeypatch.setattr(TritonTarget, "devices", ("cpu",))
    settings = model.settings.updated({"runtime": "auto", "precision": "fp16"})
    candidates, skipped = list_candidates(model.network, settings)
    (warning,) = Choice(model.choice.executable, skipped, False).warnings()
    assert "slower" in warning and lack in warning and "triton" not in str(candidates)


def test_further_pictures_and_parameters_work_as_on_the_cpu(tmp_path):
    parameters = ", mask: torch.Tensor, amount: float = 1.0"
    how = tmp_path, f"image * (1 - mask) + mask * ({PLAIN}) * amount", parameters
    ours, reference = loaded(*how, runtime="triton", precision="auto"), loaded(*how)
    pixels, mask = photo(21, 30), noise(21, 30)[..., 0]
    for amount in 0.3, 0.8:
        given = {"mask": mask, "amount": amount}
        assert decibels(ours(pixels, **given), reference(pixels, **given)) > 55
    deep = result_for(loaded(tmp_path, runtime="triton", precision="auto"), pixels * np.uint16(257))
    assert deep.notes["Runtime"] == "triton fp16 on cpu" and deep.rgb.dtype == np.uint16
