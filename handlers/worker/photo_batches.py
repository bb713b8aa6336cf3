"""Answers a batch of photos through a pipeline. A request that fails, fails alone."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from ..core.failures import as_our_error
from ..errors import TooLarge
from ..images.picture import Picture
from ..models.pipeline import Pipeline, apply_hook
from ..wire.body import unwrap
from ..wire.messages import Reply, Request, Usage, error_reply, image_reply
from ..wire.options import request_options


def answer_photos(
    pipeline: Pipeline,
    requests: Sequence[Request],
    reply_limit: int,
    remedy: str,
) -> list[Reply]:
    """One reply for each request, in order, none with a body over `reply_limit`.

    The codecs work in other threads while the network runs. Hooks stay in the caller's.
    """
    items = [_Item(pipeline, request, reply_limit, remedy) for request in requests]
    if len(items) == 1:
        items[0].decode()
        for hook in ("preprocess", "inference", "postprocess"):
            items[0].apply(hook)
        items[0].encode()
    else:
        with ThreadPoolExecutor(min(len(items), pipeline.threads)) as codecs:
            list(codecs.map(_Item.decode, items))
            for item in items:
                item.apply("preprocess")
            for group in _groups(pipeline, items):
                _infer(pipeline, group)
                for item in group:
                    item.apply("postprocess")
                    codecs.submit(item.encode)
    return [item.reply() for item in items]


class _Item:
    """One request on its way. Once it has failed it has no picture, and later stages pass it by."""

    def __init__(self, pipeline: Pipeline, request: Request, reply_limit: int, remedy: str) -> None:
        self._pipeline, self._request, self._limit = pipeline, request, reply_limit
        self._remedy = remedy
        self.picture: Picture | None = None
        self.usage = Usage()

    def decode(self) -> None:
        with self._stage("decode"):
            data, in_body = unwrap(self._request.fields)
            self._options = request_options(in_body, self._request.headers)
            self.picture = self._pipeline.decode(data, self._options.max_side)
            self.usage.input_pixels = self.picture.width * self.picture.height

    def apply(self, hook: str) -> None:
        if self.picture:
            with self._stage(hook):
                self.picture = apply_hook(getattr(self._pipeline.hooks, hook), self.picture)

    def encode(self) -> None:
        picture, self.picture = self.picture, None
        if not picture:
            return
        with self._stage("encode"):
            self._reply = image_reply(picture, self._options, self._pipeline.threads)
            self.usage.output_pixels = picture.width * picture.height
            if len(self._reply.body) > self._limit:
                raise TooLarge(
                    f"The {self._options.format} reply has {len(self._reply.body):,} bytes, over "
                    f"this server's limit of {self._limit:,}. Ask for JPEG (`Accept: image/jpeg`) "
                    f"or a smaller `max_side`, or {self._remedy}."
                )

    def reply(self) -> Reply:
        return self._reply.having_used(self.usage)

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        try:
            with self.usage.timing(name):
                yield
        except (Exception, SystemExit) as error:
            self._reply, self.picture = error_reply(as_our_error(error)), None
            error.__traceback__ = None  # it holds the pixels


def _groups(pipeline: Pipeline, items: list[_Item]) -> Iterator[list[_Item]]:
    """The items that are still alive, in runs of one size that fit in memory together."""
    by_size = defaultdict(list)
    for item in items:
        if item.picture:
            by_size[item.picture.rgb.shape].append((item, item.picture))
    while by_size:
        pairs = by_size.pop(next(iter(by_size)))
        most = pipeline.most_together(pairs[0][1]) if len(pairs) > 1 else 1
        for start in range(0, len(pairs), most):
            yield [item for item, _ in pairs[start : start + most]]


def _infer(pipeline: Pipeline, group: list[_Item]) -> None:
    if len(group) > 1:
        # If they fail together they are run one by one, which finds whose fault it is.
        with suppress(Exception):
            started = time.perf_counter()
            results = pipeline.inference_together([i.picture for i in group if i.picture])
            for item, result in zip(group, results, strict=True):
                item.picture = result
                item.usage.milliseconds["inference"] = (
                    1000 * (time.perf_counter() - started) / len(group)
                )
            return
    for item in group:
        item.apply("inference")
