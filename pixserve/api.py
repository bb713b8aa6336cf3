"""The Python API. It mirrors the command line.

Every function takes MODEL as the command line does, and these keywords: `model_file`, `handler`,
`script`, `warm_up`, `requirements`, `extra_files`, `config`, and any setting,
as in `load("net.pth", range="0..255")`. Where a function has an argument with a setting's name,
give that setting as in `settings={"output": 1}`.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from functools import WRAPPER_ASSIGNMENTS, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

from .archiver.build import build_model
from .archiver.catalogue import DEFAULT_MODEL
from .archiver.finding import ModelSpec
from .archiver.model import FILE_OPTIONS, PathLike, listed, resolve, resolve_ours, sorted_out
from .archiver.requirements import install_missing
from .handlers.core.settings import SECTION, Settings
from .handlers.core.values import key_name
from .handlers.errors import ModelError, PixserveError, SettingsError
from .handlers.host.memory import seldom_collecting
from .serving.hosting import Hosting, checked_hosting, is_ray
from .serving.server import Server
from .serving.server_file import is_server_file, with_server_file

if TYPE_CHECKING:
    from .files.ledger import Report
    from .handlers.core.model import Model

_LARGEST_BENCH_SIDE = 2048


def run(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike] | int | Sequence[int],
    output: PathLike,
    *,
    format: str | None = None,
    quality: int | None = None,
    progress: bool = False,
    engine: str = "local",
    address: str | None = None,
    params: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Runs files and folders through a model. Files that fail are in the report's `failed`.

    Inputs and the output may be s3:// addresses.
    A video, an animation or a TIFF of several pages goes on from where an earlier run stopped.
    `engine="ray"` spreads the work over a local Ray or the cluster at `address`.
    The model's further inputs, and options such as `strength`, are keywords or go into `params`.
    A model that draws from noise takes seeds as its inputs, such as `range(100)` or `"0-99"`.
    """
    from .files.on_ray import run_on_ray
    from .files.plan import plan_run, plan_seeds
    from .files.runner import run_locally
    from .files.seeds import look_like_seeds, seeds_in

    if not is_ray(engine, "local") and address is not None:
        raise SettingsError("`--address` is for Ray. Add `--engine ray`.")
    params = dict(params or {}) | {key: options.pop(key) for key in _not_settings(options)}
    format, quality = params.pop("format", format), params.pop("quality", quality)
    given: Any = [inputs] if isinstance(inputs, int | str | os.PathLike) else inputs
    given = given if isinstance(given, range) else list(given)
    loaded: Any = None
    if look_like_seeds(given) and (loaded := load(model, **options)).signature.draws:
        if engine != "local":
            raise SettingsError("Seeds are drawn in one process. Leave out `--engine ray`.")
        seeds = seeds_in([*given, params.pop("seed")] if "seed" in params else given)
        plan = plan_seeds(seeds, os.fspath(output), format, quality, params)
        return run_locally(loaded, plan, progress)
    if not given:
        raise SettingsError("There is no input. Give a file or a folder.")
    replan = partial(
        plan_run,
        [str(each) if isinstance(each, int) else each for each in given],
        os.fspath(output),
    )
    plan = replan(format, quality, params, takes_clips=format != "json")
    if engine == "local":
        from .handlers.wire.messages import check_file_format

        loaded = loaded or load(model, **options)
        if loaded.signature.draws:
            seeds_in(given)  # which says what it takes
        if loaded.signature.gives_tensors and any(item.is_clip for item in plan.items):
            loaded.signature.require_clips()
        if loaded.signature.gives_tensors and plan.journal and not format:
            plan = replan("json", quality, params, takes_clips=False)
        elif not loaded.signature.takes_clips and any(item.is_clip for item in plan.items):
            plan = replan(format, quality, params, takes_clips=False)
        check_file_format(plan.options.format, loaded.signature)
        return run_locally(loaded, plan, progress)
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        found = resolve_ours(model, Path(scratch), **sorted_out(options))
        if found.source.script and any(item.is_clip for item in plan.items):
            plan = replan(format, quality, params, takes_clips=False)
        return run_on_ray(found, plan, address, progress)


def _not_settings(options: Mapping[str, Any]) -> list[str]:
    """A keyword that is very like a setting is taken for one, so that a slip is named at once."""
    known = [*(each.name for each in fields(Settings)), *FILE_OPTIONS, "name", "settings"]
    return [
        key
        for key in options
        if key_name(key) in {"frames", "label"}
        or not get_close_matches(key_name(key), known, cutoff=0.8)
    ]


def build(model: PathLike, output: PathLike, *, engine: str = "torchserve", **options: Any) -> Path:
    """Writes a self-contained archive, once the model has answered a sample image.

    With `engine="ray"`, it is a model.tar.gz that AWS's Ray Serve image can start too.
    """
    return build_model(model, Path(output), is_ray(engine, "torchserve"), options)


def bench(
    model: PathLike = DEFAULT_MODEL, *, size: int = 512, explain: bool = False, **options: Any
) -> dict[str, Any]:
    """Times every runtime on a `size`×`size` image, as `pixserve bench --json` prints it.

    With `explain`, it times each of the network's kernels instead.
    """
    if not 1 <= size <= _LARGEST_BENCH_SIDE:
        raise SettingsError(f"The size is {size}, but must be from 1 to {_LARGEST_BENCH_SIDE}.")
    loaded = load(model, **options)
    return loaded.explain(size) if explain else loaded.benchmark(size)


def load(model: PathLike = DEFAULT_MODEL, **options: Any) -> Any:
    """Loads a model into this process. Call the result with an image.

    That gives a PIL image, a classifier's best classes, or the outputs of a model of tensors.
    """
    scratch = Path(tempfile.mkdtemp(prefix="pixserve-"))
    try:
        loaded = _in_this_process(resolve_ours(model, scratch, **sorted_out(options)))
    except BaseException:
        shutil.rmtree(scratch)
        raise
    # An unpacked archive's code may read its extra files at any time.
    weakref.finalize(loaded, shutil.rmtree, scratch, ignore_errors=True)
    return loaded


@seldom_collecting()
def _in_this_process(model: ModelSpec) -> Model:
    from .handlers.core.failures import explain, is_ours
    from .handlers.worker.context import Context, Setup
    from .handlers.worker.handler import Handler

    if model.requirements and (packages := install_missing(model.requirements)):
        sys.path.insert(0, str(packages))
    weights, working_folder = model.source.weights, Path.cwd()
    config = {SECTION: model.settings.to_stored()}
    context = Context(model.name, weights if weights.is_dir() else weights.parent, config)
    context.setup = Setup(model.source, model.settings)
    try:
        handler = Handler.create(model.source.handler)
        handler.guarding = False
        handler.initialize(context)
        handler.check_initialized()
    except (Exception, SystemExit) as error:
        if isinstance(error, PixserveError) or not model.source.handler or is_ours(error):
            raise
        raise ModelError(f"The handler failed to start: {explain(error)}. Correct it.") from error
    finally:
        os.chdir(working_folder)  # a script loads in its own
    return handler.served


P = ParamSpec("P")
Entry = PathLike | Mapping[str, Any]
Models = PathLike | Sequence[Entry] | Mapping[str, Entry]


def _taking_server_files(start: Callable[P, Server]) -> Callable[P, Server]:
    """Only out here can a keyword that was given be told from its default."""

    @wraps(start, (*WRAPPER_ASSIGNMENTS, "__kwdefaults__"))
    def with_file(*arguments: Any, **options: Any) -> Server:
        models: Any = arguments[0] if arguments else options.get("models", ())
        if isinstance(models, Mapping) or not any(map(is_server_file, listed(models))):
            return start(*arguments, **options)
        given = {key: value for key, value in options.items() if value is not None}
        merged = with_server_file(given | {"models": listed(models)})
        for of_the_log in "log_file", "log_format", "verbose":  # the caller's own `logging` decides
            merged.pop(of_the_log, None)
        return start(**merged)  # type: ignore[call-arg]

    return with_file


@_taking_server_files
def serve(
    models: Models = DEFAULT_MODEL,
    *,
    port: int = Hosting.port,
    host: str = Hosting.host,
    no_auth: bool = False,
    token: str | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    drain_seconds: int = Hosting.drain_seconds,
    metrics_port: int = 0,
    engine: str = "torchserve",
    address: str | None = None,
    max_workers: int | None = None,
    jobs_dir: PathLike | None = None,
    jobs_database: str | None = None,
    jobs_max_mb: int = Hosting.jobs_max_mb,
    jobs_keep_seconds: int = Hosting.jobs_keep_seconds,
    token_file: PathLike | None = None,
    metrics_host: str = Hosting.metrics_host,
    cors_origins: str | Sequence[str] = (),
    **options: Any,
) -> Server:
    """Starts a server in the background, and returns once every model has answered an image.

    To name several models, give a mapping from names, or write each as "NAME=PATH". A model with
    options of its own is a mapping too, as in `{"small": {"model": "x2.pt", "max_side": 512}}`.
    A server file gives both models and keywords, and those given here outrank it.
    """
    hosting = checked_hosting(
        *(host, port, no_auth, token, tls_cert, tls_key, drain_seconds, metrics_port),
        token_file=token_file,
        metrics_host=metrics_host,
        cors_origins=cors_origins,
    ).keeping_jobs(jobs_dir, jobs_max_mb, jobs_keep_seconds, jobs_database)
    if not is_ray(engine, "torchserve") and (address is not None or max_workers is not None):
        raise SettingsError("`--address` and `--max-workers` are for Ray. Add `--engine ray`.")
    entries, found = _entries(models, options.pop("name", None)), []
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        for entry in entries:
            model, shared, own = entry.pop("model"), sorted_out(options), sorted_out(entry)
            own["settings"] = shared["settings"] | own["settings"]
            found.append(resolve(model, Path(scratch), **shared | own))
        return Server(found, hosting, engine=engine, address=address, max_workers=max_workers)


def _entries(models: Models, name: str | None) -> list[dict[str, Any]]:
    """Each has its `model`, and perhaps a `name` and options of its own."""
    given: Any = models
    pairs = given.items() if isinstance(given, Mapping) else map(_split, listed(given))
    entries = [
        {"name": key} | (dict(entry) if isinstance(entry, Mapping) else {"model": entry})
        for key, entry in list(pairs) or [(None, DEFAULT_MODEL)]
    ]
    if any("model" not in entry for entry in entries):
        raise SettingsError('A model with options of its own needs its file, as `"model": PATH`.')
    if name is not None:
        if len(entries) > 1 or entries[0]["name"]:
            raise SettingsError("`--name` names one model. Write each of several as NAME=PATH.")
        entries[0]["name"] = name
    return entries


def _split(model: Entry) -> tuple[str | None, Entry]:
    """Checkpoints are often called epoch=3.ckpt, so a file that exists wins."""
    match = re.fullmatch(r"([\w.-]+)=(.+)", model) if isinstance(model, str) else None
    return (match[1], match[2]) if match and not Path(match[0]).exists() else (None, model)
