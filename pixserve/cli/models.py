"""The commands that run, build and time a model."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

from .. import api
from ..handlers.core.options import FORMATS
from ..handlers.errors import SettingsError
from .flags import (
    MODEL_HELP,
    NAME_HELP,
    Commands,
    add_command,
    add_model_command,
    add_params,
    assigned,
    model_options,
)


def register(commands: Commands) -> None:
    run = add_model_command(
        commands, "run", "run files and folders through a model, with no server"
    )
    run.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    run.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="an image, a video or a folder, here or on s3://; or seeds, such as 0-99",
    )
    run.add_argument("-o", "--output", required=True, help="a file for one input, else a folder")
    run.add_argument("--format", help=f"one of {', '.join(FORMATS)} or json")
    run.add_argument("--quality", type=int, help="1 to 100, for lossy formats")
    add_params(run)
    ray = run.add_argument_group("more than one process")
    ray.add_argument(
        "--engine",
        choices=["local", "ray"],
        default="local",
        help="ray spreads the files over several processes (default: local)",
    )
    ray.add_argument("--address", help="a Ray cluster to join (default: start a local one)")
    ray.add_argument(
        "--workers",
        metavar="N",
        help="processes on Ray (default: 1 for each core, or for each GPU)",
    )
    run.set_defaults(action=_run)

    build = add_model_command(commands, "build", "write a self-contained archive")
    build.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    build.add_argument("-o", "--output", required=True, help="a .mar, or a .tar.gz for SageMaker")
    build.add_argument("--name", help=NAME_HELP)
    build.add_argument(
        "--engine",
        choices=["torchserve", "ray"],
        default="torchserve",
        help="ray writes a .tar.gz for AWS's Ray Serve image",
    )
    build.set_defaults(action=_build)

    bench = add_model_command(commands, "bench", "compare the runtimes on this machine")
    bench.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    bench.add_argument("--size", type=int, default=512, help="the image's side (default: 512)")
    bench.add_argument(
        "--explain",
        action="store_true",
        help="time each of the network's kernels instead, and say what stays in torch and why",
    )
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")
    bench.set_defaults(action=_bench)

    config = add_command(commands, "config", "print a config.properties for plain TorchServe")
    config.add_argument(
        "--handler",
        action="store_true",
        help="print the path of a handler for torch-model-archiver",
    )
    config.set_defaults(action=_config)


def _run(arguments: Namespace) -> int:
    options = model_options(arguments)
    if arguments.workers is not None:
        if arguments.engine != "ray":
            raise SettingsError("`--workers` is for Ray. Add `--engine ray`.")
        options["workers"] = arguments.workers
    report = api.run(
        arguments.model,
        arguments.inputs,
        arguments.output,
        format=arguments.format,
        quality=arguments.quality,
        progress=True,
        engine=arguments.engine,
        address=arguments.address,
        params=assigned("--param", arguments.params),
        **options,
    )
    for path, error in sorted(report.failed.items(), key=lambda failure: str(failure[0])):
        print(f"error: {str(path)!r}: {error}", file=sys.stderr)
    counts = {"written": report.written, "already done": report.skipped, "failed": report.failed}
    counts |= {"not done": report.unfinished, "moved aside": report.moved}
    summary = ", ".join(f"{len(files)} {label}" for label, files in counts.items() if files)
    print(f"{arguments.output}: {summary}")
    return 1 if report.failed else 0


def _build(arguments: Namespace) -> int:
    options = model_options(arguments) | {"engine": arguments.engine}
    archive = api.build(arguments.model, arguments.output, name=arguments.name, **options)
    print(f"Wrote {archive} ({archive.stat().st_size / 1e6:.1f} MB).")
    return 0


def _bench(arguments: Namespace) -> int:
    asked = {"size": arguments.size, "explain": arguments.explain}
    report = api.bench(arguments.model, **asked, **model_options(arguments))
    as_text = _as_kernels if arguments.explain else _as_table
    print(json.dumps(report, indent=2) if arguments.json else as_text(report))
    return 0


def _as_kernels(report: dict[str, Any]) -> str:
    if "why_not" in report:
        return "{architecture} has no kernels, because {why_not}.".format(**report)
    lines = [
        "{architecture} at {size} with {target}".format(**report),
        f"{'ms':>9}  {'result':<20} kernel",
    ]
    steps, in_torch = report["steps"], defaultdict[str, list[float]](list)
    for step in steps:
        note = "  (in torch)" if step["in_torch_because"] else ""
        lines.append("{milliseconds:9.2f}  {shape:<20} {step}".format(**step) + note)
        if note:
            in_torch[step["in_torch_because"]].append(step["milliseconds"])
    total = report["values_milliseconds"] + sum(step["milliseconds"] for step in steps)
    lines += [
        f"{report['values_milliseconds']:9.2f}  {'':<20} arithmetic on statistics",
        f"{total:9.2f}  in all",
        "",
    ]
    lines += [
        f"In torch: {len(spent)} of these, in {sum(spent):.2f} ms, because {why}."
        for why, spent in in_torch.items()
    ] or ["Nothing stays in torch."]
    if why := report["no_bands_because"]:
        lines.append(f"It cannot run in bands, because {why}.")
    if why := report["traced_for_each_size_because"]:
        lines.append(f"Each new size takes a new trace, because {why}.")
    if runtime := report["whole_pictures_run_with"]:
        lines.append(f"A picture that fits in memory runs with {runtime} instead.")
    return "\n".join(lines)


def _as_table(report: dict[str, Any]) -> str:
    lines = [
        "{architecture} at {size} on {device}, {threads} threads of {cpu}".format(**report),
        f"{'runtime':<12} {'precision':<9} {'ms':>9} {'slower':>7} {'dB':>5}",
    ]
    best = report["trials"][0]["milliseconds"]
    for each in report["trials"]:
        outcome = f"skipped: {each['skipped']}"
        if spent := each["milliseconds"]:
            outcome = f"{spent:9.1f} {spent / best:6.2f}x {each['decibels']:5.1f}"
        chosen = report["chosen"].items() <= each.items()
        names = f"{each['runtime']:<12} {each['precision']:<9}"
        lines.append(f"{names} {outcome}{'  chosen' * chosen}")
    return "\n".join(lines)


def _config(arguments: Namespace) -> int:
    from ..serving.torchserve.properties import PLUGIN_FOLDER, properties_text

    if arguments.handler:
        print(Path(api.__file__).with_name("handler.py"))
        return 0
    print(properties_text({"plugins_path": PLUGIN_FOLDER}), end="")
    return 0
