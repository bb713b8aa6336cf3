"""A 12 MP phone photo through AnimeGANv2 at full size, over HTTP, with default settings.

scripts/bench large_photo
"""

import io

from PIL import Image

import pixserve
from benchmarks.harness import MODELS, interleaved, peak_megabytes, photo_file, post, seconds
from pixserve.handlers.host.machine import cpu_name, usable_cores

SMALL, LARGE, ROUNDS = (1152, 864), (4032, 3024), 3

print(f"{cpu_name()}, {usable_cores()} threads; medians of {ROUNDS}")
with pixserve.serve(MODELS["AnimeGANv2"][0], port=0, device="cpu") as server:

    def side(size, warm_up):
        photo = photo_file(*size, "JPEG")

        def request():
            made = Image.open(io.BytesIO(post(server.prediction_url(), photo))).size
            if made != size:
                raise RuntimeError(f"{size} came back as {made}")

        # A large job gives its memory back, which the next small one must not be charged for.
        return lambda: [seconds(request) for _ in range(1 + warm_up)][-1]

    medians = interleaved({SMALL: side(SMALL, 1), LARGE: side(LARGE, 0)}, ROUNDS)
    worker, frontend = peak_megabytes(server.pid)

rates = {size: spent / (size[0] * size[1] / 1e6) for size, spent in medians.items()}
for size, rate in rates.items():
    print(f"{size[0]}x{size[1]}: {medians[size]:6.2f} s, {rate:.2f} s a megapixel")
print(f"time a pixel, large over small: {rates[LARGE] / rates[SMALL]:.2f}x")
print(f"peak RSS: worker {worker:.0f} MB + frontend {frontend:.0f} MB = {worker + frontend:.0f} MB")
