import io
import json
import shutil
import socket
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch

import pixserve
from pixserve.checking.checker import check
from tests.servers import BIN
from tests.support import RLFN, ROOT, command, one_weight_model, write
from tests.viewer import needs_data

ECHO = "def transform_fn(model, body, content_type, accept):\n    return body\n"
SCRIPT = "code/inference.py"


def scripted(folder, code):
    write(folder / SCRIPT, code)
    return folder


def loading(folder, statement, top="import os"):
    """The statement is on line 3."""
    return scripted(folder, f"{top}\ndef model_fn(model_dir):\n    {statement}\n{ECHO}")


def expect(report, line, cause, fix, file=SCRIPT, severity="error"):
    assert any(
        (f.severity, f.file, f.line) == (severity, file, line) and cause in f.cause and fix in f.fix
        for f in report.findings
    ), str(report)


def test_the_beginners_four_faults_are_named_in_one_run(tmp_path):
    archive = tmp_path / "model.tar.gz"
    subprocess.run([sys.executable, ROOT / "examples/beginner/pack.py", archive], check=True)
    done = command("check", archive, "--json")
    errors = [f for f in json.loads(done.stdout)["findings"] if f["severity"] == "error"]
    assert [(f["kind"], f["line"]) for f in errors] == [
        ("wrong-path", 10),
        ("undefined-name", 14),
        ("undefined-name", 14),
        ("pil-input", 18),
        ("tensor-save", 23),
    ]
    assert done.returncode == 1 and "runs the archive's code" in done.stderr


@pytest.mark.parametrize(
    ("statement", "cause", "fix"),
    [
        ("json.loads('1')", "`json` is used", "import json"),
        ("import skimage", "imports `skimage`", "scikit-image"),
        ("open(model_dir + '/best.pt')", "holds net.pt", '"net.pt"'),
        ("open('/home/ann/net.pt')", "absolute path", '"net.pt"'),
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault", "native"),
        ("import time; time.sleep(600)", "hung", "waits"),
    ],
)
def test_faults_at_load(tmp_path, statement, cause, fix):
    write(tmp_path / "net.pt", "weights")
    timeout = 1 if cause == "hung" else None
    expect(check(loading(tmp_path, statement), timeout=timeout), 3, cause, fix)


def test_a_download_is_refused_before_it_connects(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        fetch = f"urlopen('http://127.0.0.1:{server.getsockname()[1]}/w')"
        report = check(loading(tmp_path, fetch, "from urllib.request import urlopen"))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    expect(report, 3, "downloads at load", "Pack")


def test_a_wrapping_folder_and_the_conflicting_hooks_inside_it(tmp_path):
    scripted(tmp_path / "model", f"{ECHO}def input_fn(body): pass\n")
    report = check(tmp_path)
    expect(report, None, "inside model/", "-C model/", file="model/")
    expect(report, 1, "both transform_fn", "Keep")
    expect(report, 3, "number of parameters", "input_fn(body, content_type)")


def test_cuda_code_and_the_mismatched_weights_behind_it(tmp_path):
    torch.save(torch.nn.Conv2d(3, 4, 1).state_dict(), tmp_path / "w.pt")
    code = "net = torch.nn.Conv2d(3, 3, 1).cuda()\n    net.load_state_dict(torch.load('w.pt'))"
    report = check(loading(tmp_path, code, "import torch"))
    expect(report, 3, "needs CUDA", "is_available")
    expect(report, 4, "size mismatch", "trained with")


@pytest.mark.parametrize(
    ("result", "cause", "fix"),
    [
        ("1 / 0", "ZeroDivisionError", "Correct"),
        ("model(pixels.permute(2, 0, 1))", "dtype", ".float()"),
        ("model(pixels / 255)", "shape", "permute"),
        ("torch.ops.absent.blur(pixels)", "operator", "registers"),
    ],
)
@pytest.mark.slow
def test_faults_on_the_first_request(tmp_path, result, cause, fix):
    code = f"""\
        import io, numpy, torch, PIL.Image
        def model_fn(folder): return torch.nn.Conv2d(3, 3, 1)
        def input_fn(body, kind): return torch.tensor(numpy.array(PIL.Image.open(io.BytesIO(body))))
        def predict_fn(pixels, model): return {result}
    """
    expect(check(scripted(tmp_path, code)), 4, cause, fix)


def test_limits_and_formats_of_the_target(tmp_path):
    scripted(tmp_path, "def model_fn(folder): pass\n" + ECHO.replace("n body", "n bytes(5 << 20)"))
    assert check(tmp_path).findings == []
    write(tmp_path / "code/requirements.txt", "onnxruntime==1.16.3")
    (tmp_path / "net.onnx").write_bytes(b"\x08\x0a")
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as program:
        program.writestr("net/models/model.json", "{}")
    report = check(tmp_path, endpoint="serverless", workers=200, memory_mb=1024)
    expect(report, 2, "5,242,880 bytes", "JPEG")
    expect(report, None, "200 workers", "at most")
    expect(report, None, "version 10", "newer", file="net.onnx")
    expect(report, None, ".pt2 format", "torch 2.6", file="net.pt2")


@pytest.mark.parametrize(
    ("name", "type", "cause"),
    [("../x", tarfile.REGTYPE, "outside the archive"), ("x", tarfile.SYMTYPE, "a link")],
)
def test_unsafe_archives(tmp_path, name, type, cause):
    member = tarfile.TarInfo(name)
    member.type = type
    with tarfile.open(tmp_path / "m.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    expect(check(tmp_path / "m.tar.gz"), None, cause, "Pack", file="m.tar.gz")


def test_a_bomb_and_a_damaged_archive(tmp_path):
    member = tarfile.TarInfo("x")
    member.size = 2**32
    (tmp_path / "bomb.tar").write_bytes(member.tobuf())
    (tmp_path / "cut.mar").write_bytes(b"PK\x03\x04")
    expect(check(tmp_path / "bomb.tar"), None, "times its size", "Pack", file="bomb.tar")
    expect(check(tmp_path / "cut.mar"), None, "damaged", "again", file="cut.mar")


def test_a_good_script_raises_no_alarm(tmp_path):
    code = """\
        import io, torch
        from numpy import *
        from PIL import Image
        from sagemaker_inference import encoder
        try:
            import absent
        except ImportError:
            pass
        def train(): import wandb; torch.load("/home/ann/data.pt")
        def model_fn(folder, context):
            open("/opt/ml/model/code/inference.py").close()
            net = torch.nn.Conv2d(3, 3, 1)
            return net.cuda() if torch.cuda.is_available() else net
        def input_fn(body, kind):
            if kind != "image/jpeg":
                raise ValueError(kind)
            return torch.tensor(array(Image.open(io.BytesIO(body)))).permute(2, 0, 1) / 255
        def output_fn(result, accept): return encoder.encode(result.numpy(), accept)
        if __name__ == "__main__":
            train()
    """
    report = check(scripted(tmp_path, code))
    assert report.findings == [] and report.answered


def test_a_model_that_takes_no_image_is_proved_by_a_sample(tmp_path):
    code = "import json\ndef model_fn(f): pass\n" + ECHO.replace(
        "n body", "n json.loads(body)['a']"
    )
    report = check(scripted(tmp_path, code))
    assert report.ok and not report.answered and "--sample" in str(report)
    assert check(tmp_path, sample=write(tmp_path / "good.json", '{"a": 1}')).answered
    expect(check(tmp_path, sample=write(tmp_path / "bad.json", "{}")), 4, "KeyError", "Correct")


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="TorchServe calls torch.jit.load")
def test_a_stock_mar_passes(tmp_path):
    torch.jit.script(torch.nn.Conv2d(3, 3, 1)).save(tmp_path / "net.pt")
    handler = """\
        import io, numpy, torch, PIL.Image
        from ts.torch_handler.base_handler import BaseHandler
        class Handler(BaseHandler):
            def preprocess(self, rows):
                image = PIL.Image.open(io.BytesIO(rows[0]["data"])).resize((8, 8))
                return torch.tensor(numpy.array(image)).permute(2, 0, 1)[None] / 255
    """
    write(tmp_path / "handler.py", handler)
    flags = ["--model-name=stock", "-v1", "--serialized-file=net.pt", "--handler=handler.py"]
    subprocess.run(
        [BIN / "torch-model-archiver", *flags], cwd=tmp_path, env={"TMPDIR": tmp_path}, check=True
    )
    report = check(tmp_path / "stock.mar")
    assert report.findings == [] and report.answered


@pytest.mark.parametrize("name", ["model.mar", "model.tar.gz"])
def test_our_own_archives_pass(tmp_path, name):
    report = check(pixserve.build("upscale-x2", tmp_path / name))
    assert report.findings == [] and "default predictor" in str(report)


def test_a_file_that_exists_only_on_this_machine(tmp_path):
    labels = write(tmp_path / "home/labels.txt", "cat")
    model = loading(tmp_path / "model", f"open(os.path.join('{labels.parent}', 'labels.txt'))")
    expect(check(model), 3, "absolute path", "Pack the file")


def test_a_load_beyond_the_archives_own_limit(tmp_path):
    manifest = {"model": {"handler": "slow.py", "configFile": "config.yaml"}}
    write(tmp_path / "MAR-INF/MANIFEST.json", json.dumps(manifest))
    write(tmp_path / "config.yaml", "startupTimeout: 1")
    write(tmp_path / "slow.py", "import time\ndef handle(x, c): return x or time.sleep(1.1)")
    expect(check(tmp_path, timeout=60), 2, "the limit is 1 s", "startupTimeout", file="slow.py")


@pytest.mark.slow
def test_a_stock_eager_mar_passes(tmp_path):
    weights, _ = one_weight_model(tmp_path)
    handler = """\
        import io, numpy, torch, PIL.Image
        from ts.torch_handler.base_handler import BaseHandler
        class Handler(BaseHandler):
            def preprocess(self, rows):
                body = rows[0].get("data") or rows[0].get("body")
                return torch.tensor(numpy.array(PIL.Image.open(io.BytesIO(body)))[None, :4, :4])
    """
    write(tmp_path / "handler.py", handler)
    flags = ["--model-name=m", "-v1", "--model-file=net.py", "--handler=handler.py"]
    words = [BIN / "torch-model-archiver", *flags, f"--serialized-file={weights}"]
    subprocess.run(words, cwd=tmp_path, env={"TMPDIR": tmp_path}, check=True)
    report = check(tmp_path / "m.mar")
    assert report.findings == [] and report.answered


def test_a_script_in_the_wrong_place(tmp_path):
    write(tmp_path / "inference.py", f"def model_fn(model_dir):\n    return 1\n{ECHO}")
    assert any("code/" in finding.fix for finding in check(tmp_path).findings)


@needs_data
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_weights_saved_on_cuda_need_map_location(tmp_path):
    shutil.copy(RLFN, tmp_path / "net.pth")
    report = check(loading(tmp_path, "torch.load(model_dir + '/net.pth')", "import torch"))
    expect(report, 3, "GPU", "map_location")


@pytest.mark.skipif(
    not hasattr(torch, "hash_tensor"), reason="needs a torch newer than the image's"
)
@pytest.mark.filterwarnings("ignore")
def test_real_exports_that_the_images_torch_cannot_load(tmp_path):
    example = torch.ones(1, 3, 8, 8)
    torch.jit.trace(torch.hash_tensor, example).save(f"{tmp_path}/traced.pt")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (example,)), tmp_path / "new.pt2")
    report = check(loading(tmp_path, "return None"))
    expect(report, None, "hash_tensor", "torch 2.6", file="traced.pt")
    expect(report, None, ".pt2 format", "torch 2.6", file="new.pt2")


@pytest.mark.slow
def test_a_script_archive_is_proved_by_its_own_warm_up_request(tmp_path):
    text = "import json\nload_model = str\ndef predict(model, body): return json.loads(body)"
    options = {
        "script": write(tmp_path / "s.py", text),
        "warm_up": write(tmp_path / "r.json", "[]"),
    }
    report = check(pixserve.build("upscale-x2", tmp_path / "model.tar.gz", **options))
    assert report.findings == [] and report.answered
