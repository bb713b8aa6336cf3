"""What `check` found, for people and for programs."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ..handlers.core.values import printable

Severity = Literal["error", "warning"]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def place(file: str | None, line: int | None) -> str:
    return f"{file} line {line}" if file and line else file or ""


@dataclass(frozen=True)
class Finding:
    severity: Severity
    kind: str
    """A stable name for the sort of fault, such as `undefined-name`."""
    file: str
    line: int | None
    cause: str
    fix: str

    def __str__(self) -> str:
        heading = f"{self.severity}: {place(self.file, self.line)}"
        return "\n  ".join(map(printable, [heading, self.cause, f"Fix: {self.fix}"]))


@dataclass(frozen=True)
class Explanation:
    kind: str
    cause: str
    fix: str

    def at(self, file: str, line: int | None, severity: Severity = "error") -> Finding:
        return Finding(severity, self.kind, file, line, self.cause, self.fix)


@dataclass
class CheckReport:
    archive: str
    target: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    answered: bool = False
    """Whether the model answered a request. Without that, `ok` proves little."""

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        verdict = "will fail" if errors else "will serve" if self.answered else "is unproven"
        counts = f"{counted(errors, 'error')}, {counted(len(self.findings) - errors, 'warning')}"
        ending = [*self.notes, f"{self.archive} {verdict} on {self.target}: {counts}."]
        return "\n\n".join([*map(str, self.findings), "\n".join(map(printable, ending))])
