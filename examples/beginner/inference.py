"""A first SageMaker script, broken on purpose. See docs/recipes/failed-deploy.md."""
# ruff: noqa: F821, PTH118

import os

import torch


def model_fn(model_dir):
    return torch.jit.load(os.path.join(model_dir, "model.pt", "model.pt"))


def input_fn(body, content_type):
    return Image.open(io.BytesIO(body))


def predict_fn(image, model):
    return model(image)


def output_fn(prediction, accept):
    file = io.BytesIO()
    prediction.save(file, "PNG")
    return file.getvalue()
