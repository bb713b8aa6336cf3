"""One call from a model to a tested endpoint. See docs/reference/deploy.md."""

from __future__ import annotations

import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from ..archiver.model import PathLike
from ..handlers.core.values import quoted
from ..handlers.errors import SettingsError
from . import archives as archiving
from .archives import Archive
from .hosting import EndpointOptions
from .local import LocalEndpoint
from .predictor import Predictor
from .smoke_test import Sample, read_sample, try_out

if TYPE_CHECKING:
    from .removal import Removal

logger = logging.getLogger("pixserve")

Models = PathLike | Sequence[PathLike]


@overload
def deploy(models: Models, *, dry_run: Literal[False] = False, **options: Any) -> Predictor: ...
@overload
def deploy(models: Models, *, dry_run: bool, **options: Any) -> Predictor | None: ...
def deploy(
    models: Models,
    *,
    name: str | None = None,
    role: str | None = None,
    region: str | None = None,
    bucket: str | None = None,
    sample: PathLike | None = None,
    skip_check: bool = False,
    port: int = 0,
    dry_run: bool = False,
    **options: Any,
) -> Predictor | None:
    """Builds, checks, uploads, creates, waits, sends a test image, and returns a predictor.

    `options` are the fields of `EndpointOptions` (`instance_type` or `serverless` is required),
    and the model's, as `build` takes them. A dry run prints the plan and returns None.
    """
    listed = [models] if isinstance(models, str | os.PathLike) else list(models)
    hosting = EndpointOptions(
        **{f.name: options.pop(f.name) for f in fields(EndpointOptions) if f.name in options}
    )
    if not listed:
        raise SettingsError("There is no model to deploy. Give at least one.")
    if len(listed) > 1:
        hosting.admit_several_models()
    if name is not None:
        _admit_name(name)
    request = read_sample(sample, hosting.kind) if sample else None

    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch, _progress_shown():

        def check(archives: Sequence[Archive]) -> None:
            for archive in () if skip_check else archives:
                archiving.check(archive, hosting, sample)

        if hosting.instance_type == "local":
            check(archives := archiving.prepare(listed, options, Path(scratch), hosting))
            if dry_run:
                print(f"Serve {', '.join(archive.name for archive in archives)} on this machine")
                return None
            return _serve_here(archives, hosting, port, request, Path(scratch))

        # Only now, since a local deploy needs no boto3.
        from .planning import draw_up, find_destination
        from .rollout import roll_out

        destination = find_destination(hosting, region, role, bucket, dry_run)
        plan = draw_up(
            destination,
            hosting,
            archiving.prepare(listed, options, Path(scratch), hosting),
            name,
        )
        check(plan.archives)
        if dry_run:
            print(plan)
            return None
        predictor = roll_out(destination.aws, plan, request)
        logger.info(
            "It is billed until you run `pixserve delete %s --region %s`.",
            *(predictor.endpoint_name, destination.aws.region),
        )
        return predictor


def delete(name: str, *, region: str | None = None, bucket: str | None = None) -> Removal:
    """Removes all that a deploy made. `bucket` helps once nothing is left of it in SageMaker."""
    from ..aws import Aws
    from .removal import find_record, remove

    _admit_name(name)
    aws = Aws(region)
    with _progress_shown():
        return remove(aws, find_record(aws, name, bucket))


def _admit_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", name):
        raise SettingsError(
            f"{quoted(name)} cannot be an endpoint's name. Use up to 63 letters, digits and "
            "hyphens, with no hyphen at either end."
        )


def _serve_here(
    archives: Sequence[Archive],
    hosting: EndpointOptions,
    port: int,
    sample: Sample | None,
    scratch: Path,
) -> Predictor:
    if hosting.instance_count or hosting.max_instances or hosting.data_capture:
        logger.warning("A local endpoint is one instance, and neither scales nor captures data.")
    logger.info("Starting %s...", "Ray" if hosting.on_ray else "TorchServe")
    predictor = Predictor.of(LocalEndpoint(archives, hosting, port, scratch))
    try:
        try_out(predictor, archives, sample)
    except BaseException:
        predictor.delete()
        raise
    return predictor


@contextmanager
def _progress_shown() -> Iterator[None]:
    """A notebook would otherwise be silent for minutes. A level that the caller set is kept."""
    if logger.level != logging.NOTSET:
        yield
        return
    handler = logging.NullHandler() if logger.hasHandlers() else logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
