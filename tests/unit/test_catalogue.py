import functools
import subprocess
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from pixserve.archiver import catalogue
from pixserve.handlers.errors import ModelError
from tests.support import UPSCALER, photo, quickly


@pytest.fixture
def mirror(tmp_path, monkeypatch, empty_cache):
    """Serves a folder on loopback, and expects the built-in weights under the name paprika."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    blob = subprocess.check_output(["git", "hash-object", UPSCALER], text=True).strip()
    monkeypatch.setitem(catalogue.ANIMEGAN_BLOBS, "paprika", blob)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("PIXSERVE_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        yield folder
        server.shutdown()


def test_a_named_model_is_downloaded_with_progress_and_then_cached(mirror, capsys):
    (mirror / "paprika.pt").write_bytes(UPSCALER.read_bytes())
    assert quickly("paprika")(photo()).size == (112, 80)
    assert "paprika: 100%" in capsys.readouterr().err
    (mirror / "paprika.pt").unlink()
    assert catalogue.weights_of("paprika").read_bytes() == UPSCALER.read_bytes()


def test_a_mirror_may_be_a_folder(mirror, monkeypatch):
    monkeypatch.setenv("PIXSERVE_MIRROR", mirror.as_uri())
    with pytest.raises(ModelError, match=r"No such file.*save it as"):
        catalogue.weights_of("paprika")
    (mirror / "paprika.pt").write_bytes(UPSCALER.read_bytes())
    assert catalogue.weights_of("paprika").read_bytes() == UPSCALER.read_bytes()


def test_a_damaged_cached_copy_is_replaced(mirror, caplog):
    (mirror / "paprika.pt").write_bytes(UPSCALER.read_bytes())
    catalogue.weights_of("paprika").write_bytes(b"damaged")
    assert catalogue.weights_of("paprika").read_bytes() == UPSCALER.read_bytes()
    assert "paprika.pt in the cache is damaged" in caplog.text


@pytest.mark.parametrize(("content", "hint"), [(None, "404"), (b"<html>Sign in", "web page")])
def test_a_bad_download_is_never_kept(mirror, empty_cache, content, hint):
    if content:
        (mirror / "paprika.pt").write_bytes(content)
    with pytest.raises(ModelError, match=f"{hint}.*save it as"):
        catalogue.weights_of("paprika")
    assert not list(empty_cache.rglob("*.*"))


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(ModelError, match="Did you mean face_paint_512_v2"):
        quickly("facepaint_512_v2")
