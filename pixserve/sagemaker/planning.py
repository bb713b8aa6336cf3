"""Looks at the AWS account, changing nothing, and draws up the plan."""

from __future__ import annotations

import logging
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ..aws import Aws, Denied, NoCredentials, explained
from ..checking.cloudwatch import log_group
from ..handlers.core.values import nearest
from ..handlers.errors import SettingsError
from . import bucket as buckets
from . import images
from .archives import SUFFIX, Archive
from .hosting import EndpointOptions
from .plan import Plan
from .record import ID_TAG, Record, name_taken, read_record
from .resources import RESOURCES
from .role import execution_role

logger = logging.getLogger("pixserve")


@dataclass(frozen=True)
class Destination:
    """What can be settled before the archives are built, so that a mistake in it costs no wait."""

    aws: Aws
    image: str
    role: str
    bucket: str
    new_bucket: bool
    signed_in: bool = True


def find_destination(
    hosting: EndpointOptions,
    region: str | None,
    role: str | None,
    bucket: str | None,
    dry_run: bool,
) -> Destination:
    aws = Aws(region)
    image = hosting.image_uri or images.image_uri(
        aws.region, hosting.has_gpu, hosting.on_ray, hosting.is_arm
    )
    bucket = bucket and bucket.removeprefix("s3://").rstrip("/")
    if bucket and not re.fullmatch(r"[\w.-]{3,255}", bucket):
        raise SettingsError(f"{bucket!r} is not a bucket's name. Give the name alone, no folder.")
    _admit_instance_type(aws, hosting.instance_type)
    try:
        default = buckets.default_bucket(aws.region, aws.account)
    except NoCredentials as error:
        if not dry_run:
            raise
        logger.warning("%s\nThe plan therefore has placeholders, and may not work.", error)
        bucket = bucket or buckets.default_bucket(aws.region, "ACCOUNT")
        return Destination(aws, image, role or "ROLE", bucket, new_bucket=False, signed_in=False)
    role, bucket = execution_role(aws, role), bucket or default
    new_bucket = not buckets.exists(aws, bucket)
    if new_bucket and bucket != default:
        raise SettingsError(
            f"There is no bucket {bucket}. Create it, or drop `--bucket` to use {default}."
        )
    return Destination(aws, image, role, bucket, new_bucket)


def draw_up(
    destination: Destination,
    hosting: EndpointOptions,
    archives: Sequence[Archive],
    name: str | None,
) -> Plan:
    name = name or _name_after(archives)
    files = tuple(archive.name + SUFFIX for archive in archives)
    record = Record(name, secrets.token_hex(6), destination.bucket, files)
    record = replace(record, autoscaling=bool(hosting.max_instances))
    if place := hosting.data_capture:
        record = replace(record, capture=place if isinstance(place, str) else record.uri("capture"))
    if destination.signed_in:
        _admit_name(destination, name)
        record = replace(record, new_log_group=_has_no_log(destination.aws, name))
    return Plan(
        record, hosting, archives, destination.role, destination.image, destination.new_bucket
    )


def _name_after(archives: Sequence[Archive]) -> str:
    joined = "-".join(archive.name for archive in archives)
    return re.sub(r"[^A-Za-z0-9]+", "-", joined)[:63].strip("-") or "pixserve"


def _admit_instance_type(aws: Aws, instance_type: str | None) -> None:
    with explained("open a SageMaker client"):
        service = aws.client("sagemaker").meta.service_model
    known = service.shape_for("ProductionVariantInstanceType").enum
    if instance_type and instance_type not in known:
        raise SettingsError(
            f"SageMaker has no instance type {instance_type} for endpoints. "
            f"{nearest(instance_type, known)} If it is new, run `pip install -U boto3`."
        )


def _admit_name(destination: Destination, name: str) -> None:
    aws = destination.aws
    for resource in RESOURCES:
        if (tags := resource.tags(aws, name)) is not None:
            raise name_taken(name, f"a SageMaker {resource.noun}", ours=ID_TAG in tags)
    if not destination.new_bucket and read_record(aws, destination.bucket, name):
        raise name_taken(name, "a deployment", ours=True)


def _has_no_log(aws: Aws, name: str) -> bool:
    group = log_group(name)
    with suppress(Denied), explained("list the log groups"):
        found = aws.pages("logs", "describe_log_groups", "logGroups", logGroupNamePrefix=group)
        return all(other["logGroupName"] != group for other in found)
    return False
