"""The deployment record: what one deploy made, kept in S3. See docs/reference/deploy.md."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields

from ..aws import Aws, ClientError, error_code, explained, if_present
from ..handlers.errors import ServerError, SettingsError

FORMAT_VERSION = 1
ID_TAG = "pixserve:deployment"
BUCKET_TAG = "pixserve:bucket"


@dataclass(frozen=True)
class Record:
    name: str
    """Of the endpoint, its configuration and its model."""
    id: str
    bucket: str
    archives: tuple[str, ...] = ()
    """File names in the folder `models/`."""
    autoscaling: bool = False
    capture: str | None = None
    new_log_group: bool = False

    @property
    def folder(self) -> str:
        return f"pixserve/{self.name}/{self.id}/"

    @property
    def variant(self) -> str:
        """Unique, so that the scaling target and the log streams, named after it, are too."""
        return f"pixserve-{self.id}"

    @property
    def tags(self) -> list[dict[str, str]]:
        return [{"Key": ID_TAG, "Value": self.id}, {"Key": BUCKET_TAG, "Value": self.bucket}]

    @property
    def scaling_target(self) -> dict[str, str]:
        return {
            "ServiceNamespace": "sagemaker",
            "ResourceId": f"endpoint/{self.name}/variant/{self.variant}",
            "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
        }

    def uri(self, path: str) -> str:
        return f"s3://{self.bucket}/{self.folder}{path}"


def record_key(name: str) -> str:
    return f"pixserve/{name}/deployment.json"


def name_taken(name: str, by: str, ours: bool) -> SettingsError:
    remove = f"Remove it with `pixserve delete {name}`, or choose" if ours else "Choose"
    return SettingsError(f"There is already {by} named {name}. {remove} another `--name`.")


def write_record(aws: Aws, record: Record) -> None:
    body = json.dumps({"version": FORMAT_VERSION, **asdict(record)}, indent=2).encode()
    with explained(f"write to the bucket {record.bucket}"):
        try:
            # Of two deploys that race for a name, only one gets past this.
            aws.client("s3").put_object(
                Bucket=record.bucket, Key=record_key(record.name), Body=body, IfNoneMatch="*"
            )
        except ClientError as error:
            if error_code(error) in {"PreconditionFailed", "ConditionalRequestConflict"}:
                raise name_taken(record.name, "a deployment", ours=True) from None
            raise


def read_record(aws: Aws, bucket: str, name: str) -> Record | None:
    uri = f"s3://{bucket}/{record_key(name)}"
    with explained(f"read {uri}"):
        reply = if_present(aws.client("s3").get_object, Bucket=bucket, Key=record_key(name))
        if reply is None:
            return None
        body = reply["Body"].read()
    try:
        stored = json.loads(body)
        if stored["version"] != FORMAT_VERSION:
            raise ServerError(
                f"{uri} is in format {stored['version']!r}, and this pixserve reads format "
                f"{FORMAT_VERSION}. Upgrade pixserve."
            )
        known = {field.name: stored[field.name] for field in fields(Record)}
        # A record that was copied here speaks only for the place where it now lies.
        known.update(name=name, bucket=bucket, archives=tuple(known["archives"]))
        return Record(**known)
    except (ValueError, KeyError, TypeError):
        raise ServerError(
            f"The record {uri} is damaged. Delete that file; `pixserve delete` then goes by tags."
        ) from None
