"""Boils a TorchServe log down to its root causes, and tells the noise apart from them."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, get_args

from ..archiver.stock_handlers import SEARCH_FAILED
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
        "Correct the root cause.",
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
    r"number of batch response mismatched": Diagnosis(
        "root cause",
        "The handler returned fewer or more replies than its batch had requests, so all failed.",
        "Return one reply for each item of `data`, in order, or set batchSize to 1.",
    ),
    r"Invalid return type": Diagnosis(
        "root cause",
        "The handler returned something other than a list, so its requests failed.",
        "Return a list with one reply for each item of `data`, even for a single request.",
    ),
    r"invocation timed out while waiting for a response": Diagnosis(
        "root cause",
        "SageMaker timed out: the container gave no reply in time, which is 60 s on a real-time "
        "endpoint. Either the request is that slow, or the model never loaded and it waited for a "
        "worker. This is the caller's message, and it does not say which.",
        "Read the endpoint's own log in CloudWatch, with `pixserve logs ENDPOINT_NAME`, and try "
        "the archive with `pixserve check`. If it is only slow, use an asynchronous endpoint.",
    ),
    r"did not pass the ping health check": Diagnosis(
        "root cause",
        "SageMaker gave up on the container, which never answered /ping. This is the caller's "
        "message, and it does not say why.",
        "Read the endpoint's own log in CloudWatch, with `pixserve logs ENDPOINT_NAME`.",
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
_FRAME = re.compile(r'File "([^"]+)", line (\d{1,9})')
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception))(?:: (.*))?")
_NOT_THE_USERS = re.compile(r"-packages/|/lib/python3|^<|_pixserve_handlers")
_SIDE_EFFECTS = re.compile(
    rf"nvgpu|pynvml|NVMLError|Broken pipe|InterruptedException|{SEARCH_FAILED.pattern}"
)
_OTHER_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*([A-Z]\w+|error|timeout)(?:: (.*))?")
_LOOSE_EXCEPTION = re.compile(
    r"\b((?:[A-Z]\w*)?(?:Error|Exception)|KeyboardInterrupt|SystemExit)(?:: (.*)|$)"
)
_ABORT = re.compile(
    r"terminate called|what\(\):|\bAborted\b|core dumped|\bKilled\b|Illegal instruction|Bus error|"
    r"\bSIG(ABRT|SEGV|KILL|ILL|BUS|FPE)\b|double free|free\(\): |malloc\(\): |Check failed|"
    r"Assertion .{0,300}failed|OMP: Error|panicked at|[Oo]ut of memory|oom-kill|OOMKilled"
)
_CHATTER = re.compile(
    r"^\s|^$|warn|\d%|^Downloading|nvgpu|^\[?[IW]\d*\b|INFO|Stopped Scanner", re.I
)
_COMPLAINT = re.compile(
    r"error|fatal|fail|cannot|can't|not found|missing|no such|exit|usage:", re.I
)
_FIND_THE_EXIT = "If the code calls `sys.exit`, `pixserve check` on the archive gives the line."
_MOST_SHOWN = 5
_LONGEST_LINE = 20_000


@dataclass
class _Traceback:
    frames: list[tuple[str, str]] = field(default_factory=list)
    type_name: str = ""
    message: str = ""
    is_announced: bool = False
    """Whether it began with Python's heading, so that a last line is due."""


def diagnose(lines: Iterable[str]) -> list[Diagnosis]:
    """Root causes first, in the order in which they appeared."""
    loose, last_words = Counter[str](), deque[str](maxlen=1)
    counts = Counter(_observations(lines, loose, last_words))
    if not any(diagnosis.role == "root cause" for diagnosis in counts):
        telling = [line for line in loose if not _SIDE_EFFECTS.search(line)]
        for line in (telling if telling or counts else list(loose))[:_MOST_SHOWN]:
            counts[_shown(line)] += loose[line]
    found = [replace(diagnosis, count=count) for diagnosis, count in counts.items()]
    found.sort(key=lambda diagnosis: get_args(Role).index(diagnosis.role))
    if found and found[0].role == "consequence":
        if last_words:
            cause = (
                f"A worker ended without a traceback. Its last words were: {last_words[0][:400]}"
            )
            found.insert(0, Diagnosis("root cause", cause, _FIND_THE_EXIT))
        else:
            fix = "The log shows no cause. Workers die silently if their code exits or they lack "
            found[0] = replace(
                found[0], fix=f"{fix}memory. {_FIND_THE_EXIT} If not, use fewer workers."
            )
    return found


def _observations(
    lines: Iterable[str], loose: Counter[str], last_words: deque[str]
) -> Iterator[Diagnosis]:
    """Also counts in `loose` every line that tells of an exception or an abort.

    A worker's other complaints go into `last_words`.
    """
    # Workers write at the same time, so each thread's traceback is followed apart.
    pending: dict[str, _Traceback] = {}
    for thread, text in _by_thread(lines):
        trace, is_heading = pending.get(thread), "Traceback (most recent call last)" in text
        if trace and (trace.type_name or is_heading):
            if trace.message.endswith((":", "interpreter.")) and len(trace.message) < 300:
                trace.message += f"\n{text.strip()}"
                continue
            yield from _explained(pending.pop(thread))
        if is_heading:
            pending[thread] = _Traceback(is_announced=True)
        elif frame := _FRAME.search(text):
            pending.setdefault(thread, _Traceback()).frames.append((frame[1], frame[2]))
        elif thread in pending and (raised := _last_line(pending[thread], text)):
            pending[thread].type_name, pending[thread].message = raised[1], raised[2] or ""
            if _SIDE_EFFECTS.search(text):
                loose[text.strip()] += 1
        elif ours := re.match(r"pixserve: (The model .* cannot serve\..*\.) (\S.*)", text):
            yield Diagnosis("root cause", ours[1], ours[2])
        elif refused := causes.refused_arguments(text):
            yield Diagnosis("root cause", refused.cause, refused.fix)
        elif _LOOSE_EXCEPTION.search(text) or _ABORT.search(text):
            loose[text.strip()] += 1
        elif thread.endswith(("-stdout", "-stderr")) and not _CHATTER.search(text):
            last_words += [text] * bool(thread.endswith("-stderr") or _COMPLAINT.search(text))
        yield from (sign for pattern, sign in _SIGNS.items() if re.search(pattern, text))
    for trace in pending.values():
        yield from _explained(trace)


def _last_line(trace: _Traceback, text: str) -> re.Match[str] | None:
    """An exception's class may have any name, but then only its lack of an indent shows it."""
    is_due = trace.is_announced and trace.frames
    return _EXCEPTION.fullmatch(text.strip()) or (
        _OTHER_EXCEPTION.fullmatch(text) if is_due else None
    )


def _shown(line: str) -> Diagnosis:
    raised = _LOOSE_EXCEPTION.search(line)
    if raised and (known := causes.explain(raised[1], raised[2] or "")).kind != "exception":
        return Diagnosis("root cause", known.cause, known.fix)
    return Diagnosis(
        "root cause",
        f"The log has {'an exception' if raised else 'an abort'} with no known cause: {line[:400]}",
        "Read the lines before it. `pixserve check` runs the archive, and gives a file and a line.",
    )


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
    if not (trace.type_name or trace.is_announced) or _SIDE_EFFECTS.search(
        f"{trace.type_name} {trace.message}"
    ):
        return
    if any("/metrics/" in path for path, _ in trace.frames[:1]):
        cause = (
            f"The metrics collector failed ({trace.type_name or 'cut off'}). That fails no request."
        )
        yield Diagnosis("harmless", cause, "Set TS_DISABLE_SYSTEM_METRICS=true to silence it.")
        return
    if not trace.type_name:
        path, line = trace.frames[-1] if trace.frames else ("", "")
        last = f" The last frame that shows is {path} line {line}." if path else ""
        yield Diagnosis(
            "root cause",
            f"Python raised an exception, but the log is cut off before it is named.{last}",
            "Run `pixserve check` on the archive for the whole error, or get the rest of the log.",
            path.rpartition("/")[2] or None,
            int(line) if line else None,
        )
        return
    explanation = causes.explain(trace.type_name, trace.message)
    diagnosis = Diagnosis("root cause", explanation.cause, explanation.fix)
    if own := [frame for frame in trace.frames if not _NOT_THE_USERS.search(frame[0])]:
        diagnosis = replace(diagnosis, file=own[-1][0].rpartition("/")[2], line=int(own[-1][1]))
    yield diagnosis
