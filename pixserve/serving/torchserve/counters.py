"""Keeps TorchServe's own metrics of requests true for those that go straight to a worker."""

from __future__ import annotations

import socket
from collections import defaultdict


class Counters:
    def __init__(self) -> None:
        self._host = socket.gethostname()
        self._series: dict[str, float] = defaultdict(float)

    def count_request(self, model: str, waited: float) -> None:
        self._add("ts_inference_requests_total", model, 1)
        self._add("ts_queue_latency_microseconds", model, 1e6 * waited)
        self._series[f'QueueTime{{Level="Host",Hostname="{self._host}",}}'] = 1e3 * waited

    def count_reply(self, model: str, seconds: float) -> None:
        self._add("ts_inference_latency_microseconds", model, 1e6 * seconds)
        labels = f'{{ModelName="{model}",Level="Model",Hostname="{self._host}",}}'
        for gauge in "HandlerTime", "PredictionTime":
            self._series[gauge + labels] = 1e3 * seconds

    def added_to(self, theirs: bytes) -> bytes:
        """`theirs` is in Prometheus's text format, and counts what came by gRPC."""
        ours, lines = dict(self._series), list[str]()
        for line in reversed(theirs.decode().splitlines()):
            series, _, value = line.rpartition(" ")
            if series in ours:
                ours[series] += float(value) if series.startswith("ts_") else 0
                continue
            if line.startswith("# TYPE "):
                family = [each for each in ours if each.startswith(line.split()[2] + "{")]
                lines += [f"{each} {ours.pop(each)}" for each in family]
            lines.append(line)
        return "\n".join([*reversed(lines), *(f"{k} {v}" for k, v in ours.items()), ""]).encode()

    def _add(self, name: str, model: str, amount: float) -> None:
        labels = f'model_name="{model}",model_version="default",hostname="{self._host}",'
        self._series[f"{name}{{{labels}}}"] += amount
