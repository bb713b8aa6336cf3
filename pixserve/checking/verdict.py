"""Sorts a dry run's failures into the archive's faults and our own wrong guesses at its input."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..handlers.host.machine import describe_exit
from . import causes
from .contents import MANIFEST, SCRIPT, Contents
from .dependencies import Dependencies
from .dry_run import DryRun
from .findings import Explanation, Finding
from .modules import package_of
from .probes import DEFAULT_PREDICTOR, OTHER_SIZE, SAMPLE
from .targets import Target

Event = dict[str, Any]

_WHATEVER_THE_REQUEST = {
    *("undefined-name", "missing-module", "cuda", "pil-input", "tensor-save", "hooks"),
    *("wrong-path", "absolute-path", "operator", "format-version", "weights-mismatch", "syntax"),
    *("removed-module", "missing-library", "exit"),
}
_ABOUT_THE_INPUT = {"pil-input", "input-dtype", "input-shape"}
_DATA_ERRORS = {"KeyError", "IndexError", "TypeError", "ValueError", "AssertionError"}
_UNDECODABLE = re.compile(
    r"JSONDecodeError|UnicodeDecodeError|UnidentifiedImageError|UnpicklingError|UnsupportedFormat|"
    r"pickled \(object\) data|as a pickle|allow_pickle|base64|Incorrect padding"
)
_GIVE_A_SAMPLE = "Give a real request with `--sample FILE --content-type TYPE`."


@dataclass
class Verdict:
    run: DryRun
    contents: Contents
    target: Target
    dependencies: Dependencies
    takes_photos: bool

    def findings(self) -> list[Finding]:
        judged = (self._judge(fault) for fault in self.run.all("fault"))
        found = [*self._trespasses(), *filter(None, judged), *self._death()]
        unexplained = all(finding.severity != "error" for finding in found)
        if self.run.all("loaded") and not self.run.all("answer") and unexplained:
            faults = [fault for fault in self.run.all("fault") if not fault["guess"]]
            last = f" To {faults[-1]['probe']}: {self._explain(faults[-1]).cause}" if faults else ""
            cause = f"It loads, but took none of the test requests.{last}"
            found.append(Finding("warning", "untried", self.entry, None, cause, _GIVE_A_SAMPLE))
        return found

    @property
    def entry(self) -> str:
        return next(iter(self.contents.entries), MANIFEST if self.contents.handler else SCRIPT)

    def _judge(self, fault: Event) -> Finding | None:
        finding = self._finding(fault)
        if fault["blocked"]:  # reported as a download
            return None
        if finding.kind == "cuda" and self.target.gpu:
            return None
        module = re.search(r"No module named '(\w+)'", fault["message"])
        if module and self._is_only_missing_here(module[1]):
            cause = f"The server will have `{module[1]}`, but the check cannot go on without it."
            fix = f"Run `pip install {package_of(module[1])}` here, and check again."
            return replace(finding, severity="warning", kind="untried", cause=cause, fix=fix)
        if fault["step"] == "load" or finding.kind in _WHATEVER_THE_REQUEST:
            return finding
        if fault["batch"]:
            return self._judge_batch(fault, finding)
        if fault["other_size"]:
            cause = f"It fails on a second photo, of {OTHER_SIZE[1]}×{OTHER_SIZE[0]}. "
            return replace(finding, severity="warning", cause=cause + finding.cause)
        finding = replace(finding, cause=f"It fails on {fault['probe']}. {finding.cause}")
        return finding if fault["probe"] == SAMPLE else self._judge_request(fault, finding)

    def _judge_batch(self, fault: Event, finding: Finding) -> Finding:
        """It has answered each of the batch's requests alone."""
        if finding.kind == "batch":
            return replace(finding, cause=f"{fault['message']}.")
        mixed = " with photos of two sizes" if fault["other_size"] else ""
        return replace(
            finding,
            severity="warning" if mixed else "error",
            kind="batch",
            cause=f"It fails on a batch of {fault['batch']}{mixed}. {finding.cause}",
            fix="Handle each item of `data` by itself, or set batchSize to 1.",
        )

    def _judge_request(self, fault: Event, finding: Finding) -> Finding | None:
        answers = self.run.all("answer")
        undecodable = _UNDECODABLE.search(f"{fault['type']} {fault['message']}")
        if fault["guess"] or fault["refused"]:
            return None
        if fault["probe"] == DEFAULT_PREDICTOR and (answers or (undecodable and self.takes_photos)):
            if not self.target.on_sagemaker or (fault["type"] == "JSONDecodeError"):
                return None
            if undecodable:
                fix = "Read application/x-npy with np.load, or give the predictor a serializer."
                finding = replace(finding, kind="default-predictor", fix=fix)
            return replace(finding, severity="warning")
        if undecodable or (answers and fault["reading"]):
            return None
        if answers:
            return replace(finding, severity="warning")
        if self.takes_photos:
            return finding
        unsuited = finding.kind in _ABOUT_THE_INPUT or fault["type"] in _DATA_ERRORS
        return None if unsuited or fault["reading"] else finding

    def _is_only_missing_here(self, module: str) -> bool:
        return bool(self.target.on_sagemaker or self.contents.requirements) and (
            self.dependencies.will_have(module)
        )

    def _explain(self, fault: Event) -> Explanation:
        message = fault["message"].replace(f"{self.contents.root}/", "")
        exits = fault["type"] == "SystemExit" or "it exits, because" in message
        if exits and (refused := causes.refused_arguments(self.run.output)):
            return refused
        explanation = causes.explain(fault["type"], message, self.contents)
        if explanation.kind == "exception" and self.contents.ours:
            # pixserve's own messages end with the fix.
            cause, _, fix = message.rpartition(". ")
            return Explanation("exception", f"{cause}.", fix) if cause else explanation
        return explanation

    def _finding(self, fault: Event) -> Finding:
        explanation = self._explain(fault)
        file, line = fault["caller" if explanation.kind in _ABOUT_THE_INPUT else "place"] or (
            self._place_named_in(fault["message"])
        )
        return explanation.at(file, line)

    def _place_named_in(self, text: str) -> tuple[str, int | None]:
        for path, line in re.findall(r'([^\s"]+\.py)"?,? line (\d+)', text):
            for name in self.contents.files:
                if f"{self.contents.root}/{name}".endswith(f"/{path.lstrip('/')}"):
                    return name, int(line)
        return self.entry, None

    def _trespasses(self) -> Iterator[Finding]:
        for event in self.run.all("outside"):
            file, line = event["place"]
            yield causes.wrong_path(event["path"], self.contents).at(file, line)
        fatal = any(fault["blocked"] for fault in self.run.all("fault"))
        for event in self.run.all("network"):
            file, line = event["place"] or (self.entry, None)
            when = "downloads at load" if event["step"] == "load" else "downloads for a request"
            cause = f"It {when} ({event['address']}), which fails on a server with no network."
            fix = "Pack what it fetches into the archive, and load it from the model's folder."
            yield Finding("error" if fatal else "warning", "download", file, line, cause, fix)

    def _death(self) -> Iterator[Finding]:
        run = self.run
        if run.all("done"):
            return
        step = (run.all("step") or [{"step": "load"}])[-1]
        doing = "Loading" if step["step"] == "load" else f"The request with {step['probe']}"
        dump = re.search(
            r"(?s).*(?:Current thread|Stack) [^\n]*most recent call first(.*)", run.output
        )
        file, line = self._place_named_in(dump[1] if dump else "")
        if run.waited is not None:
            cause = f"{doing} hung, or is too slow: it was still here after {run.waited:g} s."
            fix = "Remove what it waits for, or do the slow work before packing."
            yield Finding("error", "hang", file, line, cause, fix)
            return
        cause = f"{doing} took the worker down with {describe_exit(run.status)}."
        if not dump and (last_words := run.output.strip().rpartition("\n")[2][:200]):
            cause += f" Its last output: {last_words}"
        fix = "Check the native library that is called here, and its version. -v shows the output."
        if run.status >= 0:
            fix = "Remove the call that ends the process, such as `os._exit`. -v shows the output."
        yield Finding("error", "crash", file, line, cause, fix)
