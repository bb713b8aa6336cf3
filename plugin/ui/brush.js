// A dialog in which a mask is painted over the photo, with a pointer or with the keyboard.

import { $, element } from "./dom.js";

const LONGEST_SIDE = 2048; // the server resizes a mask to its photo
const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const INK = [255, 51, 102];
const CLEAR = { isClear: true };

const canvas = $("strokes");
const context = canvas.getContext("2d", { willReadFrequently: true });
/** The painting from which each mask was made, so that its strokes can still be undone. */
const paintings = new WeakMap();
/** `base` is the ImageData that it started from. A stroke is CLEAR, or {places, width, erases}. */
let painting = { base: null, strokes: [] };
/** The stroke that a pointer is drawing. */
let stroke = null;
let place = [0.5, 0.5];

/**
 * Gives the mask's file, null if nothing is marked, or undefined if the mask stays as it was.
 * `fill` says whether white, black or transparent marks a part. `earlier` is a file to go on from.
 */
export async function paint(photo, fill, earlier, name) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(photo.width, photo.height));
  for (const each of [canvas, $("backdrop")]) {
    each.width = Math.max(1, Math.round(photo.width * scale));
    each.height = Math.max(1, Math.round(photo.height * scale));
  }
  $("backdrop").getContext("2d").drawImage(photo.element, 0, 0, canvas.width, canvas.height);
  const start = paintings.get(earlier) ?? { base: earlier && await asInk(earlier, fill), strokes: [] };
  painting = { ...start, strokes: [...start.strokes] };
  repaint();
  $("easel").style.setProperty("--ratio", canvas.width / canvas.height);
  $("unread").hidden = !earlier || Boolean(start.base) || paintings.has(earlier);
  $("erase").checked = false;
  moveTo([0.5, 0.5]);
  $("brush").returnValue = "";
  $("brush").showModal();
  await new Promise((resolve) => { $("brush").onclose = resolve; });

  const { strokes } = painting;
  const isUnchanged = strokes.length === start.strokes.length && strokes.at(-1) === start.strokes.at(-1);
  if ($("brush").returnValue === "discard" || isUnchanged) return undefined;
  const ink = context.getImageData(0, 0, canvas.width, canvas.height);
  // Escape keeps what was painted, but only "Use mask" removes a mask.
  if (!ink.data.some((level, at) => at % 4 === 3 && level)) return $("brush").returnValue ? null : undefined;
  const file = new File([await asPng(ink, fill)], name);
  paintings.set(file, painting);
  return file;
}

/** Reads a mask as the server does. Gives null if this browser cannot decode it. */
async function asInk(file, fill) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) return null;
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  const ink = context.getImageData(0, 0, canvas.width, canvas.height);
  for (let at = 0, { data } = ink; at < data.length; at += 4) {
    const [grey, alpha] = [0.299 * data[at] + 0.587 * data[at + 1] + 0.114 * data[at + 2], data[at + 3]];
    data.set(INK, at);
    data[at + 3] = fill === "transparent" ? 255 - alpha : Math.min(fill === "white" ? grey : 255 - grey, alpha);
  }
  return ink;
}

function asPng({ data, width, height }, fill) {
  const mask = new ImageData(width, height);
  for (let at = 0; at < data.length; at += 4) {
    const marked = data[at + 3];
    mask.data.fill({ white: marked, black: 255 - marked, transparent: 0 }[fill], at, at + 3);
    mask.data[at + 3] = fill === "transparent" ? 255 - marked : 255;
  }
  const output = element("canvas", { width, height });
  output.getContext("2d").putImageData(mask, 0, 0);
  return new Promise((resolve) => output.toBlob(resolve));
}

function repaint() {
  drawStroke(CLEAR);
  if (painting.base) context.putImageData(painting.base, 0, 0);
  painting.strokes.forEach(drawStroke);
  $("undo").ariaDisabled = !painting.strokes.length;
}

/** A place is a share of the width and one of the height. */
function drawStroke({ isClear, places, width, erases }) {
  if (isClear) return context.clearRect(0, 0, canvas.width, canvas.height);
  const pen = { lineWidth: width, lineCap: "round", lineJoin: "round", strokeStyle: `rgb(${INK})` };
  Object.assign(context, pen, { globalCompositeOperation: erases ? "destination-out" : "source-over" });
  context.beginPath();
  context.moveTo(places[0][0] * canvas.width + 0.01, places[0][1] * canvas.height); // a dot needs a length
  for (const [x, y] of places) context.lineTo(x * canvas.width, y * canvas.height);
  context.stroke();
}

function add(next) {
  painting.strokes.push(next);
  drawStroke(next);
  $("undo").ariaDisabled = false;
  return next;
}

function undo() {
  stroke = null;
  painting.strokes.pop();
  repaint();
}

/** In the canvas's pixels. The slider gives it as a percentage of the longer side. */
const diameter = () => (Math.max(canvas.width, canvas.height) * $("brush-size").value) / 100;

const through = (...places) => ({ places, width: diameter(), erases: $("erase").checked });

function moveTo(next) {
  place = next;
  const shares = { left: place[0], top: place[1], width: diameter() / canvas.width };
  for (const [name, share] of Object.entries(shares)) $("tip").style[name] = `${100 * share}%`;
}

function placeOf({ clientX, clientY }) {
  const box = canvas.getBoundingClientRect();
  return [(clientX - box.left) / box.width, (clientY - box.top) / box.height];
}

// A second finger means a pinch, so what the first has painted is taken back.
canvas.onpointercancel = () => stroke && undo();
canvas.onpointerdown = (event) => {
  if (!event.isPrimary) return canvas.onpointercancel();
  if (event.button) return;
  canvas.setPointerCapture(event.pointerId);
  moveTo(placeOf(event));
  stroke = add(through(place));
};
canvas.onpointermove = (event) => {
  if (!event.isPrimary) return;
  moveTo(placeOf(event));
  stroke?.places.push(place);
  if (stroke) drawStroke({ ...stroke, places: stroke.places.slice(-2) });
};
canvas.onpointerup = () => { stroke = null; };
canvas.onkeydown = (event) => {
  if (!(event.key in STEPS) && event.key !== " ") return;
  event.preventDefault();
  const next = [canvas.width, canvas.height].map((side, axis) => {
    const step = ((STEPS[event.key]?.[axis] ?? 0) * diameter()) / 2 / side;
    return Math.min(Math.max(place[axis] + step, 0), 1);
  });
  if (event.shiftKey || event.key === " ") add(through(place, next));
  moveTo(next);
};
$("brush").onkeydown = ({ key, ctrlKey, metaKey }) => {
  if (key === "z" && (ctrlKey || metaKey)) undo();
};
$("brush-size").oninput = () => moveTo(place);
$("undo").onclick = undo;
$("clear").onclick = () => add(CLEAR);
$("discard").onclick = () => $("brush").close("discard");
$("use").onclick = () => $("brush").close("use");
