"""moto on loopback, behind a shim that passes invocations on to real servers."""

import json
import re
import secrets
import tarfile
import time
from contextlib import ExitStack
from functools import cache

import boto3
import requests
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response

from pixserve.archiver.unpacking import unpack
from pixserve.sagemaker.bucket import split_uri
from tests.toolkit import real_toolkit

REGION = "eu-west-1"
BUCKET = f"sagemaker-{REGION}-123456789012"
ROLE = "arn:aws:iam::123456789012:role/serving"
ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
MOTO = DomainDispatcherApplication(create_backend_app)


def refusal(code, message, status=400, **fields):
    body = json.dumps({"__type": code, "message": message, **fields})
    return Response(body, status, {"x-amzn-ErrorType": code})


def _contents(archive):
    with tarfile.open(archive) as tar:
        return frozenset((x.name, hash(tar.extractfile(x).read())) for x in tar if x.isfile())


class Cloud:
    def __init__(self, folder):
        self.folder = folder
        self.client = cache(lambda service: boto3.Session(region_name=REGION).client(service))
        self.servers = ExitStack()
        self.stand_in = None
        """A server to answer for every endpoint. Without one, each gets the real toolkit."""
        self.overrides = {}
        """By operation: a function of the request and moto's way to answer it."""
        self.calls = []
        self._toolkits = {}

    def __call__(self, environ, start):
        request = Request(environ)
        invoked = re.fullmatch(r"/endpoints/([^/]+)/(async-)?invocations", request.path)
        target = request.headers.get("X-Amz-Target", "").rpartition(".")[2]
        operation = "Invoke" if invoked else target or request.method
        self.calls.append(operation)

        def usual():
            if invoked:
                return (self._invoke_async if invoked[2] else self._invoke)(invoked[1], request)
            return Response.from_app(MOTO, environ, buffered=True)

        if invoked or operation in self.overrides:
            if invoked:
                request.get_data()
            answer = self.overrides.get(operation, lambda _, usual: usual())
            return answer(request, usual)(environ, start)
        return MOTO(environ, start)

    def configuration(self, name):
        sagemaker = self.client("sagemaker")
        name = sagemaker.describe_endpoint(EndpointName=name)["EndpointConfigName"]
        return sagemaker.describe_endpoint_config(EndpointConfigName=name)

    def container(self, name):
        model = self.configuration(name)["ProductionVariants"][0]["ModelName"]
        return self.client("sagemaker").describe_model(ModelName=model)["PrimaryContainer"]

    def read(self, uri):
        return self.client("s3").get_object(**split_uri(uri))["Body"].read()

    def write_log(self, name, stream, *lines):
        logs, group = self.client("logs"), f"/aws/sagemaker/Endpoints/{name}"
        if not logs.describe_log_groups(logGroupNamePrefix=group)["logGroups"]:
            logs.create_log_group(logGroupName=group)
        logs.create_log_stream(logGroupName=group, logStreamName=stream)
        events = [{"timestamp": int(time.time() * 1000), "message": line} for line in lines]
        logs.put_log_events(logGroupName=group, logStreamName=stream, logEvents=events)

    def inventory(self):
        """The name of everything in the account that a deploy can make."""
        sagemaker, s3 = self.client("sagemaker"), self.client("s3")
        found = [x["EndpointArn"] for x in sagemaker.list_endpoints()["Endpoints"]]
        configurations = sagemaker.list_endpoint_configs()["EndpointConfigs"]
        found += [x["EndpointConfigArn"] for x in configurations]
        found += [x["ModelArn"] for x in sagemaker.list_models()["Models"]]
        found += [x["logGroupName"] for x in self.client("logs").describe_log_groups()["logGroups"]]
        found += [x["ResourceId"] for x in self.scaling("scalable_targets")["ScalableTargets"]]
        for bucket in (x["Name"] for x in s3.list_buckets()["Buckets"]):
            files = s3.list_objects_v2(Bucket=bucket).get("Contents", [])
            found += [bucket, *(f"{bucket}/{x['Key']}" for x in files)]
        return sorted(found)

    def scaling(self, what):
        describe = getattr(self.client("application-autoscaling"), f"describe_{what}")
        return describe(ServiceNamespace="sagemaker")

    def _invoke(self, name, request):
        target = request.headers.get("X-Amzn-SageMaker-Target-Model")
        if bool(target) != (self.container(name).get("Mode") == "MultiModel"):
            return refusal("ValidationError", "The target model header does not suit the endpoint.")
        headers = {key: request.headers.get(key) for key in ("Content-Type", "Accept", ATTRIBUTES)}
        reply = requests.post(self._url(name, target), request.data, headers=headers, timeout=200)
        if reply.ok:
            return Response(reply.content, content_type=reply.headers["Content-Type"])
        original = {"OriginalStatusCode": reply.status_code, "OriginalMessage": reply.text}
        return refusal("ModelError", "Received an error from the model.", 424, **original)

    def _invoke_async(self, name, request):
        sent = {key: request.headers[f"X-Amzn-SageMaker-{key}"] for key in ("Accept",)}
        sent[ATTRIBUTES] = request.headers.get(ATTRIBUTES)
        body = self.read(request.headers["X-Amzn-SageMaker-InputLocation"])
        reply = requests.post(self._url(name, None), body, headers=sent, timeout=200)
        folders = self.configuration(name)["AsyncInferenceConfig"]["OutputConfig"]
        result, failure = (
            f"{folders[key]}/{secrets.token_hex(8)}.out"
            for key in ("S3OutputPath", "S3FailurePath")
        )
        self.client("s3").put_object(**split_uri(result if reply else failure), Body=reply.content)
        places = {"OutputLocation": result, "FailureLocation": failure}
        return Response("{}", 202, {f"X-Amzn-SageMaker-{k}": v for k, v in places.items()})

    def _url(self, name, target):
        if self.stand_in:
            return f"{self.stand_in.url}/invocations"
        container = self.container(name)
        archive = None if target else self._download(container["ModelDataUrl"])
        # Endpoints with the same files and the same environment share one, to save time.
        key = (archive and _contents(archive), str(container["Environment"]))
        if key not in self._toolkits:
            toolkit = real_toolkit(archive, container["Environment"])
            self._toolkits[key] = self.servers.enter_context(toolkit)
        url = self._toolkits[key].url
        if not target:
            return f"{url}/invocations"
        # As the platform does: the folder is called `model`, and the model by a hash.
        alias = target.encode().hex()
        if not (folder := self.folder / alias / "model").exists():
            folder.mkdir(parents=True)
            unpack(self._download(container["ModelDataUrl"] + target), folder)
            load = {"model_name": alias, "url": str(folder)}
            loaded = requests.post(f"{url}/models", json=load, timeout=200)
            assert loaded.ok, loaded.text
        return f"{url}/models/{alias}/invoke"

    def _download(self, uri):
        path = self.folder / f"{secrets.token_hex(4)}.tar.gz"
        path.write_bytes(self.read(uri))
        return path
