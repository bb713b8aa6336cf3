// A dialog in which a mask is painted over the photo, with a pointer or with the keyboard.

import { $, element } from "./dom.js";

const LONGEST_SIDE = 2048; // the server resizes a mask to its photo
const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const canvas = $("strokes");
const context = canvas.getContext("2d", { willReadFrequently: true });
let place = [0.5, 0.5];

/**
 * Gives {strokes, file}, null if nothing is marked, or undefined if the dialog was dismissed.
 * `fill` says whether white, black or transparent marks a part. `earlier` is strokes to go on from.
 */
export async function paint(track, fill, earlier) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(track.width, track.height));
  for (const each of [canvas, $("backdrop")]) {
    each.width = Math.max(1, Math.round(track.width * scale));
    each.height = Math.max(1, Math.round(track.height * scale));
  }
  $("backdrop").getContext("2d").drawImage(track.element, 0, 0, canvas.width, canvas.height);
  if (earlier) context.putImageData(earlier, 0, 0);
  $("easel").style.setProperty("--ratio", canvas.width / canvas.height);
  moveTo([0.5, 0.5]);
  $("brush").returnValue = "";
  $("brush").showModal();
  await new Promise((resolve) => { $("brush").onclose = resolve; });
  if ($("brush").returnValue !== "done") return undefined;
  const strokes = context.getImageData(0, 0, canvas.width, canvas.height);
  return strokes.data.some(Boolean) ? { strokes, file: await asPng(strokes, fill) } : null;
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

/** In the canvas's pixels. The slider gives it as a percentage of the longer side. */
const diameter = () => (Math.max(canvas.width, canvas.height) * $("brush-size").value) / 100;

/** A place is a share of the width and one of the height. */
function moveTo(next, isPainting = false) {
  if (isPainting) {
    const globalCompositeOperation = $("erase").checked ? "destination-out" : "source-over";
    const pen = { lineWidth: diameter(), lineCap: "round", strokeStyle: "#f36" };
    Object.assign(context, { ...pen, globalCompositeOperation }).beginPath();
    context.moveTo(place[0] * canvas.width, place[1] * canvas.height);
    context.lineTo(next[0] * canvas.width + 0.01, next[1] * canvas.height); // a dot needs a length
    context.stroke();
  }
  place = next;
  const shares = { left: place[0], top: place[1], width: diameter() / canvas.width };
  for (const [name, share] of Object.entries(shares)) $("tip").style[name] = `${100 * share}%`;
}

canvas.onpointerdown = canvas.onpointermove = (event) => {
  const box = canvas.getBoundingClientRect();
  const next = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
  if (event.type === "pointerdown") {
    canvas.setPointerCapture(event.pointerId);
    place = next;
  }
  moveTo(next, event.buttons === 1);
};
canvas.onkeydown = (event) => {
  if (!(event.key in STEPS) && event.key !== " ") return;
  event.preventDefault();
  const next = [canvas.width, canvas.height].map((side, axis) => {
    const step = ((STEPS[event.key]?.[axis] ?? 0) * diameter()) / 2 / side;
    return Math.min(Math.max(place[axis] + step, 0), 1);
  });
  moveTo(next, event.shiftKey || event.key === " ");
};
$("brush-size").oninput = () => moveTo(place);
$("clear").onclick = () => context.clearRect(0, 0, canvas.width, canvas.height);
