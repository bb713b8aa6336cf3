"""Requests a second for small pictures, beside LitServe and stock TorchServe with the same network.

scripts/bench small_requests [--rounds 15]

Each server has one worker, and gets the picture as a form upload over connections that stay open.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import urllib3

from benchmarks.harness import interleaved, litserve, photo_file, served, stock_torchserve, turn
from pixserve.handlers.host.machine import cpu_name, usable_cores
from tests.support import UPSCALER, decibels

PEERS = Path(__file__).with_name("small_peers.py")
OURS = "pixserve"
_REQUESTS = 160


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}; medians of {arguments.rounds} turns")
    with ExitStack() as stack:
        urls = {
            OURS: stack.enter_context(served("upscale-x2", "torchserve", runtime="auto")).url,
            "LitServe": stack.enter_context(litserve(lambda port: [PEERS, UPSCALER, port])).url,
            "TorchServe": stack.enter_context(stock_torchserve(PEERS, UPSCALER)),
        }
        for side, clients in (32, 1), (32, 16), (64, 1), (64, 16):
            body, kind = urllib3.encode_multipart_formdata(
                {"image": ("a.png", photo_file(side, side))}
            )
            form = {"body": body, "headers": {"Content-Type": kind}}
            ours, *theirs = (urllib3.request("POST", url, **form).data for url in urls.values())
            if min(decibels(ours, each) for each in theirs) < 45:
                raise RuntimeError("The servers do not give the same picture.")
            sides = {
                name: partial(turn, url, clients, _REQUESTS, **form) for name, url in urls.items()
            }
            interleaved(sides, 2)  # until Java has compiled its code
            rates = {name: clients / s for name, s in interleaved(sides, arguments.rounds).items()}
            lead = rates[OURS] / max(rate for name, rate in rates.items() if name != OURS)
            listed = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
            print(f"{side}x{side}, {clients} at a time: {listed}; lead {lead:.2f}x", flush=True)


if __name__ == "__main__":
    main()
