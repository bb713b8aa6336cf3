"""Wrote v1/, and is kept to show how. It refuses any source but that of commit 37e1369.

Copy tests/compat into a clone of that commit, and run `python -m tests.compat.write_v1` there.
It starts a local Ray, since that release writes to S3 in no other way.
"""

import argparse
import ast
import dataclasses
import hashlib
import inspect
import io
import json
import os
import shutil
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from email.message import Message
from importlib import import_module
from pathlib import Path
from unittest import mock
from urllib.response import addinfourl

import numpy as np
import onnx
import torch
import yaml
from botocore.client import BaseClient
from onnx import helper, numpy_helper
from werkzeug.serving import make_server

import pixserve
from pixserve.handlers import ImageHandler, Settings, errors
from pixserve.handlers.architectures.compact import Compact
from tests.compat.released import PLAIN, SCRIPT, V1, parameters_of, parse_only
from tests.sagemaker.cloud import BUCKET, REGION, ROLE, Cloud
from tests.support import ROOT, photo, saved, write

COMMIT = "37e1369"
MODULES = [
    "pixserve",
    "pixserve.handlers",
    "pixserve.handlers.errors",
    "pixserve.handlers.architectures",
    "pixserve.handlers.architectures.animegan",
    "pixserve.handlers.architectures.compact",
    "pixserve.handlers.runtimes.interface",
    "pixserve.handlers.sagemaker.hooks",
]
# Of these modules, only the names given here were offered.
ONLY = {
    "pixserve.handlers.architectures": ["Architecture", "Traits"],
    "pixserve.handlers.runtimes.interface": ["Runtime"],
}
# The constructors of these take internal types, so their members are read from real objects.
NOT_CONSTRUCTED = {"Server", "Pipeline", "ImageHandler"}
HANDLER_METHODS = """preprocess inference postprocess initialize handle describe describe_handle
    warm_up"""
HANDLER_ATTRIBUTES = "pipeline served settings model device context manifest"
SERVER = """url port names pid metrics_url management_url grpc_port prediction_url worker_pids
    replace wait stop __enter__ __exit__"""
TENSOR_MODEL = "__call__ infer decode process describe warnings fingerprint settings"
HEADING = f"""\
# The interface of commit {COMMIT}, as write_v1.py found it. Do not edit.
# A default of ... is one that has no literal.
"""
HOOK = """
    from PIL import ImageOps

    import pixserve.handlers


    class Mirror(pixserve.handlers.ImageHandler):
        def preprocess(self, picture):
            return picture.noting({"Hook": "mirror"})

        def postprocess(self, picture):
            return ImageOps.mirror(picture.to_pil())
"""


def signature(function):
    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | int | float | None):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    text = str(inspect.Signature(list(map(plain, parameters_of(function)))))
    return text.replace("=Ellipsis", "=...")


def members(thing, names=None):
    """Without `names`, it takes all that pixserve's own classes declare in public."""
    kind = thing if isinstance(thing, type) else type(thing)
    if names is None:
        ours = [base for base in kind.__mro__ if base.__module__.startswith("pixserve")]
        fields = list(getattr(kind, "__dataclass_fields__", ()))
        methods = [name for base in ours for name in vars(base) if name not in fields]
        names = methods if thing is kind else fields + methods
        names = [n for n in names if n[0] != "_" or n in {"__call__", "__enter__", "__exit__"}]
    found = {name: getattr(thing, name) for name in names}
    return {k: signature(v) if inspect.isroutine(v) else "attribute" for k, v in found.items()}


def public_names(module):
    if module.__name__ in ONLY:
        return ONLY[module.__name__]
    if hasattr(module, "__all__"):
        return list(module.__all__)
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        names += [target.id for target in getattr(node, "targets", ())]
        names += [node.name] if hasattr(node, "name") else []
    return [name for name in names if name[0] != "_"]


def python_lists():
    lists = {key: {} for key in ("exports", "names", "dataclasses", "errors")}
    names = lists["names"]
    for module in map(import_module, MODULES):
        if hasattr(module, "__all__"):
            lists["exports"][module.__name__] = public_names(module)
        for name in public_names(module):
            thing, key = getattr(module, name), f"{module.__name__}:{name}"
            names[key] = signature(thing) if inspect.isfunction(thing) else "attribute"
            if not isinstance(thing, type) or name in NOT_CONSTRUCTED:
                continue
            if issubclass(thing, Exception):
                if module is errors:
                    lists["errors"][name] = {
                        "base": thing.__base__.__name__,
                        "status": thing.status,
                    }
                continue
            names[key] = signature(thing)
            names |= {f"{key}.{inner}": text for inner, text in members(thing).items()}
            if dataclasses.is_dataclass(thing):
                lists["dataclasses"][key] = [field.name for field in dataclasses.fields(thing)]
    names["pixserve:PixserveError.as_json"] = signature(errors.PixserveError.as_json)
    return lists | {"settings": dataclasses.asdict(Settings())}


def command_lists():
    commands = {}
    for name, parser in parse_only("config")[0]._subparsers._group_actions[0].choices.items():
        commands[name] = found = {"required": [], "repeats last": False, "flags": {}}
        for action in parser._actions[1:]:
            if not action.option_strings:
                found["required"] += [] if action.nargs == "*" else [action.metavar]
                found["repeats last"] = action.nargs in ("*", "+")
                continue
            found["required"] += [action.option_strings[0], "OUT"] if action.required else []
            takes = {0: "nothing", "?": "text or nothing"}.get(action.nargs, "text")
            facts = {
                "takes": {int: "integer", float: "number"}.get(action.type, takes),
                "choices": action.choices,
                "default": action.default if type(action.default) in (int, str) else None,
                "repeats": isinstance(action, argparse._AppendAction) or None,
                "hidden": action.help == argparse.SUPPRESS or None,
            }
            facts = {key: value for key, value in facts.items() if value is not None}
            found["flags"][" ".join(action.option_strings)] = facts
    return commands


def object_lists(scratch, server):
    script = write(scratch / "script.py", SCRIPT)
    broken = write(scratch / "broken/code/inference.py", "def model_fn(folder): return undefined")
    report = pixserve.check(broken.parents[1])
    handler = members(ImageHandler, HANDLER_METHODS.split())
    return {
        "load of a generator": members(pixserve.load(**PLAIN)) | {"settings": "attribute"},
        "load of a classifier": members(pixserve.load(V1 / "classifier.mar"), TENSOR_MODEL.split()),
        "load of a script": members(pixserve.load(script=script)),
        "run": members(pixserve.run("upscale-x2", V1 / "photo.png", scratch / "a.png", **PLAIN)),
        "check": members(report),
        "finding": members(report.findings[0]),
        "serve": members(server, SERVER.split()),
        "initialized handler": handler | dict.fromkeys(HANDLER_ATTRIBUTES.split(), "attribute"),
    }


def write_json(path, value):
    write(path, json.dumps(value, indent=2) + "\n")


def write_upscaler(scratch):
    settings = {"max_side": 32, "max_pixels": 10_000, "max_queue": 7, "batch_delay_ms": 5, **PLAIN}
    hook = write(scratch / "mirror.py", HOOK)
    archive = pixserve.build(
        "upscale-x2", V1 / "upscaler.mar", handler=hook, name="old", **settings
    )
    pixserve.load(archive)(V1 / "photo.png").save(V1 / "upscaler.png")


def write_classifier(scratch):
    """Its scores are the means of the three channels."""
    nodes = [
        helper.make_node("GlobalAveragePool", ["image"], ["means"]),
        helper.make_node("Reshape", ["means", "shape"], ["scores"]),
    ]
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("image", [1, 3, 8, 8]), ("scores", [1, 3]))
    ]
    shape = numpy_helper.from_array(np.array([1, 3], np.int64), "shape")
    graph = helper.make_graph(nodes, "colours", *ports, [shape])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, scratch / "colours.onnx")
    settings = {"labels": ["red", "green", "blue"], "top_k": 2, "range": "0..1"}
    pixserve.build(scratch / "colours.onnx", V1 / "classifier.mar", **settings)


def write_journal(scratch):
    folder = scratch / "folder"
    (folder / "deep").mkdir(parents=True)
    for name in ("a.jpg", "deep/b.jpg"):
        (folder / name).write_bytes(saved(photo(12, 16), "JPEG"))
    pixserve.run("upscale-x2", folder, folder, **PLAIN)
    shutil.copytree(folder, V1 / "folder")


def write_downloads(scratch):
    torch.manual_seed(0)
    torch.save(Compact(4, 1, 2).state_dict(), file := io.BytesIO())
    weights = file.getvalue()
    listing = json.dumps({"sha": "0" * 40, "siblings": [{"rfilename": "tiny.pt"}]}).encode()

    def answer(opener, request, **_):
        body = listing if "/api/" in request.full_url else weights
        return addinfourl(io.BytesIO(body), Message(), request.full_url, 200)

    url = "https://models.example/tiny.pt"
    checksum = hashlib.sha256(weights).hexdigest()
    addresses = [url, f"{url}#sha256={checksum}", "hf://example/tiny/tiny.pt", "hf://example/tiny"]
    with mock.patch("urllib.request.OpenerDirector.open", answer):
        for address in addresses:
            model = pixserve.load(address, **PLAIN)
    model(V1 / "photo.png").save(V1 / "downloads.png")
    shutil.copytree(scratch / "cache/downloads", V1 / "downloads")
    write_json(V1 / "downloads.json", addresses)


@contextmanager
def moto(scratch):
    cloud = Cloud(scratch)
    server = make_server("127.0.0.1", 0, cloud, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    variables |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
    }
    with mock.patch.dict(os.environ, variables, clear=True):
        yield cloud
    server.shutdown()


def write_deployment(cloud):
    """Keeps the record, and the requests that made all else, so that a test can send them again."""
    calls, send = [], BaseClient._make_api_call

    def noted(client, operation, request):
        if operation.startswith(("Create", "Put", "Register")):
            kept = {key: request[key] for key in ("Bucket", "Key") if key in request}
            kept = kept if operation == "PutObject" else request
            calls.append([client.meta.service_model.service_name, operation, kept])
        return send(client, operation, request)

    options = {"instance_type": "ml.c5.xlarge", "max_instances": 2, "skip_check": True, **PLAIN}
    with mock.patch.object(BaseClient, "_make_api_call", noted):
        pixserve.deploy("upscale-x2", name="old", role=ROLE, **options)
    record = cloud.read(f"s3://{BUCKET}/pixserve/old/deployment.json")
    (V1 / "deployment.json").write_bytes(record)
    write_json(V1 / "deployment-requests.json", calls)


def write_s3_result(cloud):
    s3 = cloud.client("s3")
    s3.create_bucket(Bucket="photos", CreateBucketConfiguration={"LocationConstraint": REGION})
    s3.put_object(Bucket="photos", Key="in/a.png", Body=(V1 / "photo.png").read_bytes())
    places = ("s3://photos/in", "s3://photos/in/out")
    pixserve.run("upscale-x2", *places, engine="ray", workers=1, **PLAIN)
    result = s3.get_object(Bucket="photos", Key="in/out/a.png")
    (V1 / "s3-result.png").write_bytes(result["Body"].read())
    write_json(V1 / "s3-result.json", {key: result[key] for key in ("ContentType", "Metadata")})


def write_interface(scratch, server):
    lists = python_lists() | {"objects": object_lists(scratch, server)}
    text = yaml.safe_dump(lists, sort_keys=False, width=1000)
    commands = {"commands": command_lists()}
    text += yaml.safe_dump(commands, sort_keys=False, width=1000, default_flow_style=None)
    write(V1 / "interface.yaml", HEADING + text)


def main():
    unchanged = ["git", "diff", "--quiet", COMMIT, "--", ".", ":!tests/compat"]
    if subprocess.run(unchanged, cwd=ROOT).returncode or ROOT not in Path(errors.__file__).parents:
        raise SystemExit(f"Run this in a clone of commit {COMMIT}, with its own pixserve.")
    if any(ROOT.glob("handlers/**/*.so")):
        raise SystemExit("Remove the compiled kernels, which would travel in the archives.")
    shutil.rmtree(V1, ignore_errors=True)
    V1.mkdir()
    (V1 / "photo.png").write_bytes(saved(photo(48, 64)))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ.pop("HF_ENDPOINT", None)
        os.environ |= {"PIXSERVE_CACHE": str(scratch / "cache"), "no_proxy": "127.0.0.1"}
        for step in (write_upscaler, write_classifier, write_journal, write_downloads):
            step(scratch)
        with pixserve.serve(port=0, **PLAIN) as server, moto(scratch) as cloud:
            cloud.stand_in = server
            write_interface(scratch, server)
            write_deployment(cloud)
            write_s3_result(cloud)


if __name__ == "__main__":
    main()
