"""A comparison's figures as rows of text, for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .scores import IDENTICAL

_SCORES = {"psnr": "PSNR", "ssim": "SSIM", "psnr_y": "PSNR-Y", "ssim_y": "SSIM-Y"}


def summary(report: Mapping[str, Any]) -> list[list[str]]:
    """The first row is the heading."""
    costs = {"milliseconds": "ms a picture", "memory_mb": "memory MB", "gpu_memory_mb": "GPU MB"}
    costs = {k: title for k, title in costs.items() if report["a"][k] or report["b"][k]}
    columns = costs | _SCORES
    rows = {f"{key.upper()}: {report[key]['model']}": report[key] for key in "ab"}
    rows["A against B"] = report["between"]
    return [
        ["", *columns.values()],
        *([name, *(figure(key, row.get(key)) for key in columns)] for name, row in rows.items()),
    ]


def caption(report: Mapping[str, Any]) -> str:
    count = len(report["pictures"])
    truth = " The scores of A and B are against the truth." * (report["a"]["psnr"] is not None)
    return f"{count:,} picture{'s' * (count != 1)}. PSNR is in dB, and Y is the luma.{truth}"


def figure(name: str, value: float | None) -> str:
    if value is None:
        return ""
    if name.startswith("psnr"):
        return "equal" if value >= IDENTICAL else f"{value:.2f}"
    return format(value, {"ssim": ".4f", "mill": ",.1f"}.get(name[:4], ",.0f"))


def as_text(report: Mapping[str, Any]) -> str:
    rows = summary(report)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, row, widths)]) for name, *row in rows]
    lines = [*map(str.rstrip, lines), "", caption(report)]
    if (worst := report["pictures"][0])["between"]["psnr"] < IDENTICAL:
        lines.append(f"They differ most on {worst['input']!r}: {worst['between']['psnr']:.2f} dB.")
    return "\n".join(lines)
