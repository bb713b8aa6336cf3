"""The manual's pages, and the code in them."""

import re

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def steps_of(page):
    """Each shell command and each block of Python, in order, with its language."""
    steps = []
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.S | re.M):
        parts = [code] if language == "python" else code.replace("\\\n", "").splitlines()
        steps += [(language, re.sub(r"\s+# .*", "", part)) for part in parts if part.strip()]
    return steps
