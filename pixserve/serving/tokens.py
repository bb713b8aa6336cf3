"""Reads a server's tokens. No message here quotes one, since messages reach the log."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..archiver.config_file import Located, read_bytes
from ..handlers.core.text import as_text
from ..handlers.core.values import key_name, nearest, quoted, whole_number
from ..handlers.errors import SettingsError

UNNAMED = "default"
"""The name of a token that is given alone."""

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}
_UNITS = {spelling: unit for unit in _SECONDS for spelling in (unit, unit[:3], unit[0])} | {
    "hr": "hour"
}
_EXAMPLE = "Write one `NAME: TOKEN` a line, with a space after the colon."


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
    if not isinstance(text, str) or not re.fullmatch(r"[!-~]{1,1000}", text.strip()):
        raise SettingsError(
            "The token cannot be sent in a header. Use 1 to 1,000 ASCII letters, digits and "
            "signs, with no spaces; `openssl rand -hex 32` makes one."
        )
    return text.strip()


def holds_one_token(content: bytes) -> bool:
    return len(as_text(content).split()) == 1


def read_tokens(path: Path, were_named: bool = False) -> tuple[Token, ...]:
    """A file holds one token alone, or YAML that names each. It may hold none.

    With `were_named`, it is YAML whatever it holds, so that what is left after an edit is never
    taken for a token.
    """
    content = read_bytes(path)
    if holds_one_token(content) and not were_named:
        return (Token(UNNAMED, checked_secret(as_text(content))),)
    file = Located(path, content, as_text=True)
    if not isinstance(entries := file.content or {}, dict):
        raise SettingsError(f"{path.name} holds neither one token nor named ones. {_EXAMPLE}")
    tokens: list[Token] = []
    for name, entry in entries.items():
        with file.at(name):
            tokens.append(token := _token(name, entry))
            if twin := next((each for each in tokens[:-1] if each.secret == token.secret), None):
                raise SettingsError(f"This is the same token as {twin.name}. Give each its own.")
    return tuple(tokens)


def _token(name: str, entry: Any) -> Token:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}", name):
        raise SettingsError("A token's name may have up to 64 letters, digits, _, ., @ and -.")
    if not isinstance(entry, dict):
        return Token(name, checked_secret(entry))
    given = {key_name(key): value for key, value in entry.items()}
    if unknown := sorted(given.keys() - {"token", "rate"}):
        raise SettingsError(f"{name} has an unknown key. {nearest(unknown[0], ['rate', 'token'])}")
    if "token" not in given:
        raise SettingsError(f"{name} has no `token`. Add it.")
    rate = _rate(given["rate"]) if "rate" in given else None
    return Token(name, checked_secret(given["token"]), rate)


def _rate(text: object) -> Rate:
    try:
        count, unit = re.split(r"\s*/\s*|\s+(?:per|an?)\s+", str(text).strip().lower())
        return Rate(whole_number(1)(count), _UNITS[unit])
    except (ValueError, KeyError):
        raise SettingsError(
            f"The rate is {quoted(text)}, but must be like 60/minute. It may be per second, "
            "minute, hour or day."
        ) from None
