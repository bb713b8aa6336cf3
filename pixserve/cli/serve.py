"""The `serve` and `replace` commands."""

from __future__ import annotations

import logging
import shlex
from argparse import Namespace
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .. import api
from ..archiver.model import resolve, sorted_out
from ..handlers.errors import SettingsError
from ..serving.gateway.log import JsonLines, logging_to
from ..serving.hosting import TOKEN_VARIABLE, Hosting
from ..serving.replacing import ask_to_replace, connection_to, taking_replacements
from ..serving.server import Server
from ..serving.server_file import SERVER_FLAGS
from ..serving.tokens import holds_one_token
from .flags import MODEL_HELP, NAME_HELP, Commands, add_model_command, model_options
from .server_options import OTHER_FLAGS, gather

logger = logging.getLogger("pixserve")


def register(commands: Commands) -> None:
    _register_serve(commands)
    _register_replace(commands)


def _register_serve(commands: Commands) -> None:
    serve = add_model_command(commands, "serve", "serve models over HTTP, in the foreground")
    serve.epilog = "Each flag can also be a variable, such as PIXSERVE_JOBS_DIR for --jobs-dir."
    serve.add_argument(
        "models",
        nargs="*",
        metavar="[NAME=]MODEL",
        help=f"{MODEL_HELP} (the default); or a server file",
    )
    serve.add_argument(
        "--port",
        type=int,
        help=f"the port to listen on; 0 picks a free one (default: {Hosting.port})",
    )
    serve.add_argument("--host", help=f"the address to listen on (default: {Hosting.host})")
    serve.add_argument("--name", help=NAME_HELP)
    serve.add_argument(
        "--workers", metavar="N", help="processes for each model (default: 1, or 1 for each GPU)"
    )
    serve.add_argument(
        "--drain-seconds",
        type=int,
        metavar="N",
        help=f"how long a stop waits for accepted requests (default: {Hosting.drain_seconds})",
    )
    serve.add_argument(
        "--server-file", metavar="FILE.yaml", help="a file that holds the models and these flags"
    )

    watching = serve.add_argument_group("metrics and the log")
    watching.add_argument(
        "--metrics-port", type=int, help="the port for metrics (default: any free one)"
    )
    watching.add_argument(
        "--metrics-host", help=f"the address for metrics (default: {Hosting.metrics_host})"
    )
    watching.add_argument(
        "--log-file",
        metavar="FILE",
        help="write the log to this file, and keep four older ones of 10 MiB",
    )
    watching.add_argument(
        "--log-format", choices=["text", "json"], help="the form of each line (default: text)"
    )

    access = serve.add_argument_group("access")
    token = access.add_mutually_exclusive_group()
    token.add_argument(
        "--token-file",
        metavar="FILE",
        help=f"a file with a bearer token, or several named ones (default: ${TOKEN_VARIABLE})",
    )
    token.add_argument("--token", help="the token itself, which other users can see in `ps`")
    token.add_argument(
        "--no-auth", action="store_true", help="serve without a token, even off loopback"
    )
    access.add_argument("--tls-cert", metavar="FILE.pem", help="serve HTTPS with this chain")
    access.add_argument(
        "--tls-key", metavar="FILE.pem", help="the certificate's key, if it is in another file"
    )
    access.add_argument(
        "--cors-origin",
        dest="cors_origins",
        action="append",
        metavar="ORIGIN",
        help="lets pages from there call the server, as in https://example.com; may be repeated",
    )

    jobs = serve.add_argument_group("jobs")
    jobs.add_argument(
        "--jobs-dir",
        metavar="DIR",
        help="where jobs are kept (default: in ~/.local/state); with a database, a shared folder "
        "or s3://BUCKET/PREFIX",
    )
    jobs.add_argument(
        "--jobs-database",
        metavar="URL",
        help="a PostgreSQL database through which servers share their jobs and rates (default: "
        "SQLite, for one server)",
    )
    jobs.add_argument(
        "--jobs-max-mb",
        type=int,
        metavar="N",
        help=f"new jobs are refused once all take this much (default: {Hosting.jobs_max_mb})",
    )
    jobs.add_argument(
        "--jobs-keep-seconds",
        type=int,
        metavar="N",
        help=f"how long a job is kept once it has ended (default: {Hosting.jobs_keep_seconds})",
    )

    engine = serve.add_argument_group("the engine")
    engine.add_argument(
        "--engine",
        choices=["torchserve", "ray"],
        help="what runs the workers (default: torchserve)",
    )
    engine.add_argument("--address", help="a Ray cluster to join (default: start a local one)")
    engine.add_argument(
        "--max-workers", type=int, metavar="N", help="on Ray, scale from --workers up to this"
    )
    serve.set_defaults(action=_serve)


def _register_replace(commands: Commands) -> None:
    summary = "swap a model of a running server, with no failed request"
    replace = add_model_command(commands, "replace", summary)
    which = replace.add_mutually_exclusive_group(required=True)
    which.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    which.add_argument(
        "--rollback", action="store_true", help="go back to the version that was last replaced"
    )
    replace.add_argument("--name", help="the model to replace, if the server has several")
    replace.add_argument("--port", type=int, default=8080, help="the server's port (default: 8080)")
    replace.add_argument(
        "--force", action="store_true", help="swap it even if that would break its callers"
    )
    replace.set_defaults(action=_replace)


def _serve(arguments: Namespace) -> int:
    flags = {key: getattr(arguments, key) for key in SERVER_FLAGS | OTHER_FLAGS}
    options = gather(flags | model_options(arguments), arguments.defaults)
    log_file, is_json = options.pop("log_file", None), options.pop("log_format", "") == "json"
    if options.pop("verbose", False):
        logger.setLevel(logging.DEBUG)
    for handler in logger.handlers if is_json else ():
        handler.setFormatter(JsonLines())
    logger.info("Starting %s...", "Ray" if options.get("engine") == "ray" else "TorchServe")
    with (
        logging_to(Path(log_file)) if log_file else nullcontext(),
        api.serve(options.pop("models", []), **options) as server,
        taking_replacements(server),
    ):
        try:
            ready = f"Ready at {server.url}, with metrics at {server.metrics_url}/metrics."
            if is_json:  # a container's log has both streams, so nothing else is printed
                logger.info("%s", ready)
            else:
                examples = (f"  {_curl(options, server, name)}" for name in server.names)
                last = f"Or open {server.url}/ui in a browser."
                print(f"{ready} Try:", *examples, last, sep="\n", flush=True)
            server.wait()
        except KeyboardInterrupt:  # or SIGTERM, which the command line turns into one
            logger.info("Stopping, once accepted requests are answered.")
    return 0


def _curl(options: Mapping[str, Any], server: Server, name: str) -> str:
    """It says where the token is, and never what it is."""
    from ..handlers.samples import PORTRAIT

    words, file = ["curl", "-fsS"], options.get("token_file")
    if options.get("tls_cert"):  # whose name is seldom this address
        words.append("--insecure")
    if file and Path(file).is_file() and holds_one_token(Path(file).read_bytes()):
        words.append(f'--oauth2-bearer "$(cat {shlex.quote(file)})"')
    elif file or options.get("token"):
        words.append(f'--oauth2-bearer "${TOKEN_VARIABLE}"')
    words += ["-X", "POST"] if server.draws(name) else ["-T", shlex.quote(str(PORTRAIT))]
    return " ".join([*words, shlex.quote(server.prediction_url(name)), "-o", "out.png"])


def _replace(arguments: Namespace) -> int:
    given = model_options(arguments)
    if arguments.rollback and any(given.values()):
        raise SettingsError(
            "`--rollback` brings a version back with the files and settings that it had. Leave out "
            "the flags for a model, or give a MODEL."
        )
    options = sorted_out(given)
    with connection_to(arguments.port) as server, TemporaryDirectory(prefix="pixserve-") as scratch:
        model = None if arguments.rollback else resolve(arguments.model, Path(scratch), **options)
        name = ask_to_replace(server, arguments.name, model, arguments.force)
    print(f"{arguments.model or 'The version before'} now serves as {name}.")
    return 0
