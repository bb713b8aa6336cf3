"""Real browsers, for the playground's tests and its screenshot."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Playwright's profile already has no updates and no telemetry. With no DNS, nothing else gets out.
_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "toolkit.telemetry.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
}


def chromium():
    return _launched("chromium", executable_path=CHROMIUM, args=_FLAGS)


@contextmanager
def firefox():
    """The channel has Playwright drive a stock Firefox, through WebDriver BiDi."""
    stock = {"executable_path": FIREFOX, "channel": "moz-firefox"}
    with (
        TemporaryDirectory() as path,
        _launched("firefox", **stock, firefox_user_prefs=_PREFERENCES, downloads_path=path) as own,
    ):
        own.downloads = Path(path)  # Playwright is told of none
        yield own


@contextmanager
def _launched(name, **options):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = getattr(playwright, name).launch(**options)
        try:
            yield browser
        finally:
            browser.close()
