"""The `pixserve` command. A user's mistake prints its cause and fix, with no traceback."""

from __future__ import annotations

import json
import logging
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from . import api
from .arguments import parser
from .handlers.errors import PixserveError, SettingsError
from .handlers.settings import Settings
from .handlers.values import key_name, quoted

logger = logging.getLogger("pixserve")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def main(words: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(words)
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if arguments.verbose else logging.INFO)
    logger.propagate = False
    earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or earlier[number] is not signal.SIG_IGN:  # nohup
            signal.signal(number, _stop)
    try:
        return _COMMANDS[arguments.command](arguments)
    except PixserveError as error:
        logger.debug("The traceback:", exc_info=True)
        print(f"error: {error}", file=sys.stderr)
        return 1
    except _Stopped as stopped:
        return 128 + stopped.number
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
        for number, action in earlier.items():
            signal.signal(number, action)


def _stop(number: int, _: object) -> None:
    for other in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(other, signal.SIG_IGN)
    raise _Stopped(number)


def _serve(arguments: Namespace) -> int:
    from .handlers.samples import PORTRAIT

    options = _model_options(arguments) | {"name": arguments.name}
    if arguments.workers is not None:
        options["workers"] = arguments.workers
    place = {"port": arguments.port, "host": arguments.host, "no_auth": arguments.no_auth}
    logger.info("Starting TorchServe...")
    with api.serve(arguments.models, **place, **options) as server:
        try:
            print(f"Ready at {server.url}, with metrics at {server.metrics_url}/metrics. Try:")
            for name in server.names:
                curl = ["curl", "-fsS", "-T", str(PORTRAIT), server.prediction_url(name)]
                print("  " + shlex.join([*curl, "-o", "out.png"]), flush=True)
            server.wait()
        except _Stopped:
            logger.info("Stopping.")
    return 0


def _run(arguments: Namespace) -> int:
    report = api.run(
        arguments.model,
        arguments.inputs,
        arguments.output,
        format=arguments.format,
        quality=arguments.quality,
        progress=True,
        **_model_options(arguments),
    )
    for path, error in sorted(report.failed.items()):
        print(f"error: {str(path)!r}: {error}", file=sys.stderr)
    counts = {"written": report.written, "already done": report.skipped, "failed": report.failed}
    summary = ", ".join(f"{len(files)} {label}" for label, files in counts.items() if files)
    print(f"{arguments.output}: {summary}")
    return 1 if report.failed else 0


def _build(arguments: Namespace) -> int:
    options = _model_options(arguments)
    archive = api.build(arguments.model, arguments.output, name=arguments.name, **options)
    print(f"Wrote {archive} ({archive.stat().st_size / 1e6:.1f} MB). It answered a sample image.")
    return 0


def _bench(arguments: Namespace) -> int:
    from .runtime_table import as_table

    report = api.bench(arguments.model, size=arguments.size, **_model_options(arguments))
    print(json.dumps(report, indent=2) if arguments.json else as_table(report))
    return 0


def _config(arguments: Namespace) -> int:
    from .server.properties import PLUGIN_FOLDER, properties_text

    print(properties_text({"plugins_path": PLUGIN_FOLDER}), end="")
    return 0


def _model_options(arguments: Namespace) -> dict[str, Any]:
    settings = {}
    for assignment in arguments.settings:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SettingsError(f"--set takes KEY=VALUE, and got {quoted(assignment)}.")
        settings[key_name(key)] = value
    Settings().updated(settings)  # so that a key cannot pass for one of the API's own arguments
    files = ("model_file", "handler", "extra_files", "config")
    return settings | {key: getattr(arguments, key) for key in files}


_COMMANDS = {"serve": _serve, "run": _run, "build": _build, "bench": _bench, "config": _config}
