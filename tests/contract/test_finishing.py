"""The manual's product photo, through a server, its client and jobs."""

import io

import numpy as np
import pytest
import requests
from PIL import Image

import pixserve
from tests.clips.media import shown
from tests.contract.gates import QUICK
from tests.manual.user_files import provide
from tests.servers import ENGINES
from tests.signatures.test_finishing import animation
from tests.support import decibels, pixels_of, saved
from tests.viewer import DATA, needs_data


@needs_data
@pytest.mark.parametrize("engine", ENGINES)
def test_a_product_photo_needs_no_code(engine, tmp_path):
    provide("product.yaml", tmp_path)
    photo = Image.new("RGB", (520, 400), "slategrey")  # the subject is far from its middle
    photo.paste(Image.open(DATA / "images/photos/astronaut.png").resize((256, 256)), (40, 144))
    photo.save(source := tmp_path / "photo.jpg", quality=95)
    wishes, chain = {"format": "webp", "target_bytes": 100_000}, tmp_path / "product.yaml"
    pixserve.run(chain, source, out := tmp_path / "out.webp", **wishes, **QUICK)
    made = pixels_of(out)
    assert made.shape == (1000, 1000, 3) and 80_000 < out.stat().st_size <= 100_000
    rows, columns = np.nonzero(made.min(2) < 240)
    assert abs(max(np.ptp(rows), np.ptp(columns)) - 1000 / 1.1) < 15
    assert all(abs(each.min() + each.max() - 999) < 15 for each in (rows, columns))
    assert made[:30].min() >= 253 and made[:, :30].min() >= 253

    archive = pixserve.build(chain, tmp_path / "product.mar", **QUICK)
    with pixserve.serve(archive, engine=engine, port=0, jobs_dir=tmp_path / "jobs") as server:
        client = pixserve.Client(server.url)
        reply = requests.post(
            server.prediction_url(), source.read_bytes(), params=wishes, timeout=60
        )
        assert reply.headers["X-Pixserve-Quality"] and decibels(reply.content, made) > 40
        assert client.result(client.submit(source, **wishes)) == reply.content
        teal = Image.new("RGB", (8, 8), "teal")
        for format in "avif", "tiff":
            image = client.predict(source, format=format, background=teal)
            assert np.allclose(image.getpixel((5, 5)), (0, 128, 128), atol=2)
        assert Image.open(io.BytesIO(client.invoke(source.read_bytes()))).size == (1000, 1000)


def test_a_clips_job_brings_its_background_to_every_segment(tmp_path):
    frames = [np.full((8, 16, 3), level, np.uint8) for level in (10, 120, 240)]
    options = {"output_width": 32, "output_height": 32, "fit": "contain", "format": "apng"}
    with pixserve.serve(port=0, jobs_dir=tmp_path, segment_frames=1, **QUICK) as server:
        client = pixserve.Client(server.url)
        scene = saved(np.full((4, 4, 3), (0, 99, 0), np.uint8))
        job = client.submit(animation(frames), background=scene, **options)
        made = shown(client.result(job, tmp_path / "out.png")).pixels
        assert [tuple(each[0, 0, :3]) for each in made] == [(0, 99, 0)] * 3
        assert np.allclose([each[16, 16, 0] for each in made], (10, 120, 240), atol=4)
        with pytest.raises(pixserve.PixserveError, match="subject moves"):
            client.wait(client.submit(animation(frames), trim=True))
