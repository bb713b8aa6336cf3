"""The container's entry point, and the manifests that start it."""

import os
import re
import shutil
import sys

import kubernetes_validate
import pytest
import requests
import yaml

from pixserve import container
from pixserve.archiver.unpacking import unpack
from pixserve.handlers.core.endpoint import VARIABLE, current_endpoint
from pixserve.handlers.errors import ServerError
from pixserve.serving.gateway.metrics import _GAUGES
from pixserve.serving.gateway.routes import find_route
from pixserve.serving.hosting import DATABASE_VARIABLE
from pixserve.serving.ports import reserve
from pixserve.serving.server_file import read_server_file
from tests.contract.gates import archive
from tests.servers import running
from tests.support import ROOT, eventually, photo, pixels_of, saved, write

ENTRY = [sys.executable, "-m", "pixserve.container"]
MANIFESTS = ROOT / "docker/kubernetes/base"


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Runs the entry point up to the server, and gives its hosting and its endpoint's limits."""

    def stop(_, hosting, **__):
        seen.extend([hosting, current_endpoint()])
        raise ServerError("That is far enough.")

    def start(*words, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        assert container.main(list(words)) == 1
        return seen

    seen = []
    monkeypatch.setattr("pixserve.api.Server", stop)
    monkeypatch.setattr("pixserve.api.resolve", lambda *_, **__: None)
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.delenv(VARIABLE)
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "token", "a-secret")
    write(tmp_path / "server.yaml", "token_file: token")
    return start


def test_on_sagemaker_it_is_open_and_has_the_platforms_limits(started):
    hosting, limits = started("serve", SAGEMAKER_BIND_TO_PORT=9001, PIXSERVE_PORT=5)
    assert (hosting.host, hosting.port, hosting.tokens, limits.seconds) == ("0.0.0.0", 9001, (), 60)


@pytest.mark.parametrize("command", ["serve", "start"])
@pytest.mark.parametrize(
    ("words", "variables"),
    [
        ([], {"PIXSERVE_TOKEN": "a-secret"}),
        ([], {"PIXSERVE_TOKEN_FILE": "token"}),
        (["--token", "a-secret"], {}),
        (["--token-file", "token"], {}),
        (["--server-file", "server.yaml"], {}),
    ],
)
def test_a_token_from_any_source_is_honoured(started, command, words, variables):
    hosting, limits = started(command, *words, **variables)
    assert [token.secret for token in hosting.tokens] == ["a-secret"]
    assert (hosting.host, bool(limits)) == ("0.0.0.0", command == "serve")


def test_elsewhere_it_does_not_start_without_a_token(started, capsys):
    assert started("start") == [] and "anyone who can reach" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
@pytest.mark.parametrize("command", ["serve", "start"])
def test_it_serves_as_another_user_on_a_read_only_root(tmp_path, command):
    hold = tmp_path / "hold"
    hooks = f"""
        import os, time
        from pixserve.handlers import ImageHandler

        class Slow(ImageHandler):
            def initialize(self, context):
                while os.path.exists({str(hold)!r}):
                    time.sleep(0.1)
                super().initialize(context)
    """
    (model := tmp_path / "model").mkdir()
    unpack(archive(tmp_path / "m.mar", handler=write(tmp_path / "hooks.py", hooks)), model)
    hold.touch()
    (port,) = reserve("127.0.0.1", 0, 0)
    sandbox = ["bwrap", "--unshare-user", "--uid", "10001", "--die-with-parent", "--unshare-pid"]
    sandbox += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    sandbox += ["--ro-bind", tmp_path, tmp_path, "--ro-bind", ROOT, ROOT, "--tmpfs", "/mnt"]
    variables = {"HOME": "/mnt", "PIXSERVE_CACHE": "/mnt/cache", "XDG_STATE_HOME": "/mnt/state"}
    variables |= {"PIXSERVE_TOKEN": "secret", "PIXSERVE_PORT": str(port), "TMPDIR": "/tmp"}
    variables |= {"SAGEMAKER_BASE_DIR": str(tmp_path)} if command == "serve" else {}
    words = [*sandbox, *ENTRY, command, *[model] * (command == "start"), "--host", "127.0.0.1"]
    url, log = f"http://127.0.0.1:{port}", tmp_path / "log"

    def status(path):
        assert process.poll() is None, log.read_text()
        try:
            return requests.get(url + path, timeout=30).status_code
        except requests.ConnectionError:
            return None

    with running(words, log, env=os.environ | variables) as process:
        assert eventually(lambda: status("/v2/health/live")) == 200
        assert requests.get(f"{url}/v2/health/ready").json()["ready"] is False
        hold.unlink()
        eventually(lambda: status("/ping") == 200)
        assert requests.post(f"{url}/invocations", saved(photo())).status_code == 401
        headers = {"Authorization": "Bearer secret"}
        reply = requests.post(f"{url}/invocations", saved(photo()), headers=headers)
        assert pixels_of(reply.content).shape == (80, 112, 3)
        headers["Prefer"] = "respond-async"
        assert (
            requests.post(f"{url}/invocations", saved(photo()), headers=headers).status_code == 202
        )


def test_the_manifests_fit_their_schemas_and_the_server(tmp_path):
    files = yaml.safe_load((MANIFESTS / "kustomization.yaml").read_text())["resources"]
    kinds = {}
    for file in files:
        for manifest in yaml.safe_load_all((MANIFESTS / file).read_text()):
            kubernetes_validate.validate(manifest, "1.32", strict=True)
            kinds[manifest["kind"]] = manifest["spec"]
    (pod,) = kinds["Deployment"]["template"]["spec"]["containers"]
    probes = [pod[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    routes = [find_route(probe["path"])[0] for probe in probes]
    assert [route.action for route in routes if route.is_open] == ["live", "live", "ready"]
    assert kinds["Deployment"]["replicas"] > 1 and pod["env"][0]["name"] == DATABASE_VARIABLE
    assert kinds["HorizontalPodAutoscaler"]["metrics"][0]["pods"]["metric"]["name"] in _GAUGES

    text = (MANIFESTS / "pixserve.yaml").read_text().replace("/etc/pixserve/secret/", "")
    (tmp_path / "tokens.yaml").touch()
    options = read_server_file(write(tmp_path / "pixserve.yaml", text))
    assert options["metrics_port"] == pod["ports"][1]["containerPort"]
    (shared,) = (each["mountPath"] for each in pod["volumeMounts"] if each["name"] == "jobs")
    assert options["jobs_dir"].startswith(shared)


def test_the_compose_files_variables_give_the_shared_store(started):
    service = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["pixserve"]
    variables = {k: re.sub(r"\$\{.*?}", "a-secret", v) for k, v in service["environment"].items()}
    hosting, _ = started(*service["command"], **variables)
    assert hosting.jobs_database == "postgresql://pixserve:a-secret@database/pixserve"
    assert hosting.jobs_dir.is_relative_to("/data") and service["deploy"]["replicas"] > 1
