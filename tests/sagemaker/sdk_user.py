"""What a user of SDK v2 types. It runs in the SDK's own venv, in an empty folder."""

import json
import os
import sys
import time
from pathlib import Path

from loopback import loopback_only


def main(archive, photo, role, results):
    import boto3
    import numpy as np
    import sagemaker
    from PIL import Image
    from sagemaker.async_inference import AsyncInferenceConfig, WaiterConfig
    from sagemaker.pytorch import PyTorchModel

    from pixserve.sagemaker.images import REGISTRIES
    from pixserve.sagemaker.predictor import Predictor

    class Redirected(boto3.Session):  # the SDK hard-codes the address of STS
        def client(self, *words, **options):
            return super().client(
                *words, **options | {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
            )

    session = sagemaker.Session(Redirected())
    uploaded = session.upload_data(archive)

    def deploy(name, predictor_cls=None, **options):
        model = PyTorchModel(
            model_data=uploaded,
            entry_point="inference.py",
            framework_version="2.6",
            py_version="py312",
            role=role,
            sagemaker_session=session,
            **({"predictor_cls": predictor_cls} if predictor_cls else {}),
        )
        return model.deploy(1, "ml.c5.xlarge", endpoint_name=name, **options)

    np.save(results / "default.npy", deploy("default").predict(Image.open(photo)))

    ours = deploy("ours", Predictor)
    ours.predict(Image.open(photo)).save(results / "ours.png")
    ours.delete_model()
    ours.delete_endpoint()

    queued = deploy("queued", Predictor, async_inference_config=AsyncInferenceConfig())
    # One of the SDK's threads polls on after the reply, by default for 15 minutes.
    briefly = WaiterConfig(max_attempts=4, delay=1)
    queued.predict(Image.open(photo), waiter_config=briefly).save(results / "queued.png")

    uris = {
        region: [
            sagemaker.image_uris.retrieve(
                "pytorch", region, "2.6.0", "py312", kind, None, "inference"
            )
            for kind in ("ml.c5.xlarge", "ml.g4dn.xlarge")
        ]
        for region in REGISTRIES
    }
    (results / "uris.json").write_text(json.dumps(uris))


if __name__ == "__main__":
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 1))  # the SDK polls every 30 s
    with loopback_only():
        main(*sys.argv[1:4], Path(sys.argv[4]))
