// Reads a reply into what the page shows of it.

import { element } from "./dom.js";
import { open } from "./media.js";

const COUNTED_SIDE = 1024;

/** Gives a picture's {kind, track}, or else {text} with any `predictions` or `objects` in it. */
export async function read({ blob }) {
  if (!/^text\/|json/.test(blob.type)) return open(blob);
  const text = await blob.text();
  const json = await Promise.resolve(text).then(JSON.parse).catch(() => null);
  const isScored = (each) => typeof each?.score === "number" && each.label !== undefined;
  const isBoxed = (each) => isScored(each) && each.box?.length === 4 && Array.from(each.box).every(Number.isFinite);
  const list = (items, test) => (Array.isArray(items) && items.every(test) ? items : undefined);
  return { text, predictions: list(json?.predictions, isScored), objects: list(json?.objects, isBoxed) };
}

/** The classes in a map, as {label, colour, share}. Only a still PNG shows which of them it holds. */
export function classesIn({ blob, kind, track }, { labels, palette }) {
  const classes = palette.map((colour, index) => ({ label: labels[index] ?? String(index), colour }));
  if (labels.length > palette.length) return []; // the map is then grey
  if (blob.type !== "image/png" || kind !== "still") return classes.slice(0, labels.length);
  const [width, height] = [track.width, track.height].map((side) => Math.min(side, COUNTED_SIDE));
  const context = element("canvas", { width, height }).getContext("2d", { willReadFrequently: true });
  context.imageSmoothingEnabled = false;
  context.drawImage(track.element, 0, 0, width, height);
  const [pixels, counts] = [new DataView(context.getImageData(0, 0, width, height).data.buffer), new Map()];
  for (let at = 0; at < pixels.byteLength; at += 4) {
    const rgba = pixels.getUint32(at);
    counts.set(rgba, (counts.get(rgba) ?? 0) + 1);
  }
  return classes
    .map((each) => ({ ...each, share: counts.get(parseInt(`${each.colour.slice(1)}ff`, 16)) / (width * height) }))
    .filter(({ share }) => share)
    .sort((one, other) => other.share - one.share);
}
