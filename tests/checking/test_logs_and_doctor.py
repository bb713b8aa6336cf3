import gzip
import json
import os

import pytest

from pixserve.checking.doctor import examine
from pixserve.checking.log_sources import read_log
from pixserve.checking.logs import diagnose
from tests import fake_gpu
from tests.servers import plain_torchserve
from tests.support import eventually, write


def test_a_real_restart_loop_is_traced_to_its_cause(tmp_path):
    manifest = {"modelName": "m", "modelVersion": "1", "handler": "handler.py"}
    write(
        tmp_path / "m/MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": manifest})
    )
    write(tmp_path / "m/handler.py", "def handle(data, context):\n    io.BytesIO()\n")
    with plain_torchserve(tmp_path, "m=m") as server:
        eventually(lambda: all(s in server.log.read_text() for s in ("Retry worker", "NameError")))
        cause, loop, *_ = diagnose(read_log(str(server.log)))
    assert (cause.file, cause.line, cause.fix) == ("handler.py", 2, "Add `import io` at the top.")
    assert loop.role == "consequence"


def test_nvgpu_comes_last_and_text_stays_text():
    frame = '  File "/opt/ml/model/code/inference.py", line 7, in predict_fn'
    request = f"Transform failed. Error traceback: {['Traceback', frame, 'KeyError: 1']}"
    noise = [frame, "ModuleNotFoundError: No module named 'nvgpu'"]
    found = diagnose([*noise, *noise, request, frame, "OSError: a\x1b[2J\x07b"])
    assert [(each.cause[:11], each.count) for each in found] == [
        ("KeyError: 1", 1),
        ("OSError: ab", 1),
        ("The metrics", 2),
    ]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(b"a, b\nc"),
        "a, b\r\nc".encode("utf-16"),
        b'{"events": [{"message": "a, b"}, {"message": "c"}]}',
        b'timestamp,message\n1,"a, b"\n2,c\n',
    ],
    ids=["gz", "utf-16", "json", "csv"],
)
def test_each_form_of_log_is_read(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    assert read_log(str(tmp_path / "log")) == ["a, b", "c"]


def test_doctor_reports_a_broken_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(fake_gpu.nvidia_smi(tmp_path, "fails")), prepend=os.pathsep)
    items = {item.name: item for item in examine().items}
    assert items["Driver"].status == "warning" and "communicate" in items["Driver"].found
    assert items["torchserve"].found == "0.12.0" and "version" in items["Java"].found
