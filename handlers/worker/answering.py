"""Answers requests, each in the dialect that it used. A request that fails, fails alone."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.failures import as_our_error
from ..core.limits import Limits
from ..core.settings import Settings
from ..core.tensors import TensorSpec
from ..errors import ModelError, TooLarge
from ..models.pipeline import Pipeline
from ..models.tensors import TensorModel
from ..samples import PORTRAIT
from ..wire.compression import inflated
from ..wire.dialects import open_inference, tf_serving
from ..wire.dialects.detect import ROUTE, read_call
from ..wire.messages import Reply, Request, Usage, error_reply
from . import picture_calls, tensor_calls
from .photo_batches import answer_photos

__all__ = ["RAISE_REPLY_LIMIT", "answer", "as_our_error", "warm_up"]

RAISE_REPLY_LIMIT = "raise the setting `max_reply_bytes` and TorchServe's `max_response_size`"

_METADATA = {"tf-metadata": tf_serving.metadata, "oip-metadata": open_inference.metadata}


def answer(
    model: Pipeline | TensorModel,
    requests: Sequence[Request],
    reply_limit: int,
    remedy: str = RAISE_REPLY_LIMIT,
) -> list[Reply]:
    """One reply for each request, in order, none with a body over `reply_limit`."""
    outcomes = [_answer_unless_photo(model, request, reply_limit, remedy) for request in requests]
    photos = [outcome for outcome in outcomes if isinstance(outcome, Request)]
    pictures = iter(
        answer_photos(model, photos, reply_limit, remedy)
        if photos and isinstance(model, Pipeline)
        else ()
    )
    replies = [next(pictures) if isinstance(found, Request) else found for found in outcomes]
    return [
        reply.for_tensor_clients() if ROUTE in request.headers else reply
        for request, reply in zip(requests, replies, strict=True)
    ]


def warm_up(model: Pipeline | TensorModel) -> None:
    """Raises if the model cannot answer a sample photo. One that takes none was tried at load."""
    if isinstance(model, TensorModel) and not model.image:
        return
    limits = model.limits
    model.limits = Limits(Settings(), limits.traits)  # tight ones must not refuse our sample
    try:
        reply = answer(model, [Request({"body": PORTRAIT.read_bytes()})], 2**31)[0]
    finally:
        model.limits = limits
    # A hook that turns the sample away with a 4xx is working as it was written to.
    if reply.status >= 500:
        raise ModelError(f"It failed on the warm-up image. {reply.error}")


def _answer_unless_photo(
    model: Pipeline | TensorModel, request: Request, reply_limit: int, remedy: str
) -> Reply | Request:
    """A plain photo for a pipeline comes back as a request, to be run with the others."""
    usage = Usage()
    try:
        if describe := _METADATA.get(request.headers.get(ROUTE, "")):
            return describe(request.model, *_specs(model))
        with usage.timing("decode"):
            request = inflated(request, model.settings.max_bytes)
            inputs = model.backend.inputs if isinstance(model, TensorModel) else None
            call = read_call(request, inputs)
        if isinstance(model, TensorModel):
            reply = tensor_calls.answer(model, request, call, usage)
        elif call:
            reply = picture_calls.answer(model, request, call, usage, reply_limit)
        else:
            return request
        if len(reply.body) > reply_limit:
            raise TooLarge(
                f"The reply has {len(reply.body):,} bytes, over this server's limit of "
                f"{reply_limit:,}. Send less at a time, use a binary dialect, or {remedy}."
            )
    except (Exception, SystemExit) as error:
        reply = error_reply(as_our_error(error))
        error.__traceback__ = None  # it holds the tensors
    return reply.having_used(usage)


def _specs(model: Pipeline | TensorModel) -> tuple[list[TensorSpec], list[TensorSpec]]:
    backend = model.backend if isinstance(model, TensorModel) else model.network.backend
    if not backend:
        return [picture_calls.FILES], [picture_calls.FILES]
    return backend.inputs, [spec.dequantised() for spec in backend.outputs]
