"""The command that compares two models."""

from __future__ import annotations

import json
import sys
from argparse import Namespace

from ..handlers.core.values import key_name
from .flags import MODEL_HELP, Commands, add_model_command, add_params, assigned, model_options


def register(commands: Commands) -> None:
    compare = add_model_command(
        commands, "compare", "compare two models' results, time and memory on a folder"
    )
    compare.add_argument("a", metavar="A", help=MODEL_HELP)
    compare.add_argument("b", metavar="B", help="another model, or the same with `--set-b`")
    compare.add_argument("--on", required=True, metavar="FOLDER", help="the pictures to run")
    compare.add_argument("--truth", metavar="FOLDER", help="the right results, with the same names")
    compare.add_argument(
        "-o",
        "--output",
        default="compare.html",
        metavar="FILE.html",
        help="the page of the most different pictures (default: compare.html)",
    )
    compare.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_params(compare)
    for key in "ab":
        compare.add_argument(
            f"--set-{key}",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help=f"a setting for {key.upper()} alone, or a file as in model_file=net.py",
        )
    compare.set_defaults(action=_compare)


def _compare(arguments: Namespace) -> int:
    from ..comparing.comparison import compare
    from ..comparing.table import as_text

    a, b = (
        {key_name(key): value for key, value in assigned(flag, own).items()} | {"model": model}
        for flag, own, model in [
            ("--set-a", arguments.set_a, arguments.a),
            ("--set-b", arguments.set_b, arguments.b),
        ]
    )
    report = compare(
        a,
        b,
        arguments.on,
        arguments.truth,
        page_file=arguments.output,
        params=assigned("--param", arguments.params),
        progress=True,
        **model_options(arguments),
    )
    for name, error in report["failed"].items():
        print(f"error: {name!r}: {error}", file=sys.stderr)
    print(json.dumps(report, indent=2) if arguments.json else as_text(report))
    print(f"Wrote {arguments.output}.", file=sys.stderr if arguments.json else sys.stdout)
    return 1 if report["failed"] else 0
