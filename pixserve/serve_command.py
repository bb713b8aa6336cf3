"""The `serve` command."""

from __future__ import annotations

import logging
import shlex
from argparse import Namespace

from . import serving
from .model_flags import (
    MODEL_HELP,
    NAME_HELP,
    Commands,
    add_model_command,
    model_options,
)

logger = logging.getLogger("pixserve")


def register(commands: Commands) -> None:
    serve = add_model_command(commands, "serve", "serve models over HTTP, in the foreground")
    serve.add_argument("models", nargs="*", metavar="MODEL", help=f"{MODEL_HELP} (the default)")
    serve.add_argument("--port", type=int, default=8080, help="0 picks a free one (default: 8080)")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    serve.add_argument("--no-auth", action="store_true", help="allow a host other than loopback")
    serve.add_argument("--name", help=NAME_HELP)
    serve.add_argument("--workers", metavar="N", help="processes a model (default: 1, or 1 a GPU)")
    serve.add_argument("--engine", choices=["torchserve"], default="torchserve")
    serve.set_defaults(action=_serve)


def _serve(arguments: Namespace) -> int:
    from .handlers.samples import PORTRAIT

    options = model_options(arguments) | {"name": arguments.name}
    if arguments.workers is not None:
        options["workers"] = arguments.workers
    place = {"port": arguments.port, "host": arguments.host, "no_auth": arguments.no_auth}
    logger.info("Starting TorchServe...")
    with serving.serve(arguments.models, **place, **options) as server:
        try:
            print(f"Ready at {server.url}, with metrics at {server.metrics_url}/metrics. Try:")
            for name in server.names:
                curl = ["curl", "-fsS", "-T", str(PORTRAIT), server.prediction_url(name)]
                print("  " + shlex.join([*curl, "-o", "out.png"]), flush=True)
            server.wait()
        except KeyboardInterrupt:  # or SIGTERM, which the command line turns into one
            logger.info("Stopping.")
    return 0
