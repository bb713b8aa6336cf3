"""The server that a careful engineer would write: LitServe, `torch.compile` in fp16, and Pillow.

python -m benchmarks.gpu_peer NETWORK WEIGHTS DEVICE SIDE PORT

On a CPU, which is only a rehearsal, it has one worker and compiles nothing.
"""

import io
import sys

import litserve
import numpy as np
import torch
from fastapi import Request, Response
from PIL import Image

from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.architectures.compact import Compact

NETWORKS = {"AnimeGANv2": (AnimeGANv2, -1), "realesr-animevideov3": (lambda: Compact(64, 16, 4), 0)}
"""Each one's class, and its value for black."""


class Api(litserve.LitAPI):
    def setup(self, device):
        name, path, _, side, _ = sys.argv[1:]
        (make, low), weights = NETWORKS[name], torch.load(path, "cpu")
        self.usual, is_real = (int(side),) * 2, device != "cpu"
        dtype = torch.float16 if is_real else torch.float32
        (module := make().eval()).load_state_dict(weights.get("params", weights))
        module.to(device, dtype, memory_format=torch.channels_last)
        torch.set_num_threads(1)

        def forward(levels):
            image = levels[None].permute(0, 3, 1, 2).to(dtype) * ((1 - low) / 255) + low
            result = (module(image)[0] - low) * (255 / (1 - low))
            return result.clamp(0, 255).round().byte().permute(1, 2, 0).contiguous()

        self.fixed = torch.compile(forward, dynamic=False, disable=not is_real)
        self.free = torch.compile(lambda levels: forward(levels), dynamic=True, disable=not is_real)
        for size in self.usual, (self.usual[0] + 4, self.usual[1] + 12):
            self.predict((np.zeros((*size, 3), np.uint8), "png", True))

    def decode_request(self, request: Request):
        pixels = np.array(Image.open(request["image"].file).convert("RGB"))
        return pixels, request["format"], "untuned" not in request

    @torch.inference_mode()
    def predict(self, given):
        pixels, format, torch.backends.cudnn.benchmark = given
        run = self.fixed if pixels.shape[:2] == self.usual else self.free
        return run(torch.from_numpy(pixels).to(self.device)).cpu().numpy(), format

    def encode_response(self, made):
        pixels, format = made
        Image.fromarray(pixels).save(file := io.BytesIO(), format, compress_level=1, quality=90)
        return Response(file.getvalue(), media_type=f"image/{format}")


if __name__ == "__main__":
    device, _, port = sys.argv[3:]
    workers = 4 if device == "cuda" else 1
    server = litserve.LitServer(
        Api(), accelerator=device, devices=1, workers_per_device=workers, timeout=False
    )
    server.run("127.0.0.1", int(port), generate_client_file=False, log_level="warning")
