"""Runs two models on a folder, and scores their results against each other and the truth."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from ..archiver.download import shown
from ..archiver.model import PathLike, listed, resolve_ours, sorted_out
from ..archiver.remote import is_remote
from ..client.payloads import portable
from ..files.places import Place, find_images, for_each, identity, is_video, place_of
from ..handlers.errors import FileError, PixserveError, SettingsError
from ..handlers.images import decode
from ..handlers.images.picture import Picture
from ..s3 import S3Object
from . import page
from .scores import NAMES, Scores, score
from .trial import BAR, Made, run_trial
from .truths import fitted, paired

Entry = PathLike | Mapping[str, Any]
FORMAT_VERSION = 1


def compare(
    a: Entry,
    b: Entry,
    on: PathLike | Sequence[PathLike],
    truth: PathLike | None = None,
    *,
    page_file: PathLike | None = None,
    params: Mapping[str, Any] | None = None,
    progress: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Returns what `pixserve compare --json` prints. The keywords and `params` are for both models.

    A model with options of its own is a mapping, as in `{"model": "x2.pt", "precision": "fp32"}`.
    """
    inputs = _pictures_in(listed(on))
    truths = paired(inputs, _pictures_in([truth])) if truth is not None else {}
    if page_file is not None:
        page.check_place(Path(page_file))
    params = {name: portable(value) for name, value in (params or {}).items()}
    entries = {"a": _entry(a, options), "b": _entry(b, options)}
    with tempfile.TemporaryDirectory(prefix="pixserve-") as folder:
        scratch = Path(folder)
        for entry in entries.values():  # so that a slip in one is named before the other has run
            with tempfile.TemporaryDirectory(dir=scratch) as unpacked:
                resolve_ours(scratch=Path(unpacked), **entry)
        local = _local([*inputs, *truths.values()], scratch)
        paths = [local[source] for source in inputs]
        trials = {
            key: run_trial(key.upper(), entries[key], params, paths, scratch, progress)
            for key in "ba"  # B is the new one, and so the likelier not to load
        }
        rows, failed, cases = [], {}, {}
        outcomes = zip(inputs, trials["a"].outcomes, trials["b"].outcomes, strict=True)
        bar = tqdm(outcomes, "scores", len(inputs), disable=not progress, **BAR)
        for source, first, second in bar:
            case = partial(_opened, first, second, local.get(truths.get(source)))
            try:
                rows.append({"input": str(source), **_scored(first, second, case())})
                cases[str(source)] = case
            except PixserveError as error:
                failed[str(source)] = str(error)
        if not rows:
            raise FileError("No picture could be compared. {}: {}".format(*min(failed.items())))
        rows.sort(key=lambda row: row["between"]["psnr"])
        report: dict[str, Any] = {"version": FORMAT_VERSION}
        for key, entry in entries.items():
            report[key] = {"model": _name(entry["model"]), **trials[key].facts}
            report[key] |= _means([row[key] for row in rows], ["milliseconds", *NAMES])
        between = _means([row["between"] for row in rows], NAMES)
        report |= {"between": between, "pictures": rows, "failed": failed}
        if page_file is not None:
            page.write(Path(page_file), report, lambda name: cases[name]())
    return report


def _entry(given: Entry, options: dict[str, Any]) -> dict[str, Any]:
    own = dict(given) if isinstance(given, Mapping) else {"model": given}
    if "model" not in own:
        raise SettingsError('A model with options of its own needs its file, as `"model": PATH`.')
    model, shared, own = own.pop("model"), sorted_out(options), sorted_out(own)
    return shared | own | {"model": model, "settings": shared["settings"] | own["settings"]}


def _name(model: PathLike) -> str:
    return shown(text) if is_remote(text := str(model)) else text


def _pictures_in(given: Sequence[PathLike]) -> dict[Place, Path]:
    places = [place_of(each) for each in given]
    if absent := [place for place in places if identity(place) is None]:
        raise FileError(f"There is no folder {absent[0]}. Check the path.")
    if not (
        found := {file: name for file, name in find_images(places).items() if not is_video(file)}
    ):
        raise FileError(f"There are no pictures in {', '.join(map(str, places))}.")
    return found


def _local(files: list[Place], scratch: Path) -> dict[object, Path]:
    """Objects on S3 are downloaded first, so that the network is in neither model's time."""
    numbers = {file: number for number, file in enumerate(files)}

    def fetched(file: Place) -> Path:
        if isinstance(file, S3Object):
            return file.download_to(scratch / "in" / str(numbers[file]))
        return file

    return dict(zip(numbers, for_each(fetched, list(numbers)), strict=True))


def _opened(first: Made | str, second: Made | str, truth: Path | None) -> dict[str, Picture]:
    """By "A", "B" and "Truth", all of one size."""
    pictures = {}
    for label, made in ("A", first), ("B", second):
        if isinstance(made, str):
            raise FileError(made if first == second else f"Model {label}: {made}")
        pictures[label] = decode.decode(made.path.read_bytes(), lambda *size: None)
    if truth:
        pictures["Truth"] = fitted(
            _truth(truth, pictures["A"]), pictures["A"], _scale(first, pictures["A"])
        )
    sizes = {label: f"{each.width}×{each.height}" for label, each in pictures.items()}
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{label} is {size}" for label, size in sizes.items())
        raise FileError(f"The sizes differ: {found}. An option such as output_width sets both.")
    return pictures


def _scale(made: Any, result: Picture) -> int:
    """1 unless the result is a whole multiple of the input."""
    scale, rest = divmod(result.width, made.input_width or result.width)
    return 1 if rest else scale


def _truth(path: Path, result: Picture) -> Picture:
    def admit(width: int, height: int) -> None:
        if width * height > 4 * result.width * result.height + 2**24:
            raise FileError(f"Its truth is {width}×{height}, which is far larger than its result.")

    try:
        return decode.decode(path.read_bytes(), admit)
    except (OSError, PixserveError) as error:
        raise FileError(f"Its truth cannot be used: {error}") from None


def _scored(first: Any, second: Any, pictures: dict[str, Picture]) -> dict[str, Any]:
    border = scale if (scale := _scale(first, pictures["A"])) > 1 else 0
    row: dict[str, Scores] = {"between": score(pictures["A"], pictures["B"], border)}
    for key, made in ("a", first), ("b", second):
        row[key] = {"milliseconds": made.milliseconds}
        if truth := pictures.get("Truth"):
            row[key] |= score(pictures[key.upper()], truth, border)
    return row


def _means(rows: list[Scores], names: Sequence[str]) -> Scores:
    """Papers take the mean of each picture's score, too."""
    values = {name: [v for row in rows if (v := row.get(name)) is not None] for name in names}
    return {name: fmean(each) if each else None for name, each in values.items()}
