"""Writes the manual's tables of commands, settings, options and routes from the code."""

import argparse
import ast
import inspect
import re
from dataclasses import fields
from itertools import pairwise

from pixserve import cli
from pixserve.cli.server_options import variable_for
from pixserve.handlers.core.options import OPTIONS, Options
from pixserve.handlers.core.settings import Settings
from pixserve.serving.gateway.routes import ROUTES
from tests.manual.pages import PAGES

_BLOCK = re.compile(r"(<!-- generated: (\w+) ?(\w*) -->\n).*?(<!-- end -->)", re.S)
_MODEL_GROUP = "the model"


def regenerated(text):
    def block(match):
        make = {"settings": settings, "options": options, "routes": routes}
        make |= {"commands": commands, "model": model_flags}
        return f"{match[1]}{make[match[2]](match[3])}\n{match[4]}"

    return _BLOCK.sub(block, text)


def table(headings, rows):
    lines = [
        "| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in [headings, *rows]
    ]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def settings(topic):
    chosen = [each for each in fields(Settings) if each.metadata["topic"] == topic]
    meanings = _docstrings(Settings)
    rows = [(each.name, meanings[each.name], each.metadata["parse"]) for each in chosen]
    return _fields(Settings, rows, "Setting")


def options(_):
    return _fields(Options, [(name, o.meaning, o.parse) for name, o in OPTIONS.items()], "Option")


def routes(_):
    rows = (
        (
            ", ".join(method for method in route.methods if method != "HEAD"),
            f"`{route.path}`",
            route.summary + " It needs no token." * route.is_open,
        )
        for route in ROUTES
    )
    return table(("Methods", "Path", "What it does"), rows)


def commands(_):
    sections = []
    for name, parser in _commands().items():
        actions = [
            action
            for group in parser._action_groups
            for action in group._group_actions * (group.title != _MODEL_GROUP)
            if action.dest not in {"help", "verbose"} and action.help != argparse.SUPPRESS
        ]
        rows, headings = [_flag(action) for action in actions], ("Argument", "Meaning")
        if name == "serve":
            rows = [
                (*row, f"`{variable_for(a.dest)}`") for row, a in zip(rows, actions, strict=True)
            ]
            headings += ("Variable",)
        sections += [f"## pixserve {name}", parser.description, table(headings, rows)]
    return "\n\n".join(sections)


def model_flags(_):
    (group,) = (each for each in _commands()["serve"]._action_groups if each.title == _MODEL_GROUP)
    return table(("Flag", "Meaning"), map(_flag, group._group_actions))


def _commands():
    return cli._parser()._subparsers._group_actions[0].choices


def _flag(action):
    value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
    words = [*action.option_strings[-1:], *[value] * (action.nargs != 0)]
    return f"`{' '.join(words)}`", action.help.replace("$", r"\$")


def _docstrings(owner):
    body = ast.parse(inspect.getsource(owner)).body[0].body
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _fields(owner, declared, heading):
    rows = (
        (f"`{name}`", meaning, _expected(parse), _default(getattr(owner, name)))
        for name, meaning, parse in declared
    )
    return table((heading, "Meaning", "Values", "Default"), rows)


def _expected(parse):
    """A parser says what it takes when it refuses a value."""
    try:
        parse(object())
    except ValueError as expected:
        return re.sub(r"\d{5,}", lambda digits: f"{int(digits[0]):,}", str(expected))
    raise AssertionError("the parser takes anything")


def _default(value):
    if value is None:
        return "not set"
    if isinstance(value, str | bool):
        return f"`{str(value).lower()}`"
    return f"{value:,.12g}"


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
