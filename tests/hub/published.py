"""Serves a model of the Hub, and prints how far its replies are from its pipeline's, as JSON.

python -m tests.hub.published OWNER/REPO

It needs timm and torchvision. PyPI's torchvision imports only beside the torch that it was built
for, so `python()` gives a venv that has both.
"""

import json
import sys

import numpy as np
import requests
from PIL import Image

from pixserve.archiver import remote
from tests.servers import serve_command
from tests.support import ROOT
from tests.toolkit import venv_with
from tests.viewer import DATA, as_viewed

PINS = ("torch==2.14.1", "torchvision==0.29.1", "timm", "torchserve==0.12.0")
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "HF_HUB_DISABLE_TELEMETRY": "1"}
MODELS = {
    "microsoft/resnet-50": ("image-classification", {}),
    "timm/resnet18.a1_in1k": ("image-classification", {}),
    "facebook/dinov2-small": ("image-feature-extraction", {"pool": True}),
    "facebook/detr-resnet-50": ("object-detection", {}),
}
"""Each one's pipeline, and the keywords of its call."""
PHOTOS = [
    *sorted(DATA.glob("images/photos/*")),
    *(DATA / f"images/exif/Landscape_{n}.jpg" for n in (1, 3, 6, 7)),
    *(DATA / f"images/heic/{name}" for name in ("arrow.heic", "RGB_8__128x128.heif")),
    DATA / "set5/HR/bird.png",
]


def python():
    # A borrowed TorchServe would put the lender's torch on its workers' path.
    return venv_with(PINS, hidden=r"__editable__|pixserve|ts$|torchserve")


def of_classes(reply, theirs, size):
    scores, ours = {each["label"]: each["score"] for each in theirs}, reply["predictions"]
    return {
        "other_top_class": int(ours[0]["label"] != theirs[0]["label"]),
        "score": max(abs(each["score"] - scores.get(each["label"], 0)) for each in ours),
    }


def of_embeddings(reply, theirs, size):
    ours, theirs = (np.ravel(each) / np.linalg.norm(each) for each in (reply["embedding"], theirs))
    return {"cosine_below_1": float(1 - ours @ theirs)}


def of_objects(reply, theirs, size):
    """The pipeline lets a box reach beyond the photo, and rounds it down."""
    ours, theirs = reply["objects"], sorted(theirs, key=lambda each: -each["score"])
    if [each["label"] for each in ours] != [each["label"] for each in theirs]:
        return {"other_objects": 1}
    pairs = list(zip(ours, theirs, strict=True))
    edges = (own["box"] - np.clip([*other["box"].values()], 0, size * 2) for own, other in pairs)
    return {
        "other_objects": 0,
        "objects": len(pairs),
        "score": max((abs(own["score"] - other["score"]) for own, other in pairs), default=0),
        "pixels": max((float(np.abs(each).max()) for each in edges), default=0),
    }


DISTANCES = {
    "image-classification": of_classes,
    "image-feature-extraction": of_embeddings,
    "object-detection": of_objects,
}


def main(repo):
    import transformers

    task, keywords = MODELS[repo]
    with serve_command(f"hf://{repo}") as server:
        replies = [
            requests.post(f"{server.url}/invocations", path.read_bytes(), timeout=300).json()
            for path in PHOTOS
        ]
    pipeline = transformers.pipeline(task, str(remote.fetch(f"hf://{repo}")), device="cpu")
    keywords = keywords | ({"top_k": 20} if task == "image-classification" else {})
    found = {}
    for path, reply in zip(PHOTOS, replies, strict=True):
        # Little CMS's quicker conversion alone moves one of ResNet-50's scores by 0.05.
        photo = Image.fromarray(as_viewed(path, exact=True)).convert("RGB")
        found[path.name] = DISTANCES[task](reply, pipeline(photo, **keywords), photo.size)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
