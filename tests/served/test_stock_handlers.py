"""Archives with TorchServe's own vision handlers, which need packages that it does not install."""

import json

import pytest
import torch

import pixserve
from pixserve.handlers.errors import ModelUnavailable
from tests.servers import post
from tests.support import photo, saved, write

# PyPI's torchvision is built for CUDA. Beside a CPU torch it imports only if these are declared.
HANDLER = """
    import torch

    if torch.version.cuda is None and "+cpu" in torch.__version__:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

    from ts.torch_handler import image_classifier

    class Stock(image_classifier.ImageClassifier):
        topk = 3
"""


def archive(folder, handler):
    means = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    write(folder / "index_to_name.json", json.dumps(dict(enumerate(["red", "green", "blue"]))))
    torch.jit.trace(means, torch.rand(1, 3, 8, 8)).save(folder / "m.pt")
    model = {"modelName": "m", "serializedFile": "m.pt", "handler": handler}
    write(folder / "MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
    return folder


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.slow
def test_a_stock_vision_handler_serves_and_gets_its_packages(tmp_path):
    write(tmp_path / "stock.py", HANDLER)
    with pixserve.serve(archive(tmp_path, "stock.py"), port=0) as server:
        assert next(iter(post(server, "m", saved(photo())).json())) == "red"


@pytest.mark.slow
def test_a_missing_package_is_named_and_requirements_supply_it(tmp_path):
    write(
        tmp_path / "m/h.py",
        "import humanize\nhandle = lambda data, _: data and [humanize.__name__]",
    )
    model = archive(tmp_path / "m", "h.py")
    with pytest.raises(ModelUnavailable, match=r"No module named 'humanize'.*--requirements"):
        pixserve.serve(model, port=0)
    with pixserve.serve(
        model, port=0, requirements=write(tmp_path / "r.txt", "humanize")
    ) as server:
        assert post(server, "m", b"x").text == "humanize"
