"""Removes what one deploy made, and nothing else."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ..aws import Aws, Denied, explained, if_present
from ..checking.cloudwatch import log_group
from ..handlers.errors import SettingsError
from . import bucket as buckets
from .record import BUCKET_TAG, ID_TAG, Record, read_record, record_key
from .resources import ENDPOINT, IN_PROGRESS, RESOURCES, settled_endpoint

logger = logging.getLogger("pixserve")


@dataclass
class Removal:
    removed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"Removed {what}." for what in self.removed]
        return "\n".join(lines + [f"Kept {what}." for what in self.kept])


def remove(aws: Aws, record: Record) -> Removal:
    """Safe to repeat: the record goes last, and what is already gone is passed over."""
    removal = Removal()
    if record.autoscaling:
        with _unless_denied(removal, "any autoscaling policy"):
            _remove_autoscaling(aws, record, removal)
    for resource in RESOURCES:
        tags = resource.tags(aws, record.name)
        if tags is None:
            continue
        if tags.get(ID_TAG) != record.id:
            removal.kept.append(f"the {resource.noun} {record.name}, which is someone else's")
            continue
        if resource is ENDPOINT:
            _remove_endpoint(aws, record.name)
        else:
            resource.delete(aws, record.name)
        removal.removed.append(f"the {resource.noun} {record.name}")
    with _unless_denied(removal, f"any log in {log_group(record.name)}"):
        _remove_log(aws, record, removal)
    with explained(f"delete from the bucket {record.bucket}"):
        _remove_files(aws, record, removal)
    if buckets.remove_if_ours_and_empty(aws, record.bucket):
        removal.removed.append(f"the bucket {record.bucket}, which pixserve had created")
    return removal


def find_record(aws: Aws, name: str, bucket: str | None = None) -> Record:
    found = [tags for resource in RESOURCES if (tags := resource.tags(aws, name)) is not None]
    for tags in found:
        if ID_TAG in tags and BUCKET_TAG in tags:
            record = read_record(aws, tags[BUCKET_TAG], name)
            if record and record.id == tags[ID_TAG]:
                return record
            logger.warning("The record of %s is gone, so its archives will stay in S3.", name)
            return Record(name, tags[ID_TAG], tags[BUCKET_TAG], autoscaling=True)
    bucket = bucket or buckets.default_bucket(aws.region, aws.account)
    if buckets.exists(aws, bucket) and (record := read_record(aws, bucket, name)):
        return record
    if found:
        raise SettingsError(
            f"pixserve did not deploy {name}, so it has deleted nothing. "
            "Use the tool that made it, or the SageMaker console."
        )
    raise SettingsError(
        f"There is no deployment named {name} in {aws.region}. Check the name and `--region`, "
        "and `--bucket` if it was deployed with one."
    )


@contextmanager
def _unless_denied(removal: Removal, what: str) -> Iterator[None]:
    """A missing permission for these must not leave the endpoint running and billed."""
    try:
        with explained(f"delete {what}"):
            yield
    except Denied as refusal:
        removal.kept.append(f"{what}. {str(refusal).rstrip('.')}")


def _remove_autoscaling(aws: Aws, record: Record, removal: Removal) -> None:
    # This takes the policy and its alarms with it.
    deregister = aws.client("application-autoscaling").deregister_scalable_target
    if if_present(deregister, **record.scaling_target):
        removal.removed.append("the autoscaling policy")


def _remove_endpoint(aws: Aws, name: str) -> None:
    found = ENDPOINT.describe(aws, name)
    if found and found["EndpointStatus"] in IN_PROGRESS:
        logger.warning(
            "SageMaker cannot delete %s while it is %s, so this waits. If it is cut short, "
            "run `pixserve delete %s --region %s`.",
            *(name, found["EndpointStatus"], name, aws.region),
        )
        settled_endpoint(aws, name)
    ENDPOINT.delete(aws, name)
    settled_endpoint(aws, name)


def _remove_log(aws: Aws, record: Record, removal: Removal) -> None:
    logs, group = aws.client("logs"), {"logGroupName": log_group(record.name)}
    streams = if_present(
        lambda: [*aws.pages("logs", "describe_log_streams", "logStreams", **group)]
    )
    if streams is None:
        return
    names = [stream["logStreamName"] for stream in streams]
    ours = [name for name in names if name.startswith(record.variant)]
    if record.new_log_group and ours == names:
        logs.delete_log_group(**group)
        removal.removed.append(f"the log group {log_group(record.name)}")
    elif ours:
        for name in ours:
            logs.delete_log_stream(**group, logStreamName=name)
        removal.removed.append(f"its own streams of the log group {log_group(record.name)}")


def _remove_files(aws: Aws, record: Record, removal: Removal) -> None:
    s3 = aws.client("s3")
    archives = {f"{record.folder}models/{name}" for name in record.archives}
    captured = f"{record.folder}capture/"
    keys = _keys(aws, record.uri(""))
    ours = {key for key in keys if key in archives or key.startswith(f"{record.folder}async/")}
    for key in sorted(ours):
        s3.delete_object(Bucket=record.bucket, Key=key)
    if ours:
        removal.removed.append(f"{len(ours)} of its files in {record.uri('')}")
    if others := [key for key in keys if key not in ours and not key.startswith(captured)]:
        removal.kept.append(f"{len(others)} other file(s) in {record.uri('')}")
    if record.capture and _may_hold_files(aws, record.capture):
        removal.kept.append(
            f"the captured data in {record.capture}; `aws s3 rm --recursive` removes it"
        )
    stored = read_record(aws, record.bucket, record.name)
    if stored and stored.id == record.id:
        s3.delete_object(Bucket=record.bucket, Key=record_key(record.name))
        removal.removed.append("the deployment record")


def _keys(aws: Aws, folder: str, most: int | None = None) -> list[str]:
    place = buckets.split_uri(folder)
    request = {"Prefix": place["Key"], "PaginationConfig": {"MaxItems": most}}
    files = aws.pages("s3", "list_objects_v2", "Contents", Bucket=place["Bucket"], **request)
    return if_present(lambda: [file["Key"] for file in files]) or []


def _may_hold_files(aws: Aws, folder: str) -> bool:
    with suppress(Denied), explained(f"list {folder}"):
        return bool(_keys(aws, folder, most=1))
    return True
