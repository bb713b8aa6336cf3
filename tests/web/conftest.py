"""One real server for the client and the metrics: TLS, a token and a fake GPU."""

import os

import pytest

from pixserve.archiver.model import resolve
from pixserve.client import Client
from pixserve.serving.hosting import Hosting
from pixserve.serving.server import Server
from tests import fake_gpu
from tests.certificates import self_signed
from tests.support import one_weight_model
from tests.web.models import LABELS, TOKEN, WAIT_WHILE_HELD


@pytest.fixture(scope="session")
def server(tmp_path_factory, private_cache):
    """`twice` doubles a photo's size, and neither loads nor runs while `server.hold` exists.

    `colours` names a photo's strongest channel.
    """
    folder = tmp_path_factory.mktemp("web")
    hold = folder / "hold"

    def model(name, body, top="", **settings):
        weights, code = one_weight_model(folder / name, body, top)
        settings |= {"runtime": "torch", "precision": "fp32", "range": "0..1", "device": "cpu"}
        settings |= {"batch_size": 1, "max_queue": 8}
        return resolve(weights, folder, name=name, model_file=code, settings=settings)

    enlarge = "wait()\nreturn torch.nn.functional.interpolate(image * self.gain, scale_factor=2)"
    models = [
        model("twice", enlarge, WAIT_WHILE_HELD.format(hold=str(hold))),
        model("colours", "return image.mean((2, 3)) * self.gain", labels=LABELS, input_size="8x8"),
    ]
    certificate, key = self_signed(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(fake_gpu.nvidia_smi(folder / "gpu")), prepend=os.pathsep)
        running = Server(models, Hosting(port=0, token=TOKEN, tls_cert=certificate, tls_key=key))
    with running:
        running.hold, running.certificate = hold, certificate
        running.client = lambda model=None, token=TOKEN, **options: Client(
            running.url, model, token, **{"ca_file": certificate, "retry_seconds": 300, **options}
        )
        yield running


@pytest.fixture
def hold(server):
    server.hold.touch()
    yield server.hold
    server.hold.unlink(missing_ok=True)
