"""examples/text with real models: packed once, then served with no network and no sources."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.architectures.real_hub import fetch_or_skip
from tests.support import ROOT, command

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="transformers is absent")

NO_NETWORK = ["unshare", "--map-root-user", "--net"]


def replies(repo, script, requests, folder, cache):
    """(status, JSON) for each of `requests`, which are keywords of requests.post."""
    fetch_or_skip(f"hf://{repo}")
    code, archive = shutil.copytree(ROOT / "examples/text", folder / "code"), folder / "text.mar"
    built = command(
        *("build", f"hf://{repo}", "-o", archive, "--script", code / script),
        *("--warm-up", code / "warm-up.json", "--requirements", code / "requirements.txt"),
    )
    assert built.returncode == 0, built.stderr
    shutil.rmtree(code)
    shutil.rmtree(cache)

    isolated = bool(shutil.which("unshare")) and not subprocess.call([*NO_NETWORK, "true"])
    client, report = Path(__file__).with_name("offline_client.py"), folder / "replies.json"
    subprocess.run(
        [*NO_NETWORK * isolated, sys.executable, client, archive, report, str(isolated)],
        input=json.dumps(requests),
        env=os.environ | {"HF_HOME": str(folder / "empty"), "HF_HUB_OFFLINE": str(not isolated)},
        text=True,
        check=True,
    )
    archive.unlink()
    return json.loads(report.read_text())


@pytest.mark.slow
def test_sentence_embeddings(tmp_path, empty_cache):
    texts = ["This is an example sentence", "A cat sleeps.", "The kitten is napping.", "Tax law"]
    requests = [
        {"json": {"inputs": texts}},
        {"data": texts[1], "headers": {"Content-Type": "text/plain"}},
        {"json": {"inputs": ["word " * 2000, "猫 é"] * 17}},
        *({"json": wrong} for wrong in ({"inputs": [1]}, {"inputs": []}, {"inputs": "\ud800"})),
    ]
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    together, alone, long, *refused = replies(repo, "embed.py", requests, tmp_path, empty_cache)
    assert [together[0], alone[0], long[0]] == [200] * 3
    vectors = np.array(together[1])
    assert vectors.shape == (4, 384) and np.shape(long[1]) == (34, 384)
    # What sentence-transformers gives for the model card's first sentence.
    assert vectors[0, :3] == pytest.approx([0.0676569, 0.0634959, 0.0487131], abs=1e-4)
    assert vectors[1] @ vectors[2] > 0.5 > 0.2 > vectors[1] @ vectors[3]
    assert alone[1][0] == pytest.approx(vectors[1], abs=1e-5)
    assert [status for status, _ in refused] == [400] * 3
    assert "inputs" in refused[0][1]["message"]


@pytest.mark.slow
def test_translation(tmp_path, empty_cache):
    requests = [
        {"json": {"inputs": ["The house is wonderful.", "The book is on the table."]}},
        {"json": {"inputs": "The house is wonderful.", "to": "French"}},
        {"json": {"inputs": "Hello", "to": "Klingon"}},
        {"json": {"inputs": "word " * 600}},
    ]
    german, french, unknown, long = replies(
        "google-t5/t5-small", "translate.py", requests, tmp_path, empty_cache
    )
    assert german == [200, ["Das Haus ist wunderbar.", "Das Buch steht auf dem Tisch."]]
    assert french == [200, ["La maison est merveilleuse."]]
    assert unknown[0] == 400 and "German, French, Romanian" in unknown[1]["message"]
    assert long[0] == 400 and "512 tokens" in long[1]["message"]
