"""Follows a page's commands and Python in order, in one folder, as a new user would.

Only this is changed: ports are free ones, on loopback, and a deploy is a dry run.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from PIL import Image

from pixserve.serving.ports import reserve
from pixserve.serving.tokens import read_tokens
from tests.manual.pages import SHOWN, steps_of
from tests.manual.user_files import provide
from tests.servers import BIN
from tests.support import write
from tests.viewer import DATA
from tests.web.browser import chromium

RUN_ELSEWHERE = {
    r"^pip install": "tests/served/test_installed.py",
    r"^torchserve --start": "tests/served/test_plain_torchserve.py",
    r"^(docker|kubectl) ": "tests/served/test_containers.py",
    r"^pixserve (delete|logs my-endpoint)|pixserve\.(deploy|Predictor)\(": "tests/sagemaker",
    r"PyTorchModel\(": "tests/sagemaker/test_sdk.py",
    r"--jobs-dir shared-jobs|^haproxy |^export PIXSERVE_JOBS_": "tests/contract/test_fleet.py",
    r"s3://": "tests/unit/test_s3.py",
}


class Reader:
    def __init__(self, folder, on_site=lambda page: None):
        """`on_site` is given the browser's page, once a recipe's web site has shown its result."""
        self.on_site = on_site
        self.folder, self.servers, self.serving, self.python = folder, ExitStack(), False, ""
        free = map(str, reserve("127.0.0.1", 0, 2))
        self.ports = dict(zip(("8080", "8082", "3000"), free, strict=True))
        self.environment = os.environ | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PIXSERVE_SET": '{"tune_seconds": 1}',
            "PIXSERVE_MIRROR": (DATA / "weights").as_uri(),
        }

    def follow_page(self, page):
        for language, code in steps_of(page):
            if not any(re.search(pattern, code) for pattern in RUN_ELSEWHERE):
                self.follow(language, code)

    def follow(self, language, code):
        provide(code, self.folder)
        if "8080" in code and not self.serving:
            self.follow("sh", "pixserve serve")
        code = self._on_our_ports(code)
        if language == "python":
            self.python += code  # a later block may go on from an earlier one
            self._run([sys.executable, "-c", self.python])
        elif code.startswith("cd "):
            self.folder /= code[3:]
        elif code.startswith("python -m http.server"):
            self._try_the_site(code)
        elif re.match(r"pixserve (serve|deploy .* local)", code):
            self.servers.close()
            code = code.replace("0.0.0.0", "127.0.0.1") + f" --port {self.ports['8080']}"
            self.servers.enter_context(self._server(code, b"Ready at "))
            self.serving = True
        else:
            code = re.sub(r"^curl (?!-f )", "curl --fail-with-body ", code)
            code += " --dry-run" * code.startswith("pixserve deploy")
            self._run(["bash", "-c", code], must_fail="check broken" in code)
            for name in re.findall(r" -o (\S+\.(?:png|jpg|webp|gif))", code):
                Image.open(self.folder / name).load()

    def _on_our_ports(self, text):
        return re.sub("|".join(self.ports), lambda port: self.ports[port[0]], text)

    def _try_the_site(self, code):
        (token,) = read_tokens(self.folder / "tokens.yaml")
        html = self._on_our_ports(SHOWN["site/index.html"]).replace("TOKEN", token.secret)
        write(self.folder / "site/index.html", html)
        provide("photo.jpg", self.folder)
        with self._server(code, b"Serving HTTP"), chromium() as browser:
            page = browser.new_page(viewport={"width": 520, "height": 400})
            page.goto(f"http://127.0.0.1:{self.ports['3000']}")
            page.set_input_files("input", self.folder / "photo.jpg")
            assert page.wait_for_selector("p:not(:empty)").text_content() == "Done."
            width = page.wait_for_function("() => document.images[0].naturalWidth").json_value()
            assert width == 2 * Image.open(self.folder / "photo.jpg").width
            self.on_site(page)

    def _run(self, command, must_fail=False):
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True)
        assert done.returncode == must_fail, (command, done.stdout[-2000:], done.stderr[-2000:])

    @contextmanager
    def _server(self, code, greeting):
        variables = self.environment | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(
            shlex.split(code), cwd=self.folder, env=variables, stdout=-1
        ) as process:
            try:
                assert process.stdout.readline().startswith(greeting), code
                yield
            finally:
                process.terminate()  # a shell's background job ignores SIGINT
                process.communicate()
        assert process.returncode == (0 if code.startswith("pixserve") else -signal.SIGTERM)
