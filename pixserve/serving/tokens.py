"""Reads a server's tokens. No message here quotes one, since messages reach the log."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..archiver.config_file import Located, read_bytes
from ..handlers.blobs.text import as_text
from ..handlers.core.values import key_name, nearest, whole_number
from ..handlers.errors import SettingsError

UNNAMED = "default"
"""The name of a token that is given alone."""

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}
_UNITS = {spelling: unit for unit in _SECONDS for spelling in (unit, unit[:3], unit[0])} | {
    "hr": "hour"
}
_EXAMPLE = "Write one `NAME: TOKEN` a line, with a space after the colon."
HOW_TO_MAKE = "`openssl rand -hex 32` makes one."

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}"
_NO_NAMES = {
    *("rate", "limit", "rate_limit", "name", "version", "expires", "enabled", "revoked"),
    *("comment", "description", "note", "scope", "role"),
}
"""Keys that people write about a token. As names, their values would let anyone in."""
_NO_SECRETS = {
    r".*(\$[{(]|\{\{).*|[$%<].*|(your|insert)[-_]?(token|secret).*|replace[-_]?me": (
        "is a placeholder, and pixserve fills in none"
    ),
    r"change[-_]?me|(?-i:TOKEN)|5d0c8e7b41f2a9c3|9b1e47aa06d3c852": (
        "is an example from a manual, which anyone can read"
    ),
    r"[\W_]+|-?[01]|x{3,}|null|none|nil|nan|n/a|undefined|unset|empty|true|false|yes|no|on|off|"
    r"todo|tbd|fixme|revoked|disabled|removed|deleted|expired|bearer": "stands for no value",
    r"[^\w+/.-].*": "starts with a sign that marks a comment, a quotation or YAML",
    rf"[\d,_]+/({'|'.join(_UNITS)})s?|\d{{4}}-\d\d-\d\d": "is a rate or a date",
    r".*:|(token|rate)[:=][^=].*": "is a key. Put a space after its colon",
}
"""What editors, templates and shells leave in a secret's place. Anyone could guess it."""


@dataclass(frozen=True)
class Rate:
    requests: int
    unit: str

    @property
    def seconds(self) -> int:
        return _SECONDS[self.unit]

    def __str__(self) -> str:
        return f"{self.requests:,} {'an' if self.unit == 'hour' else 'a'} {self.unit}"


@dataclass(frozen=True)
class Token:
    name: str
    secret: str = field(repr=False)
    rate: Rate | None = None


def checked_secret(text: object) -> str:
    """The one rule for a secret, whether it comes from a file, a flag or a variable."""
    if not isinstance(text, str) or not re.fullmatch(r"[!-~]{1,1000}", secret := text.strip()):
        raise SettingsError(
            "The token cannot be sent in a header. Use 1 to 1,000 ASCII letters, digits and "
            f"signs, with no spaces; {HOW_TO_MAKE}"
        )
    for pattern, mistake in _NO_SECRETS.items():
        if re.fullmatch(pattern, secret, re.IGNORECASE):
            raise SettingsError(f"The token {mistake}. Give the secret itself; {HOW_TO_MAKE}")
    return secret


def holds_one_token(content: bytes) -> bool:
    """One word, which is no comment and no `NAME:TOKEN` that lacks its space."""
    return bool(re.fullmatch(rf"(?!#|{_NAME}:|{_NAME}=[^=])\S+", as_text(content).strip()))


def parse_tokens(path: Path, content: bytes, were_named: bool = False) -> tuple[Token, ...]:
    """A file holds one token alone, or YAML that names each. It may hold none.

    With `were_named`, it is YAML whatever it holds, so that what is left after an edit is never
    taken for a token.
    """
    if holds_one_token(content) and not were_named:
        try:
            return (Token(UNNAMED, checked_secret(as_text(content))),)
        except SettingsError as error:
            raise SettingsError(f"{path.name}: {error}") from None
    file = Located(path, content, as_text=True)
    if not isinstance(entries := file.content or {}, dict):
        raise SettingsError(f"{path.name} holds neither one token nor named ones. {_EXAMPLE}")
    tokens: list[Token] = []
    for name, entry in entries.items():
        with file.at(name):
            key = key_name(name)
            if key in _NO_NAMES or (key in {"token", "secret"} and len(entries) > 1):
                raise SettingsError(
                    f"`{key}` stands where a caller's name belongs. Write `NAME:`, and indent "
                    "its `token` and `rate` below it. There are no other keys."
                )
            tokens.append(token := _token(str(name), entry))
            if twin := next((each for each in tokens[:-1] if each.secret == token.secret), None):
                raise SettingsError(f"This is the same token as {twin.name}. Give each its own.")
    return tuple(tokens)


def read_tokens(path: Path) -> tuple[Token, ...]:
    return parse_tokens(path, read_bytes(path))


def still_in(content: bytes, tokens: Sequence[Token]) -> tuple[Token, ...]:
    """Those that a file with a mistake still shows, with neither secret nor name in a comment."""
    text = as_text(content)
    live = re.sub(r"(?m)(^|\s)(#|;|//).*", " ", "\n".join(text.splitlines()))

    def stands(token: Token) -> bool:
        secret = rf"""(?<![^\s:,{{\["']){re.escape(token.secret)}(?![^\s,}}\]"'])"""
        name = rf"""(?<![\w.@-]){re.escape(token.name)}["']?\s*:"""
        return bool(
            re.search(secret, live) and (re.search(name, live) or not re.search(name, text))
        )

    return tuple(filter(stands, tokens))


def _token(name: str, entry: Any) -> Token:
    if not re.fullmatch(_NAME, name):
        raise SettingsError("A token's name may have up to 64 letters, digits, _, ., @ and -.")
    given = (
        {key_name(k): v for k, v in entry.items()} if isinstance(entry, dict) else {"token": entry}
    )
    if unknown := sorted(given.keys() - {"token", "rate"}):
        raise SettingsError(f"It has an unknown key. {nearest(unknown[0], ['rate', 'token'])}")
    if isinstance(entry, dict) and len(given) < len(entry):
        raise SettingsError("It has the same key twice. Keep one.")
    if "token" not in given:
        raise SettingsError("It has no `token`. Add it.")
    secret = checked_secret(given["token"])
    if re.fullmatch(r"[0-9a-fA-F]{16,}", name) and len(secret) < 16:
        raise SettingsError(f"The token and its name are the wrong way round. {_EXAMPLE}")
    return Token(name, secret, _rate(given["rate"]) if "rate" in given else None)


def _rate(text: object) -> Rate:
    try:
        count, unit = re.split(r"\s*/\s*|\s+(?:per|an?)\s+", str(text).strip().lower())
        return Rate(whole_number(1)(count), _UNITS[unit])
    except (ValueError, KeyError):
        raise SettingsError(
            "The rate must be like 60/minute. It may be per second, minute, hour or day."
        ) from None
