"""The manual's pages, and the code in them."""

import re

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FILE = re.compile(
    r"^```(?:yaml|python|html)\n(?:#|<!--) (\S+\.\w+)(?: -->)?\n(.*?)^```", re.S | re.M
)
SHOWN = {name: text for page in PAGES for name, text in _FILE.findall(page.read_text())}
"""The files that the manual shows under their names."""


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def steps_of(page):
    """Each shell command and each block of Python, in order, with its language."""
    steps, text = [], _FILE.sub("", page.read_text())
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.S | re.M):
        parts = [code] if language == "python" else code.replace("\\\n", "").splitlines()
        steps += [(language, re.sub(r"\s+# .*", "", part)) for part in parts if part.strip()]
    return steps
