"""What a worker does about a GPU, with the GPU faked where torch would call its driver."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import pixserve
from pixserve.handlers.core.failures import is_out_of_memory
from pixserve.handlers.core.settings import Settings
from pixserve.handlers.devices import device
from pixserve.handlers.errors import ModelError
from pixserve.handlers.runtimes.cuda_graphs import CudaGraphRuntime
from pixserve.handlers.runtimes.eager import EagerRuntime
from pixserve.handlers.tuning.fidelity import Measurement
from pixserve.sagemaker.instances import gpu_count
from pixserve.serving.torchserve.gpus import gpus_for_frontend
from tests import fake_gpu, fake_graphs
from tests.formats import graphs
from tests.support import one_weight_model, photo, quickly, result_for

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def test_a_gpu_that_is_paid_for_is_not_passed_over(monkeypatch):
    monkeypatch.setenv("PIXSERVE_NEEDS_GPU", "true")
    with pytest.raises(ModelError, match=r"PIXSERVE_NEEDS_GPU.*cuda:0.*driver"):
        quickly()
    assert quickly(device="cpu").network.device.type == "cpu"


@pytest.mark.parametrize("wish", [{"runtime": "native"}, {"runtime": "auto", "precision": "int8"}])
def test_what_only_a_cpu_has_runs_there_beside_a_gpu(monkeypatch, wish):
    monkeypatch.setattr(device, "_nvidia_gpu_present", lambda: True)
    assert "unusable" in quickly().device_warning
    model = quickly(**wish)
    assert (model.network.device, model.device_warning) == (device.CPU, None)


@pytest.mark.parametrize(
    ("error", "is_lost"),
    [(None, False), ("CUDA error: out of memory", False), ("device-side assert triggered", True)],
)
def test_only_an_error_that_cuda_repeats_counts_as_a_lost_gpu(monkeypatch, error, is_lost):
    def synchronize(asked):
        assert asked == torch.device("cuda:2")
        if error:
            raise RuntimeError(error)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert bool(device.lost_gpu("auto", 2)) == is_lost
    assert device.lost_gpu("cpu", 2) is None


FAULTY = """
    import copy

    def as_on_the_cpu(self, memo):
        twin = copy.copy(self)
        twin.fault = 0
        return twin
"""


@pytest.fixture
def mac(monkeypatch):
    """Its GPU is the CPU under another name."""
    monkeypatch.setattr(device, "MPS", torch.device("cpu:1"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


@pytest.mark.parametrize(
    ("body", "is_trusted"),
    [
        ("return image * self.gain", True),
        ("return image * self.gain + torch.rand_like(image) / 9", True),
        ("return image * self.gain + getattr(self, 'fault', 0.1)", False),
    ],
)
def test_a_gpu_is_compared_with_the_cpu(mac, tmp_path, body, is_trusted):
    body = f"type(self).__deepcopy__ = as_on_the_cpu\n{body}"
    weights, code = one_weight_model(tmp_path, body, FAULTY)
    model = quickly(weights, model_file=code, range="0..1")
    assert (model.network.device == device.MPS) == is_trusted
    assert any("20 dB from the CPU's" in text for text in model.warnings()) != is_trusted


@pytest.mark.parametrize(("on_gpu", "winner"), [(30, "cpu:1"), (50, "cpu")])
def test_a_macs_gpu_is_timed_against_its_cores(mac, monkeypatch, empty_cache, on_gpu, winner):
    def timings(network, settings, threads, candidates, side):
        milliseconds, side = (on_gpu, 512) if network.device == device.MPS else (10, 256)
        return [Measurement(*each, float(milliseconds), 99, side=side) for each in candidates]

    monkeypatch.setattr("pixserve.handlers.tuning.choice.autotune", timings)
    monkeypatch.setattr(  # the key of the timings has only the device's type
        "pixserve.handlers.tuning.choice._remembered", lambda *_: {}
    )
    assert str(pixserve.load().network.device) == winner


def test_a_replica_on_a_cluster_has_a_gpu_to_itself(monkeypatch):
    cluster = pytest.importorskip("pixserve.serving.ray.cluster")
    monkeypatch.setattr(cluster.ray, "cluster_resources", lambda: {"GPU": 4.0, "CPU": 64.0})
    joined = object.__new__(cluster.Cluster)
    joined.is_ours, joined._upload = False, lambda _: "gcs://model.zip"
    shipment = SimpleNamespace(variables={}, requirements=None, settings=Settings(threads=1))
    options = joined.actor_options(shipment)
    assert options["num_gpus"] == 1
    assert options["runtime_env"]["env_vars"]["PIXSERVE_GPU_NEIGHBOURS"] == "1"


def test_cudnn_9s_failed_allocation_is_a_lack_of_memory():
    text = "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    assert is_out_of_memory(RuntimeError(text))


def test_bands_start_before_a_tensor_is_too_large_for_a_gpu(monkeypatch):
    model = quickly(memory_mb=10_000)
    monkeypatch.setattr(
        "pixserve.handlers.execute.footprint.CPU", None
    )  # so this one is not the CPU
    widest = max(
        layer.out_channels
        for layer in model.network.module.modules()
        if hasattr(layer, "out_channels")
    )
    limit = 4 * widest * 100 * 100 - 1
    monkeypatch.setattr("pixserve.handlers.execute.footprint._LARGEST_GPU_TENSOR_BYTES", limit)
    fits = [result_for(model, photo(side, side)).notes["Fit"] for side in (40, 100)]
    assert fits == ["whole", "bands"]
    assert 1 < model._executor.most_together(40, 40, model.memory_bytes) <= 100**2 // 40**2


def test_a_replica_has_the_memory_of_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**10, 10**10))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert device.worker_memory(torch.device("cuda:0"), 8) == 10**9
    monkeypatch.setenv("PIXSERVE_GPU_NEIGHBOURS", "2")
    assert device.worker_memory(torch.device("cuda:0"), 8) == 4 * 10**9


def test_gpu_memory_is_given_back(monkeypatch):
    emptied, network = [], replace(quickly().network, device=torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    for runtime in EagerRuntime, CudaGraphRuntime:
        runtime(network, "fp32", 1).release_memory()
    assert len(emptied) == 2


def test_sizes_that_take_turns_do_not_keep_recording_graphs(monkeypatch):
    graphs = fake_graphs.install(monkeypatch)
    runtime = CudaGraphRuntime(quickly().network, "fp32", 1)
    for width in [1, 2, 3, 4, 5, 6] * 30:
        runtime(torch.rand(1, 3, 2, width))
    assert [each.replays for each in graphs] == [29] * 4
    for _ in range(110):
        result = runtime(images := torch.rand(1, 3, 2, 5))
    assert len(graphs) == 5 and graphs[-1].replays
    torch.testing.assert_close(result, runtime.network.module(images))


def test_an_export_that_leaves_the_gpu_idle_says_so(tmp_path, monkeypatch):
    path = graphs.exported(torch.nn.Conv2d(3, 3, 1), tmp_path / "m.onnx", free=True)
    options = {"range": "0..1", "runtime": "onnxruntime"}
    assert not any("idle" in text for text in pixserve.load(path, **options).warnings())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert any("idle" in text for text in pixserve.load(path, **options).warnings())


def test_a_slow_nvidia_smi_is_not_taken_for_no_gpu_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(fake_gpu.nvidia_smi(tmp_path)))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("pixserve.serving.torchserve.gpus._COUNTING_SECONDS", 1e-6)
    assert gpus_for_frontend()[0] == 0 and "number of GPUs is unknown" in caplog.text


def test_instance_types_gpus_are_counted():
    counts = {"c5.12xlarge": 0, "g4dn.16xlarge": 1, "g5.12xlarge": 4, "g6e.48xlarge": 8}
    counts |= {
        "g7.8xlarge": 1,
        "g7.12xlarge": 2,
        "g7.24xlarge": 4,
        "g7e.12xlarge": 2,
        "p3.2xlarge": 1,
        "p4d.24xlarge": 8,
        "p5.4xlarge": 1,
        "c7g.large": 0,
    }
    assert {name: gpu_count(f"ml.{name}") for name in counts} == counts


def test_a_serverless_endpoint_times_nothing(monkeypatch, empty_cache):
    monkeypatch.setenv("PIXSERVE_ENDPOINT", "serverless")
    choice = pixserve.load(device="cpu").choice
    assert (choice.target.name, choice.target.precision) == ("native", "fp32")
    assert not any(each.milliseconds for each in choice.measurements)
