"""The `serve` and `replace` commands."""

from __future__ import annotations

import logging
import os
import shlex
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from .. import api
from ..archiver.model import resolve, sorted_out
from ..handlers.core.text import as_text
from ..handlers.errors import SettingsError
from ..serving.gateway.log import logging_to
from ..serving.hosting import TOKEN_VARIABLE, Hosting
from ..serving.replacing import ask_to_replace, connection_to, taking_replacements
from .flags import MODEL_HELP, NAME_HELP, Commands, add_model_command, model_options

logger = logging.getLogger("pixserve")

_PASSED_ON = (
    *("name", "port", "host", "drain_seconds", "no_auth", "token", "tls_cert", "tls_key"),
    *("metrics_port", "engine", "address", "max_workers"),
    *("jobs_dir", "jobs_max_mb", "jobs_keep_seconds"),
)


def register(commands: Commands) -> None:
    _register_serve(commands)
    _register_replace(commands)


def _register_serve(commands: Commands) -> None:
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
    serve.add_argument("--metrics-port", type=int, default=0, help="on loopback (default: any)")
    serve.add_argument("--log-file", metavar="FILE", help="log here, in at most 5 files of 10 MiB")

    access = serve.add_argument_group("access")
    token = access.add_mutually_exclusive_group()
    token.add_argument(
        "--token-file", metavar="FILE", help=f"holds the bearer token (default: ${TOKEN_VARIABLE})"
    )
    token.add_argument("--token", help="the token itself, which other users can see in `ps`")
    token.add_argument("--no-auth", action="store_true", help="no token, even off loopback")
    access.add_argument("--tls-cert", metavar="FILE.pem", help="serve HTTPS with this chain")
    access.add_argument("--tls-key", metavar="FILE.pem", help="its key, if in another file")

    jobs = serve.add_argument_group("jobs")
    jobs.add_argument(
        "--jobs-dir", metavar="DIR", help="where they are kept (default: in ~/.local/state)"
    )
    jobs.add_argument(
        "--jobs-max-mb",
        type=int,
        default=Hosting.jobs_max_mb,
        metavar="N",
        help="new jobs are refused once all take this much (default: %(default)s)",
    )
    jobs.add_argument(
        "--jobs-keep-seconds",
        type=int,
        default=Hosting.jobs_keep_seconds,
        metavar="N",
        help="how long a job is kept once it has ended (default: %(default)s)",
    )

    engine = serve.add_argument_group("the engine")
    engine.add_argument("--engine", choices=["torchserve", "ray"], default="torchserve")
    engine.add_argument("--address", help="a Ray cluster to join (default: start a local one)")
    engine.add_argument(
        "--max-workers", type=int, metavar="N", help="on Ray, scale from --workers up to this"
    )
    serve.set_defaults(action=_serve)


def _register_replace(commands: Commands) -> None:
    summary = "swap a model of a running server, with no failed request"
    replace = add_model_command(commands, "replace", summary)
    replace.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    replace.add_argument("--name", help="the model to replace, if the server has several")
    replace.add_argument("--port", type=int, default=8080, help="the server's (default: 8080)")
    replace.set_defaults(action=_replace)


def _serve(arguments: Namespace) -> int:
    options = model_options(arguments) | {key: getattr(arguments, key) for key in _PASSED_ON}
    if arguments.workers is not None:
        options["workers"] = arguments.workers
    if arguments.token_file is not None:
        options["token"] = _read_token(Path(arguments.token_file))
    logger.info("Starting %s...", "Ray" if arguments.engine == "ray" else "TorchServe")
    with (
        logging_to(Path(arguments.log_file)) if arguments.log_file else nullcontext(),
        api.serve(arguments.models, **options) as server,
        taking_replacements(server),
    ):
        try:
            print(f"Ready at {server.url}, with metrics at {server.metrics_url}/metrics. Try:")
            for name in server.names:
                print(f"  {_curl(arguments)} {shlex.quote(server.prediction_url(name))} -o out.png")
            print(f"Or open {server.url}/ui in a browser.", flush=True)
            server.wait()
        except KeyboardInterrupt:  # or SIGTERM, which the command line turns into one
            logger.info("Stopping, once accepted requests are answered.")
    return 0


def _curl(arguments: Namespace) -> str:
    """It says where the token is, and never what it is."""
    from ..handlers.samples import PORTRAIT

    words = ["curl", "-fsS"]
    if arguments.tls_cert:  # whose name is seldom this address
        words.append("--insecure")
    if arguments.token_file:
        words.append(f'--oauth2-bearer "$(cat {shlex.quote(arguments.token_file)})"')
    elif arguments.token or (os.environ.get(TOKEN_VARIABLE) and not arguments.no_auth):
        words.append(f'--oauth2-bearer "${TOKEN_VARIABLE}"')
    return " ".join([*words, "-T", shlex.quote(str(PORTRAIT))])


def _replace(arguments: Namespace) -> int:
    options = sorted_out(model_options(arguments))
    with connection_to(arguments.port) as server, TemporaryDirectory(prefix="pixserve-") as scratch:
        model = resolve(arguments.model, Path(scratch), **options)
        name = ask_to_replace(server, arguments.name, model)
    print(f"{arguments.model} now serves as {name}.")
    return 0


def _read_token(path: Path) -> str:
    try:
        return as_text(path.read_bytes())
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
