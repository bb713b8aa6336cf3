"""`task=mask`: a segmenter sees the whole photo, and its matte cuts the subject out."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ..backends.interface import Backend
from ..core.model import Call, Control, Field, Kind, Signature
from ..core.parameters import Parameter
from ..core.settings import Settings
from ..core.steps import Steps
from ..errors import BadRequest
from ..images.edges import along_edges, foreground
from ..images.frames import Frames, joined, least
from ..loading.source import Source
from .dense import DenseModel, OnBackend
from .matte_trials import MatteTrials


class Matting(DenseModel):
    """Its network gives an H×W matte in 0..1."""

    architecture = "segmenter"
    signature = Signature(
        (
            Field("image", Kind.PICTURE),
            Field("matte", Kind.PARAMETER, required=False, parameter=Parameter("boolean", False)),
        ),
        (Field("image", Kind.PICTURE),),
    )

    @classmethod
    def on(cls, backend: Backend, source: Source, settings: Settings) -> Matting:
        network = OnBackend(backend, settings)
        trials = MatteTrials(network.photo, settings)
        network.read = trials.reader(network.find_scaling(trials.scaling, source.is_first_version))
        return cls(network, source, settings)

    def _make(self, call: Call, photo: Frames, control: Control) -> Steps[Frames]:
        return (yield from cut_out(photo, self._matte(photo, control), call, control))

    def _matte(self, photo: Frames, control: Control) -> Steps[tuple[Tensor, Mapping[str, str]]]:
        matte = yield from along_edges(self._predicted(photo, control), photo, control)
        return matte, {"Runtime": self.network.label}


def cut_out(
    photo: Frames,
    finding: Steps[tuple[Tensor, Mapping[str, str]]],
    call: Call,
    control: Control,
) -> Steps[Frames]:
    """`finding` returns the matte, as levels of the photo's size, and notes for the caller."""
    is_bare = call.inputs.get("matte")
    if is_bare and call.options.background not in {None, "transparent"}:
        raise BadRequest("A matte has no background. Give `matte` or `background`, not both.")
    matte, notes = yield from finding
    alpha = matte if photo.alpha is None else least(matte, photo.alpha)
    notes = {**photo.notes, **notes}
    if is_bare:
        return Frames(joined(alpha, alpha, alpha), None, notes)
    return Frames((yield from foreground(photo, matte, control)), alpha, notes)
