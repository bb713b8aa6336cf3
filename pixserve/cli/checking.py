"""The commands that look for faults: in an archive, on this machine, and in a log."""

from __future__ import annotations

import json
import logging
from argparse import Namespace

from .flags import Commands, add_command

logger = logging.getLogger("pixserve")


def register(commands: Commands) -> None:
    check = add_command(commands, "check", "prove that an archive will serve, by running its code")
    check.add_argument(
        "target", metavar="TARGET", help="a .mar, a model.tar.gz, a folder or a chain"
    )
    check.add_argument(
        "--endpoint",
        choices=["realtime", "serverless", "async", "torchserve"],
        help="where it will run (default: realtime for a SageMaker archive, else torchserve)",
    )
    check.add_argument(
        "--workers", type=int, default=1, metavar="N", help="how many workers will run (default: 1)"
    )
    check.add_argument("--memory-mb", type=int, metavar="MB", help="the target machine's memory")
    check.add_argument("--gpu", action="store_true", help="the target machine has a GPU")
    check.add_argument("--sample", metavar="FILE", help="a request body to send instead of photos")
    check.add_argument(
        "--content-type",
        metavar="TYPE",
        help="the sample's content type (default: from its suffix)",
    )
    check.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="for loading and for each request (default: the endpoint's limit, up to 600)",
    )
    check.set_defaults(action=_check)

    doctor = add_command(commands, "doctor", "report on this machine")
    doctor.set_defaults(action=_doctor)

    logs = add_command(commands, "logs", "boil a server's log down to root cause and fix")
    logs.add_argument("target", metavar="TARGET", help="a file, - for stdin, or an endpoint's name")
    logs.add_argument("--region", help="the endpoint's AWS region")
    logs.set_defaults(action=_logs)

    for command in (check, doctor, logs):
        command.add_argument("--json", action="store_true", help="print JSON instead of text")


def _check(arguments: Namespace) -> int:
    from ..checking.checker import check

    logger.info("This runs the archive's code, with your rights. Check only what you would serve.")
    keys = ("endpoint", "workers", "memory_mb", "gpu", "sample", "content_type", "timeout")
    report = check(arguments.target, **{key: getattr(arguments, key) for key in keys})
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report)
    return 0 if report.ok else 1


def _doctor(arguments: Namespace) -> int:
    from ..checking.doctor import examine

    report = examine()
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report)
    return 0 if report.ok else 1


def _logs(arguments: Namespace) -> int:
    from ..checking.log_sources import read_log
    from ..checking.logs import diagnose

    lines = read_log(arguments.target, arguments.region)
    found = diagnose(lines)
    if arguments.json:
        print(json.dumps([diagnosis.as_json() for diagnosis in found], indent=2))
    else:
        print("\n\n".join(map(str, found)) or f"No known fault shows in {len(lines):,} lines.")
    return 0
