"""The playground's server, which has TLS and two tokens, and a page that has logged in to it."""

import pytest

from pixserve.serving.hosting import Hosting
from pixserve.serving.server import Server
from pixserve.serving.tokens import Token
from tests.certificates import self_signed
from tests.servers import ENGINES
from tests.web.browser import CHROMIUM, FIREFOX, chromium, firefox
from tests.web.models import TOKEN
from tests.web.playground import OTHER_TOKEN, log_in, models, opened, pick_model

BROWSERS = {"chromium": (CHROMIUM, chromium), "firefox": (FIREFOX, firefox)}


@pytest.fixture(scope="module")
def browser(request):
    name = getattr(request, "param", "chromium")
    path, launch = BROWSERS[name]
    if not path:
        pytest.skip(f"{name} is not on PATH")
    with launch() as running:
        yield running


@pytest.fixture(scope="session", params=ENGINES)
def server(request, tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("playground")
    certificate, key = self_signed(folder)
    tokens = Token("one", TOKEN), Token("other", OTHER_TOKEN)
    hosting = Hosting(port=0, from_token_file=tokens, tls_cert=certificate, tls_key=key)
    with Server(models(folder, "twice", "colours", "painter"), hosting, engine=request.param) as up:
        up.hold, up.certificate = folder / "hold", certificate
        yield up


@pytest.fixture
def locked(browser, server, request):
    with opened(browser, server.url, **getattr(request, "param", {})) as page:
        yield page


@pytest.fixture
def page(locked):
    log_in(locked)
    pick_model(locked, "twice")
    return locked
