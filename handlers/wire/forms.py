"""Takes a multipart form apart, as TorchServe's frontend does for its workers."""

from __future__ import annotations

from email.parser import BytesParser
from email.utils import collapse_rfc2231_value

from ..errors import BadRequest

_MOST_PARTS = 100


def fields_of(body: bytes, content_type: str) -> dict[str, object]:
    if not content_type.lower().startswith("multipart/form-data"):
        return {"body": body}
    head = f"Content-Type: {content_type}\r\n\r\n".encode("latin-1", "replace")
    if body.lower().count(b"\ncontent-") > 4 * _MOST_PARTS:  # which also bounds their nesting
        raise BadRequest(f"The form has over {_MOST_PARTS} fields. Send one image a request.")
    form = BytesParser().parsebytes(head + body)
    parts = form.get_payload()
    if form.defects or not isinstance(parts, list):
        raise BadRequest(
            "The multipart form is cut off, or lacks the boundary that Content-Type names. "
            "Let your HTTP client set that header, or send the image as the body."
        )
    fields: dict[str, object] = {}
    for part in (part for part in form.walk() if not part.is_multipart()):
        name = collapse_rfc2231_value(part.get_param("name", "", "content-disposition"))
        # A repeated name must not hide the file before it.
        fields[f"{name}[{len(fields)}]" if name in fields else name] = part.get_payload(decode=True)
    return fields
