"""Loads a model's files as the right kind of `Model`. Only this file chooses between the kinds."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..backends.choice import BACKENDS, open_backend
from ..backends.formats import EXPORTED, weights_format
from ..backends.interface import Backend
from ..backends.pytorch import TorchBackend
from ..core.settings import Settings
from ..core.tensors import TensorSpec
from ..devices.device import CPU, load_on_best_device
from ..errors import OWN_CODE, ModelError, SettingsError
from ..host import machine
from ..host.memory import reuse_freed_memory, seldom_collecting
from ..images.layout import ImageSpec
from ..loading.arguments import is_bare
from ..loading.exported import as_network, as_timed_network
from ..loading.latents import specs_by_trial
from ..loading.network import Loaded, Network, in_time, load_module, load_network
from ..loading.pretrained import task_of
from ..loading.probing import MaybeNotRgba, NotPictures
from ..loading.source import Source, Step
from ..loading.state import refuse_state_in, state_inputs
from ..loading.temporal import is_asked_for
from ..loading.translated import READERS, Translation, translate
from ..loading.undecided import Undecided
from ..translation.spatial import Untranslatable
from ..tuning.placement import place
from ..tuning.pretrained import PretrainedBackend
from .base import BatchedModel
from .chain import Chain
from .class_map import ClassMap
from .colouriser import Colouriser
from .depth import Depth
from .embedding import Embedder
from .faces import Faces
from .function import Function
from .generator import Generator
from .matting import Matting
from .objects import Detector
from .pictures import PictureModel
from .pretrained import PretrainedDetector, PretrainedMap, labels_for
from .sampler import Sampler
from .script import ScriptModel
from .tasks import likely_task, plain_task
from .temporal import TemporalGenerator, TemporalMatting
from .tensors import TensorModel

logger = logging.getLogger("pixserve")

_ON_A_BACKEND: dict[str, Callable[[Backend, Source, Settings], BatchedModel]] = {
    "mask": Matting.on,
    "classes": ClassMap.on,
    "depth": Depth.on,
    "objects": Detector,
    "embedding": Embedder,
    "generate": Sampler,
    "colourise": Colouriser.on,
}
"""The tasks whose network runs whole, as it is."""


@seldom_collecting()
def open_model(
    source: Source,
    settings: Settings,
    gpu_id: int | None = None,
    workers: int = 1,
    context: Any = None,
) -> BatchedModel:
    """`workers` share this machine, and `context` is what a script's hooks may ask for."""
    threads = settings.threads or machine.threads_per_worker(workers)
    if source.script:
        return ScriptModel(source, settings, gpu_id, threads, context)
    if source.steps:
        steps = [_open_step(step, settings, gpu_id, workers) for step in source.steps]
        model: BatchedModel = Chain(source, settings, steps)
    elif source.function:
        model = Function(source, settings, threads)
    else:
        model = _open_as_built(source, settings, gpu_id, workers, threads)
    if settings.region != "whole":
        if not isinstance(model, PictureModel) or model.signature.draws:
            raise SettingsError("region=faces is for a model that makes pictures. Leave it out.")
        model = Faces(model)
    return model


def _open_step(step: Step, chain: Settings, gpu_id: int | None, workers: int) -> BatchedModel:
    *wishes, least = step.settings_within(chain)
    for settings in wishes:
        with suppress(ModelError, SettingsError):
            return open_model(step.source, settings, gpu_id, workers)
    try:
        return open_model(step.source, least, gpu_id, workers)
    except (ModelError, SettingsError) as error:
        hint = " A step's settings go under its `model`, as `KEY: VALUE`."
        hint *= not step.source.function
        raise type(error)(f"The chain's step {step.name}: {error}{hint}") from error


def _open_as_built(
    source: Source, settings: Settings, gpu_id: int | None, workers: int, threads: int
) -> BatchedModel:
    """An archive of the first version records none of the choices that it was built with."""
    try:
        return _open_network(source, settings, gpu_id, workers, threads)
    except Undecided as question:
        if (
            not source.is_first_version
            or (assumed := settings.updated(question.assumed)) == settings
        ):
            raise
        logger.warning("%s This archive keeps %s, as it was built.", question, question.assumed)
    return _open_as_built(source, assumed, gpu_id, workers, threads)


def _scalars_as_built(source: Source, specs: list[TensorSpec], settings: Settings) -> Settings:
    """In an archive of the first version, a scalar with no axes is 1 by default."""
    bare = [spec.name for spec in specs if is_bare(spec) and source.is_first_version]
    inputs = dict(settings.inputs or {})
    for name in set(bare).difference(settings.model_args or ()):
        if inputs.get(name, {}).get("kind") != "tensor":
            inputs[name] = {"default": 1, **inputs.get(name, {})}
    return replace(settings, inputs=inputs or None)


def _open_network(
    source: Source, settings: Settings, gpu_id: int | None, workers: int, threads: int
) -> BatchedModel:
    if is_asked_for(settings) and not _may_see_time(settings):
        raise SettingsError(
            "Only a generator or a matting network sees time. Leave out `window` and `state`, or "
            "else `task` and `labels`."
        )
    if settings.labels and settings.task not in {"auto", "tensors", "classes", "objects"}:
        raise SettingsError(
            f"`labels` is for a model of classes, and `task` is {settings.task}. Leave one out."
        )
    if settings.input_size == "photo" and settings.task not in {"mask", "classes", "depth"}:
        raise SettingsError("input_size=photo is for task=mask, classes or depth. Set the task.")
    if (settings.l_range or settings.ab_scale) and settings.task == "auto":
        settings = replace(settings, task="colourise")
    if (kind := weights_format(source.weights)) == "repository":
        if (task := task_of(source.weights, settings)) != "pictures":
            return _open_pretrained(source, settings, task, gpu_id, threads)
        settings = replace(settings, task=task, range=settings.range or "0..1")
    if kind in EXPORTED:
        if source.model_file:
            raise ModelError(
                f"{source.weights.name} is {EXPORTED[kind]}, which needs no class. "
                "Leave out `--model-file`."
            )
        opened = _open_exported(source, kind, settings, gpu_id, threads)
        if not isinstance(opened, Backend):
            return _generator(source, settings, workers, opened)
        backend = opened
    else:
        reuse_freed_memory()
        torch.set_num_threads(threads)
        found, warning = place(
            settings, gpu_id, threads, partial(_in_torch, source, settings, threads)
        )
        if isinstance(found, Network):
            return _generator(source, settings, workers, (found, warning))
        if settings.runtime not in {"auto", "torch"} or settings.precision not in {"auto", "fp32"}:
            raise SettingsError(
                "A torch model that makes no pictures runs in torch fp32. Leave `runtime` and "
                "`precision` at auto, or export it to ONNX."
            )
        backend = found
        backend.warnings += [warning] if warning else []
    refuse_state_in(backend)
    if (task := _task_of(source, backend, settings)) in _ON_A_BACKEND:
        if source.handler:
            raise ModelError(
                f"A handler's hooks do not run with task={task}. Leave out `--handler`."
            )
        made = _ON_A_BACKEND[task](backend, source, replace(settings, task=task))
        return _unless_recurrent(made, state_inputs(backend))
    if source.handler:
        raise ModelError(
            f"{source.weights.name} makes no pictures, so a handler's hooks would get none. "
            f"Use `--script` instead of `--handler`. {OWN_CODE}"
        )
    if task == "auto" and not source.gave_no_pictures and (hint := likely_task(backend)):
        backend.warnings.append(f"A request gets the model's tensors as JSON. {hint}")
    model = TensorModel(backend, source, settings)
    if any(len(spec.shape or ()) > 3 and not ImageSpec.of(spec) for spec in backend.inputs):
        why = (
            f"The model expected {' and '.join(map(str, backend.inputs))}, but got a file. Send "
            "tensors. If that is a stack of frames, load it with their `window`, as in "
            "`--set 'window=[-1, 1]'`, or with `--set task=interpolate`."
        )
        model.signature = replace(model.signature, why_no_clips=why)
    return _unless_recurrent(model, state_inputs(backend))


def _open_pretrained(
    source: Source, settings: Settings, task: str, gpu_id: int | None, threads: int
) -> BatchedModel:
    if source.handler or is_asked_for(settings):
        raise SettingsError(
            "A handler's hooks, `window` and `state` are for a generator. Leave them out, or serve "
            "the model with a `--script`."
        )
    reuse_freed_memory()
    load = partial(PretrainedBackend, source, settings, threads)
    backend, warning = load_on_best_device(settings.device, gpu_id, load, ["cuda"])
    backend.warnings += [warning] if warning else []
    if task == "classes":
        network = PretrainedMap(backend, settings)
        return ClassMap(network, source, settings, network.labels)
    if task == "depth":
        return Depth(PretrainedMap(backend, settings), source, settings)
    if not backend.prepare:
        raise ModelError(
            f"The processor of {backend.network.name} makes more of a photo than its pixels. "
            "Serve the model with a `--script`."
        )
    if task == "labels":
        return TensorModel(backend, source, replace(settings, labels=labels_for(backend, settings)))
    kinds = {"objects": PretrainedDetector, "embedding": Embedder, "tensors": TensorModel}
    return kinds[task](backend, source, settings)


def _task_of(source: Source, backend: Backend, settings: Settings) -> str:
    is_open = settings.task == "auto" and not (source.gave_no_pictures or source.is_first_version)
    return (is_open and plain_task(backend, settings)) or settings.task


def _generator(
    source: Source, settings: Settings, workers: int, loaded: tuple[Network, str | None]
) -> BatchedModel:
    network = loaded[0]
    if not network.wiring:
        return _unless_recurrent(
            Generator(source, settings, None, workers, loaded=loaded), network.state
        )
    model = TemporalGenerator(source, settings, workers, loaded)
    return TemporalMatting(model) if settings.task == "mask" else model


def _unless_recurrent(model: BatchedModel, state: tuple[str, ...]) -> BatchedModel:
    """Without the state that no output could be found for, a clip would come out wrong."""
    if state:
        why = (
            f"The model is recurrent: it takes its memory of earlier frames as {', '.join(state)}. "
            "To run clips, load it with the output that each of them gets, as in `--set "
            f"'state={{{state[0]}: 1}}'`, and with `window` if it takes several frames at once."
        )
        model.signature = replace(model.signature, why_no_clips=why)
    return model


def _open_exported(
    source: Source, kind: str, settings: Settings, gpu_id: int | None, threads: int
) -> tuple[Network, str | None] | Backend:
    """A generator comes with why it is not on the GPU, and any other model as its backend."""
    engines = {backend.name for backend in BACKENDS[kind]}
    translates = kind in READERS and settings.runtime not in engines
    # A translation can have a runtime, a precision and a device that the file's engine cannot.
    device = settings.device if settings.device == "cpu" else "auto"
    precision = settings.precision if settings.precision == "fp32" else "auto"
    lenient = replace(settings, runtime="auto", precision=precision, device=device)
    opening = lenient if translates and _may_see_time(settings) else settings
    backend = open_backend(source.weights, kind, opening, threads, gpu_id)
    network, translation = _as_generator(source, backend, settings)
    if network and translates and isinstance(translation, Translation):
        return place(settings, gpu_id, threads, partial(translation.of, network))
    obstacle = f"It cannot be translated for torch, because {translation}." if network else ""
    if network and translates:
        logger.info("%s stays with %s. %s", source.weights.name, backend.name, obstacle)
    if opening != settings:
        try:
            backend = open_backend(source.weights, kind, settings, threads, gpu_id)
        except ModelError as error:
            raise ModelError(f"{error} {obstacle}".strip()) from error
        network = _as_generator(source, backend, settings)[0]
    if backend.gpu is not None and backend.device == "cpu":
        remedy = "Install onnxruntime-gpu." if kind == "onnx" else "Export it to ONNX."
        backend.warnings.append(
            f"The GPU stays idle, because {backend.name} runs {source.weights.name} on the CPU. "
            + " ".join(filter(None, [obstacle * translates, remedy]))
        )
    return (network, None) if network else backend


def _as_generator(
    source: Source, backend: Backend, settings: Settings
) -> tuple[Network | None, Translation | str]:
    """The network on this backend if it makes pictures, and its translation or why it has none."""
    settings = _scalars_as_built(source, backend.inputs, settings)
    settings = replace(settings, task=_task_of(source, backend, settings))
    exported = as_timed_network(backend, settings) if _may_see_time(settings) else None
    if not exported and (
        _wants_tensors(settings) or not (exported := as_network(backend, settings))
    ):
        return None, ""
    reuse_freed_memory()
    torch.set_num_threads(backend.threads)
    translation: Translation | str
    try:
        translation = translate(exported)
    except Untranslatable as reason:
        translation = str(reason)
    stand_in = translation.own if isinstance(translation, Translation) else None
    try:
        return load_network(source, settings, CPU, exported, stand_in), translation
    except ModelError as error:
        is_open = exported.may_be_features if isinstance(error, Undecided) else exported.is_a_guess
        if settings.task == "pictures" or exported.wiring or not is_open:
            raise
        backend.warnings.append(f"The model is served for tensors only. {error}")
        return None, ""


def _wants_tensors(settings: Settings) -> bool:
    return settings.task in {"tensors", *_ON_A_BACKEND} or bool(settings.labels)


def _may_see_time(settings: Settings) -> bool:
    return settings.task == "mask" or not _wants_tensors(settings)


def _in_torch(
    source: Source, settings: Settings, threads: int, device: torch.device
) -> Network | Backend:
    loaded = load_module(source, settings, device)
    if settings.task == "generate" and not loaded.inputs:
        loaded = replace(loaded, inputs=specs_by_trial(loaded.module, settings, device))
    chosen = _scalars_as_built(source, loaded.inputs, settings)
    timed = in_time(loaded, chosen, device) if _may_see_time(settings) else loaded
    if _wants_tensors(settings) and timed is loaded:
        return _as_backend(loaded, settings, threads, device)
    try:
        return load_network(source, chosen, device, timed)
    except NotPictures as error:
        if is_asked_for(settings):
            raise
        backend = _as_backend(loaded, settings, threads, device)
        if _task_of(source, backend, settings) != settings.task:
            return backend
        if isinstance(error, MaybeNotRgba) and backend.outputs:
            backend.warnings.append(f"The model is served for tensors only. {error}")
            return backend
        takes_photos = any(map(ImageSpec.of, backend.inputs))
        gives_images = any(len(spec.shape or ()) > 2 for spec in backend.outputs)
        # One that maps photos to images, or gives nothing, is likelier a generator with a fault.
        if settings.task == "pictures" or not backend.outputs or (takes_photos and gives_images):
            raise NotPictures(f"{error} {likely_task(backend)}".strip()) from error
        return backend


def _as_backend(loaded: Loaded, settings: Settings, threads: int, device: torch.device) -> Backend:
    size = settings.input_height_and_width
    backend = TorchBackend(loaded.path, loaded.module, loaded.inputs, threads, device, size)
    backend.warnings += loaded.warnings
    return backend
