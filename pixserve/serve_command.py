"""The `serve` command."""

from __future__ import annotations

import logging
import shlex
from argparse import Namespace
from pathlib import Path

from . import serving
from .handlers.errors import SettingsError
from .model_flags import (
    MODEL_HELP,
    NAME_HELP,
    Commands,
    add_model_command,
    model_options,
)
from .server.hosting import TOKEN_VARIABLE, Hosting

logger = logging.getLogger("pixserve")

_PASSED_ON = (
    *("name", "port", "host", "drain_seconds", "no_auth", "token", "tls_cert", "tls_key"),
    *("engine", "address", "max_workers"),
)


def register(commands: Commands) -> None:
    serve = add_model_command(commands, "serve", "serve models over HTTP, in the foreground")
    serve.add_argument(
        "models", nargs="*", metavar="[NAME=]MODEL", help=f"{MODEL_HELP} (the default)"
    )
    serve.add_argument("--port", type=int, default=8080, help="0 picks a free one (default: 8080)")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    serve.add_argument("--name", help=NAME_HELP)
    serve.add_argument("--workers", metavar="N", help="processes a model (default: 1, or 1 a GPU)")
    serve.add_argument(
        "--drain-seconds",
        type=int,
        default=Hosting.drain_seconds,
        metavar="N",
        help="how long a stop waits for accepted requests (default: %(default)s)",
    )

    access = serve.add_argument_group("access")
    token = access.add_mutually_exclusive_group()
    token.add_argument(
        "--token-file", metavar="FILE", help=f"holds the bearer token (default: ${TOKEN_VARIABLE})"
    )
    token.add_argument("--token", help="the token itself, which other users can see in `ps`")
    token.add_argument("--no-auth", action="store_true", help="no token, even off loopback")
    access.add_argument("--tls-cert", metavar="FILE.pem", help="serve HTTPS with this chain")
    access.add_argument("--tls-key", metavar="FILE.pem", help="its key, if in another file")

    engine = serve.add_argument_group("the engine")
    engine.add_argument("--engine", choices=["torchserve", "ray"], default="torchserve")
    engine.add_argument("--address", help="a Ray cluster to join (default: start a local one)")
    engine.add_argument(
        "--max-workers", type=int, metavar="N", help="on Ray, scale from --workers up to this"
    )
    serve.set_defaults(action=_serve)


def _serve(arguments: Namespace) -> int:
    from .handlers.samples import PORTRAIT

    options = model_options(arguments) | {key: getattr(arguments, key) for key in _PASSED_ON}
    if arguments.workers is not None:
        options["workers"] = arguments.workers
    if arguments.token_file is not None:
        options["token"] = _read_token(Path(arguments.token_file))
    logger.info("Starting %s...", "Ray" if arguments.engine == "ray" else "TorchServe")
    with serving.serve(arguments.models, **options) as server:
        try:
            print(f"Ready at {server.url}, with metrics at {server.metrics_url}/metrics. Try:")
            for name in server.names:
                curl = ["curl", "-fsS", "-T", str(PORTRAIT), server.prediction_url(name)]
                print("  " + shlex.join([*curl, "-o", "out.png"]), flush=True)
            server.wait()
        except KeyboardInterrupt:  # or SIGTERM, which the command line turns into one
            logger.info("Stopping.")
    return 0


def _read_token(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
