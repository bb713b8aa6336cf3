// The playground. What the user does and what the server says change the state, and nothing else.

import { $, acceptFiles, whenChosen } from "./dom.js";
import { admit } from "./files.js";
import { drawForm, listenToForm } from "./form.js";
import { open, stillOf } from "./media.js";
import { drawReport } from "./report.js";
import { chosenModels, draws, isClip } from "./request.js";
import * as runs from "./runs.js";
import * as saved from "./saved.js";
import * as server from "./server.js";
import { drawStage } from "./stage.js";
import { onUpdate, state, update } from "./state.js";
import { drawStatus } from "./status.js";

const POLL_MS = 2000;

/** The files of which the server has been asked for a preview. */
const previewed = new WeakSet();
let lastChosen = null;

// What the user does

function choose(changes) {
  update({ ...changes, notice: "" });
  runs.reconcile();
  preview();
}

/** Gives false, and changes no choice, if the file is of no use. */
const isTaken = (file) => admit(file).then(() => true, (error) => update({ notice: error.message }));

async function sourceOf(file) {
  const { kind, track } = await open(file);
  return { file, kind, track, poster: track && kind !== "still" ? stillOf(track) : track };
}

/** A box reports its text only when it is left, and a file can be dropped or pasted before that. */
function commitTyping() {
  const box = document.activeElement;
  if (box.matches("#options input, #inputs input")) box.onchange?.();
}

async function chooseFile(file) {
  lastChosen = file;
  await restoring;
  if (!await isTaken(file)) return;
  const [source, earlier] = [await sourceOf(file), state.source];
  if (file !== lastChosen) return source.track?.close();
  commitTyping();
  // A painted mask belongs to its photo, even when that has been saved again.
  const isAgain = state.runs.some(({ error }) => error?.file && error.file === earlier?.file)
    && (file.name === earlier.file.name || file.size === earlier.file.size);
  const inputs = Object.entries(state.inputs).map(([key, value]) => [key, value?.isPainted && !isAgain ? null : value]);
  const options = isClip(source) === isClip(earlier) ? state.options : { ...state.options, format: "" };
  choose({ source, options, inputs: Object.fromEntries(inputs) });
  earlier?.track?.close();
}

async function chooseInput(key, value) {
  if (!value?.file || await isTaken(value.file)) choose({ inputs: { ...state.inputs, [key]: value } });
}

async function logIn(token) {
  await restoring;
  update({ token, isLocked: false, leftovers: state.leftovers.map((job) => ({ ...job, isForeign: false })) });
  runs.resume();
  await listModels();
  if (!state.isLocked && state.runs.some(({ job, error }) => !job && error?.code === 401)) runs.reconcile();
}

// What the server says

async function watchServer() {
  const error = await server.ping().then(() => null, (error) => error);
  update({ health: { error } });
  if (error?.type !== "Unreachable") await listModels();
  // Only for a model that was not up yet: a photo that killed a worker must not go round again.
  const hasWaited = (run) => run.error?.type === "ModelUnavailable";
  if (!error && state.runs.some(hasWaited)) runs.reconcile((run) => !hasWaited(run));
  setTimeout(watchServer, POLL_MS);
}

async function listModels() {
  if (state.isLocked) return;
  const { token } = state;
  const models = await server.listModels().catch((error) => {
    if (error.code === 401 && token === state.token) update({ isLocked: true });
  });
  if (!models) return;
  if (JSON.stringify(models) !== JSON.stringify(state.models)) setModels(models);
  runs.sweep();
  preview();
}

function setModels(models) {
  const has = (name) => models.some((model) => model.name === name);
  const gone = [state.model, state.rival].filter((name) => name && !has(name));
  const model = [state.model, state.rival].find(has) ?? models[0]?.name ?? "";
  const rival = has(state.rival) && state.rival !== model ? state.rival : "";
  const news = gone.length ? `The server no longer has ${gone.join(" or ")}.` : state.news;
  update({ models, model, rival, news });
  if (!state.runs.length) runs.reconcile();
}

/** The server decodes a photo that this browser cannot, such as a HEIC. */
async function preview() {
  const { source } = state;
  const model = chosenModels(state).find((each) => each.gives && each.gives !== "payload" && !draws(each));
  if (!model || source?.kind !== "still" || source.track || previewed.has(source.file)) return;
  previewed.add(source.file);
  const reply = await server.preview(model.name, source.file).catch((error) => {
    if ([undefined, 401, 503].includes(error.code) && error.type !== "WorkerDied") previewed.delete(source.file);
  });
  // An archive from an earlier release answers with the model's result.
  const { track } = reply?.headers.has("X-Pixserve-Preview") ? await open(reply.blob) : {};
  if (!track || source !== state.source) return track?.close();
  const [, width, height] = reply.headers.get("X-Pixserve-Resized")?.match(/^(\d+)x(\d+)/) ?? [];
  if (width) Object.assign(track, { width: Number(width), height: Number(height) });
  update({ source: { ...source, track, poster: track } });
}

// The start

async function restore() {
  const { file, inputs = {}, runs: earlier = [], ...choices } = await saved.load() ?? {};
  const source = file?.size ? await sourceOf(file).catch(() => null) : null;
  update({
    ...choices,
    source,
    inputs: Object.fromEntries(Object.entries(inputs).filter(([, value]) => value?.file?.size !== 0)),
    runs: earlier.filter(({ job, request }) => job || source || !request.file)
      .map((run) => ({ ...run, phase: "restored" })),
  });
  let isOpen = true;
  onUpdate(() => saved.save(state, isOpen));
  window.onpagehide = window.onpageshow = ({ type }) => saved.save(state, isOpen = type === "pageshow");
  saved.save(state);
  runs.resume();
}

onUpdate(() => {
  const focused = document.activeElement;
  for (const draw of [drawForm, drawStage, drawReport]) draw(state);
  drawStatus(state, focused);
});
listenToForm({ choose, chooseInput });
$("pick").onclick = $("welcome").onclick = () => $("file").click();
whenChosen($("file"), chooseFile);
acceptFiles(document, $("panes"), chooseFile);
$("retry").onclick = $("again").onclick = () => {
  update({ notice: "" });
  runs.tryAgain();
};
$("cancel").onclick = runs.cancel;
$("login").onsubmit = (event) => {
  event.preventDefault();
  $("pick").focus();
  logIn($("token").value.trim());
};

const restoring = restore();
restoring.then(watchServer);
