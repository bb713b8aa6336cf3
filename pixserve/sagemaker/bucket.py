"""The S3 bucket that holds a deployment's archives and its record."""

from __future__ import annotations

from contextlib import suppress

from ..aws import Aws, ClientError, Denied, error_code, explained, if_present
from ..handlers.errors import SettingsError

_MADE_BY_US = {"Key": "pixserve:created", "Value": "true"}


def default_bucket(region: str, account: str) -> str:
    """The SDK's default too, which AmazonSageMakerFullAccess lets a role read."""
    return f"sagemaker-{region}-{account}"


def exists(aws: Aws, bucket: str) -> bool:
    """Raises if it exists and SageMaker could not, or should not, load a model from it."""
    request = {"Bucket": bucket}
    if bucket == default_bucket(aws.region, aws.account):
        # Anyone may register this predictable name, and would then be handed the model.
        request["ExpectedBucketOwner"] = aws.account
    try:
        with explained(f"open the bucket {bucket}"):
            reply = if_present(aws.client("s3").head_bucket, **request)
    except Denied:
        raise Denied(
            f"The bucket {bucket} is another account's, or you may not list it. "
            "Name one of yours with `--bucket`."
        ) from None
    if reply and (region := reply.get("BucketRegion", aws.region)) != aws.region:
        raise SettingsError(
            f"The bucket {bucket} is in {region}, and SageMaker reads models only from its own "
            f"region, {aws.region}. Change `--bucket` or `--region`."
        )
    return reply is not None


def create(aws: Aws, bucket: str) -> None:
    place = {"CreateBucketConfiguration": {"LocationConstraint": aws.region}}
    with explained(f"create the bucket {bucket}"):
        # S3 refuses to be told its first region.
        aws.client("s3").create_bucket(
            Bucket=bucket, **({} if aws.region == "us-east-1" else place)
        )
    # Without the tag, the empty bucket merely outlives the deployment.
    with suppress(Denied), explained(f"tag the bucket {bucket}"):
        aws.client("s3").put_bucket_tagging(Bucket=bucket, Tagging={"TagSet": [_MADE_BY_US]})


def remove_if_ours_and_empty(aws: Aws, bucket: str) -> bool:
    s3 = aws.client("s3")
    with suppress(Denied), explained(f"delete the bucket {bucket}"):
        tags = if_present(s3.get_bucket_tagging, Bucket=bucket)
        if tags and _MADE_BY_US in tags["TagSet"]:
            try:
                s3.delete_bucket(Bucket=bucket)
                return True
            except ClientError as error:
                if error_code(error) != "BucketNotEmpty":
                    raise
    return False


def split_uri(uri: str) -> dict[str, str]:
    """An s3:// address as the keywords of S3's calls."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}
