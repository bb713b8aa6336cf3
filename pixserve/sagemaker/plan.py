"""The AWS requests that make one deployment. A dry run prints them, and a deploy sends them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..handlers.core.endpoint import ENDPOINTS, VARIABLE
from ..handlers.host.machine import NEEDS_GPU
from .archives import SUFFIX, Archive
from .hosting import LARGEST_BODY, EndpointOptions
from .instances import host_version
from .record import Record, record_key

_DEFAULT_CONCURRENCY = 5
_REQUESTS_A_MINUTE = 20
_QUEUED_REQUESTS = 5


@dataclass(frozen=True)
class Call:
    service: str
    operation: str
    request: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    record: Record
    hosting: EndpointOptions
    archives: Sequence[Archive]
    role: str
    image: str
    new_bucket: bool

    def __str__(self) -> str:
        record = self.record
        lines = [f"Create the bucket {record.bucket}"] if self.new_bucket else []
        lines.append(f"Write the record s3://{record.bucket}/{record_key(record.name)}")
        for archive in self.archives:
            size = archive.path.stat().st_size / 1e6
            lines.append(f"Upload {self.uri_of(archive)} ({size:.1f} MB)")
        for call in (*self.endpoint_calls(), *self.scaling_calls()):
            lines.append(f"{call.service} {call.operation} {json.dumps(call.request, indent=2)}")
        return "\n".join(lines)

    def uri_of(self, archive: Archive) -> str:
        return self.record.uri(f"models/{archive.name}{SUFFIX}")

    def endpoint_calls(self) -> list[Call]:
        name = self.record.name
        requests: dict[str, dict[str, Any]] = {
            "create_model": {
                "ModelName": name,
                "ExecutionRoleArn": self.role,
                "PrimaryContainer": self._container(),
            },
            "create_endpoint_config": {"EndpointConfigName": name, **self._configuration()},
            "create_endpoint": {"EndpointName": name, "EndpointConfigName": name},
        }
        tags = {"Tags": self.record.tags}
        return [Call("sagemaker", call, request | tags) for call, request in requests.items()]

    def scaling_calls(self) -> list[Call]:
        """SageMaker takes these only for an endpoint that is in service."""
        hosting, target = self.hosting, self.record.scaling_target
        if not hosting.max_instances:
            return []
        bounds = {"MinCapacity": hosting.least_instances, "MaxCapacity": hosting.max_instances}
        policy = {
            "PolicyName": self.record.variant,
            "PolicyType": "TargetTrackingScaling",
            "TargetTrackingScalingPolicyConfiguration": self._tracking(),
        }
        return [
            Call("application-autoscaling", "register_scalable_target", {**target, **bounds}),
            Call("application-autoscaling", "put_scaling_policy", {**target, **policy}),
        ]

    def _container(self) -> dict[str, Any]:
        data = {"ModelDataUrl": self.uri_of(self.archives[0])}
        environment = {VARIABLE: self.hosting.kind}
        environment |= {NEEDS_GPU: "true"} if self.hosting.has_gpu else {}
        if self.hosting.on_ray:
            environment["RAY_USAGE_STATS_ENABLED"] = "0"
            # The image's adapter would give up after 300 s, on an async endpoint too.
            environment["RAYSERVE_BACKEND_TIMEOUT"] = str(ENDPOINTS[self.hosting.kind].seconds)
            return {"Image": self.image, **data, "Environment": environment}
        # Above the platform's limit, so that it is our handler that explains an oversized body.
        buffer = str(LARGEST_BODY[self.hosting.kind] + 2**20)
        environment |= {
            "SAGEMAKER_PROGRAM": "inference.py",
            "TS_MAX_REQUEST_SIZE": buffer,
            "TS_MAX_RESPONSE_SIZE": buffer,
            # The stock collector fails without nvgpu, and CloudWatch has the host's metrics anyway.
            "TS_DISABLE_SYSTEM_METRICS": "true",
        }
        if len(self.archives) > 1:
            data = {"Mode": "MultiModel", "ModelDataUrl": self.record.uri("models/")}
            environment["TS_ENABLE_MODEL_API"] = "true"
        else:
            # The toolkit's default is one a core, for an archive that does not say.
            environment["SAGEMAKER_MODEL_SERVER_WORKERS"] = str(self.archives[0].workers)
        return {"Image": self.image, **data, "Environment": environment}

    def _configuration(self) -> dict[str, Any]:
        hosting, record = self.hosting, self.record
        variant: dict[str, Any] = {"VariantName": record.variant, "ModelName": record.name}
        if hosting.serverless:
            variant["ServerlessConfig"] = {
                "MemorySizeInMB": hosting.memory_mb,
                "MaxConcurrency": hosting.max_concurrency or _DEFAULT_CONCURRENCY,
            }
        else:
            variant["InstanceType"] = hosting.instance_type
            variant["InitialInstanceCount"] = hosting.least_instances
            if host := host_version(hosting.instance_type or "", bool(hosting.image_uri)):
                variant["InferenceAmiVersion"] = host
        configuration: dict[str, Any] = {"ProductionVariants": [variant]}
        if hosting.asynchronous:
            places = {
                "S3OutputPath": record.uri("async/results"),
                "S3FailurePath": record.uri("async/failures"),
            }
            configuration["AsyncInferenceConfig"] = {"OutputConfig": places}
        if record.capture:
            configuration["DataCaptureConfig"] = {
                "EnableCapture": True,
                "InitialSamplingPercentage": hosting.capture_percent or 100,
                "DestinationS3Uri": record.capture,
                "CaptureOptions": [{"CaptureMode": "Input"}, {"CaptureMode": "Output"}],
            }
        return configuration

    def _tracking(self) -> dict[str, Any]:
        if not self.hosting.asynchronous:
            metric = {"PredefinedMetricType": "SageMakerVariantInvocationsPerInstance"}
            return {
                "TargetValue": self.hosting.scaling_target or _REQUESTS_A_MINUTE,
                "PredefinedMetricSpecification": metric,
            }
        return {
            "TargetValue": self.hosting.scaling_target or _QUEUED_REQUESTS,
            "CustomizedMetricSpecification": {
                "MetricName": "ApproximateBacklogSizePerInstance",
                "Namespace": "AWS/SageMaker",
                "Dimensions": [{"Name": "EndpointName", "Value": self.record.name}],
                "Statistic": "Average",
            },
        }
