"""A JSON head and some blocks of bytes, as one message. Each of them follows its length."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from typing import IO, Any

Head = dict[str, Any]

LENGTH_BYTES = 8


def pack(head: Head, blocks: Sequence[bytes] = ()) -> bytes:
    return b"".join(pieces(head, blocks))


def pieces(head: Head, blocks: Sequence[bytes]) -> list[bytes]:
    parts = [json.dumps(head).encode(), *blocks]
    lengths = [len(part).to_bytes(LENGTH_BYTES, "big") for part in parts]
    total = sum(map(len, [*lengths, *parts])).to_bytes(LENGTH_BYTES, "big")
    return [total, *(each for pair in zip(lengths, parts, strict=True) for each in pair)]


def unpack(message: bytes) -> tuple[Head, list[bytes]]:
    return read(io.BytesIO(message))


def read(file: IO[bytes], head_only: bool = False) -> tuple[Head, list[bytes]]:
    """Raises `EOFError` if the message is not whole."""

    def take(size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise EOFError
        return data

    left, parts = int.from_bytes(take(LENGTH_BYTES), "big"), list[bytes]()
    while not parts or (left > 0 and not head_only):
        parts.append(take(int.from_bytes(take(LENGTH_BYTES), "big")))
        left -= LENGTH_BYTES + len(parts[-1])
    return json.loads(parts[0]), parts[1:]
