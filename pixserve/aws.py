"""A region's AWS clients, whose failures come out as a cause and a fix."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from .handlers.errors import ServerError, SettingsError, install_hint, summarise

try:
    import boto3
    from boto3.exceptions import Boto3Error
    from botocore import exceptions
    from botocore.config import Config
    from botocore.exceptions import ClientError
except ImportError:
    raise SettingsError(f"SageMaker needs boto3. {install_hint('sagemaker', 'boto3')}") from None

T = TypeVar("T")

_SIGN_IN = "Run `aws configure` or `aws sso login`, or set AWS_PROFILE."
_ABSENT = {"404", "NoSuchBucket", "NoSuchKey", "NoSuchEntity", "NoSuchTagSet"}
_ABSENT |= {"ResourceNotFoundException", "ObjectNotFoundException"}
# With botocore's 60 s, a slow reply or a cold start would make it send the image again.
_CONFIG = Config(read_timeout=300, connect_timeout=10, retries={"mode": "standard"})


class NoCredentials(SettingsError):
    pass


class Denied(ServerError):
    pass


class Aws:
    def __init__(self, region: str | None = None, session: Any = None) -> None:
        with explained("read the AWS configuration"):
            self._session = session or boto3.Session(region_name=region)
        if not self._session.region_name:
            raise SettingsError(
                "No AWS region is set. Add `--region us-east-1` or another, "
                "or set AWS_DEFAULT_REGION."
            )
        self.region: str = self._session.region_name
        self._clients: dict[str, Any] = {}

    def client(self, service: str) -> Any:
        if service not in self._clients:
            self._clients[service] = self._session.client(service, config=_CONFIG)
        return self._clients[service]

    @cached_property
    def caller(self) -> str:
        """The ARN of the user or assumed role that the credentials belong to."""
        with explained("sign in to AWS"):
            return self.client("sts").get_caller_identity()["Arn"]

    @property
    def account(self) -> str:
        return self.caller.split(":")[4]

    def pages(self, service: str, operation: str, key: str, **request: Any) -> Iterator[Any]:
        for page in self.client(service).get_paginator(operation).paginate(**request):
            yield from page.get(key, [])


def error_code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def if_present(call: Callable[..., T], **request: Any) -> T | None:
    """The reply, or None if what the request names does not exist."""
    try:
        return call(**request)
    except ClientError as error:
        # SageMaker has no code of its own for this.
        if error_code(error) in _ABSENT or re.search(
            "Could not find|No scalable target", str(error)
        ):
            return None
        raise


@contextmanager
def explained(purpose: str) -> Iterator[None]:
    """`purpose` completes "Cannot …"."""
    try:
        yield
    except (exceptions.BotoCoreError, ClientError, Boto3Error) as error:
        # upload_file wraps the refusal in an error of its own.
        inner = error.__context__ if isinstance(error, Boto3Error) else None
        raise _explain(inner or error, f"Cannot {purpose}") from error


def _explain(error: BaseException, lead: str) -> Exception:
    if isinstance(error, exceptions.NoCredentialsError):
        return NoCredentials(f"{lead}: there are no AWS credentials here. {_SIGN_IN}")
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return ServerError(f"{lead}: {error}. Check the network and the region's name.")
    if isinstance(error, exceptions.ParamValidationError):
        problem = str(error).splitlines()[-1].partition(", must be one of")[0]
        return SettingsError(f"{lead}: {problem}. Correct it, or run `pip install -U boto3`.")
    if not isinstance(error, ClientError):
        return SettingsError(f"{lead}: {summarise(error)}. {_SIGN_IN}")
    code = error_code(error)
    said = f"{lead}: {(error.response.get('Error', {}).get('Message') or code).rstrip('.')}."
    if re.search("Expired|InvalidClientToken|UnrecognizedClient|InvalidAccessKey|Signature", code):
        return SettingsError(f"{said} The credentials are wrong or have expired. {_SIGN_IN}")
    if code == "403" or "AccessDenied" in code:
        return Denied(
            f"{said} Have {error.operation_name} allowed for your user or role; "
            "docs/reference/deploy.md lists the permissions."
        )
    if code == "ResourceLimitExceeded":
        return ServerError(
            f"{said} Raise that quota in the Service Quotas console, under Amazon SageMaker, "
            "or choose another instance type or region."
        )
    if re.search("assume|model data", said, re.IGNORECASE):
        return SettingsError(
            f"{said} The role must trust sagemaker.amazonaws.com and be able to read the bucket. "
            "Correct it, or choose another with `--role`."
        )
    return ServerError(f"{said} AWS answered {error.operation_name} with {code}.")
