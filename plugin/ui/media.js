// Opens a file as a track that the page can show: {element, width, height, duration, close}.
// A still's duration is 0. A video also has the `start` of its times, and an animation has `frameAt`.

import { element } from "./dom.js";

const HEAD_BYTES = 2 ** 16;
const LONGEST_SEEK_MS = 10_000;
const SHORTEST_DELAY = 0.011; // browsers show a frame with less for 0.1 s
// AVI, WMV, FLV, MXF, DV, Ogg, RealMedia, Y4M, VOB and TS. The server reads them, and few browsers do.
const OLD_VIDEO = new RegExp(`^(${[
  "RIFF....(AVI |CDXA)", "0&\xb2u", "FLV\x01", "\x06\x0e\\+4", "\x1f\x07\0[?\xbf]", "OggS.{0,999}theora",
  "\\.RMF", "YUV4MPEG2", "\0{2,}\x01[\xba\xb3]", ".{0,191}?((G[^G].{186}){5}|(G[^G].{190}){5})",
].join("|")})`, "s");

const latin1 = (bytes) => new TextDecoder("latin1").decode(bytes);

/** Tells from its first bytes whether a file is a "still", a "video" or may be an "animation". */
async function sniff(blob) {
  const head = latin1(await blob.slice(0, HEAD_BYTES).arrayBuffer());
  const brand = head.startsWith("ftyp", 4) ? head.slice(8, 12) : "";
  if (head.startsWith("GIF8")) return { kind: "animation", type: "image/gif" };
  if (brand === "avis") return { kind: "animation", type: "image/avif" };
  if (head.startsWith("WEBP", 8)) {
    const moves = head.startsWith("VP8X", 12) && head.charCodeAt(20) & 2;
    return { kind: moves ? "animation" : "still", type: "image/webp" };
  }
  if (head.startsWith("PNG", 1) && head.split("IDAT")[0].includes("acTL")) {
    return { kind: "animation", type: "image/png" };
  }
  const isMp4 = brand && !/^(avif|hei|hev|m[is]f1|crx)/.test(brand);
  const isVideo = isMp4 || head.startsWith("\x1aEß£") || OLD_VIDEO.test(head);
  return { kind: isVideo ? "video" : "still" };
}

/** Gives {kind, track}. The track is null if this browser cannot decode the file. */
export async function open(blob) {
  const { kind, type } = await sniff(blob);
  if (kind === "video") return { kind, track: await video(blob) };
  const [plain, orientation] = type === "image/webp" ? await unrotated(blob) : [blob, 1];
  if (kind === "animation" && globalThis.ImageDecoder) {
    const track = await animation(plain, type, orientation).catch(() => null);
    if (track) return { kind: track.duration ? kind : "still", track };
  }
  return { kind, track: await image(plain, orientation) };
}

function loaded(media, event, blob) {
  return new Promise((resolve) => {
    media.addEventListener(event, () => resolve(true));
    media.onerror = () => resolve(false);
    media.src = URL.createObjectURL(blob);
  });
}

async function image(blob, orientation) {
  const picture = element("img", { draggable: false });
  const close = () => URL.revokeObjectURL(picture.src);
  if (!await loaded(picture, "load", blob)) return close() ?? null;
  const { naturalWidth: width, naturalHeight: height } = picture;
  if (orientation === 1) {
    const restart = () => close() ?? loaded(picture, "load", blob);
    return { element: picture, width, height, duration: 0, close, restart };
  }
  const canvas = element("canvas");
  drawUpright(canvas, picture, width, height, orientation);
  return { element: canvas, width: canvas.width, height: canvas.height, duration: 0, close };
}

async function video(blob) {
  const clip = element("video", { muted: true, loop: true, playsInline: true, preload: "auto" });
  const close = () => URL.revokeObjectURL(clip.src);
  if (!await loaded(clip, "loadedmetadata", blob) || !clip.videoWidth) return close() ?? null;
  // A browser's own recording states no length, and a clip's times need not start at 0.
  if (clip.duration === Infinity) await seek(clip, Number.MAX_SAFE_INTEGER);
  await seek(clip, 0);
  const { videoWidth: width, videoHeight: height } = clip;
  const start = Math.max(clip.currentTime, timeOfFrame(clip));
  return {
    element: clip, width, height, start, close, isVideo: true,
    get duration() { // it grows if the file has more than its header says
      return (Number.isFinite(clip.duration) ? clip.duration : clip.currentTime) - start;
    },
  };
}

function seek(clip, time) {
  return new Promise((resolve) => {
    clip.onseeked = clip.onerror = resolve;
    setTimeout(resolve, LONGEST_SEEK_MS);
    clip.currentTime = time;
  });
}

function timeOfFrame(clip) {
  try {
    const frame = new VideoFrame(clip);
    const seconds = frame.timestamp / 1e6;
    frame.close();
    return seconds;
  } catch {
    return 0; // it needs HTTPS or loopback
  }
}

/** A copy of the frame that a track shows. Of an animated image, a canvas gets the first. */
export function stillOf({ element: shown, width, height }) {
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").drawImage(shown, 0, 0, width, height);
  return { element: canvas, width, height, duration: 0 };
}

async function animation(blob, type, orientation) {
  const decoder = new ImageDecoder({ data: await blob.arrayBuffer(), type });
  await Promise.all([decoder.tracks.ready, decoder.completed]);
  const [canvas, starts] = [element("canvas"), []];
  const draw = (frame) =>
    drawUpright(canvas, frame, frame.displayWidth, frame.displayHeight, orientation);
  // Firefox gives the same object each time, so a frame that is closed there is gone for good.
  const [first, again] = [(await decoder.decode()).image, (await decoder.decode()).image];
  const release = (frame) => first === again || frame.close();
  draw(first);
  [first, again].forEach(release);
  let end = 0;
  for (let frameIndex = 0; frameIndex < decoder.tracks.selectedTrack.frameCount; frameIndex++) {
    const { image: frame } = await decoder.decode({ frameIndex });
    starts.push(end);
    end += frame.duration / 1e6 < SHORTEST_DELAY ? 0.1 : frame.duration / 1e6;
    release(frame);
  }
  let shown = 0;

  /** Gives a function that shows the frame, so that two tracks can change at one moment. */
  async function frameAt(share) {
    const frameIndex = starts.findLastIndex((start) => start <= share * end);
    if (frameIndex === shown) return () => {};
    const { image: frame } = await decoder.decode({ frameIndex });
    return () => {
      draw(frame);
      release(frame);
      shown = frameIndex;
    };
  }

  const { width, height } = canvas;
  const duration = starts.length > 1 ? end : 0;
  return { element: canvas, width, height, duration, frameAt, close: () => decoder.close() };
}

function drawUpright(canvas, source, w, h, orientation) {
  [canvas.width, canvas.height] = orientation > 4 ? [h, w] : [w, h];
  const context = canvas.getContext("2d");
  context.setTransform(...[
    [1, 0, 0, 1, 0, 0], [-1, 0, 0, 1, w, 0], [-1, 0, 0, -1, w, h], [1, 0, 0, -1, 0, h],
    [0, 1, 1, 0, 0, 0], [0, 1, -1, 0, h, 0], [0, -1, -1, 0, h, w], [0, -1, 1, 0, 0, w],
  ][orientation - 1]);
  context.drawImage(source, 0, 0);
}

/** Only some browsers apply a WebP's EXIF orientation. This takes it out, and gives it apart. */
async function unrotated(blob) {
  const bytes = await blob.arrayBuffer();
  const view = new DataView(bytes);
  const text = (at, length) => latin1(new Uint8Array(bytes, at, length));
  try {
    let at = 12;
    while (text(at, 4) !== "EXIF") at += 8 + 2 * Math.ceil(view.getUint32(at + 4, true) / 2);
    const tiff = at + (text(at + 8, 4) === "Exif" ? 14 : 8);
    const little = text(tiff, 2) === "II";
    const tags = tiff + view.getUint32(tiff + 4, little);
    for (let count = view.getUint16(tags, little), tag = tags + 2; count--; tag += 12) {
      const orientation = view.getUint16(tag + 8, little);
      if (view.getUint16(tag, little) === 0x112 && orientation > 1 && orientation <= 8) {
        view.setUint16(tag + 8, 1, little);
        return [new Blob([bytes]), orientation];
      }
    }
  } catch (error) {
    if (!(error instanceof RangeError)) throw error; // the file ends before any orientation
  }
  return [blob, 1];
}
