"""Carries a plan out. If that fails or is interrupted, it says why and removes what it made."""

from __future__ import annotations

import logging
import re
import tempfile
from contextlib import suppress

from ..aws import Aws, explained
from ..checking.cloudwatch import read_log
from ..handlers.errors import PixserveError, ServerError
from . import bucket as buckets
from .plan import Call, Plan
from .predictor import Predictor
from .record import Record, write_record
from .remote import RemoteEndpoint
from .removal import remove
from .resources import settled_endpoint
from .smoke_test import Sample, try_out

logger = logging.getLogger("pixserve")

_LAST_LINES = 10


def roll_out(aws: Aws, plan: Plan, sample: Sample | None) -> Predictor:
    try:
        return _create(aws, plan, sample)
    except PixserveError as error:
        story = [str(error)]
        try:
            story.append(_from_the_log(aws, plan.record))
        finally:
            story.append(_undo(aws, plan.record))
        raise type(error)("\n".join(filter(None, story))) from error
    except BaseException:
        logger.warning("The deploy was cut short. Removing what it made...")
        logger.warning("%s", _undo(aws, plan.record))
        raise


def _create(aws: Aws, plan: Plan, sample: Sample | None) -> Predictor:
    record = plan.record
    if plan.new_bucket:
        buckets.create(aws, record.bucket)
    # First, so that even a killed deploy can be deleted.
    write_record(aws, record)
    for archive in plan.archives:
        uri = plan.uri_of(archive)
        logger.info("Uploading %s...", uri)
        with explained(f"upload {uri}"):
            aws.client("s3").upload_file(str(archive.path), **buckets.split_uri(uri))
    logger.info("Creating the endpoint %s, which takes minutes...", record.name)
    for call in plan.endpoint_calls():
        _send(aws, call)
    _await_service(aws, record.name)
    predictor = Predictor.of(RemoteEndpoint(record.name, aws))
    try_out(predictor, plan.archives, sample)
    for call in plan.scaling_calls():
        _send(aws, call)
    return predictor


def _send(aws: Aws, call: Call) -> None:
    with explained(call.operation.replace("_", " the ", 1).replace("_", " ")):
        getattr(aws.client(call.service), call.operation)(**call.request)


def _await_service(aws: Aws, name: str) -> None:
    found = settled_endpoint(aws, name) or {"FailureReason": "Someone has deleted it."}
    if found.get("EndpointStatus") != "InService":
        reason = found.get("FailureReason", f"It is {found.get('EndpointStatus')}.")
        if re.search("capacity", reason, re.IGNORECASE):
            reason += " Try later, or with another instance type or region."
        raise ServerError(f"The endpoint {name} failed to start. SageMaker says: {reason}")


def _from_the_log(aws: Aws, record: Record) -> str:
    from ..checking.logs import diagnose

    try:
        lines = read_log(aws, record.name, record.variant)
    except PixserveError as error:
        return str(error)
    if not lines:
        return ""
    findings = [str(finding) for finding in diagnose(lines)]
    story = ["Its log shows:", *findings] if findings else ["Its log ends:", *lines[-_LAST_LINES:]]
    # The log in CloudWatch is about to be removed.
    with (
        suppress(OSError),
        tempfile.NamedTemporaryFile(prefix=f"{record.name}-", suffix=".log", delete=False) as copy,
    ):
        copy.write("\n".join(lines).encode(errors="replace"))
        story.append(f"A copy of the log is in {copy.name}")
    return "\n".join(story)


def _undo(aws: Aws, record: Record) -> str:
    try:
        return str(remove(aws, record))
    except PixserveError as error:
        return (
            f"The clean-up failed too. {error}\nWhat is left may be billed until you run "
            f"`pixserve delete {record.name} --region {aws.region} --bucket {record.bucket}`."
        )
