"""What a worker can learn about the TorchServe process that started it."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from ..host.machine import ALL_WORKERS, server_pid

DEFAULT_REPLY_LIMIT = 6_553_500
_DEFAULT_MANAGEMENT_PORT = 8081
_OUR_MAIN_CLASS = "pixserve.Server"
_PLUGIN = "pixserve-plugin.jar"
_MAIN_CLASSES = {"org.pytorch.serve.ModelServer", _OUR_MAIN_CLASS}


def count_workers() -> int:
    """Returns how many this model has, and notes how many all models have, in `ALL_WORKERS`."""
    frontend, paths = _frontend(), []
    for child in frontend.children() if frontend else ():
        with suppress(psutil.Error):
            if any(word.endswith("model_service_worker.py") for word in child.cmdline()):
                paths.append(child.environ().get("PYTHONPATH"))  # which has its model's folder
    os.environ[ALL_WORKERS] = str(len(paths))
    return paths.count(_own_path()) or 1


@cache
def _own_path() -> str | None:
    return os.environ.get("PYTHONPATH")


def reply_limit() -> int:
    """`max_response_size`. A larger reply would get the worker killed."""
    frontend = _frontend()
    if frontend is None:
        return int(os.environ.get("TS_MAX_RESPONSE_SIZE", DEFAULT_REPLY_LIMIT))
    limit = _property(frontend, "max_response_size")
    return int(limit) if limit.isdecimal() else DEFAULT_REPLY_LIMIT


def management_port() -> int:
    frontend = _frontend()
    address = _property(frontend, "management_address") if frontend else ""
    return urlsplit(address).port or _DEFAULT_MANAGEMENT_PORT


def lacks_our_plugin() -> bool:
    """Whether it was started with our configuration, from a folder where the plugin is not."""
    frontend = _frontend()
    if frontend is None or has_our_launcher():
        return False
    properties = _properties(frontend)
    if "plugins_path" not in properties or "pixserve" not in properties.get(
        "system_metrics_cmd", ""
    ):
        return False
    with suppress(psutil.Error, ValueError):
        words, start = frontend.cmdline(), frontend.cwd()
        entries = words[words.index("-cp") + 1].split(os.pathsep)
        return not any(
            Path(start, each).with_name(_PLUGIN).is_file() for each in entries if each.endswith("*")
        )
    return False


def is_present() -> bool:
    return _frontend() is not None


@cache
def has_our_launcher() -> bool:
    frontend = _frontend()
    return frontend is not None and _OUR_MAIN_CLASS in frontend.cmdline()


def stop() -> None:
    """Ends the server that this worker belongs to."""
    if frontend := _frontend():
        time.sleep(1)  # for it to log this worker's last lines
        frontend.kill()  # asked politely, it would wait for this very worker


def parse_properties(text: str) -> dict[str, str]:
    lines = re.sub(r"\\\n\s*", "", "\n".join(text.splitlines())).splitlines()
    pairs = (re.fullmatch(r"\s*([^#!\s=:][^\s=:]*)\s*[=:]?\s*(.*?)\s*", line) for line in lines)
    return {pair[1]: pair[2] for pair in pairs if pair}


def _property(frontend: psutil.Process, name: str) -> str:
    properties = _properties(frontend)
    if properties.get("enable_envvars_config", "").lower() == "true":
        return os.environ.get(f"TS_{name.upper()}", properties.get(name, ""))
    return properties.get(name, "")


def _properties(frontend: psutil.Process) -> dict[str, str]:
    with suppress(OSError, psutil.Error):
        words = frontend.cmdline()
        name = words[words.index("-f") + 1] if "-f" in words else "config.properties"
        path = Path(frontend.cwd(), os.environ.get("TS_CONFIG_FILE", name))
        return parse_properties(path.read_text(encoding="latin-1"))
    return {}


def _frontend() -> psutil.Process | None:
    with suppress(psutil.Error):
        parent = psutil.Process(server_pid())
        if _MAIN_CLASSES & set(parent.cmdline()):
            return parent
    return None
