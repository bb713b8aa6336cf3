"""Code that exits, as `logs`, `check` and a load name it."""

import json

import pytest

import pixserve
from pixserve.cli import main
from pixserve.handlers.errors import ModelError
from tests.support import UPSCALER, write

OUT, ERR = (
    f"2025-03-04T10:00:01,101 [WARN ] W-9000-m_1.0-std{s} MODEL_LOG - " for s in ("out", "err")
)
RETRY = (
    "2025-03-04T10:00:01,108 [INFO ] W-9000-m_1.0 WorkerThread - Retry worker: 9000 in 1 seconds."
)
ARGPARSE = "import argparse\nargparse.ArgumentParser().parse_args()"
CLICK = "import click\nclick.command()(lambda: None)()"


def diagnosed(tmp_path, capsys, *lines):
    assert main(["logs", str(write(tmp_path / "log", "\n".join([*lines, RETRY]))), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("stream", "line", "fix"),
    [
        (ERR, "model_service_worker.py: error: unrecognized arguments: --sock-type", "parse_args"),
        (ERR, "toon: error: the following arguments are required: --weights", "__main__"),
        (ERR, "Error: No such option: --sock-type", "__main__"),
        (ERR, "FATAL Flags parsing error: Unknown command line flag 'sock-type'", "__main__"),
        (ERR, "Set WEIGHTS first.", "sys.exit"),
        (OUT, "weights.pt not found, giving up", "sys.exit"),
    ],
)
def test_a_log_shows_the_line_with_which_a_worker_exited(tmp_path, capsys, stream, line, fix):
    found = diagnosed(tmp_path, capsys, f"{ERR}usage: toon [-h]", stream + line, f"{OUT}Bye")
    assert [each["role"] for each in found] == ["root cause", "consequence"]
    assert line in found[0]["cause"] and fix in found[0]["fix"] and "memory" not in str(found)


def test_a_warning_is_not_taken_for_a_silent_deaths_cause(tmp_path, capsys):
    (found,) = diagnosed(tmp_path, capsys, f"{ERR}a.py:1: UserWarning: old", f"{ERR} 40%|## |")
    assert "sys.exit" in found["fix"] and "memory" in found["fix"]


@pytest.mark.parametrize(
    ("code", "cause", "fix"),
    [
        (ARGPARSE, "unrecognized arguments: --sock-type", "parse_args([])"),
        (CLICK, "No such option", "__main__"),
        ("import sys\nsys.exit('no weights')", "exits (SystemExit: no weights)", "sys.exit"),
    ],
    ids=["argparse", "click", "exit"],
)
def test_check_names_the_line_that_exits(tmp_path, code, cause, fix):
    write(tmp_path / "code/inference.py", f"{code}\ndef model_fn(folder): pass")
    (error,) = (each for each in pixserve.check(tmp_path).findings if each.kind == "exit")
    assert (error.severity, error.file, error.line) == ("error", "code/inference.py", 2)
    assert cause in error.cause and fix in error.fix


def test_a_script_that_parses_the_command_line_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["pixserve", "run"])
    with pytest.raises(ModelError, match=r"s\.py line 2: it exits, because argparse reads the"):
        pixserve.load(UPSCALER, script=write(tmp_path / "s.py", ARGPARSE))
