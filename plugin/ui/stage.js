// Shows a file and its result, with a divider between them that stays in the visible part.

import { $ } from "./dom.js";
import * as player from "./player.js";

/** Either track may be null. With `isSmall`, the file leaves room for an answer in words. */
export function show(before, after, isSmall = false) {
  const main = after ?? before;
  const tracks = [[before, "before", "Your file"], [after, "after", "The model's result"]]
    .filter(([track]) => track);
  for (const [{ element }, id, words] of tracks) {
    const isImage = element.tagName === "IMG";
    Object.assign(element, isImage ? { id, alt: words } : { id, ariaLabel: words, role: "img" });
  }
  $("frame").replaceChildren(...tracks.map(([track]) => track.element));
  $("frame").style.setProperty("--width", main?.width);
  $("frame").style.setProperty("--height", main?.height);
  $("viewer").hidden = !main;
  $("compare").hidden = !(before && after);
  $("zoom").hidden = !after;
  $("stage").classList.toggle("answered", isSmall);
  after ? player.start(tracks.map(([track]) => track)) : player.stop();
  setZoom();
}

function setZoom() {
  const isActual = $("actual").checked && !$("zoom").hidden;
  const scroller = $("scroller");
  if (isActual !== $("stage").classList.contains("actual")) {
    $("stage").classList.toggle("actual", isActual);
    scroller.tabIndex = isActual ? 0 : -1;
    scroller.scrollLeft = (scroller.scrollWidth - scroller.clientWidth) / 2;
    scroller.scrollTop = (scroller.scrollHeight - scroller.clientHeight) / 2;
  }
  placeDivider();
}

function placeDivider() {
  const [view, frame] = ["scroller", "frame"].map((id) => $(id).getBoundingClientRect());
  const [left, top] = [Math.max(frame.left - view.left, 0), Math.max(frame.top - view.top, 0)];
  const width = Math.min(frame.width, $("scroller").clientWidth);
  const height = Math.min(frame.height, $("scroller").clientHeight);
  for (const [name, pixels] of Object.entries({ left, top, width, height })) {
    $("compare").style[name] = `${pixels}px`;
  }
  const share = $("compare").hidden ? 1 : $("split").value / 100;
  const cut = $("compare").hidden ? frame.width : view.left + left + share * width - frame.left;
  $("compare").style.setProperty("--split", `${100 * share}%`);
  $("frame").style.setProperty("--covered", `${frame.width - cut}px`);
}

$("compare").onpointerdown = $("compare").onpointermove = (event) => {
  if (event.buttons !== 1) return;
  $("compare").setPointerCapture(event.pointerId);
  const box = $("compare").getBoundingClientRect();
  $("split").value = (100 * (event.clientX - box.left)) / box.width;
  placeDivider();
};
$("split").oninput = $("scroller").onscroll = placeDivider;
$("actual").onchange = setZoom;
new ResizeObserver(placeDivider).observe($("scroller"));
