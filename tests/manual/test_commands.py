"""Runs each page's commands and Python in order, in one folder, as a new user would.

Only this is changed: ports are free ones, on loopback, and a deploy is a dry run on moto.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import boto3
import pytest

from pixserve.serving.ports import reserve
from tests.manual.pages import PAGES, name_of, steps_of
from tests.manual.user_files import provide
from tests.sagemaker.conftest import cloud  # noqa: F401
from tests.servers import BIN
from tests.viewer import DATA, needs_data

IN_CI = {"docs/client.md", "docs/http.md", "docs/tensors.md"}
RUN_ELSEWHERE = {
    r"^pip install": "tests/served/test_installed.py",
    r"^torchserve --start": "tests/served/test_plain_torchserve.py",
    r"^pixserve (delete|logs my-endpoint)|pixserve\.deploy\(|PyTorchModel\(": "tests/sagemaker",
    r"s3://": "tests/ray_engine",
}


class Reader:
    def __init__(self, folder, finds_faults):
        self.finds_faults = finds_faults
        self.folder, self.servers, self.serving, self.python = folder, ExitStack(), False, ""
        self.port, self.metrics_port = map(str, reserve("127.0.0.1", 0, 1))
        self.environment = os.environ | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PIXSERVE_SET": '{"tune_seconds": 1}',
            "PIXSERVE_MIRROR": (DATA / "weights").as_uri(),
        }

    def follow(self, language, code):
        provide(code, self.folder)
        if "8080" in code and not self.serving:
            self.follow("sh", "pixserve serve")
        code = code.replace("8080", self.port).replace("8082", self.metrics_port)
        if language == "python":
            self.python += code  # a later block may go on from an earlier one
            self.run([sys.executable, "-c", self.python])
        elif code.startswith("cd "):
            self.folder /= code[3:]
        elif re.match(r"pixserve (serve|deploy .* local)", code):
            self.servers.close()
            self.servers.enter_context(
                self.server(code.replace("0.0.0.0", "127.0.0.1") + f" --port {self.port}")
            )
            self.serving = True
        else:
            code = code.replace("curl ", "curl --fail-with-body ")
            code += " --dry-run" * code.startswith("pixserve deploy")
            self.run(["bash", "-c", code], code.startswith("pixserve check") and self.finds_faults)

    def run(self, command, must_fail=False):
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True)
        assert done.returncode == must_fail, (command, done.stdout[-2000:], done.stderr[-2000:])

    @contextmanager
    def server(self, code):
        command = ["bash", "-c", f"exec {code}"]
        with subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=-1) as process:
            try:
                assert process.stdout.readline().startswith(b"Ready at "), code
                yield
            finally:
                process.send_signal(signal.SIGINT)
                process.communicate()
        assert process.returncode == 0


@needs_data
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=name_of(page), marks=[pytest.mark.slow] * (name_of(page) not in IN_CI)
        )
        for page in PAGES
        if steps_of(page)
    ],
)
def test_a_page_works_as_written(page, tmp_path, cloud):  # noqa: F811
    trust = {"Statement": [{"Principal": {"Service": "sagemaker.amazonaws.com"}}]}
    boto3.client("iam").create_role(RoleName="MyRole", AssumeRolePolicyDocument=json.dumps(trust))
    reader = Reader(tmp_path, finds_faults=page.parent.name == "beginner")
    with reader.servers:
        for language, code in steps_of(page):
            if not any(re.search(pattern, code) for pattern in RUN_ELSEWHERE):
                reader.follow(language, code)
