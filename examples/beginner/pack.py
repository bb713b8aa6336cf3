"""Packs the beginner's model.tar.gz: `python pack.py OUT.tar.gz [ANIMEGANV2_WEIGHTS]`.

Without weights the network is untrained, which is enough to show the script's faults.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from torch.jit._trace import trace  # torch 2.16 has no torch.jit.trace

from pixserve.handlers.architectures.animegan import AnimeGANv2

network = AnimeGANv2().eval()
if len(sys.argv) > 2:
    network.load_state_dict(torch.load(sys.argv[2], map_location="cpu"))
with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "w:gz") as archive:
    trace(network, torch.zeros(1, 3, 32, 32)).save(f"{folder}/model.pt")
    archive.add(f"{folder}/model.pt", "model.pt")
    archive.add(Path(__file__).with_name("inference.py"), "code/inference.py")
