// Draws a pane for each run. One model's result lies under the file, with a divider between them.

import { drawAnswer } from "./answers.js";
import { $ } from "./dom.js";
import { stillOf } from "./media.js";
import * as player from "./player.js";
import { chosenModels, draws, optionsIn } from "./request.js";
import { state, update, whenChanged } from "./state.js";

const twin = $("stage").cloneNode(true);
for (const each of [twin, ...twin.querySelectorAll("[id]")]) each.removeAttribute("id");
$("stage").after(twin);

const panes = [$("stage"), twin].map((root) => {
  const part = (name) => root.querySelector(`.${name}`);
  return { root, part, drawTracks: whenChanged(drawTracks), drawAnswer: whenChanged(drawAnswerOf) };
});
const play = whenChanged((...tracks) => player.start(tracks.filter(Boolean)));

export function drawStage(state) {
  const { source, runs } = state;
  const models = chosenModels(state);
  const isPair = Math.max(runs.length, models.length) > 1 && Boolean(source || runs.length);
  const shown = panes.flatMap((pane, index) => {
    const run = runs[index];
    const name = run?.request.model ?? models[index]?.name ?? "";
    const model = state.models?.find((each) => each.name === name);
    const { track: after, kind, text, objects } = run?.result ?? {};
    const hasFile = run ? run.request.file : !(model && draws(model));
    // A trimmed result does not lie over its file, and a still one was made from the first frame.
    const isAlone = after && (isPair || optionsIn(run.request).trim);
    const before = hasFile && !isAlone ? source?.[after && kind !== "still" ? "track" : "poster"] : null;
    const isEmpty = !before && !after && text === undefined;

    pane.root.hidden = index > 0 && !isPair;
    pane.root.ariaBusy = run?.phase === "running";
    pane.root.classList.toggle("answered", text !== undefined && !objects);
    Object.assign(pane.part("title"), { textContent: name, hidden: !isPair });
    pane.part("welcome").hidden = !isEmpty || !hasFile || Boolean(source || run);
    Object.assign(pane.part("unseen"), { hidden: !isEmpty || !hasFile || !(source || run) });
    pane.part("unseen").firstElementChild.textContent = (source ?? run?.request)?.file?.name ?? "";
    if (pane.root.hidden) return pane.drawTracks(pane) ?? [undefined, undefined];
    pane.drawTracks(pane, before, after, after && run.request);
    pane.drawAnswer(pane, run?.result && run, model, before);
    return [after && before, after];
  });
  play(...shown);
  $("panes").classList.toggle("pair", isPair);
  $("zoom").hidden = !shown.some(Boolean);
  $("actual").checked = state.isActualSize;
  $("split").value = state.split;
  setZoom(state.isActualSize && !$("zoom").hidden);
  placeDivider();
}

function drawAnswerOf({ part }, run, model, photo) {
  drawAnswer(part, run ?? {}, model, photo);
}

function drawTracks({ root, part }, before, after, request) {
  if (before && root === twin) before = stillOf(before); // an element can be in only one place
  const tracks = [[before, "before", "Your file"], [after, "after", "The model's result"]]
    .filter(([track]) => track);
  for (const [{ element }, name, words] of tracks) {
    Object.assign(element, { className: name, id: root === twin ? "" : name });
    Object.assign(element, element.tagName === "IMG" ? { alt: words } : { ariaLabel: words, role: "img" });
  }
  const { output_width, output_height, fit } = request ? optionsIn(request) : {};
  const main = after ?? before;
  part("frame").replaceChildren(...tracks.map(([track]) => track.element), part("boxes"));
  part("frame").style.setProperty("--width", main?.width);
  part("frame").style.setProperty("--height", main?.height);
  part("frame").dataset.fit = output_width && output_height ? fit ?? "stretch" : "contain";
  part("viewer").hidden = !main;
  part("compare").hidden = !(before && after);
}

const setZoom = whenChanged((isActual) => {
  for (const { root, part } of panes) {
    const scroller = part("scroller");
    root.classList.toggle("actual", isActual);
    scroller.tabIndex = isActual ? 0 : -1;
    scroller.scrollLeft = (scroller.scrollWidth - scroller.clientWidth) / 2;
    scroller.scrollTop = (scroller.scrollHeight - scroller.clientHeight) / 2;
  }
});

/** The divider stays in the visible part of the picture. */
function placeDivider() {
  const [view, frame] = ["scroller", "frame"].map((id) => $(id).getBoundingClientRect());
  const [left, top] = [Math.max(frame.left - view.left, 0), Math.max(frame.top - view.top, 0)];
  const width = Math.min(frame.width, $("scroller").clientWidth);
  const height = Math.min(frame.height, $("scroller").clientHeight);
  for (const [name, pixels] of Object.entries({ left, top, width, height })) {
    $("compare").style[name] = `${pixels}px`;
  }
  const share = $("compare").hidden ? 1 : state.split / 100;
  const cut = $("compare").hidden ? frame.width : view.left + left + share * width - frame.left;
  $("compare").style.setProperty("--split", `${100 * share}%`);
  $("frame").style.setProperty("--covered", `${frame.width - cut}px`);
}

/** Two results may differ in size, so the other pane gets the same part in its middle. */
function scrollAlong(from, to) {
  to.scrollLeft = ((from.scrollLeft + from.clientWidth / 2) * to.scrollWidth) / from.scrollWidth - to.clientWidth / 2;
  to.scrollTop = ((from.scrollTop + from.clientHeight / 2) * to.scrollHeight) / from.scrollHeight - to.clientHeight / 2;
}

const scrollers = panes.map(({ part }) => part("scroller"));
/** The one that was last moved to follow the other. Its own event must not move that back. */
let follower = null;
scrollers.forEach((scroller, index) => {
  scroller.onscroll = () => {
    placeDivider();
    if (scroller === follower) return;
    scrollAlong(scroller, follower = scrollers[1 - index]);
    requestAnimationFrame(() => requestAnimationFrame(() => { follower = null; }));
  };
});
$("compare").onpointerdown = $("compare").onpointermove = (event) => {
  if (event.buttons !== 1) return;
  $("compare").setPointerCapture(event.pointerId);
  const box = $("compare").getBoundingClientRect();
  update({ split: Math.min(Math.max(Math.round((100 * (event.clientX - box.left)) / box.width), 0), 100) });
};
$("split").oninput = () => update({ split: $("split").valueAsNumber });
$("actual").onchange = () => update({ isActualSize: $("actual").checked });
new ResizeObserver(placeDivider).observe($("scroller"));
