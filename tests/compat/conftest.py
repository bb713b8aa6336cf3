import logging
import os
import socket
from functools import cache
from types import SimpleNamespace

import pytest
import requests

from tests.servers import listening

REGION = "eu-west-1"


@pytest.fixture(autouse=True)
def this_machine_only(monkeypatch):
    """A release that ignored a mirror or a cache must fail here, and not go to the real host."""
    resolve = socket.getaddrinfo

    def guarded(host, *more, **options):
        if host not in {"127.0.0.1", "localhost"}:
            pytest.fail(f"pixserve tried to reach {host}.")
        return resolve(host, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("HF_ENDPOINT", "HF_TOKEN", "PIXSERVE_SET", "PIXSERVE_TOKEN", "PIXSERVE_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def empty_host():
    """A web server that has no files. `asked` lists the path and the token of each request."""
    asked = []

    def application(environ, start):
        asked.append((environ["PATH_INFO"], environ.get("HTTP_AUTHORIZATION")))
        start("404 Not Found", [])
        return []

    with listening(application) as url:
        yield SimpleNamespace(url=url, asked=asked)


@pytest.fixture
def aws(monkeypatch, caplog):
    """An empty account in moto. Set `invoke` to a function that answers for every endpoint."""
    import boto3
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug import Request, Response

    moto = DomainDispatcherApplication(create_backend_app)
    account = SimpleNamespace(invoke=None)

    def application(environ, start):
        if not environ["PATH_INFO"].endswith("/invocations"):
            return moto(environ, start)
        request = Request(environ)
        passed = ("Content-Type", "Accept", "X-Amzn-SageMaker-Custom-Attributes")
        reply = account.invoke(request.data, {key: request.headers.get(key) for key in passed})
        answer = Response(reply.content, reply.status_code, None, reply.headers["Content-Type"])
        return answer(environ, start)

    caplog.set_level(logging.ERROR, "werkzeug")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with listening(application) as url:
        variables = {
            "AWS_ENDPOINT_URL": url,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            "BOTO_CONFIG": os.devnull,
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        requests.post(f"{url}/moto-api/reset", timeout=60).raise_for_status()
        account.client = cache(boto3.Session().client)
        yield account
