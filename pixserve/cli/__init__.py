"""The `pixserve` command. A user's mistake prints its cause and fix, with no traceback."""

from __future__ import annotations

import argparse
import errno
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Mapping, Sequence

from .. import __version__
from ..handlers.core.failures import is_ours, own_fault
from ..handlers.errors import PixserveError
from . import checking, compare, models, sagemaker, serve

logger = logging.getLogger("pixserve")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class _Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def main(words: Sequence[str] | None = None, defaults: Mapping[str, object] | None = None) -> int:
    """`defaults` are for the flags of `serve`, in place of their usual ones."""
    arguments = _parser().parse_args(words, argparse.Namespace(defaults=defaults or {}))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "The pynvml package is deprecated")  # nvgpu brings it in
    handler, earlier_level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if arguments.verbose else logging.INFO)
    logger.propagate = False
    earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or earlier[number] is not signal.SIG_IGN:  # nohup
            signal.signal(number, _stop)

    def report(cause: str) -> None:
        logger.error("%s", cause if handler.formatter else f"error: {cause}")

    try:
        status: int = arguments.action(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except PixserveError as error:
        logger.debug("The traceback:", exc_info=True)
        report(str(error))
        return 1
    except OSError as error:
        if error.errno not in _NO_ROOM and "No usable temporary" not in str(error):
            raise
        place = f" for {error.filename}" if error.filename else ""
        report(
            f"There is no room{place}: {error.strerror}. Make room, or point TMPDIR and "
            "PIXSERVE_CACHE at a larger disk."
        )
        return 1
    except Exception as error:
        if not is_ours(error):
            raise
        logger.debug("The traceback:", exc_info=True)
        report(str(own_fault(error)))
        return 1
    except _Stopped as stopped:
        return 128 + stopped.number
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
        logger.propagate = True
        for number, action in earlier.items():
            signal.signal(number, action)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pixserve", description="Serve a trained image model with one command."
    )
    parser.add_argument("--version", action="version", version=f"pixserve {__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serve, models, compare, checking, sagemaker):
        module.register(choices)
    return parser


def _stop(number: int, _: object) -> None:
    for other in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(other, signal.SIG_IGN)
    raise _Stopped(number)
