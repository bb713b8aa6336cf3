"""pix2pix, CycleGAN and fast-neural-style from bare weights."""

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from pixserve.archiver.architecture_code import is_plainly_built_in
from pixserve.archiver.layout import lay_out
from pixserve.archiver.model import resolve_ours
from pixserve.handlers.architectures.channels import Colouriser
from pixserve.handlers.core.settings import Settings
from pixserve.handlers.errors import ModelError, SettingsError
from pixserve.handlers.loading.recognition import recognise
from tests.architectures.generators import Reference, resnet, style, unet
from tests.support import by_hand, decibels, photo, quickly, result_for

NORMS = st.sampled_from(["batch", "instance", "old", "none"])
KINDS = {
    "pix2pix U-Net": (lambda: Reference(unet, norm="batch"), (-1, 1), (64, 96)),
    "CycleGAN ResNet": (lambda: Reference(resnet, norm="old"), (-1, 1), (45, 51)),
    "fast-neural-style": (lambda: Reference(style, norm="old"), (0, 255), (45, 51)),
}


def assert_recognised(reference, image, tmp_path):
    module = recognise([reference.weights], tmp_path / "net.pth", Settings()).module.eval()
    expected = reference(image)[:, :, : image.shape[2], : image.shape[3]]
    torch.testing.assert_close(module(image), expected, atol=1e-4, rtol=1e-4)


@settings(max_examples=25)
@given(NORMS, st.integers(2, 8))
def test_a_unet_of_any_depth_and_norm(tmp_path_factory, norm, depth):
    reference = Reference(unet, norm=norm, depth=depth)
    image = torch.randn(1, 3, 2**depth, 2 ** (depth + 1))
    assert_recognised(reference, image, tmp_path_factory.getbasetemp())


@settings(max_examples=40)
@given(NORMS, st.integers(1, 9), st.booleans(), st.booleans(), st.integers(8, 20))
def test_a_resnet_of_any_make(tmp_path_factory, norm, blocks, dropout, reflect, height):
    reference = Reference(resnet, norm=norm, blocks=blocks, dropout=dropout, reflect=reflect)
    assert_recognised(reference, torch.randn(1, 3, height, 13), tmp_path_factory.getbasetemp())


@pytest.mark.parametrize("runtime", ["torch", "native", "onnxruntime"])
@pytest.mark.parametrize("name", KINDS)
def test_each_gets_the_tuned_runtimes_and_exact_bands(name, runtime, tmp_path):
    make, bounds, (height, width) = KINDS[name]
    reference = make()
    model = quickly(reference.save(tmp_path), runtime=runtime)
    facts = model.describe()
    assert (facts["architecture"], facts["runtime"]) == (name, runtime)
    assert facts["large_images"] == "exact bands"
    expected = by_hand(reference, photo(height, width), *bounds)[:height, :width]
    assert expected.std() > 10 and decibels(model(photo(height, width)), expected) > 55
    assert model(photo(1, 2)).size == (2, 1)
    assert is_plainly_built_in(tmp_path / "net_G.pth")


@pytest.mark.parametrize("name", KINDS)
def test_a_large_image_in_bands_equals_a_whole_run(name, tmp_path):
    make, bounds, _ = KINDS[name]
    reference, pixels = make(), photo(768, 512)
    model = quickly(reference.save(tmp_path), memory_mb=16)
    result = result_for(model, pixels)
    assert result.notes["Fit"] == "bands"
    assert decibels(result.rgb, by_hand(reference, pixels, *bounds)) > 55


def test_a_released_archive_keeps_the_stored_statistics(tmp_path):
    reference, pixels = Reference(unet, norm="batch"), photo(64, 64)
    lay_out(resolve_ours(reference.save(tmp_path), tmp_path), folder := tmp_path / "archive")
    assert decibels(quickly(folder)(pixels), by_hand(reference, pixels, -1, 1)) > 55
    config = yaml.safe_load((folder / "model-config.yaml").read_bytes())
    del config["pixserveFiles"]["version"]
    (folder / "model-config.yaml").write_text(yaml.safe_dump(config))
    reference.image_statistics = False
    assert decibels(quickly(folder)(pixels), by_hand(reference, pixels, -1, 1)) > 55


def test_batch_norm_can_use_its_stored_statistics(tmp_path):
    reference, pixels = Reference(unet, norm="batch"), photo(64, 64)
    model = quickly(reference.save(tmp_path), model_args={"statistics": "stored"})
    assert decibels(model(pixels), by_hand(reference, pixels, -1, 1)) < 35
    reference.image_statistics = False
    assert decibels(model(pixels), by_hand(reference, pixels, -1, 1)) > 55
    with pytest.raises(SettingsError, match="stored or image"):
        quickly(reference.save(tmp_path), model_args={"statistics": "train"})


@pytest.mark.parametrize("channels", [(1, 1), (1, 3), (3, 1), (4, 4)], ids=str)
def test_grey_and_rgba_generators(channels, tmp_path):
    reference = Reference(resnet, channels)

    def plainly(rgb):
        luma = (rgb * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
        given = {1: luma, 3: rgb, 4: torch.cat([rgb, torch.ones_like(luma)], 1)}[channels[0]]
        return reference(given)[:, :3].expand(-1, 3, -1, -1)

    model = quickly(reference.save(tmp_path), runtime="native")
    assert decibels(model(photo()), by_hand(plainly, photo(), -1, 1)) > 55


def test_colourisation_goes_through_lab_as_little_cms_does(tmp_path):
    class Tint(torch.nn.Module):
        def forward(self, lightness):
            self.seen = (lightness + 1) * 50
            return torch.cat([lightness * 0 + 12 / 110, lightness * 0 - 9 / 110], 1)

    def lab(pixels):
        profiles = map(ImageCms.createProfile, ("sRGB", "LAB"))
        image = ImageCms.profileToProfile(Image.fromarray(pixels), *profiles, outputMode="LAB")
        return np.asarray(image)[..., 0] / 2.55, np.asarray(image)[..., 1:].view(np.int8)

    pixels, tint = photo() // 2 + 50, Tint()
    lightness, colour = lab(by_hand(Colouriser(tint), pixels, -1, 1))
    assert np.abs(tint.seen.numpy() - lab(pixels)[0]).max() < 1.5
    assert np.abs(lightness - lab(pixels)[0]).max() < 1.5
    assert np.abs(colour - [12, -9]).max() <= 2

    reference = Reference(unet, (1, 2), "batch")
    model, pixels = quickly(reference.save(tmp_path), runtime="native"), photo(32, 64)
    assert decibels(model(pixels), by_hand(Colouriser(reference), pixels, -1, 1)) > 50


def test_a_generator_that_takes_no_picture_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"CycleGAN ResNet, but it maps 36 channels.*--script"):
        quickly(Reference(resnet, (36, 3)).save(tmp_path))


@pytest.mark.parametrize("name", KINDS)
def test_weights_with_a_layer_missing_or_to_spare_are_refused(name, tmp_path):
    weights = KINDS[name][0]().weights
    convs = [key for key, tensor in weights.items() if tensor.ndim == 4]
    broken = [{k: v for k, v in weights.items() if k != gone} for gone in convs]
    for candidate in [*broken, weights | {"extra.weight": torch.ones(1)}]:
        with pytest.raises(ModelError, match="--model-file"):
            recognise([candidate], tmp_path / "net.pth", Settings())
