"""A model would take the comb that two fields make for detail, and sharpen it for good."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, groupby, islice

import av
import av.filter
import numpy as np

from ..images.picture import Pixels

_PARITIES = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}
"""By FFmpeg's field order."""
_MARK_THEIR_FRAMES = {"h264", "hevc", "mpeg2video", "mpeg4", "vc1", "dvvideo", "prores"}
_LEAST_SIDE = 8
_LEAST_COMB, _LEAST_PAIRS, _CLEARLY, _MOST = 0.5, 3, 1.5, 0.8


def stated_parity(codec: str, field_order: int) -> str | None:
    """Which field comes first, for a codec that leaves it to the container to say so."""
    return None if codec in _MARK_THEIR_FRAMES else _PARITIES.get(field_order)


def may_be_unmarked(height: int) -> bool:
    """Television has these heights, and a rip may be cropped."""
    return 64 <= height <= 576 or height == 1080


def seen_parity(pairs: Iterable[tuple[Pixels, Pixels]]) -> str | None:
    """Which field comes first, if these successive frames show that there are two.

    The fields of a progressive frame fit each other better than they fit the next frame's. With
    interlacing, the second field fits the next frame's first as well, and the other two fit worse.
    """
    votes = Counter[str | None]()
    for one, later in pairs:
        own, tff, bff = _comb(one, one), _comb(later, one), _comb(one, later)
        if max(tff, bff) > _CLEARLY * own + _LEAST_COMB:  # else nothing moves
            is_woven = max(tff, bff) > _CLEARLY * min(tff, bff) and min(tff, bff) < _CLEARLY * own
            votes[("tff" if tff < bff else "bff") if is_woven else None] += 1
    parity, count = (votes.most_common(1) or [(None, 0)])[0]
    return parity if count >= max(_LEAST_PAIRS, _MOST * votes.total()) else None


def _comb(top: Pixels, bottom: Pixels) -> float:
    """By how many 8-bit levels one frame's odd rows stand out from between another's even rows."""
    even, odd = top[::2, ::4, 1], bottom[1:-1:2, ::4, 1].astype(np.float32)
    least, most = np.minimum(even[:-1], even[1:]), np.maximum(even[:-1], even[1:])
    return float(np.abs(odd - odd.clip(least, most)).mean()) * 255 / np.iinfo(top.dtype).max


def deinterlaced(frames: Iterator[av.VideoFrame], parity: str | None) -> Iterator[av.VideoFrame]:
    """Treats all frames if `parity` is given, and else those that are marked."""
    runs = groupby(
        frames, lambda f: (parity or f.interlaced_frame, f.width, f.height, f.format.name)
    )
    for (is_interlaced, width, height, pixels), run in runs:
        if not is_interlaced or min(width, height) < _LEAST_SIDE:
            yield from run
            continue
        # bwdif keeps the detail of what stands still, and takes a lone frame to stand still.
        first = list(islice(run, 2))
        name, mode = ("bwdif", "send_frame") if len(first) > 1 else ("estdif", "frame")
        graph, numbers = av.filter.Graph(), deque[int | None]()
        graph.threads = 1
        graph.link_nodes(
            graph.add_buffer(width=width, height=height, format=pixels, time_base=Fraction(1)),
            graph.add(name, mode=mode, parity=parity or "auto"),
            graph.add("buffersink"),
        ).configure()
        for frame in chain(first, run, [None]):
            numbers.extend([frame.pts] if frame else [])
            graph.vpush(frame)
            if len(numbers) > (1 if frame else 0):  # it needs each frame's successor
                made = graph.vpull()
                made.pts = numbers.popleft()
                yield made
