"""openapi.json is valid, says what the server does, and gives a TypeScript client with no casts."""

import base64
import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import requests
import torch
from openapi_spec_validator import validate

import pixserve
from pixserve.handlers.core.options import OPTIONS
from pixserve.serving.gateway.openapi import describe
from pixserve.serving.gateway.routes import ROUTES
from tests.contract.gates import QUICK, archive
from tests.servers import ping, plain_torchserve
from tests.support import ROOT, eventually, photo, pixels_of, saved, write

TOKEN = "a-token-for-tests"
FILLER = """
    import torch

    class Filler(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(1))

        def forward(self, image, mask, level: float = 1.0, inverted: bool = False):
            return image * (1 - mask) + mask * (1 - level if inverted else level) * self.gain
"""
BEARER = {"Authorization": f"Bearer {TOKEN}"}
PNG = saved(photo())
MASK = saved(np.pad(np.full((20, 28), 255, np.uint8), ((0, 20), (0, 28))))
TEXT = base64.b64encode(PNG).decode()
INFER = {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1], "data": [TEXT]}]}
TOOLS = ["openapi-fetch@0.17.0", "openapi-typescript@7.13.0", "typescript@5.9.3"]


def closed(part):
    """So that a key which the description leaves out is a mistake."""
    if isinstance(part, list):
        return list(map(closed, part))
    if not isinstance(part, dict):
        return part
    more = {"additionalProperties": False} if "properties" in part else {}
    return more | {key: closed(value) for key, value in part.items()}


class Described:
    def __init__(self, url):
        self.url, self.document = url, requests.get(f"{url}/openapi.json", headers=BEARER).json()

    def send(self, method, path, status=200, job="", headers=None, **more):
        """Checks a JSON request, and any reply, against the description."""
        operation = self.document["paths"][path][method]
        if "json" in more and status < 400:
            content = self._resolved(operation["requestBody"])["content"]
            self._check(more["json"], content["application/json"])
        url = self.url + path.format(name="up", version="1.0", id=job, file="app.js")
        more |= {"headers": BEARER | (headers or {}), "allow_redirects": False}
        reply = requests.request(method, url, **more)
        assert reply.status_code == status, (method, path, reply.text[:300])
        due = self._resolved(operation["responses"][str(status) if status < 400 else "default"])
        if reply.content and "*/*" not in due["content"]:
            kind = reply.headers["Content-Type"].partition(";")[0]
            assert kind in due["content"], (method, path)
            if kind == "application/json":
                self._check(reply.json(), due["content"][kind])
        return reply

    def send_to_every_path(self, job=""):
        for path, operations in self.document["paths"].items():
            for method in sorted(operations.keys() - {"delete"}):
                if not re.fullmatch(r"/predictions/\w+", path):
                    body = {"data": PNG} if "requestBody" in operations[method] else {}
                    body = {"json": INFER} if path.endswith("/infer") else body
                    query = {"model_name": "up"} if path == "/invocations" else {}
                    self.send(method, path, 302 if path == "/" else 200, job, params=query, **body)
                    yield method, path

    def _resolved(self, part):
        *_, section, name = part.get("$ref", "/").split("/")
        return self.document["components"][section][name] if name else part

    def _check(self, value, media):
        whole = media["schema"] | {"components": self.document["components"]}
        jsonschema.validate(value, closed(whole))


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """A generator, one with a mask and parameters, a classifier and a model of tensors."""
    folder = tmp_path_factory.mktemp("openapi")
    torch.save({"gain": torch.ones(1)}, weights := folder / "fill.pt")
    means = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    torch.jit.script(means).save(colours := folder / "colours.pt")
    torch.export.save(
        torch.export.export(torch.nn.Linear(3, 2), (torch.zeros(1, 3),)),
        linear := folder / "linear.pt2",
    )
    plain = QUICK | {"range": "0..1"}
    labelled = {"task": "tensors", "input_size": 16, "labels": ["red", "green", "blue"]}
    models = [
        archive(folder / "up.mar"),
        archive(folder / "fill.mar", weights, plain, model_file=write(folder / "net.py", FILLER)),
        archive(folder / "colours.mar", colours, plain | labelled),
        archive(folder / "linear.mar", linear, QUICK),
    ]
    with pixserve.serve(models, port=0, token=TOKEN) as running:
        yield Described(running.url)


def test_it_is_valid_and_names_the_models_only_to_a_token(api):
    validate(api.document)
    assert {"/predictions/fill", "/predictions/linear"} < api.document["paths"].keys()
    assert requests.get(f"{api.url}/openapi.json").json() == describe()


def test_every_route_answers_as_described(api):
    asked = {"headers": {"Prefer": "respond-async"}}
    job = api.send("post", "/predictions/{name}", 202, data=PNG, **asked).json()["id"]
    api.send("get", "/jobs/{id}/events", job=job)  # which ends with the job
    for method, path in api.send_to_every_path(job):
        url = api.url + path.format(name="up", version="1", id=job, file="app.js")
        is_open = requests.request(method, url).status_code != 401
        assert is_open == (api.document["paths"][path][method].get("security") == []), path
    api.send("get", "/jobs/{id}/result", 206, job, {"Range": "bytes=0-9"})
    api.send("get", "/jobs/{id}/result", 304, job, {"If-None-Match": f'"{job}"'})
    api.send("delete", "/jobs/{id}", job=job)
    api.send("get", "/jobs/{id}", 404, job)
    api.send("post", "/v2/models/{name}/infer", 400, json={"inputs": 1})
    job = api.send("post", "/predictions/{name}", 202, data=b"junk", **asked).json()["id"]
    assert eventually(lambda: api.send("get", "/jobs/{id}", job=job).json().get("error"))["type"]


def test_each_model_answers_as_its_own_path_describes(api):
    mask = base64.b64encode(MASK).decode()
    body = {"image": TEXT, "mask": mask, "level": 0.2, "inverted": True, "format": "json"}
    filled = api.send("post", "/predictions/fill", json=body).json()["image"]
    assert pixels_of(base64.b64decode(filled))[0, 0].tolist() == [204] * 3
    assert "put" not in api.document["paths"]["/predictions/fill"]
    for format in set(OPTIONS["format"].schema["enum"]):
        api.send("put", "/predictions/up", data=PNG, params={"format": format})
    assert api.send("put", "/predictions/colours", data=PNG).json()["predictions"][0]["label"]
    api.send("post", "/predictions/colours", json={"image": TEXT})
    for key in ("instances", "inputs"):
        api.send("post", "/predictions/linear", json={key: [[1, 2, 3]]})
    with pytest.raises(jsonschema.ValidationError):
        api.send("post", "/predictions/linear", json={"inputs": [1, 2, 3]})


@pytest.mark.parametrize("name", [k for k, o in OPTIONS.items() if o.schema != {"type": "string"}])
def test_an_option_takes_what_its_schema_allows(name):
    allows = jsonschema.Draft202012Validator(OPTIONS[name].schema).is_valid
    words = [*OPTIONS["format"].schema["enum"], "keep", "strip", "all", "first", "other"]
    for value in [*words, -1, 0.0005, 0.5, 2, 100, 101, 1000, 1001]:
        try:
            assert OPTIONS[name].parse(value) == value and allows(value)
        except ValueError:
            assert not allows(value)


def test_the_plugin_carries_the_description_for_plain_torchserve():
    with zipfile.ZipFile(ROOT / "plugin/pixserve-plugin.jar") as jar:
        carried = json.loads(jar.read("pixserve/pages/openapi.json"))
    assert carried == describe(has_gateway=False), "Run scripts/build-plugin."
    validate(carried)


@pytest.mark.slow
def test_plain_torchserve_answers_as_described(tmp_path):
    archive(tmp_path / "up.mar")
    with plain_torchserve(tmp_path, "up.mar") as server:
        eventually(lambda: ping(server).ok)
        assert ("post", "/invocations") in list(Described(server.url).send_to_every_path())
        for route in (route for route in ROUTES if route.needs_gateway):
            url = server.url + route.templates[0].format(name="up", id="1")
            reply = requests.request(route.methods[0], url)
            assert not reply.ok or "TorchServe APIs" in reply.text, route.path


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js and npm")
@pytest.mark.slow
def test_a_typescript_client_needs_no_casts(api, tmp_path):
    def run(*words):
        quiet = {f"npm_config_{name}": "false" for name in ("audit", "fund", "update_notifier")}
        done = subprocess.run(
            words, cwd=tmp_path, env=os.environ | quiet, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    program = Path(shutil.copy(Path(__file__).with_name("client.ts"), tmp_path)).read_text()
    assert not re.search(r"\bas\b|\bany\b|ts-ignore|\w![.;,)]", re.sub("// .*", "", program))
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "openapi.json").write_text(json.dumps(api.document))
    files = {
        name: base64.b64encode(file).decode() for name, file in [("photo", PNG), ("mask", MASK)]
    }
    given = json.dumps({"url": api.url, "token": TOKEN, **files})
    (tmp_path / "given.ts").write_text(f"export default {given};")
    run("npm", "install", "--ignore-scripts", *TOOLS)
    run("node_modules/.bin/openapi-typescript", "openapi.json", "-o", "api.ts")
    (shown,) = re.findall(r"```ts\n(.*?)```", (ROOT / "docs/reference/http.md").read_text(), re.S)
    (tmp_path / "manual.ts").write_text(shown.replace("upscale-x2", "up"))
    run("node_modules/.bin/tsc", "--strict", "--module", "nodenext", "client.ts", "manual.ts")
    seen = json.loads(run("node", "client.js"))
    pictures = {key: pixels_of(bytes(seen.pop(key))) for key in ("raw", "form", "result")}
    assert pictures["raw"].shape == (20, 28, 3) and pictures["result"].shape == (80, 112, 3)
    assert pictures["form"][0, 0].tolist() == [204] * 3
    assert np.array_equal(pictures["form"][20:], photo()[20:])
    assert seen == {"width": 112, "label": "red", "row": 2, "error": "UnsupportedMedia 415"}
