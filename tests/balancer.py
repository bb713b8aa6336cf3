"""A real HAProxy on loopback, with the configuration that the manual shows."""

import re
import shutil
from contextlib import contextmanager

from tests.servers import running
from tests.support import ROOT, write

RECIPE = ROOT / "docs/recipes/several-servers.md"
HAPROXY = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")


@contextmanager
def balancing(port, behind, folder):
    shown = re.search(r"^```\n(defaults.*?)^  server", RECIPE.read_text(), re.S | re.M)[1]
    servers = "".join(f"  server s{each} 127.0.0.1:{each}\n" for each in behind)
    config = write(folder / "haproxy.cfg", shown.replace("8080", str(port)) + servers)
    with running([HAPROXY, "-f", config], folder / "haproxy.log"):
        yield
