"""What other installed packages register through entry points."""

from __future__ import annotations

from importlib import metadata

ARCHITECTURES = "pixserve.architectures"
RUNTIMES = "pixserve.runtimes"


def registered(group: str) -> dict[str, metadata.EntryPoint]:
    """By name. Nothing is imported yet."""
    return {entry.name: entry for entry in sorted(metadata.entry_points(group=group), key=str)}
