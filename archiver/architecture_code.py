"""Puts the code that a state dict's architecture needs into its archive."""

from __future__ import annotations

from pathlib import Path

from .finding import Model


def add_architecture_code(model: Model, folder: Path) -> None:
    """The built-in architectures travel with the handlers."""
