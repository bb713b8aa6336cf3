"""Boils a TorchServe log down to its root causes, and tells the noise apart from them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from ..handlers.core.values import printable
from . import causes
from .findings import counted, place

Role = Literal["root cause", "consequence", "harmless"]


@dataclass(frozen=True)
class Diagnosis:
    role: Role
    cause: str
    fix: str
    file: str | None = None
    line: int | None = None
    count: int = 1

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        heading = f"{self.role} ({counted(self.count, 'time')}): {place(self.file, self.line)}"
        return f"{heading.rstrip(': ')}\n  {self.cause}\n  Fix: {self.fix}"


_SIGNS = {
    r"No module named 'nvgpu'": Diagnosis(
        "harmless",
        "The metrics collector lacks nvgpu. That loses metrics, and fails no request.",
        "Add nvgpu to requirements.txt, or set TS_DISABLE_SYSTEM_METRICS=true.",
    ),
    r"Retry worker: \d+ in": Diagnosis(
        "consequence",
        "Workers die and are restarted in a loop. Meanwhile /ping says healthy and requests hang.",
        "Correct the root cause. If none shows, memory usually ran out: use fewer workers.",
    ),
    r"Backend worker did not respond in given time": Diagnosis(
        "root cause",
        "A worker took longer than its time limit to load or answer.",
        "Send smaller images, or raise startupTimeout or responseTimeout in model-config.yaml.",
    ),
    r"Message size exceed limit": Diagnosis(
        "root cause",
        "A reply was larger than max_response_size, which kills the worker.",
        "Reply with a JPEG or a smaller picture, or raise TS_MAX_RESPONSE_SIZE.",
    ),
    r"Fatal Python error|Segmentation fault": Diagnosis(
        "root cause", "Native code crashed a worker.", "Run `pixserve check` for the file and line."
    ),
    r"java\.lang\.OutOfMemoryError": Diagnosis(
        "root cause", "The frontend ran out of memory.", "Send smaller bodies, or raise -Xmx."
    ),
    r"Address already in use": Diagnosis(
        "root cause", "A port is taken.", "Stop what holds it, or choose another."
    ),
    r"Token Authorization failed|InvalidKeyException": Diagnosis(
        "root cause",
        "A request came without TorchServe's token.",
        "Send the key in key_file.json, or on loopback set disable_token_authorization=true.",
    ),
    r"No matching distribution found|failed to install required packages": Diagnosis(
        "root cause",
        "pip could not install requirements.txt.",
        "Correct the names and versions in it, and give the server a route to a package index.",
    ),
}
_PREFIX = re.compile(r".{0,80}?\[[A-Z]{4,5} ?\] (\S+) \S+ - ?")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception))(?:: (.*))?")
_NOT_THE_USERS = re.compile(r"-packages/|/lib/python3|^<|_pixserve_handlers")
_SIDE_EFFECTS = re.compile(r"nvgpu|pynvml|NVMLError|'ts\.torch_handler\.|Broken pipe")
_LONGEST_LINE = 20_000


@dataclass
class _Traceback:
    frames: list[tuple[str, str]] = field(default_factory=list)
    type_name: str = ""
    message: str = ""


def diagnose(lines: Iterable[str]) -> list[Diagnosis]:
    """Root causes first, in the order in which they appeared."""
    counts: dict[Diagnosis, int] = defaultdict(int)
    for diagnosis in _observations(lines):
        counts[diagnosis] += 1
    order = ["root cause", "consequence", "harmless"]
    found = (replace(diagnosis, count=count) for diagnosis, count in counts.items())
    return sorted(found, key=lambda diagnosis: order.index(diagnosis.role))


def _observations(lines: Iterable[str]) -> Iterator[Diagnosis]:
    # Workers write at the same time, so each thread's traceback is followed apart.
    pending: dict[str, _Traceback] = {}
    for thread, text in _by_thread(lines):
        trace = pending.get(thread)
        if trace and trace.type_name:
            if trace.message.endswith((":", "interpreter.")) and len(trace.message) < 300:
                trace.message += f"\n{text.strip()}"
                continue
            yield from _explained(pending.pop(thread))
        if frame := _FRAME.search(text):
            pending.setdefault(thread, _Traceback()).frames.append((frame[1], frame[2]))
        elif thread in pending and (raised := _EXCEPTION.fullmatch(text.strip())):
            pending[thread].type_name, pending[thread].message = raised[1], raised[2] or ""
        elif ours := re.match(r"pixserve: (The model .* cannot serve\..*\.) (\S.*)", text):
            yield Diagnosis("root cause", ours[1], ours[2])
        yield from (sign for pattern, sign in _SIGNS.items() if re.search(pattern, text))
    for trace in pending.values():
        yield from _explained(trace)


def _by_thread(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    thread = ""
    for message in lines:
        for line in message.splitlines():
            text = printable(line[:_LONGEST_LINE])
            if prefix := _PREFIX.match(text):
                thread, text = prefix[1], text[prefix.end() :]
            # SageMaker's toolkit logs a request's traceback as a list on one line.
            _, listed, parts = text.partition("Error traceback: [")
            for part in re.split(r"""['"], ['"]""", parts[1:-2]) if listed else [text]:
                yield thread, part.replace("\\'", "'")


def _explained(trace: _Traceback) -> Iterator[Diagnosis]:
    if not trace.type_name or _SIDE_EFFECTS.search(f"{trace.type_name} {trace.message}"):
        return
    if any("/metrics/" in path for path, _ in trace.frames[:1]):
        cause = f"The metrics collector failed ({trace.type_name}). That fails no request."
        yield Diagnosis("harmless", cause, "Set TS_DISABLE_SYSTEM_METRICS=true to silence it.")
        return
    explanation = causes.explain(trace.type_name, trace.message)
    diagnosis = Diagnosis("root cause", explanation.cause, explanation.fix)
    if own := [frame for frame in trace.frames if not _NOT_THE_USERS.search(frame[0])]:
        diagnosis = replace(diagnosis, file=own[-1][0].rpartition("/")[2], line=int(own[-1][1]))
    yield diagnosis
