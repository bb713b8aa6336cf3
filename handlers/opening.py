"""Loads a model's files into whatever answers its requests."""

from __future__ import annotations

from .loading.source import Source
from .pipeline import Pipeline
from .settings import Settings


def open_model(
    source: Source, settings: Settings, gpu_id: int | None = None, workers: int = 1
) -> Pipeline:
    return Pipeline(source, settings, gpu_id, workers)
