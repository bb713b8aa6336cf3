"""Reads a request for a text model. What this raises in `input_fn` becomes a 400."""

import json

MOST_TEXTS = 256


def read_request(body: bytes | str, content_type: str) -> tuple[list[str], dict]:
    """The texts and any other JSON keys. Takes {"inputs": TEXT or [TEXT, ...]}, or plain text."""
    text = body if isinstance(body, str) else body.decode("utf-8-sig")
    request = {"inputs": text} if content_type.startswith("text/plain") else json.loads(text)
    inputs = request.pop("inputs", None) if isinstance(request, dict) else None
    texts = [inputs] if isinstance(inputs, str) else inputs
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError('expected {"inputs": "a text"} or {"inputs": ["a text", ...]}')
    if not 1 <= len(texts) <= MOST_TEXTS:
        raise ValueError(f"expected 1 to {MOST_TEXTS} texts, and got {len(texts)}")
    "".join(texts).encode()  # JSON can spell half a character, which no tokenizer takes
    return texts, request
