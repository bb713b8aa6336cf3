"""Draws the speed benchmark's medians."""

import matplotlib

matplotlib.use("Agg")
from matplotlib import pyplot

COLOURS = ["#d1495b", "#8d99ae", "#5c7c9e", "#2f4b68", "#c9b79c"]


def draw(results, ours, machine, path):
    sides = list(max(results.values(), key=len))
    figure, axes = pyplot.subplots(figsize=(13, 4), layout="constrained")
    for index, (side, colour) in enumerate(zip(sides, COLOURS, strict=False)):
        cases = [
            (at, case[side] / case[ours])
            for at, case in enumerate(results.values())
            if side in case
        ]
        whole = side == ours or "handler" in side
        label = f"{side} ({'whole request' if whole else 'forward pass'})"
        places, ratios = [at + (index - 2) * 0.17 for at, _ in cases], [ratio for _, ratio in cases]
        axes.bar_label(
            axes.bar(places, ratios, 0.16, color=colour, label=label), fmt="%.1f", fontsize=7
        )
    axes.set_xticks(range(len(results)), list(results), fontsize=8)
    axes.set_ylabel("time, relative to pixserve")
    axes.set_title(f"Lower is faster. {machine}", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
