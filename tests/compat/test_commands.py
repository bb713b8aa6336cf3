"""The released commands, flags, settings and environment variables."""

import json
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
import yaml

import pixserve
from pixserve.handlers.core.settings import Settings
from tests.compat.released import PLAIN, ROLE, V1, as_tar, parse_only, status_of
from tests.support import one_weight_model, photo, pixels_of, saved, write

SHOWN = yaml.safe_load(Path(__file__).with_name("commands.yaml").read_bytes())
COMMANDS = SHOWN["commands"]
FP32 = ("--set", "runtime=torch", "--set", "precision=fp32")
SAMPLES = {"integer": ("7", 7), "number": ("7.5", 7.5), "text": ("17", "17")}
# Each setting's text in the manual, and the value that it stands for.
SPELLINGS = {
    "task": {"pictures": "pictures", "mask": "mask", "tensors": "tensors"},
    "range": {text: text for text in ("0..1", "-1..1", "0..255")},
    "output_range": {"0..255": "0..255"},
    "align_corners": {"false": False},
    "model_args": {"{scale: 4}": {"scale": 4}},
    "input_size": {"64x32": "64x32"},
    "inputs": {"{steps: 4}": {"steps": {"default": 4}}},
    "output": {"matte": "matte"},
    "region": {"faces": "faces"},
    "face_detector": {"own.onnx": "own.onnx"},
    "labels": {"labels.txt": "labels.txt"},
    "mean": {"imagenet": (0.485, 0.456, 0.406), "0.1,0.2,0.3": (0.1, 0.2, 0.3)},
    "std": {"imagenet": (0.229, 0.224, 0.225)},
    "runtime": {
        name: name
        for name in (
            *("native", "torch", "cudagraph", "onnxruntime", "openvino", "compile", "litert"),
            "tensorflow",
        )
    },
    "precision": {name: name for name in ("fp32", "bf16", "fp16", "int16", "int8")},
    "device": {name: name for name in ("cpu", "cuda", "cuda:1", "mps")},
}


def values_of(command, *words):
    """What a command would run with. The names of the values are pixserve's own business."""
    _, values, unknown = parse_only(command, *COMMANDS[command]["required"], *words)
    assert unknown == []
    # `serve` leaves a flag that nothing gives to the default of the function that it calls.
    usual = pixserve.serve.__kwdefaults__ if command == "serve" else {}
    return {key: usual.get(key) if value is None else value for key, value in vars(values).items()}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_help(command, capsys):
    assert status_of(command, "--help") == 0
    shown = set(re.findall(r"(?<![\w-])--?[\w-]+", capsys.readouterr().out))
    listed = {flag for names in COMMANDS[command]["flags"] for flag in names.split()}
    assert (listed | {"-v", "--verbose"}) - shown == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_takes_what_it_took_and_keeps_its_default(command):
    bare = values_of(command)

    def changed_by(*words):
        found = {k: v for k, v in values_of(command, *words).items() if v != bare.get(k)}
        assert len(found) == 1, words
        return found.popitem()

    for names, facts in COMMANDS[command]["flags"].items():
        for flag in names.split():
            if facts["takes"].endswith("nothing"):
                assert changed_by(flag)[1], flag
            if facts["takes"] == "nothing":
                continue
            samples = [SAMPLES[facts["takes"].split()[0]]]
            if "choices" in facts:
                samples = [(x, x) for x in facts["choices"] if x != facts.get("default")]
            for word, meant in samples:
                key, value = changed_by(flag, word)
                assert str(meant) in str(value), flag
            if "default" in facts:
                assert bare[key] == values_of(command, flag, facts["default"])[key], flag
            if facts.get("repeats"):
                assert len(changed_by(flag, "a=1", flag, "b=2")[1]) == 2, flag


@pytest.mark.parametrize("command", [name for name in COMMANDS if COMMANDS[name]["repeats last"]])
def test_commands_that_take_several_files(command):
    words = [word for word in COMMANDS[command]["required"] if word not in {"-o", "OUT"}]
    flags = COMMANDS[command]["required"][len(words) :]
    _, values, unknown = parse_only(command, *words, "one", "two", *flags)
    assert unknown == []
    assert any(isinstance(v, list) and v[-2:] == ["one", "two"] for v in vars(values).values())


def test_the_installed_program_tells_its_version():
    program = Path(sysconfig.get_path("scripts"), "pixserve")
    for start in ([program], [sys.executable, "-m", "pixserve"]):
        said = subprocess.check_output([*start, "--version"], text=True)
        assert said.split() == ["pixserve", pixserve.__version__]


def test_run_takes_a_users_class_and_exits_with_1_if_a_file_fails(tmp_path, capsys):
    weights, code = one_weight_model(tmp_path, "return 1 - image * self.gain")
    (tmp_path / "a.png").write_bytes(saved(photo()))
    model = ("run", weights, "--model-file", f"{code}:Net", "--set", "range=0..1", *FP32)
    assert status_of(*model, tmp_path / "a.png", "-o", tmp_path / "b.png") == 0
    assert (pixels_of(tmp_path / "b.png") == 255 - photo()).all()
    bad = write(tmp_path / "bad.png", "no picture")
    assert status_of(*model, bad, tmp_path / "a.png", "-o", tmp_path / "out") == 1
    assert "bad.png" in capsys.readouterr().err and (tmp_path / "out/a.png").is_file()


def test_set_outranks_the_config_file_which_outranks_the_archive(tmp_path):
    def width(*flags):
        out = tmp_path / f"{len(flags)}.png"
        assert status_of("run", V1 / "upscaler.mar", V1 / "photo.png", "-o", out, *flags) == 0
        return pixels_of(out).shape[1] // 2

    config = ("--config", write(tmp_path / "settings.yaml", "max_side: 24"))
    assert [width(), width(*config), width(*config, "--set", "max_side=none")] == [32, 24, 64]


def test_a_mistake_prints_its_cause_and_exits_with_1(tmp_path, capsys):
    words = ("run", "upscale-x2", V1 / "photo.png", "-o", tmp_path / "a.png")
    assert status_of(*words, "--set", "max_sid=3") == 1
    said = capsys.readouterr().err
    assert "max_side" in said and "Traceback" not in said


def test_build_writes_the_documented_layout(tmp_path):
    archive = tmp_path / "model.tar.gz"
    words = ("build", V1 / "upscaler.mar", "-o", archive, "--name", "rebuilt")
    assert status_of(*words) == 0
    with tarfile.open(archive) as tar:
        names = tar.getnames()
        manifest = json.load(tar.extractfile("MAR-INF/MANIFEST.json"))
        config = yaml.safe_load(tar.extractfile("model-config.yaml"))
    assert {name.split("/")[0] for name in names} >= {"_pixserve_handlers", "model-weights"}
    assert {"pixserve_entry.py", "code/inference.py", "user-files/mirror.py"} <= set(names)
    assert manifest["model"]["modelName"] == "rebuilt"
    assert config["pixserve"].items() >= {"max_side": 32, "max_queue": 7}.items()
    assert config["pixserveFiles"]["handler"] == "user-files/mirror.py"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (
            {"instance_count": 2, "max_instances": 13, "scaling_target": 77},
            ['"InitialInstanceCount": 2', '"MaxCapacity": 13', '"TargetValue": 77'],
        ),
        (
            {"data_capture": "s3://kept/here", "capture_percent": 33, "image_uri": "own/image"},
            ["s3://kept/here", '"InitialSamplingPercentage": 33', "own/image"],
        ),
        (
            {"serverless": True, "serverless_memory_mb": 3072, "max_concurrency": 9},
            ['"MemorySizeInMB": 3072', '"MaxConcurrency": 9', '"PIXSERVE_ENDPOINT": "serverless"'],
        ),
        ({"asynchronous": True}, ["AsyncInferenceConfig", '"PIXSERVE_ENDPOINT": "async"']),
    ],
    ids=["scaling", "capture", "serverless", "async"],
)
def test_deploys_keywords_reach_its_plan(aws, tmp_path, capsys, options, said):
    archive = as_tar(V1 / "upscaler.mar", tmp_path)
    instance = {} if "serverless" in options else {"instance_type": "ml.c5.xlarge"}
    pixserve.deploy(archive, role=ROLE, skip_check=True, dry_run=True, **instance, **options)
    plan = capsys.readouterr().out
    assert [text for text in said if text not in plan] == []


def test_bench_as_json(capsys):
    assert status_of("bench", "upscale-x2", "--size", 32, "--json", *FP32) == 0
    report = json.loads(capsys.readouterr().out)
    assert report.keys() >= {"architecture", "size", "cpu", "device", "threads", "chosen", "trials"}
    assert (report["size"], report["chosen"]) == ("32x32", PLAIN)
    keys = {"runtime", "precision", "milliseconds", "decibels", "skipped"}
    assert report["trials"][0].keys() >= keys


def test_doctor_as_json(capsys):
    status = status_of("doctor", "--json")
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["ok"] else 1)
    assert report["items"][0].keys() >= {"name", "status", "found", "fix"}
    assert {"Python", "Java", "torch", "torchserve"} <= {item["name"] for item in report["items"]}


def test_logs_as_json(tmp_path, capsys):
    log = """\
        Traceback (most recent call last):
          File "/opt/ml/model/code/inference.py", line 7, in predict_fn
        NameError: name 'io' is not defined
    """
    assert status_of("logs", write(tmp_path / "ts_log.log", log), "--json") == 0
    [found] = json.loads(capsys.readouterr().out)
    assert found.keys() >= {"role", "cause", "fix", "file", "line", "count"}
    assert (found["line"], found["count"]) == (7, 1) and "import io" in found["fix"]


@pytest.mark.parametrize("name", SHOWN["settings"])
def test_every_setting_keeps_its_default_and_its_values(name):
    default = SHOWN["settings"][name]
    assert getattr(Settings(), name) == default
    for text, meant in SPELLINGS.get(name, {"1024": 1024}).items():
        changed = Settings().updated({name: text})
        assert getattr(changed, name) == meant
        assert Settings.from_stored(changed.to_stored()) == changed
        assert changed.updated({name: "none"}) == Settings()


@pytest.mark.parametrize(
    "name", ["face_paint_512_v2", "face_paint_512_v1", "celeba_distill", "paprika"]
)
def test_named_checkpoints_are_asked_of_pixserve_mirror(name, empty_host, monkeypatch):
    monkeypatch.setenv("PIXSERVE_MIRROR", empty_host.url)
    with pytest.raises(pixserve.PixserveError):
        pixserve.load(name)
    assert empty_host.asked[0] == (f"/{name}.pt", None)


def test_hf_endpoint_gets_hf_token(empty_host, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", empty_host.url)
    monkeypatch.setenv("HF_TOKEN", "for-tests")
    with pytest.raises(pixserve.PixserveError):
        pixserve.load("hf://example/tiny@v2/tiny.pt")
    assert empty_host.asked[0] == ("/example/tiny/resolve/v2/tiny.pt", "Bearer for-tests")
