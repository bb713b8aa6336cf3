"""The files that the manual takes a reader to have, each made when a command names it."""

import re
import secrets
import shutil
import subprocess

from PIL import Image

import pixserve
from tests.architectures import generators
from tests.clips import loops
from tests.clips.media import panning, video
from tests.clips.streams import dvd
from tests.formats import with_tensorflow
from tests.kinds.networks import file_of, yolo
from tests.kinds.test_objects import ROWS
from tests.kinds.test_served import PASCAL
from tests.manual.pages import SHOWN
from tests.servers import BIN
from tests.support import ANIMEGAN, RLFN, ROOT, UPSCALER, photo, saved, write
from tests.viewer import DATA

COPIES = {
    "rlfn_x4.pth": RLFN,
    "net.pth": RLFN,
    "net.py": ROOT / "examples/rlfn.py",
    "model.pt": UPSCALER,
    "animeganv2_hayao.pt": ANIMEGAN,
    "face_paint_512_v2": ANIMEGAN,  # a file of that name spares the download
    "paprika": ANIMEGAN,
    "pytorch_super_resolution.onnx": DATA / "weights/pytorch_super_resolution.onnx",
    "super_resolution.onnx": DATA / "weights/pytorch_super_resolution.onnx",
    "mobilenet.tflite": DATA / "weights/mobilenet_v1_0.25_128_quant.tflite",
    "imagenet_labels.txt": DATA / "weights/imagenet_labels.txt",
    "ffdnet_color.onnx": DATA / "weights/ffdnet_color.onnx",
    "zero_dce.pth": DATA / "weights/zero_dce_Epoch99.pth",
    "selfie_segmentation.tflite": DATA / "weights/selfie_segmentation.tflite",
    "style_predict.tflite": DATA / "weights/style_predict_quantized_256.tflite",
    "style_transfer.tflite": DATA / "weights/style_transfer_f16_384.tflite",
    "style_predict_quantized_256.tflite": DATA / "weights/style_predict_quantized_256.tflite",
    "style_transfer_f16_384.tflite": DATA / "weights/style_transfer_f16_384.tflite",
    "mnist_generator.onnx": DATA / "weights/mnist_generator.onnx",
    "deeplabv3.tflite": DATA / "weights/deeplabv3_pascal_quant.tflite",
    "monodepth.onnx": DATA / "weights/tcmonodepth_192x320.onnx",
    "rrn_32.tflite": DATA / "weights/rrn_32.tflite",
    "temporalfix_s2_fp16.onnx": DATA / "weights/temporalfix_s2_fp16.onnx",
    "portrait.png": DATA / "images/photos/astronaut.png",
    "painting.png": DATA / "images/photos/coffee.png",
    "examples": ROOT / "examples",
    "archiver": ROOT / "archiver",
}
OLD_HANDLER = "def handle(batch, context):\n    return batch and [b'done'] * len(batch)"
SCRIPT = "def load_model(path):\n    return path\ndef predict(model, payload):\n    return payload"
TRACEBACK = [
    "Traceback (most recent call last):",
    '  File "handler.py", line 2, in handle',
    "NameError: name 'io' is not defined",
]
LOG_START = "2026-01-01T00:00:00,000 [INFO ] W-9000-m_1.0-stdout MODEL_LOG - "


def provide(code, folder):
    """Whatever `code` reads and the folder lacks."""
    read = re.sub(r"(-o |pack\.py |build\(.*|^tar .*)\S+", "", code)
    for name in re.findall(r"[\w.-]+", read):
        if not (folder / name).exists():
            _make(name, folder / name)


def _make(name, path):
    if name in COPIES:
        (shutil.copytree if COPIES[name].is_dir() else shutil.copyfile)(COPIES[name], path)
    elif name in SHOWN:
        provide(write(path, SHOWN[name]).read_text(), path.parent)
    elif name == "tokens.yaml":
        write(path, f"website: {secrets.token_hex()}")
    elif name == "photo.jpg":
        path.write_bytes(saved(photo(), "JPEG"))
    elif name == "selfie.jpg":
        Image.open(COPIES["portrait.png"]).save(path, quality=95)
    elif name == "old.mar":
        handler = write(path.with_name("old_handler.py"), OLD_HANDLER)
        words = ["--model-name", "old", "--version", "1.0", "--handler"]
        subprocess.run([BIN / "torch-model-archiver", *words, handler], cwd=path.parent, check=True)
    elif name == "clip.mp4":
        video(path, panning(5), sound="aac")
    elif name.endswith("_1.VOB"):
        whole = dvd(path.with_name("title.vob")).read_bytes()
        path.write_bytes(whole[: (middle := len(whole) // 4096 * 2048)])
        path.with_name(name.replace("_1.", "_2.")).write_bytes(whole[middle:])
    elif name in {"rife.onnx", "rvm.onnx"}:
        loops.export_like(path)
    elif name == "pascal.txt":
        write(path, "\n".join(PASCAL))
    elif name == "yolo11n.onnx":
        yolo(path, ROWS)
    elif name == "encoder.onnx":
        file_of(path.parent, lambda x: x.mean((2, 3)), name)
    elif name == "sticker.gif":
        first, *rest = map(Image.fromarray, panning(3))
        first.save(path, save_all=True, append_images=rest)
    elif name in {"photos", "model-folder"}:
        path.mkdir()
        _make("photo.jpg", path / "photo.jpg")
    elif name in {"x4.mar", "new.mar", "model.tar.gz"}:
        pixserve.build(UPSCALER, path, runtime="torch", precision="fp32")
    elif name in {"inference.py", "requirements.txt"}:
        write(path, SCRIPT if name.endswith(".py") else "numpy")
    elif name == "ts_log.log":
        write(path.parent / "logs" / name, "".join(f"{LOG_START}{line}\n" for line in TRACEBACK))
    elif name == "latest_net_G.pth":
        generators.Reference(generators.unet, norm="batch").save(path.parent).rename(path)
    elif name == "export":
        path.mkdir()
        with_tensorflow.make_models(path)
        (path / "digits").rename(path / "Servo")
    elif name == "fullchain.pem":
        words = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout privkey.pem -out"
        subprocess.run(["openssl", *words.split(), name], cwd=path.parent, check=True)
