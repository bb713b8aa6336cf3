"""Takes docs/playground.png: the built-in model on a sample photo."""

import pixserve
from pixserve.handlers.samples import PORTRAIT
from tests.support import ROOT
from tests.web.browser import chromium

if __name__ == "__main__":
    with pixserve.serve() as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 680})
        page.goto(f"{server.url}/ui/")
        page.set_input_files("#file", PORTRAIT)
        page.wait_for_selector("#download")
        page.screenshot(path=ROOT / "docs/playground.png")
