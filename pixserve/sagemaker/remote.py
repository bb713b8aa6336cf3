"""An endpoint on SageMaker: real-time, serverless or async."""

from __future__ import annotations

import logging
import secrets
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..aws import Aws, ClientError, Denied, error_code, explained, if_present
from ..handlers.errors import BadRequest, ModelUnavailable, SettingsError
from . import removal
from .bucket import split_uri
from .endpoint import Invocation, NoAnswer, error_from
from .resources import CONFIGURATION, ENDPOINT, MODEL

logger = logging.getLogger("pixserve")

_ASYNC_SECONDS = 3600
"""The most that SageMaker allows. A request gets as long again in the queue."""
_LONGEST_POLL_SECONDS = 5
_LOADING_SECONDS = 360


class RemoteEndpoint:
    def __init__(self, name: str, aws: Aws, component: str | None = None) -> None:
        self.name = name
        self._aws = aws
        self._component = component

    @property
    def kind(self) -> str:
        if self._configuration.get("AsyncInferenceConfig"):
            return "async"
        variants = self._configuration.get("ProductionVariants", [])
        return "serverless" if any(v.get("ServerlessConfig") for v in variants) else "realtime"

    def invoke(self, invocation: Invocation) -> bytes:
        target = invocation.target_model
        optional = {
            "CustomAttributes": invocation.attributes,
            "TargetModel": target and f"{target.removesuffix('.tar.gz')}.tar.gz",
            "InferenceComponentName": self._component,
        }
        request = {
            "EndpointName": self.name,
            "ContentType": invocation.content_type,
            "Accept": invocation.accept,
            **{key: value for key, value in optional.items() if value},
        }
        with explained(f"call the endpoint {self.name}"):
            if self.kind != "async":
                return self._invoke_now(request, invocation.body)
            if target:
                raise BadRequest("An async endpoint has one model. Drop `target_model`.")
            return self._invoke_through_s3(request, invocation.body)

    def delete(self) -> None:
        logger.info("%s", removal.remove(self._aws, removal.find_record(self._aws, self.name)))

    def delete_endpoint(self, with_configuration: bool) -> None:
        configuration = self._configuration.get("EndpointConfigName", self.name)
        ENDPOINT.delete(self._aws, self.name)
        if with_configuration:
            CONFIGURATION.delete(self._aws, configuration)

    def delete_models(self) -> None:
        for variant in self._configuration.get("ProductionVariants", []):
            MODEL.delete(self._aws, variant["ModelName"])

    @cached_property
    def _configuration(self) -> dict[str, Any]:
        # Many callers may invoke and nothing else. Theirs is taken for a real-time endpoint.
        with suppress(Denied):
            if not (found := ENDPOINT.describe(self._aws, self.name)):
                raise SettingsError(
                    f"There is no endpoint {self.name} in {self._aws.region}. "
                    "Check the name and the region."
                )
            return CONFIGURATION.describe(self._aws, found["EndpointConfigName"]) or found
        return {}

    def _invoke_now(self, request: dict[str, str], body: bytes) -> bytes:
        try:
            reply = self._once_it_is_ready(request, body)
        except ClientError as error:
            code, said = error_code(error), error.response["Error"].get("Message", "")
            if code == "ModelError":
                original = error.response.get("OriginalMessage") or said
                raise error_from(error.response.get("OriginalStatusCode"), original) from None
            if code == "ModelNotReadyException":
                raise NoAnswer(f"The model is still loading: {said} Try again.") from None
            if code == "ValidationError" and "model" in said.lower():
                raise BadRequest(
                    f"{said} Pass `target_model` to an endpoint with several models, and only to "
                    "one. It is the name of a model's file, without the suffix."
                ) from None
            raise
        return reply["Body"].read()

    def _once_it_is_ready(self, request: dict[str, str], body: bytes) -> Any:
        """Multi-model and serverless endpoints refuse requests while they load a model."""
        deadline, pause = time.monotonic() + _LOADING_SECONDS, 0.1
        while True:
            try:
                return self._aws.client("sagemaker-runtime").invoke_endpoint(**request, Body=body)
            except ClientError as error:
                if error_code(error) != "ModelNotReadyException" or time.monotonic() > deadline:
                    raise
            time.sleep(pause := min(2 * pause, _LONGEST_POLL_SECONDS))

    def _invoke_through_s3(self, request: dict[str, str], body: bytes) -> bytes:
        s3 = self._aws.client("s3")
        # The endpoint's role is sure to have access there.
        folder = self._configuration["AsyncInferenceConfig"]["OutputConfig"]["S3OutputPath"]
        files = [f"{folder.rstrip('/')}/{secrets.token_hex(16)}.in"]
        s3.put_object(**split_uri(files[0]), Body=body, ContentType=request["ContentType"])
        try:
            queued = self._aws.client("sagemaker-runtime").invoke_endpoint_async(
                **request,
                InputLocation=files[0],
                InvocationTimeoutSeconds=_ASYNC_SECONDS,
                RequestTTLSeconds=_ASYNC_SECONDS,
            )
            files += filter(None, (queued["OutputLocation"], queued.get("FailureLocation")))
            return self._collect(*files[1:])
        finally:
            for uri in files:
                with suppress(ClientError):
                    s3.delete_object(**split_uri(uri))

    def _collect(self, result: str, failure: str | None = None) -> bytes:
        get = self._aws.client("s3").get_object
        deadline, pause = time.monotonic() + 2 * _ASYNC_SECONDS, 0.1
        while time.monotonic() < deadline:
            if found := if_present(get, **split_uri(result)):
                return found["Body"].read()
            if failure and (found := if_present(get, **split_uri(failure))):
                raise error_from(None, found["Body"].read().decode(errors="replace"))
            time.sleep(pause := min(1.5 * pause, _LONGEST_POLL_SECONDS))
        raise ModelUnavailable(
            f"Nothing has appeared at {result} in two hours. `pixserve logs` finds the cause."
        )
