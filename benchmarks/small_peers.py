"""upscale-x2 as people serve it by hand, with eager torch and Pillow.

As a module it is a handler for stock TorchServe. As a program it is a LitServe server:
python small_peers.py WEIGHTS PORT
"""

import io
import sys

import numpy as np
import torch
from PIL import Image

from pixserve.handlers.architectures.compact import Compact


def load(path):
    weights = torch.load(path)
    weights = weights.get("params", weights)
    depth = max(int(name.split(".")[1]) for name in weights) // 2 - 1
    model = Compact(len(weights["body.0.weight"]), depth, 2).eval()
    model.load_state_dict(weights)
    return model


def enlarge(model, file):
    image = torch.from_numpy(np.array(Image.open(file).convert("RGB")))
    with torch.inference_mode():
        output = model(image.permute(2, 0, 1)[None] / 255)
    pixels = (output[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy()
    Image.fromarray(pixels).save(result := io.BytesIO(), "PNG")
    return result.getvalue()


_model = None


def handle(batch, context):
    global _model
    if batch is None:
        _model = load(context.manifest["model"]["serializedFile"])
        return None
    return [enlarge(_model, io.BytesIO(each.get("image") or each["body"])) for each in batch]


if __name__ in {"__main__", "__mp_main__"}:
    import litserve
    from fastapi import Request, Response

    class Api(litserve.LitAPI):
        def setup(self, device):
            self.model = load(sys.argv[1])

        def decode_request(self, request: Request):
            return request["image"].file

        def predict(self, file):
            return enlarge(self.model, file)

        def encode_response(self, png):
            return Response(png, media_type="image/png")


if __name__ == "__main__":
    server = litserve.LitServer(Api(), accelerator="cpu")
    server.run("127.0.0.1", int(sys.argv[2]), generate_client_file=False, log_level="warning")
