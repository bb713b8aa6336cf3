"""The manual's links, flags and error texts are real."""

import ast
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

from pixserve import cli
from pixserve.cli.flags import model_options
from pixserve.handlers.core.settings import Settings
from pixserve.handlers.wire.options import OPTION_NAMES
from pixserve.serving.gateway.routes import ROUTES
from tests.manual.pages import PAGES, name_of, steps_of
from tests.manual.reference import regenerated
from tests.support import ROOT


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere_and_commands_parse(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
    for language, code in steps_of(page):
        if language == "python":
            ast.parse(code)
        elif code.startswith("pixserve "):
            arguments = cli._parser().parse_args(shlex.split(code.partition(" > ")[0])[1:])
            assert not hasattr(arguments, "settings") or model_options(arguments)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({name_of(page)})" not in readme] == []


def test_the_readme_and_the_limits_name_the_same_gpus_as_tested():
    readme, limits = (
        set(re.findall(r"\b[ABHLT]\d{1,3}\b", " ".join(re.findall(r".*GPU.* run .*", text))))
        for text in map(Path.read_text, (ROOT / "README.md", ROOT / "docs/reference/limits.md"))
    )
    assert readme and readme == limits


def test_the_generated_tables_are_what_the_code_says():
    texts = {name_of(page): page.read_text() for page in PAGES}
    stale = [name for name, text in texts.items() if regenerated(text) != text]
    assert stale == [], "run scripts/reference"
    everything = "".join(texts.values())
    names = [*(each.name for each in fields(Settings)), *OPTION_NAMES, *(r.path for r in ROUTES)]
    assert [name for name in names if f"| `{name}` |" not in everything] == []
    assert "## pixserve serve" in everything and "| `--model-file" in everything


def test_the_source_names_only_pages_that_exist():
    files = [path for kind in ("py", "yaml", "yml") for path in ROOT.glob(f"[!.]*/**/*.{kind}")]
    texts = (path.read_text() for path in files if path.relative_to(ROOT).parts[0] != "build")
    named = {name for text in texts for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).is_file()] == []


def test_troubleshooting_quotes_real_errors():
    texts = [
        re.sub(r'"\s*\+\s*"', "", path.read_text()) for path in ROOT.glob("plugin/src/*/*.java")
    ]
    for folder in ("pixserve", "archiver", "handlers"):
        for path in ROOT.glob(f"{folder}/**/*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    everything, page = "\n".join(texts), (ROOT / "docs/reference/troubleshooting.md").read_text()
    quotes = [
        q for cell in re.findall(r"^\| (`.*?`) \|", page, re.M) for q in cell.split("`")[1::2]
    ]
    parts = [part.strip() for quote in quotes for part in quote.split("…")]
    assert len(parts) > 20
    assert [part for part in parts if part not in everything] == []
