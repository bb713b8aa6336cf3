"""Bare forward passes of other engines, each in its own process and at its best setting.

Each gets all cores, glibc's memory reuse and, if it plans by size, a model for the exact size. Its
settings are tried in turn, and the fastest that stays 45 dB from fp32 is kept. The likeliest
comes first, because a hopeless engine gets no second try.
"""

import contextlib
import io
import itertools
import math
import multiprocessing
import os
import subprocess
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import pixserve
from benchmarks.harness import seconds
from pixserve.handlers.core.traits import RANGES
from pixserve.handlers.errors import summarise
from pixserve.handlers.host import telemetry
from pixserve.handlers.host.machine import usable_cores
from pixserve.handlers.host.memory import release_freed_memory
from pixserve.handlers.images.tensors import psnr, to_tensor
from pixserve.handlers.targets.interface import has_hardware_for

CPU = torch.device("cpu")
THREADS = usable_cores()


def exported(module, image, free=None):
    try:
        return _traced(module, image, free)
    except torch.onnx.OnnxExporterError:  # the newer exporter is slow, but knows more operators
        program = torch.onnx.export(module, (image.clone(),), input_names=["image"], dynamo=True)
        return program.model_proto.SerializeToString()


def _traced(module, image, free):
    file = io.BytesIO()
    options = {"input_names": ["image"], "opset_version": 17, "dynamo": False}
    example = image.clone()  # a network may change its input in place, as RCAN does
    torch.onnx.export(module, (example,), file, dynamic_axes=free and {"image": free}, **options)
    return file.getvalue()


def onnx_runtime(module, image):
    import onnxruntime

    model = exported(module, image)
    for level, arena in itertools.product(("ALL", "EXTENDED"), (True, False)):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena = THREADS, arena
        options.graph_optimization_level = getattr(
            onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
        )
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        yield (
            f"optimise {level}, arena {arena}",
            lambda s=session: s.run(None, {"image": image.numpy()})[0],
        )


def open_vino(module, image):
    import openvino

    core = openvino.Core()
    model = core.read_model(exported(module, image))
    for precision, hint in (("bf16", "bf16"), ("fp16", "f16"), ("fp32", "f32")):
        if has_hardware_for(precision, CPU):
            options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": hint}
            compiled = core.compile_model(
                model, "CPU", options | {"INFERENCE_NUM_THREADS": THREADS}
            )
            yield precision, lambda c=compiled: c(image.numpy(), share_outputs=True)[0]


def ncnn_engine(module, image):
    import ncnn
    import pnnx

    with tempfile.TemporaryDirectory() as folder:
        # The converter keeps every feature map, so it gets two small sizes and leaves them free.
        # A small picture is converted at its own size, which suits any network.
        shapes = ["inputshape=[1,3,64,96]", "inputshape2=[1,3,128,160]"]
        example = torch.rand(1, 3, 64, 96)
        if image[0, 0].numel() < 100_000:
            shapes, example = [f"inputshape={list(image.shape)}".replace(" ", "")], image
        torch.jit.trace(module, example.clone(), check_trace=False).save(f"{folder}/m.pt")
        converter = Path(pnnx.__file__).with_name("pnnx")
        subprocess.run(
            [converter, "m.pt", *shapes, "fp16=0"],
            cwd=folder,
            check=True,
            capture_output=True,
            timeout=300,
        )
        precisions = [p for p in ("bf16", "fp16", "fp32") if has_hardware_for(p, CPU)]
        for precision, tile in itertools.product(precisions, ("any", "63", "43")):
            net = ncnn.Net()
            net.opt.num_threads, net.opt.use_vulkan_compute = THREADS, False
            net.opt.use_bf16_storage = precision == "bf16"
            half = precision == "fp16"
            net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = half
            for size in ("23", "43", "63"):
                setattr(net.opt, f"use_winograd{size}_convolution", tile in {"any", size})
            if net.load_param(f"{folder}/m.ncnn.param"):
                raise RuntimeError("it lacks one of the network's layers")
            net.load_model(f"{folder}/m.ncnn.bin")

            def forward(net=net):
                with net.create_extractor() as extractor:
                    extractor.input("in0", ncnn.Mat(image.numpy()[0]).clone())
                    return np.array(extractor.extract("out0")[1])[None]

            yield f"{precision}, Winograd {tile}", forward


ENGINES = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino, "ncnn": ncnn_engine}
_forward = None


def _prepare(engine, files, photo, only, hopeless):
    global _forward
    telemetry.switch_off()
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a failed export prints its whole graph
    weights, code = files
    network = pixserve.load(
        weights, model_file=code, runtime="torch", precision="fp32", device="cpu"
    ).network
    pixels = np.asarray(Image.open(io.BytesIO(photo)))
    image = to_tensor(pixels, network.traits.range, CPU).contiguous()
    with torch.no_grad():
        expected = network.module(image.clone())
    release_freed_memory()
    best = (math.inf, None, None)
    for setting, forward in ENGINES[engine](network.module.inner, image):
        if only not in {None, setting}:
            continue
        decibels = psnr(torch.from_numpy(forward()), expected, RANGES[network.traits.range])
        spent = 0 if only else min(seconds(forward) for _ in range(2))
        if decibels >= 45 and spent < best[0]:
            best, _forward = (spent, setting, decibels), forward
        if hopeless < best[0] < math.inf:
            break
    if _forward is None:
        raise RuntimeError("no setting reaches 45 dB")
    release_freed_memory()
    _forward()  # takes back only what it needs
    return best[1:]


def _time():
    return seconds(_forward)


class CannotRun(Exception):
    """The engine's converter, or the engine, fails or crashes on this network."""


@contextlib.contextmanager
def bare_engine(engine, files, photo, only=None, hopeless=math.inf):
    """Yields a function that times one pass, the setting that won, and its dB.

    No further setting is tried after one that takes more than `hopeless` seconds.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            setting, decibels = process.submit(
                _prepare, engine, files, photo, only, hopeless
            ).result()
        except Exception as error:
            raise CannotRun(summarise(error, 70)) from None
        yield lambda: process.submit(_time).result(), setting, decibels
