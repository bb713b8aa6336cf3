"""A handler that overrides one hook. It works on either route:

pixserve serve upscale-x2 --handler examples/sharpen_handler.py

torch-model-archiver --model-name sharp --version 1.0 --export-path model-store \
    --serialized-file archiver/weights/upscale-x2.pt --handler examples/sharpen_handler.py
"""

from PIL import ImageFilter

import pixserve.handlers


class Sharpen(pixserve.handlers.ImageHandler):
    def postprocess(self, picture):
        return picture.to_pil().filter(ImageFilter.SHARPEN)
