"""Each kind of model, loaded with no settings, answers as its own library's pipeline does."""

import io
import threading

import numpy as np
import pytest
import requests
import torch
from PIL import Image

import pixserve
from pixserve.handlers import Picture
from pixserve.handlers.errors import BadRequest, TooLarge
from pixserve.handlers.samples import COFFEE, PORTRAIT, sample
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker
from tests import support
from tests.servers import plain_torchserve
from tests.support import decibels, result_for

hf = pytest.importorskip("transformers")

PHOTOS = [
    Image.fromarray(sample(path, *size))
    for path, size in [(COFFEE, (120, 201)), (PORTRAIT, (190, 131)), (COFFEE, (67, 67))]
]
RUNTIMES = pytest.mark.parametrize("runtime", ["native", "torch"])


def pipeline(task, folder):
    return hf.pipeline(task, str(folder), device="cpu")


def by_label(predictions):
    return {each["label"]: each["score"] for each in predictions}


@RUNTIMES
@pytest.mark.parametrize("name", ["resnet", "tags", "vit"])
def test_a_classifier_gives_the_same_scores(saved, name, runtime):
    model = pixserve.load(saved(name), runtime=runtime)
    theirs = pipeline("image-classification", saved(name))
    assert model.describe()["runtime"] == runtime and not model.describe()["warnings"]
    for photo in PHOTOS:
        assert by_label(model(photo)) == pytest.approx(by_label(theirs(photo)), abs=2e-3)


def test_a_regression_gives_its_number(saved):
    (theirs,) = pipeline("image-classification", saved("rating"))(PHOTOS[0])
    ours = pixserve.load(saved("rating"), precision="fp32")(PHOTOS[0])
    assert ours["logits"].item() == pytest.approx(theirs["score"], abs=1e-4)


def test_an_embedder_gives_the_pooled_features(saved):
    model = pixserve.load(saved("dinov2"), runtime="native")
    theirs = pipeline("image-feature-extraction", saved("dinov2"))
    for photo in PHOTOS:
        assert model(photo) == pytest.approx(theirs(photo, pool=True)[0], abs=0.01)


def test_clip_gives_the_vector_that_it_compares_with_text(saved):
    clip = hf.CLIPModel.from_pretrained(saved("clip"))
    inputs = hf.CLIPImageProcessorPil.from_pretrained(saved("clip"))(PHOTOS[0], return_tensors="pt")
    wanted = clip(torch.tensor([[0, 5, 1]]), **inputs).image_embeds[0].detach().numpy()
    vector = np.array(pixserve.load(saved("clip"))(PHOTOS[0]))
    assert vector @ wanted / np.linalg.norm(vector) > 0.9999


def test_a_classifier_embeds_with_no_random_pooler(saved):
    (tokens,) = pipeline("image-feature-extraction", saved("vit"))(PHOTOS[0])
    model = pixserve.load(saved("vit"), task="embedding")
    assert model(PHOTOS[0]) == pytest.approx(tokens[0], abs=0.01)


@RUNTIMES
def test_a_detector_gives_the_same_boxes(saved, runtime):
    model = pixserve.load(saved("detr"), runtime=runtime, min_score=0.1)
    detect = pipeline("object-detection", saved("detr"))
    for photo in PHOTOS:
        ours = model(photo)
        theirs = sorted(detect(photo, threshold=0.1), key=lambda each: -each["score"])
        assert ours and [each["label"] for each in ours] == [each["label"] for each in theirs]
        for own, other in zip(ours, theirs, strict=True):
            box = np.clip(list(other["box"].values()), 0, photo.size * 2)
            assert own["score"] == pytest.approx(other["score"], abs=1e-3)
            assert own["box"] == pytest.approx(box, abs=1.01)  # the pipeline rounds down


def classes_of(segments, labels, photo):
    classes = np.full(photo.size[::-1], len(labels) - 1)
    for each in segments:
        classes[np.asarray(each["mask"]) > 0] = labels.index(each["label"])
    return classes


@pytest.mark.parametrize(("name", "settings"), [("segformer", {}), ("panoptic", {"min_score": 0})])
def test_a_segmenter_gives_the_same_classes(saved, name, settings):
    model = pixserve.load(saved(name), **settings)
    segment, labels = pipeline("image-segmentation", saved(name)), model.signature.outputs[0].labels
    for photo in reversed(PHOTOS):
        theirs = classes_of(segment(photo, threshold=0), labels, photo)
        assert (np.asarray(model(photo)) == theirs).mean() > 0.998
    assert len(np.unique(theirs)) > 1
    kept = np.asarray(model(photo, keep=labels[most := np.bincount(theirs.flat).argmax()]))
    assert kept[..., 3][theirs == most].mean() > kept[..., 3][theirs != most].mean()


def test_a_map_covers_the_whole_photo_where_the_processor_would_crop(saved):
    photo = PHOTOS[0]
    segment = pipeline("image-segmentation", saved("deeplab"))
    segment.image_processor.do_center_crop = False
    segment.image_processor.size = segment.image_processor.crop_size
    model = pixserve.load(saved("deeplab"), precision="fp32")
    theirs = classes_of(segment(photo), model.signature.outputs[0].labels, photo)
    assert len(np.unique(theirs)) > 1 and (np.asarray(model(photo)) == theirs).mean() > 0.998


@pytest.mark.parametrize("name", ["depth-anything", "glpn"])
def test_a_depth_model_gives_the_same_depth(saved, name):
    model, estimate = pixserve.load(saved(name)), pipeline("depth-estimation", saved(name))
    for photo in PHOTOS:
        theirs, image = estimate(photo)["predicted_depth"].numpy(), model(photo)
        least, most = map(float, image.info["Depth-Range"].split(","))
        ours = least + np.asarray(image) / 65535 * (most - least)
        assert np.abs(ours - theirs).max() < 0.01 * np.ptp(theirs)


def test_an_upscaler_runs_on_the_kernels_in_bands(saved):
    """transformers has no pipeline for it, so this is the example in its class's documentation."""
    model = pixserve.load(saved("swin2sr"), runtime="native", precision="fp32", memory_mb=16)
    network = hf.Swin2SRForImageSuperResolution.from_pretrained(saved("swin2sr"))
    inputs = hf.Swin2SRImageProcessorPil()(photo := PHOTOS[0], return_tensors="pt")
    with torch.no_grad():
        theirs = network(**inputs).reconstruction[0].clamp(0, 1).mul(255).round().permute(1, 2, 0)
    ours = result_for(model, photo)
    assert ours.notes["Fit"] == "bands" and ours.rgb.shape == (240, 402, 3) and theirs.std() > 10
    inside = np.s_[:200, :360]  # the two pad the lower and the right edge differently
    assert decibels(ours.rgb[inside], theirs.numpy()[inside]) > 55


def test_a_photo_is_upright_and_on_white_before_the_processor_sees_it(saved):
    model, photo = pixserve.load(saved("vit"), runtime="torch"), PHOTOS[0]
    (exif := Image.Exif())[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(turned := io.BytesIO(), "PNG", exif=exif)
    assert model(turned.getvalue()) == model(photo)
    (clear := photo.copy()).putalpha(0)
    assert model(clear) == model(Image.new("RGB", photo.size, "white")) != model(photo)


def test_odd_shapes_get_an_answer_or_a_reason(saved):
    classifier, depth = (pixserve.load(saved(name)) for name in ("resnet", "glpn"))
    for size in (1, 1), (3, 3), (1, 3), (3, 150), (50, 1):
        red = [Image.new("RGB", each, "red") for each in (size, (64, 64))]
        assert by_label(classifier(red[0])) == pytest.approx(by_label(classifier(red[1])))
    with pytest.raises(BadRequest, match=r"60000x1, .* 50 times as long"):
        classifier(Image.new("RGB", (60_000, 1)))
    with pytest.raises(BadRequest, match="8x8"):
        depth(Image.new("RGB", (8, 8)))
    with pytest.raises(TooLarge, match="max_side=2048"):
        depth(Image.new("RGB", (2400, 2400)))


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_an_archive_answers_on_stock_torchserve(saved, tmp_path):
    pixserve.build(saved("resnet"), tmp_path / "resnet.mar")
    theirs = pipeline("image-classification", saved("resnet"))
    PHOTOS[0].save(file := io.BytesIO(), "PNG")
    with plain_torchserve(tmp_path, environment={"HF_HUB_OFFLINE": "1"}) as server:
        reply = requests.post(f"{server.url}/predictions/resnet", file.getvalue(), timeout=200)
    wanted = pytest.approx(by_label(theirs(PHOTOS[0])), abs=2e-3)
    assert by_label(reply.json()["predictions"]) == wanted


@pytest.mark.parametrize("name", ["resnet", "dinov2"])
def test_passes_that_run_side_by_side_give_what_each_gives_alone(saved, name, monkeypatch):
    model = pixserve.load(saved(name), runtime="native", threads=2)
    bodies = [{"body": support.saved(np.asarray(photo))} for photo in PHOTOS]
    run_aside, meeting, met = model.backend.run_aside, threading.Barrier(3, timeout=60), []

    def together(tensors):
        met.append(meeting.wait())
        return run_aside(tensors)

    monkeypatch.setattr(model.backend, "run_aside", together)
    alone = [Worker(model).answer([Request(body)])[0] for body in bodies]
    assert not met and len({reply.body for reply in alone}) == 3
    for _ in range(5):
        replies = Worker(model).answer([Request(body) for body in bodies])
        assert [reply.body for reply in replies] == [reply.body for reply in alone]
    assert len(met) == 15


def test_a_photo_that_is_refused_beside_other_passes_fails_alone(saved):
    model = pixserve.load(saved("resnet"), runtime="native", threads=2)
    photos = [np.asarray(PHOTOS[0]), np.zeros((1, 3000, 3), np.uint8), np.asarray(PHOTOS[1])]
    replies = Worker(model).answer([Request({"body": support.saved(each)}) for each in photos])
    assert [reply.status for reply in replies] == [200, 400, 200]


@pytest.mark.parametrize("size", [(3, 40), (40, 3), (3, 3), (1, 4), (333, 517)])
@pytest.mark.parametrize("name", ["resnet", "vit", "dinov2", "detr"])
def test_the_network_gets_what_the_processor_makes_of_a_pil_image(saved, name, size):
    network = pixserve.load(saved(name), runtime="torch").backend.network
    photo = support.noise(*size)
    theirs = network.processor(images=[Image.fromarray(photo)], return_tensors="pt")
    assert torch.equal(network.features(Picture(photo))["pixel_values"], theirs["pixel_values"])
