"""The three SageMaker resources that bear a deployment's name: finding and awaiting them."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from typing import Any

from ..aws import Aws, explained, if_present
from ..handlers.errors import ServerError

logger = logging.getLogger("pixserve")

POLL_SECONDS = 10.0
_PROGRESS_SECONDS = 60
_TIMEOUT_MINUTES = 75
IN_PROGRESS = {"Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting"}


@dataclass(frozen=True)
class Resource:
    noun: str
    operation: str
    field: str

    def describe(self, aws: Aws, name: str) -> dict[str, Any] | None:
        return self._call(aws, "describe", name)

    def delete(self, aws: Aws, name: str) -> None:
        self._call(aws, "delete", name)

    def tags(self, aws: Aws, name: str) -> dict[str, str] | None:
        """None if it does not exist."""
        if not (found := self.describe(aws, name)):
            return None
        with explained(f"read the tags of the {self.noun} {name}"):
            tags = aws.pages(
                "sagemaker", "list_tags", "Tags", ResourceArn=found[f"{self.field}Arn"]
            )
            return {tag["Key"]: tag["Value"] for tag in tags}

    def _call(self, aws: Aws, verb: str, name: str) -> dict[str, Any] | None:
        with explained(f"{verb} the {self.noun} {name}"):
            call = getattr(aws.client("sagemaker"), f"{verb}_{self.operation}")
            return if_present(call, **{f"{self.field}Name": name})


ENDPOINT = Resource("endpoint", "endpoint", "Endpoint")
CONFIGURATION = Resource("endpoint configuration", "endpoint_config", "EndpointConfig")
MODEL = Resource("model", "model", "Model")
RESOURCES = (ENDPOINT, CONFIGURATION, MODEL)
"""In the order in which they can be deleted."""


def settled_endpoint(aws: Aws, name: str) -> dict[str, Any] | None:
    """Its description once nothing is in progress, or None once it is gone."""
    started, reports = time.monotonic(), 0
    while (found := ENDPOINT.describe(aws, name)) and found["EndpointStatus"] in IN_PROGRESS:
        waited, status = time.monotonic() - started, found["EndpointStatus"]
        if waited > 60 * _TIMEOUT_MINUTES:
            raise ServerError(
                f"The endpoint {name} is still {status} after {_TIMEOUT_MINUTES} minutes. "
                "Look at it in the SageMaker console."
            )
        if waited >= reports * _PROGRESS_SECONDS:
            logger.info("  %s: %s, %d min so far", name, status, waited // 60)
            reports += 1
        time.sleep(POLL_SECONDS)
    return found
