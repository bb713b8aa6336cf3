"""Makes clips, and reads them as a player does. It shares no codec logic with pixserve."""

import io
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
from av.subtitles.subtitle import SubtitleSet
from PIL import Image

from pixserve.handlers.errors import Cancelled
from pixserve.handlers.host.machine import keeping_priority
from tests.support import one_weight_model, photo, quickly

ASS_HEADER = (
    b"[Script Info]\nScriptType: v4.00+\n\n[V4+ Styles]\nFormat: Name, Fontname, Fontsize\n"
    b"Style: Default,Arial,16\n\n[Events]\nFormat: Layer, Start, End, Style, Name, MarginL, "
    b"MarginR, MarginV, Effect, Text\n"
)


def identity_files(folder):
    """The weights, and the options with which they load."""
    weights, code = one_weight_model(folder)
    return weights, {"model_file": code, "range": "0..1"}


def identity(folder, **settings):
    weights, options = identity_files(folder)
    return quickly(weights, **options, **settings)


def panning(count, height=48, width=64):
    scene = photo(height, width + 2 * count)
    return [scene[:, 2 * n : 2 * n + width].copy() for n in range(count)]


def video(
    path,
    frames,
    codec="libx264",
    options=None,
    times=None,
    pixels="yuv420p",
    sound=None,
    subtitles=None,
    prepare=lambda container, stream: None,
    unit=Fraction(1, 1000),
    layout="stereo",
    beep=None,
):
    """`times` are in milliseconds. `sound` and `subtitles` name their codecs.

    The sound is a tone, which lasts a tenth of a second if `beep` says when it starts.
    """
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options or {}, time_base=unit)
        coder = stream.codec_context
        (coder.height, coder.width), coder.pix_fmt = frames[0].shape[:2], pixels
        prepare(container, stream)
        audio = sound and container.add_stream(sound, 48000, layout=layout)
        text = subtitles and container.add_stream(subtitles)
        if text:
            text.codec_context.subtitle_header = ASS_HEADER
            text.time_base = text.codec_context.time_base = Fraction(1, 1000)
            text.metadata["language"] = "fra"
        with keeping_priority():
            container.start_encoding()
        for number, rgb in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24" if rgb.shape[2] == 3 else "rgba")
            frame.pts, frame.time_base = times[number] if times else 40 * number, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio:
            wave = np.sin(np.arange(1920 * len(frames)) * 2 * np.pi * 440 / 48000).astype("f4") / 2
            if beep is not None:
                wave[: round(48000 * beep)] = wave[round(48000 * beep) + 4800 :] = 0
            frame = av.AudioFrame.from_ndarray(np.stack([wave, wave]), "fltp", "stereo")
            frame.sample_rate, frame.pts, frame.time_base = 48000, 0, Fraction(1, 48000)
            container.mux([*audio.encode(frame), *audio.encode(None)])
        if text:
            line = SubtitleSet.create("0,0,Default,,0,0,0,,Ça va".encode(), 0, 0)
            packet = text.codec_context.encode_subtitle(line)
            packet.stream, packet.time_base = text, Fraction(1, 1000)
            packet.pts, packet.dts, packet.duration = 80, 80, 120
            container.mux(packet)
    return path


def _opened(file):
    return av.open(io.BytesIO(file) if isinstance(file, bytes) else str(file))


def played(file):
    """A video's frames as they are stored, their times in seconds, and its sound's packets."""
    with _opened(file) as container:
        stream = container.streams.video[0]
        frames, aspect = list(container.decode(stream)), stream.sample_aspect_ratio or 1
    with _opened(file) as container:
        packets = container.demux(container.streams.audio[0]) if container.streams.audio else ()
        sound = [(bytes(p), float(p.pts * p.time_base)) for p in packets if p.size]
    flags = av.video.reformatter.Interpolation
    exact = flags.BICUBIC | flags.ACCURATE_RND | flags.FULL_CHR_H_INT
    return SimpleNamespace(
        pixels=[frame.to_ndarray(format="rgb24", interpolation=exact) for frame in frames],
        times=np.array([frame.time for frame in frames]),
        first=frames[0],
        aspect=aspect,
        sound=[content for content, _ in sound],
        sound_times=np.array([time for _, time in sound]),
    )


def heard(file, track=0):
    """The codec of a video's sound, and when it starts and stops being loud, in seconds."""
    with _opened(file) as container:
        stream, loud = container.streams.audio[track], []
        for frame in container.decode(stream):
            for mono in av.AudioResampler("flt", "mono").resample(frame):
                start = loud[-1][1] if frame.time is None else frame.time
                times = start + np.flatnonzero(np.abs(mono.to_ndarray()[0]) > 0.02) / mono.rate
                loud.append((times, start + frame.samples / frame.rate))
        times, codec = np.concatenate([each for each, _ in loud]), stream.codec_context.codec
    starts, stops = np.diff(times, prepend=-9) > 0.1, np.diff(times, append=np.inf) > 0.1
    return SimpleNamespace(codec=codec.canonical_name, starts=times[starts], stops=times[stops])


def shown(file):
    """An animation's frames in RGBA, when each starts in ms, and how often it plays."""
    with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
        plays, pixels, delays = image.info.get("loop"), [], []
        if image.format == "GIF":
            plays = 1 if plays is None else plays and plays + 1
        for number in range(bool(image.info.get("default_image")), image.n_frames):
            image.seek(number)
            rgba = np.array(image.convert("RGBA"))
            rgba[rgba[..., 3] == 0] = 0
            pixels.append(rgba)
            delays.append(image.info.get("duration", 0))
    return SimpleNamespace(pixels=pixels, times=np.cumsum([0, *delays]), plays=plays)


def levels_apart(first, second):
    return np.mean([np.abs(a.astype(int) - b).mean() for a, b in zip(first, second, strict=True)])


def counting(model, fail_at=None):
    """Returns a list that gets each picture that the network is run on."""
    seen = []

    def preprocess(picture):
        seen.append(picture)
        if len(seen) == fail_at:
            raise Cancelled("Stopped.")
        return picture

    model.attach(SimpleNamespace(preprocess=preprocess, own_hooks={"preprocess"}))
    return seen
