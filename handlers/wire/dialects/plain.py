"""The dialects with no envelope: npy, CSV and JSON lines."""

from __future__ import annotations

import csv
import io
import json
import re

import numpy as np

from ...core.tensors import BYTES, UNNAMED, Array, Tensors, bytes_array
from ...core.values import quoted
from ...errors import BadRequest, NotAcceptable
from ...images.decode import npy
from ...images.decode.raster import CutShort, Damaged
from ..messages import Reply
from . import json_arrays, tf_serving
from .request import TensorRequest, Writer, checked_shape

NPY, CSV = "application/x-npy", "text/csv"
LINES = ("application/jsonlines", "application/jsons", "application/jsonl", "application/x-ndjson")


def read_npy(body: bytes) -> TensorRequest | None:
    """None if it wraps a file, as SageMaker's default serializer does with bytes."""
    try:
        array = npy.view(body)
    except (CutShort, Damaged, TypeError, ValueError, OverflowError) as error:
        cause = error if isinstance(error, Damaged) and str(error) else "its header is invalid"
        raise BadRequest(f"The body is npy, but {cause}. Save it again with `np.save`.") from None
    if npy.holds_file(array):
        return None
    checked_shape(array.shape, "the array")
    if array.dtype.kind == "S":
        raise BadRequest("The npy holds strings. Send text as JSON.")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return TensorRequest({UNNAMED: array}, {NPY: write_npy}, loose=True)


def read_csv(body: bytes, as_text: bool) -> TensorRequest:
    json_arrays.check_size(body)
    try:
        text = body.decode("utf-8-sig")
        separator = "," if as_text else _separator(text)
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
        rows = [row for row in lines if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise BadRequest(f"The body is not valid CSV: {error}. Save it as UTF-8.") from None
    if len({len(row) for row in rows}) != 1:
        raise BadRequest("The CSV is empty, or its rows differ in length. Give them one length.")
    if not as_text and not any(row[-1].strip() for row in rows):  # each row ends in a separator
        rows = [row[:-1] for row in rows]
    cells = [cell for row in rows for cell in row]
    array = bytes_array(cells) if as_text else _numbers(cells)
    # One column is a list of single values, as in TF Serving's container.
    array = array if len(rows[0]) == 1 else array.reshape(len(rows), -1)
    return TensorRequest({UNNAMED: array}, {CSV: write_csv}, loose=True)


def read_lines(body: bytes, media_type: str) -> TensorRequest:
    rows = [json_arrays.parse(line) for line in body.splitlines() if line.strip()]
    own = media_type if media_type in LINES else LINES[0]
    return TensorRequest(tf_serving.from_rows(rows), {own: WRITERS[own]}, loose=True)


def write_npy(outputs: Tensors) -> Reply:
    array, file = _only(outputs, "npy"), io.BytesIO()
    if array.dtype == BYTES:
        raise NotAcceptable("The model gives text, which npy cannot hold. Accept application/json.")
    np.save(file, array, allow_pickle=False)
    return Reply(file.getvalue(), NPY)


def write_csv(outputs: Tensors) -> Reply:
    array, file = np.atleast_1d(_only(outputs, "CSV")), io.StringIO()
    rows = array.reshape(len(array), array.size // max(1, len(array))).tolist()
    if array.dtype == BYTES:
        rows = [[json_arrays.as_text(item) for item in row] for row in rows]
        if any(None in row for row in rows):
            raise NotAcceptable("CSV cannot hold the model's bytes. Accept application/json.")
    csv.writer(file, lineterminator="\n").writerows(rows)
    return Reply(file.getvalue().encode(), CSV)


def _lines_writer(media_type: str) -> Writer:
    def write(outputs: Tensors) -> Reply:
        lines = (
            json.dumps(row, separators=(",", ":")) + "\n" for row in tf_serving.to_rows(outputs)
        )
        return Reply("".join(lines).encode(), media_type)

    return write


WRITERS: dict[str, Writer] = {
    tf_serving.JSON: tf_serving.write_rows,
    NPY: write_npy,
    CSV: write_csv,
    **{media_type: _lines_writer(media_type) for media_type in LINES},
}
"""What Accept may ask for in place of the request's own dialect."""


def _only(outputs: Tensors, dialect: str) -> Array:
    if len(outputs) > 1:
        raise NotAcceptable(
            f"The model has {len(outputs)} outputs ({', '.join(outputs)}), "
            f"and {dialect} holds one. "
            "Accept application/json."
        )
    return next(iter(outputs.values()))


def _separator(text: str) -> str:
    """Among numbers, a semicolon can be nothing else."""
    return ";" if ";" in text else "\t" if "\t" in text and "," not in text else ","


def _numbers(cells: list[str]) -> Array:
    if all(re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", cell) for cell in cells):
        return np.fromiter(map(int, cells), np.int64)
    numbers = np.empty(len(cells))
    for index, cell in enumerate(cells):
        try:
            numbers[index] = float(cell.replace("_", "?"))
        except ValueError:
            raise BadRequest(
                f"The CSV holds {quoted(cell)}, which is not a number. Send numbers with a decimal "
                "point, commas between them, and no header."
            ) from None
    return numbers
