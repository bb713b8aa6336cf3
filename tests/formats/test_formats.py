"""ONNX, IR and TFLite files, and torch models that make no pictures, without a server."""

import json
import runpy
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import pixserve
from pixserve.archiver.model import resolve
from pixserve.handlers.backends.choice import BACKENDS
from pixserve.handlers.errors import BadRequest, ModelError, SettingsError
from pixserve.handlers.host import telemetry
from pixserve.handlers.models.labels import read_labels
from pixserve.handlers.runtimes.onnx_export import for_any_size
from tests.formats import graphs
from tests.support import (
    by_hand,
    command,
    decibels,
    one_weight_model,
    photo,
    pixels_of,
    quickly,
    result_for,
    write,
)
from tests.viewer import DATA, needs_data

MOBILENET = DATA / "weights/mobilenet_v1_0.25_128_quant.tflite"
ROW = np.float32([[1, 2, 3, 4]])
COLOURS = ["red", "green", "blue"]
GREEN = Image.new("RGB", (31, 17), (0, 255, 0))


def as_ir(source, path):
    telemetry.switch_off()
    import openvino

    openvino.save_model(openvino.Core().read_model(source), path, compress_to_fp16=False)
    return path


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    ("dtype", "axes", "side"),
    [
        ("float32", "NCHW", None),
        ("uint8", "NHWC", None),
        ("float32", "NHWC", 32),
        ("uint8", "CHW", 24),
    ],
)
def test_any_layout_type_and_fixed_size_takes_any_photo(tmp_path, runtime, dtype, axes, side):
    model = pixserve.load(
        graphs.doubler(tmp_path / "m.onnx", dtype, axes, side=side), runtime=runtime
    )
    assert model.describe()["runtime"] == runtime
    for size in [(1, 1), (19, 23), (70, 45)]:
        assert np.array_equal(model(photo(*size)), photo(*size).repeat(2, 0).repeat(2, 1))


def test_a_luma_model_makes_the_luma_and_keeps_the_colour(tmp_path):
    model = pixserve.load(graphs.doubler(tmp_path / "m.onnx", "float32", "NCHW", 1), range="0..1")
    made, nearest = model(photo()), Image.fromarray(photo().repeat(2, 0).repeat(2, 1))
    assert decibels(made.convert("L"), nearest.convert("L")) > 50
    assert decibels(made, nearest) > 38 > 20 > decibels(made, nearest.convert("L").convert("RGB"))


def test_a_large_photo_goes_in_tiles_within_the_memory(tmp_path):
    model = pixserve.load(graphs.doubler(tmp_path / "m.onnx", "uint8", "NHWC"), memory_mb=16)
    result = result_for(model, photo(150, 200))
    assert "tiles" in result.notes["Fit"]
    assert np.array_equal(result.rgb, photo(150, 200).repeat(2, 0).repeat(2, 1))


def test_a_generators_own_tensors_run_as_they_are_within_the_memory(tmp_path):
    path = graphs.doubler(tmp_path / "m.onnx", "float32", "NCHW", 1)
    model = pixserve.load(path, range="0..1", memory_mb=16)
    outputs = graphs.parsed(graphs.ask(model, {"inputs": [[[[7.5]]]]}))["outputs"]
    assert outputs == [[[[7.5, 7.5], [7.5, 7.5]]]]
    assert graphs.ask(model, {"inputs": np.zeros((1, 1, 99, 99)).tolist()}).status == 413


def test_an_output_in_another_range(tmp_path):
    weights, code = one_weight_model(tmp_path, "return (image + 1) * 127.5 * self.gain")
    model = pixserve.load(
        weights, model_file=code, range="-1..1", output_range="0..255", runtime="native"
    )
    assert np.array_equal(model(photo()), photo())


def test_a_real_generator_gives_the_same_picture_as_onnx_and_as_ir(tmp_path):
    network = quickly().network
    (tmp_path / "up.onnx").write_bytes(for_any_size(network))
    for path in (tmp_path / "up.onnx", as_ir(tmp_path / "up.onnx", tmp_path / "up.xml")):
        assert decibels(pixserve.load(path)(photo()), by_hand(network.module, photo())) > 50


@pytest.mark.slow
def test_assets_travel_with_the_model_and_the_runtime_is_required(tmp_path):
    saving = {"save_as_external_data": True, "location": "data/w.bin", "size_threshold": 0}
    (tmp_path / "source/data").mkdir(parents=True)
    source = graphs.linear(tmp_path / "source/my net.onnx", **saving)
    ir = as_ir(source, tmp_path / "source/my ir.xml")
    archives = [
        pixserve.build(source, tmp_path / "a.tar.gz"),
        pixserve.build(ir.with_suffix(".bin"), tmp_path / "b.mar"),
    ]
    (tmp_path / "source/data/w.bin").unlink()
    ir.with_suffix(".bin").unlink()
    for path, name in ((source, "data/w.bin"), (ir, "my ir.bin")):
        with pytest.raises(ModelError, match=f"{name}', which is not beside it"):
            pixserve.load(path)
    shutil.rmtree(tmp_path / "source")
    for archive in archives:
        assert np.array_equal(pixserve.load(archive).infer(ROW)["y"], ROW @ graphs.WEIGHTS)
    with tarfile.open(archives[0]) as packed:
        assert packed.extractfile("code/requirements.txt").read().startswith(b"onnxruntime==")


def test_a_folders_own_model_outranks_what_lies_beside_and_below_it(tmp_path):
    graphs.linear(tmp_path / "m.onnx")
    write(tmp_path / "pom.xml", "<?xml version='1.0'?><project/>")
    for version in ("9", "10"):
        write(tmp_path / "tf" / version / "saved_model.pb", "")
    assert resolve(tmp_path, tmp_path).source.weights == tmp_path / "m.onnx"
    assert resolve(tmp_path / "tf", tmp_path).source.weights == tmp_path / "tf/10"


def test_data_outside_the_models_folder_is_refused(tmp_path):
    path = graphs.linear(
        tmp_path / "m/m.onnx", save_as_external_data=True, location="abcw.bin", size_threshold=0
    )
    path.write_bytes(path.read_bytes().replace(b"abcw.bin", b"../w.bin"))
    with pytest.raises(ModelError, match="outside its own folder"):
        pixserve.load(path)


def test_a_missing_operator_is_named_at_build_time_and_another_runtime_takes_over(tmp_path):
    ports = {"x": ("float32", [1, 2, 2])}, {"y": ("float32", [1])}
    path = graphs.graph(tmp_path / "det.onnx", [("Det", "x", "y")], *ports)
    done = command("build", path, "-o", tmp_path / "m.mar", "--set", "runtime=openvino")
    assert done.returncode == 0, done.stderr
    assert "openvino lacks the operator Det" in done.stderr
    assert "onnxruntime is used instead" in done.stderr
    assert pixserve.load(tmp_path / "m.mar").infer([[[1, 2], [3, 4]]])["y"] == pytest.approx([-2])


def test_the_fall_back_works_the_other_way_and_says_when_there_is_none(tmp_path):
    ports = {"x": ("float32", [1, 2])}, {"y": ("float32", [1, 2])}

    def using(operator, domain):
        node = (operator, "x", "y", {"domain": domain})
        return pixserve.load(graphs.graph(tmp_path / "m.onnx", [node], *ports, opsets={domain: 1}))

    facts = using("Swish", "org.openvinotoolkit").describe()
    assert facts["runtime"] == "openvino" and "Swish" in facts["warnings"][0]
    with pytest.raises(
        ModelError, match=r"onnxruntime lacks .*Frob.*openvino lacks .*Frob.*--script"
    ):
        using("Frob", "example")


def test_operators_left_to_the_cpu_can_be_listed(tmp_path):
    backend = pixserve.load(graphs.sum_and_difference(tmp_path / "m.onnx")).backend
    assert backend.operators_on_cpu() == ["Add", "Sub"]


@pytest.mark.parametrize(
    ("kind", "head", "pip"),
    [
        ("tflite", b"\x1c\0\0\0TFL3", "ai-edge-litert"),
        ("openvino", b'<?xml version="1.0"?>\n<net name="m">', "openvino"),
        ("onnx", b"\x08\x08\x12\x01a", "onnxruntime"),
    ],
)
def test_a_missing_extra_names_its_pip_command(tmp_path, monkeypatch, kind, head, pip):
    (tmp_path / "model").write_bytes(head)
    for backend in BACKENDS[kind]:
        monkeypatch.setattr(backend, "module", "not_installed_anywhere")
    with pytest.raises(ModelError, match=f"`pip install {pip}`"):
        pixserve.load(tmp_path / "model")


@needs_data
@pytest.mark.parametrize("name", [MOBILENET.name, "pytorch_super_resolution.onnx"])
def test_a_cut_off_file_is_explained(tmp_path, name):
    (tmp_path / name).write_bytes((DATA / "weights" / name).read_bytes()[:100_000])
    with pytest.raises(ModelError, match="cut off"):
        pixserve.load(tmp_path / name)


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"runtime": "torch"}, "Choose auto or onnxruntime or openvino"),
        ({"precision": "fp16"}, "as it was exported"),
        ({"task": "pictures"}, "makes no picture"),
        ({"labels": ["a", "b"]}, "2 labels, but the model scores 3 classes"),
        ({"labels": "nowhere.txt"}, "Cannot read the labels"),
        ({"mean": "imagenet"}, "each channel of a photo"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(tmp_path, settings, hint):
    with pytest.raises((ModelError, SettingsError), match=hint):
        pixserve.load(graphs.linear(tmp_path / "m.onnx"), **settings)


@needs_data
@pytest.mark.parametrize("runtime", ["litert", "openvino"])
def test_a_quantised_classifier_brings_its_labels_and_never_gets_floats(runtime):
    model = pixserve.load(MOBILENET, runtime=runtime)
    coffee = Image.open(DATA / "images/photos/coffee.png").convert("RGB")
    best = model(coffee)[0]
    assert (best["label"], best["index"]) == ("espresso", 968)
    levels = pixels_of(coffee.resize((128, 128), Image.Resampling.BILINEAR))[None]
    for tensor in (levels, levels.astype(np.float32), (levels - 128.0) / 128, levels.tolist()):
        assert next(iter(model.infer(tensor).values()))[0, 968] == best["score"]
    with pytest.raises(BadRequest, match=r"expected 'input' as uint8.*floats from -1 to 0.99"):
        model.infer(levels + 0.5)


def test_a_classifiers_photo_is_scaled_as_told_and_logits_become_probabilities(tmp_path):
    path = graphs.colour_classifier(tmp_path / "m.onnx")
    best = pixserve.load(path, labels=COLOURS, mean="imagenet", std="imagenet", top_k=2)(GREEN)
    logits = (np.array([0, 1, 0]) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert [entry["label"] for entry in best] == ["green", "blue"]
    assert [entry["score"] for entry in best] == pytest.approx(
        (np.exp(logits) / np.exp(logits).sum())[1:], 1e-4
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.txt", b"red\ngr\xc3\xbcn\ndark, blue"),
        ("l.txt", "red \r\ngrün\r\ndark, blue\r\n\r\n".encode("utf-8-sig")),
        ("l.txt", "red\r\ngrün\r\ndark, blue\r\n".encode("utf-16")),
        ("l.txt", "red\rgrün\rdark, blue".encode("cp1252")),
        ("l.txt", "0  red\n2  dark, blue\n1  grün\n".encode()),
        ("l.json", '["red", "grün", "dark, blue"]'.encode()),
        ("l.json", '{"1": ["n2", "grün"], "0": ["n1", "red"], "2": ["n3", "dark, blue"]}'.encode()),
        ("config.json", '{"id2label": {"0": "red", "1": "grün", "2": "dark, blue"}}'.encode()),
    ],
)
def test_labels_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_labels(tmp_path / name) == ("red", "grün", "dark, blue")


@pytest.mark.parametrize(
    "content", [b"", b"<html><body>404", b'{"0": "a", "2": "b"}', b'["a", null]', b"\x00\x01\x02"]
)
def test_what_is_no_list_of_labels_is_refused(tmp_path, content):
    (tmp_path / "l.txt").write_bytes(content)
    with pytest.raises(SettingsError, match="one label a line"):
        read_labels(tmp_path / "l.txt")


def test_labels_are_found_from_a_config_and_travel_in_the_archive(tmp_path):
    path = graphs.colour_classifier(tmp_path / "source/m.onnx")
    write(tmp_path / "source/names.txt", "no\nyes 🍵\n3")
    config = write(tmp_path / "source/c.yaml", "labels: names.txt\nrange: -1..1")
    archive = pixserve.build(path, tmp_path / "m.mar", config=config)
    shutil.rmtree(tmp_path / "source")
    assert [entry["label"] for entry in pixserve.load(archive)(GREEN)] == ["yes 🍵", "no", "3"]


def test_a_torch_classifier_needs_only_its_labels_and_scaling(tmp_path):
    weights, code = one_weight_model(tmp_path, "return image.mean((2, 3)) * self.gain")
    options = {"model_file": code, "range": "0..1"}
    assert pixserve.load(weights, **options)(GREEN)["output"].tolist() == [[0, 1, 0]]
    assert pixserve.load(weights, **options, labels=COLOURS)(GREEN)[0]["label"] == "green"


@pytest.mark.parametrize(
    ("layers", "settings", "takes"),
    [
        ("Flatten(), Linear(784, 3)", {}, "float32 [?, 1, 28, 28]"),
        ("Flatten(), Linear(3 * 10 * 20, 3)", {"input_size": "20x10"}, "float32 [?, 3, 10, 20]"),
        ("Conv2d(3, 3, 3), AdaptiveAvgPool2d(1), Flatten()", {}, "float32 [?, 3, ?, ?]"),
        ("Embedding(9, 3)", {"task": "tensors"}, "int64 of any shape"),
    ],
)
def test_what_a_state_dicts_class_takes_is_found(tmp_path, layers, settings, takes):
    code = write(
        tmp_path / "net.py", f"from torch.nn import *\nmake = lambda: Sequential({layers})"
    )
    torch.save(runpy.run_path(code)["make"]().state_dict(), tmp_path / "net.pt")
    model = pixserve.load(tmp_path / "net.pt", model_file=f"{code}:make", range="0..1", **settings)
    assert model.describe()["inputs"] == [f"'input' as {takes}"]
    outputs = model.infer([4]) if "Embedding" in layers else model(GREEN)
    assert outputs["output"].shape == (1, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["traced", "exported", "scripted"])
def test_a_torch_model_of_tensors(tmp_path, kind):
    module, example, path = torch.nn.Linear(4, 3), torch.ones(1, 4), tmp_path / "m.pt2"
    if kind == "exported":
        torch.export.save(torch.export.export(module, (example,)), path)
    else:
        (torch.jit.trace(module, example) if kind == "traced" else torch.jit.script(module)).save(
            path
        )
    # A scripted module records no shapes, so nothing shows that it is not a faulty generator.
    model = pixserve.load(path, task="tensors" if kind == "scripted" else "auto")
    rows = torch.rand(5, 4, generator=torch.Generator().manual_seed(0))
    assert np.allclose(model.infer(rows.numpy())["output"], module(rows).detach(), atol=1e-6)
    with pytest.raises(BadRequest, match=r"expected 'input' as float32.*float32 \[1, 5\]"):
        model.infer(np.ones((1, 5), np.float32))


def test_bench_compares_the_backends(tmp_path):
    report = pixserve.bench(graphs.linear(tmp_path / "m.onnx"))
    assert {trial["runtime"] for trial in report["trials"]} == {"onnxruntime", "openvino"}
    assert all(trial["milliseconds"] > 0 and trial["decibels"] > 60 for trial in report["trials"])


def test_another_package_registers_a_runtime(tmp_path, monkeypatch):
    write(tmp_path / "site/extra-1.dist-info/METADATA", "Name: extra\nVersion: 1")
    entries = "[pixserve.runtimes]\nplain = extra:Plain\nbroken = extra:Absent"
    write(tmp_path / "site/extra-1.dist-info/entry_points.txt", entries)
    code = """
        from pixserve.handlers.runtimes.interface import Runtime

        class Plain(Runtime):
            name = "plain"

            def __call__(self, images):
                return self.network.module(images)
    """
    write(tmp_path / "site/extra.py", code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    Image.fromarray(photo()).save(tmp_path / "a.png")
    done = command(
        "run", "upscale-x2", tmp_path / "a.png", "-o", tmp_path / "b.png", "--set", "runtime=plain"
    )
    assert done.returncode == 0, done.stderr
    assert (
        "runs with plain fp32" in done.stderr and "broken (extra:Absent) is left out" in done.stderr
    )


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_run_writes_a_classifiers_json_and_resumes(tmp_path, engine):
    model, out = graphs.colour_classifier(tmp_path / "m.onnx"), tmp_path / "out"
    GREEN.save(write(tmp_path / "in/a.png", ""))
    options = {"labels": COLOURS, "engine": engine, "format": "json" if engine == "ray" else None}
    options["range"] = "0..1"
    assert pixserve.run(model, tmp_path / "in", out, **options).written == [out / "a.json"]
    assert json.loads((out / "a.json").read_bytes())["predictions"][0]["label"] == "green"
    assert pixserve.run(model, tmp_path / "in", out, **options).skipped
    with pytest.raises(pixserve.PixserveError, match="--format json"):
        pixserve.run(model, tmp_path / "in/a.png", tmp_path / "b.png", engine=engine)
    with pytest.raises(pixserve.PixserveError, match="makes pictures"):
        pixserve.run(
            "upscale-x2", tmp_path / "in", out, format="json", runtime="torch", engine=engine
        )
