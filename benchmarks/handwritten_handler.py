"""The baseline: a handler as people write one. Eager fp32, and Pillow's default PNG."""

import io

import numpy as np
import torch
from PIL import Image
from ts.torch_handler.base_handler import BaseHandler

from pixserve.handlers.architectures.animegan import AnimeGANv2


class Handler(BaseHandler):
    def initialize(self, context):
        self.model = AnimeGANv2().eval()
        self.model.load_state_dict(torch.load(context.manifest["model"]["serializedFile"]))

    def preprocess(self, data):
        image = np.array(Image.open(io.BytesIO(data[0]["body"])).convert("RGB"))
        return torch.from_numpy(image).permute(2, 0, 1).contiguous().unsqueeze(0) / 127.5 - 1

    def inference(self, image):
        with torch.inference_mode():
            return self.model(image)

    def postprocess(self, output):
        pixels = ((output[0] + 1) * 127.5).round().byte().permute(1, 2, 0).numpy()
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        return [file.getvalue()]
