"""A pipeline behind LitServe: python -m benchmarks.hub_peer TASK FOLDER WORKERS PORT"""

import os
import sys

import litserve
import torch
import transformers
from fastapi import Request
from PIL import Image


class Api(litserve.LitAPI):
    def setup(self, device):
        task, folder, workers = sys.argv[1:4]
        torch.set_num_threads(len(os.sched_getaffinity(0)) // int(workers))
        self.pipeline = transformers.pipeline(task, folder, device="cpu")
        self.keywords = {"pool": True} if task == "image-feature-extraction" else {}

    def decode_request(self, request: Request):
        return Image.open(request["image"].file)

    def predict(self, photo):
        return {"result": self.pipeline(photo, **self.keywords)}


if __name__ == "__main__":
    server = litserve.LitServer(
        Api(), accelerator="cpu", workers_per_device=int(sys.argv[3]), timeout=False
    )
    server.run("127.0.0.1", int(sys.argv[4]), generate_client_file=False, log_level="warning")
