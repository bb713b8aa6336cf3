"""The commands that deploy to SageMaker and delete from it."""

from __future__ import annotations

import logging
from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import fields

from ..sagemaker.hosting import EndpointOptions
from .flags import MODEL_HELP, Commands, add_command, add_model_command, model_options

logger = logging.getLogger("pixserve")

_REGION_HELP = "the AWS region (default: your AWS configuration's)"
_PASSED_ON = ("name", "role", "region", "bucket", "sample", "skip_check", "port")


def register(commands: Commands) -> None:
    deploy = add_model_command(commands, "deploy", "make a tested endpoint, on SageMaker or here")
    deploy.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    deploy.add_argument("--name", help="the endpoint's name (default: the model's)")
    deploy.add_argument("--sample", metavar="FILE", help="the test request (default: a photo)")
    deploy.add_argument("--skip-check", action="store_true", help="do not run `pixserve check`")
    deploy.add_argument("--dry-run", action="store_true", help="print the plan, and change nothing")
    deploy.add_argument(
        "--port", type=int, default=8080, help="a local endpoint's port (default: 8080)"
    )
    account = deploy.add_argument_group("the account")
    account.add_argument("--role", help="the execution role's name or ARN (default: your own)")
    account.add_argument("--region", help=_REGION_HELP)
    account.add_argument(
        "--bucket", help="the S3 bucket for the archive (default: sagemaker-REGION-ACCOUNT)"
    )
    _add_hosting_flags(deploy)
    deploy.set_defaults(action=_deploy)

    delete = add_command(commands, "delete", "remove all that a deploy made")
    delete.add_argument("name", metavar="NAME", help="the endpoint's name")
    delete.add_argument("--region", help=_REGION_HELP)
    delete.add_argument(
        "--bucket", help="the deploy's bucket, if nothing else is left of the deploy"
    )
    delete.set_defaults(action=_delete)


def _add_hosting_flags(deploy: ArgumentParser) -> None:
    add = deploy.add_argument_group("the endpoint").add_argument
    add("--instance-type", metavar="TYPE", help="local, or one such as ml.c7i.xlarge")
    add("--instance-count", metavar="N", help="how many instances to start (default: 1)")
    add("--max-instances", metavar="N", help="autoscale up to this many instances")
    add(
        "--scaling-target",
        metavar="N",
        help="scale to this many requests a minute for each instance (default: 20), "
        "or if async, to this many that are queued (default: 5)",
    )
    add(
        "--data-capture",
        nargs="?",
        const=True,
        default=False,
        metavar="S3_URI",
        help="keep requests and replies in S3 (default: beside the archive)",
    )
    add("--capture-percent", metavar="N", help="the share of requests to capture (default: 100)")
    add(
        "--serverless",
        action="store_true",
        help="make a serverless endpoint, which is paid by the request",
    )
    add(
        "--serverless-memory-mb",
        metavar="MB",
        help="a serverless endpoint's memory, from 1024 to 6144 (the default)",
    )
    add("--max-concurrency", metavar="N", help="serverless requests at once (default: 5)")
    add(
        "--async",
        dest="asynchronous",
        action="store_true",
        help="pass requests through S3, which allows 1 GB and an hour",
    )
    add(
        "--engine",
        choices=["torchserve", "ray"],
        default="torchserve",
        help="which of AWS's images to use (default: torchserve)",
    )
    add("--image-uri", metavar="URI", help="a container other than AWS's own")
    add("--accelerator-type", help=SUPPRESS)
    add("--neo", action="store_true", help=SUPPRESS)


def _deploy(arguments: Namespace) -> int:
    from ..sagemaker.deployment import deploy
    from ..sagemaker.local import LocalEndpoint

    keys = (*_PASSED_ON, *(field.name for field in fields(EndpointOptions)))
    options = model_options(arguments) | {key: getattr(arguments, key) for key in keys}
    predictor = deploy(arguments.models, dry_run=bool(arguments.dry_run), **options)
    if predictor is None:
        return 0
    if not isinstance(predictor.endpoint, LocalEndpoint):
        name = predictor.endpoint_name
        place = f"{name!r}, region={arguments.region!r}" if arguments.region else repr(name)
        print(f"{name} is in service. In Python: pixserve.Predictor({place}).predict(image)")
        return 0
    with predictor.endpoint.server as server:
        try:
            several = len(server.names) > 1
            urls = map(server.prediction_url, server.names)
            where = " and ".join(urls) if several else f"{server.url}/invocations"
            print(f"Ready at {server.url}, until Ctrl-C. POST to {where}", flush=True)
            server.wait()
        except KeyboardInterrupt:
            logger.info("Stopping.")
    return 0


def _delete(arguments: Namespace) -> int:
    from ..sagemaker.deployment import delete

    print(delete(arguments.name, region=arguments.region, bucket=arguments.bucket))
    return 0
