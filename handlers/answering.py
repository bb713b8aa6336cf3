"""Answers a batch of requests through a pipeline. A request that fails, fails alone."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .errors import InferenceError, OutOfMemory, PixserveError, TooLarge
from .loading.user_code import explain
from .picture import Picture
from .pipeline import Pipeline, apply_hook
from .wire.body import unwrap
from .wire.messages import Reply, Request, Usage, error_reply, image_reply
from .wire.options import Options, request_options

logger = logging.getLogger("pixserve")


def answer(pipeline: Pipeline, requests: Sequence[Request], reply_limit: int) -> list[Reply]:
    """One reply for each request, in order, none with a body over `reply_limit`."""
    return [_answer_one(pipeline, request, reply_limit) for request in requests]


def _answer_one(pipeline: Pipeline, request: Request, reply_limit: int) -> Reply:
    usage = Usage()
    try:
        with _timed(usage, "decode"):
            data, in_body = unwrap(request.fields)
            options = request_options(in_body, request.headers)
            picture = pipeline.decode(data, options.max_side)
        usage.input_pixels = picture.width * picture.height
        for stage in ("preprocess", "inference", "postprocess"):
            with _timed(usage, stage):
                picture = apply_hook(getattr(pipeline.hooks, stage), picture)
        with _timed(usage, "encode"):
            reply = _within_limit(picture, options, pipeline.threads, reply_limit)
        usage.output_pixels = picture.width * picture.height
        timings = (f"{stage};dur={spent:.1f}" for stage, spent in usage.milliseconds.items())
        reply.headers["Server-Timing"] = ", ".join(timings)
    except (Exception, SystemExit) as error:
        reply = error_reply(as_our_error(error))
    reply.usage = usage
    return reply


def as_our_error(error: BaseException) -> PixserveError:
    if isinstance(error, PixserveError):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemory("Memory ran out on this image. Send a smaller one, or set `max_side`.")
    logger.debug("The traceback of a failed image:", exc_info=error)
    return InferenceError(
        f"The model failed on this image: {explain(error)}. "
        "Run it with `pixserve run --verbose` for the traceback."
    )


def _within_limit(picture: Picture, options: Options, threads: int, limit: int) -> Reply:
    reply = image_reply(picture, options, threads)
    if len(reply.body) > limit:
        raise TooLarge(
            f"The {options.format} reply has {len(reply.body):,} bytes, over this server's limit "
            f"of {limit:,}. Ask for JPEG (`Accept: image/jpeg`) or a smaller `max_side`, or raise "
            "the setting `max_reply_bytes` and TorchServe's `max_response_size`."
        )
    return reply


@contextmanager
def _timed(usage: Usage, stage: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        usage.milliseconds[stage] = 1000 * (time.perf_counter() - started)
