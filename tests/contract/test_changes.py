"""Changes to a running server: its file of tokens, and the replacement of a model."""

import numpy as np
import pytest
import requests

import pixserve
from pixserve.handlers.errors import ModelError
from tests.formats.graphs import linear
from tests.servers import ENGINES, serve_command
from tests.support import command, eventually, photo, pixels_of, saved, write

PNG = saved(photo(8, 12))
TOKENS = "first: one\nsecond: two\nthird: three\n"
SERVER = """
    token_file: tokens.yaml
    models:
      up: {model: upscale-x2, runtime: torch, precision: fp32}
"""


@pytest.fixture(scope="module", params=ENGINES)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    tokens = write(folder / "tokens.yaml", TOKENS)
    words = write(folder / "server.yaml", SERVER), "--engine", request.param
    with serve_command(*words) as process:
        process.tokens = tokens
        yield process


def ask(server, token="one", **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return requests.post(f"{server.url}/predictions/up", headers=headers, timeout=300, **options)


def test_a_server_file_given_as_the_model_is_served(server):
    assert pixels_of(ask(server, data=PNG).content).shape == (16, 24, 3)
    assert ask(server, None, data=PNG).status_code == 401


def test_a_token_that_left_its_file_is_revoked_whatever_else_happened_to_it(server):
    def admitted():
        tried = None, "one", "two", "three", "null", "{}"
        return [token for token in tried if ask(server, token, data=PNG).status_code != 401]

    for text, expected in [
        ("first: one\n# second: two\nthird: three\nfourth: null", ["one", "three"]),
        ("first: one\n\t[oops", ["one"]),
        (None, []),
        (TOKENS, ["one", "two", "three"]),
    ]:
        server.tokens.write_text(text) if text else server.tokens.unlink()
        eventually(lambda: admitted() == expected, 30)  # noqa: B023


@pytest.mark.slow
def test_a_replacement_that_would_break_callers_needs_force(server, tmp_path):
    write(server.tokens, TOKENS)
    eventually(lambda: ask(server, data=PNG).ok)
    words = "replace", linear(tmp_path / "linear.onnx"), "--port", server.port
    refused = command(*words)
    assert refused.returncode == 1
    assert "gives tensors, and the old one gives pictures" in refused.stderr
    assert "--force" in refused.stderr
    assert pixels_of(ask(server, data=PNG).content).shape == (16, 24, 3)
    assert command(*words, "--force").returncode == 0
    assert np.shape(ask(server, json={"instances": [[1, 2, 3, 4]]}).json()["predictions"]) == (1, 3)
    assert command("replace", "--rollback", "--force", "--port", server.port).returncode == 0
    assert pixels_of(ask(server, data=PNG).content).shape == (16, 24, 3)


@pytest.mark.slow
def test_python_takes_a_server_file_and_guards_a_replacement_too(tmp_path):
    write(tmp_path / "tokens.yaml", TOKENS)
    file = write(tmp_path / "server.yaml", f"{SERVER}    port: 1\n    log_format: json\n")
    with pixserve.serve(file, port=0, max_side=6) as server:
        with pytest.raises(ModelError, match="force=True"):
            server.replace("up", linear(tmp_path / "linear.onnx"))
        assert pixels_of(ask(server, data=PNG).content).shape == (8, 12, 3)
        server.replace("up", "upscale-x2")
        assert pixels_of(ask(server, data=PNG).content).shape == (16, 24, 3)
