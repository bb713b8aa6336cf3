// Draws what goes with a picture, or stands in its place: scores, boxes, a legend or text.

import { bar, element } from "./dom.js";
import { classesIn } from "./results.js";

const LONGEST_TEXT = 20000;

/** A label has the same colour in each pane, and for each photo. */
function colourOf(label) {
  const hue = [...String(label)].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 359, 0);
  return `hsl(${hue} 90% 62%)`;
}

/** `part` finds an element of the pane. `photo` is the track over which boxes lie. */
export function drawAnswer(part, { request, result }, model, photo) {
  const { text, predictions, objects, headers, track } = result ?? {};
  const fill = (name, children) => {
    part(name).replaceChildren(...children || []);
    part(name).hidden = !children?.length;
  };
  fill("predictions", (objects ?? predictions)?.map(({ label, score }) =>
    bar(label, score, score.toFixed(3), objects && colourOf(label))));
  fill("boxes", photo && objects?.map((each) => box(each, photo)));

  const cut = text?.length > LONGEST_TEXT ? "… Download it to see the rest." : "";
  const isListed = objects ?? predictions;
  fill("text", isListed ? !isListed.length && ["The model found nothing."] : text && [text.slice(0, LONGEST_TEXT) + cut]);

  const isCutOut = request?.values.some(([name]) => name === "keep");
  fill("legend", track && model?.palette && !isCutOut && classesIn(result, model).map(entry));
  const isDepth = Boolean(track) && model?.task === "depth";
  const [least, most] = headers?.get("X-Pixserve-Depth-Range")?.split(",")
    .map((value) => String(Number(Number(value).toPrecision(4)))) ?? ["least", "greatest"];
  fill("scale", isDepth && [least, element("i"), most]);
  part("frame").classList.toggle("depth", isDepth);
}

function box({ label, score, box: [left, top, right, bottom] }, { width, height }) {
  const made = element("div", {}, element("span", {}, `${label} ${score.toFixed(2)}`));
  const shares = { left: left / width, top: top / height, width: (right - left) / width, height: (bottom - top) / height };
  for (const [name, share] of Object.entries(shares)) made.style[name] = `${100 * share}%`;
  made.firstChild.style.zIndex = 1 + Math.round(1000 * score); // the surest label lies on top
  made.style.setProperty("--colour", colourOf(label));
  return made;
}

function entry({ label, colour, share }) {
  const swatch = element("i");
  swatch.style.background = colour;
  const figure = share && (share < 0.001 ? "< 0.1%" : `${(100 * share).toFixed(1)}%`);
  return element("li", {}, swatch, element("span", {}, label), ...figure ? [element("b", {}, figure)] : []);
}
