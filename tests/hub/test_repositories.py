"""What a repository may hold: its own code, other layouts of weights, and faults."""

import json
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import pixserve
from pixserve.archiver import remote
from pixserve.handlers.errors import ModelError, SettingsError
from tests.support import UPSCALER, photo, write

CODE = """
    import pathlib, transformers
    pathlib.Path({mark!r}).touch()
    class OwnConfig(transformers.ResNetConfig):
        model_type = "own"
    class OwnForImageClassification(transformers.ResNetForImageClassification):
        config_class = OwnConfig
"""
OWN = {
    "model_type": "own",
    "architectures": ["OwnForImageClassification"],
    "auto_map": {
        "AutoConfig": "model.OwnConfig",
        "AutoModelForImageClassification": "model.OwnForImageClassification",
    },
}


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved("resnet"), tmp_path / "net")


@pytest.fixture
def address(folder, monkeypatch):
    """tests/architectures/test_remote.py tests the download."""
    monkeypatch.setattr(remote, "fetch", lambda _: folder)
    return "hf://me/net"


@pytest.fixture(scope="module")
def answer(saved):
    return classify(saved("resnet"))


def classify(model, **settings):
    return pixserve.load(model, runtime="torch", **settings)(photo())


def configure(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_a_models_own_code_runs_only_when_asked(folder, address, answer, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    configure(folder, **OWN)
    write(folder / "model.py", CODE.format(mark=str(mark := tmp_path / "ran")))
    with pytest.raises(ModelError, match="trust_remote_code=true"):
        classify(folder)
    write(folder / "model-config.yaml", "trust_remote_code: true")
    with pytest.raises(ModelError, match="trust_remote_code=true"):
        classify(address)
    assert not mark.exists()
    assert classify(address, trust_remote_code=True) == answer and mark.exists()


@pytest.mark.parametrize("name", ["model.py", "code/inference.py", "MAR-INF/MANIFEST.json"])
def test_other_code_in_a_repository_is_not_run(folder, address, answer, name):
    write(folder / name, "raise SystemExit('it ran')")
    assert classify(address) == answer
    (folder / ".gitattributes").touch()
    assert classify(folder) == answer
    (folder / "config.json").unlink()
    with pytest.raises(ModelError, match=f"{name}.*trust_remote_code=true"):
        classify(address)


def test_a_repository_of_plain_weights_needs_no_trust(folder, address):
    shutil.rmtree(folder)
    folder.mkdir()
    shutil.copy(UPSCALER, folder)
    assert classify(address).size == (112, 80)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_name_kernels_to_download(folder, key):
    configure(folder, backbone_config={key: "me/kernels"})
    with pytest.raises(ModelError, match=f"{key}.*trust_remote_code"):
        classify(folder)


def test_shards_and_pickles_load(folder, answer, tmp_path):
    from tests.hub.seeded import save

    assert classify(save("resnet", tmp_path, max_shard_size="20KB")) == answer
    assert len(list(tmp_path.glob("resnet/*.safetensors"))) > 1
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert classify(folder) == answer


def without_a_layer(folder):
    weights = load_file(path := folder / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if "classifier" not in k}, folder / "new")
    (folder / "new").replace(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_layer, "lack 2 tensors, such as classifier"),
        (lambda f: (f / "preprocessor_config.json").unlink(), "no preprocessor_config.*--script"),
        (lambda f: (f / "model.safetensors").write_bytes(b"version https://git"), "is whole"),
        (lambda f: (f / "config.json").write_text('{"model_type": '), "cannot be read"),
        (lambda f: configure(f, model_type="next_year"), "next_year.*Upgrade transformers"),
    ],
)
def test_a_fault_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        classify(folder)


def test_settings_that_do_not_fit_are_named(folder):
    with pytest.raises(SettingsError, match="cannot do task=depth"):
        classify(folder, task="depth")
    with pytest.raises(ModelError, match="2 labels, but the model has 5"):
        classify(folder, labels=["a", "b"])
    with pytest.raises(SettingsError, match="native"):
        pixserve.load(folder, runtime="openvino")
    (warning,) = pixserve.load(folder, runtime="torch", crop_pct=0.5).describe()["warnings"]
    assert "crop_pct has no effect" in warning


def test_own_labels_rename_the_classes(folder, answer):
    renamed = classify(folder, labels=list("abcde"))
    assert [each["label"] for each in renamed] == ["abcde"[each["index"]] for each in answer]


@pytest.mark.slow
def test_an_archive_for_sagemaker_pins_the_library_and_opens_again(folder, answer, tmp_path):
    archive = pixserve.build(folder, tmp_path / "model.tar.gz")
    shutil.rmtree(folder)
    with tarfile.open(archive) as tar:
        assert b"transformers==" in tar.extractfile("code/requirements.txt").read()
    assert classify(archive) == answer
