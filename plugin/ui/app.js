// The playground: follows the server's state, and runs the chosen file whenever a choice changes.

import { $, acceptFiles, say, whenChosen } from "./dom.js";
import { Form } from "./form.js";
import { open } from "./media.js";
import * as report from "./report.js";
import * as saved from "./saved.js";
import * as server from "./server.js";
import * as stage from "./stage.js";

const POLL_MS = 2000;
const MOST_PIXELS_WITHOUT_A_JOB = 512 * 512;
/** What each state shows. The last part gets the focus if the one that had it is hidden. */
const STATES = {
  idle: ["pick"],
  running: ["progress", "cancel"],
  done: ["details", "shell", "download"],
  cancelled: ["again"],
  refused: ["problem", "pick"],
  failed: ["problem", "retry"],
  locked: ["problem", "login", "token"],
};
const CHANGING = ["progress", "cancel", "details", "shell", "download", "again", "problem", "retry", "login"];

const form = new Form(runIfChanged);
let models = [];
let state = "idle";
/** The chosen file, and what `open` made of it: a promise of {file, kind, track}. */
let opening = null;
let source = null;
let sent = null;
let result = null;
/** The job whose progress or result the page shows. */
let job = saved.savedJob();
let running = new AbortController();
let whenServerIsBack = null;

const model = () => models.find(({ name }) => name === $("model").value);

function enter(next, words = "") {
  const focused = document.activeElement;
  for (const id of CHANGING) $(id).hidden = !STATES[next].includes(id);
  $("stage").ariaBusy = next === "running";
  if (!STATES[next].includes("problem")) say("error", "");
  say("status", words);
  state = next;
  if (focused.closest("[hidden]")) $(STATES[next].at(-1)).focus();
}

// The server's state

async function refreshModels() {
  const [earlier, chosen] = [models, $("model").value || job?.request.model];
  models = await server.listModels();
  const names = models.map(({ name }) => name);
  if (names.join() !== earlier.map(({ name }) => name).join()) {
    $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
    const isGone = chosen && !names.includes(chosen);
    say("model-news", isGone ? `The server no longer has ${chosen}.` : "");
  }
  form.setModel(model() ?? { inputs: {} });
}

async function watchServer() {
  const error = await server.ping().then(() => null, (error) => error);
  say("health", error ? `${error.health ?? "Offline"}: ${error.message}` : "Ready");
  $("health").className = error ? "down" : "up";
  if (state !== "locked" && error?.type !== "Unreachable") {
    await refreshModels().catch((error) => error.code === 401 && state !== "running" && fail(error));
  }
  if (!error) whenServerIsBack?.();
  setTimeout(watchServer, POLL_MS);
}

// One run. A later one aborts it, so that a slow reply never replaces a newer one.

async function attempt(work) {
  running.abort();
  const { signal } = (running = new AbortController());
  whenServerIsBack = null;
  try {
    if (!model()?.gives) await refreshModels(); // it may have finished loading since the last poll
    signal.throwIfAborted();
    await work(signal);
  } catch (error) {
    if (!signal.aborted) fail(error);
  }
}

function run() {
  return attempt(async (signal) => {
    dropJob().catch(() => {}); // if the server is away, the new request says so
    const next = await opening;
    signal.throwIfAborted();
    if (next !== source) setSource(next);
    if (!model()) throw new Error("The server has no model. Register one, and try again.");
    if (!source || form.obstacle) return showSource("idle", source ? form.obstacle : "");
    const request = (sent = form.request);
    showProgress(request);
    const { kind, track } = source;
    const isQuick = kind === "still" && track?.width * track?.height <= MOST_PIXELS_WITHOUT_A_JOB;
    if (model().hasJobs && !isQuick && await submit(request, signal)) return finishJob(request, signal);
    const started = performance.now();
    const reply = await server.predict(request, signal);
    await showResult(request, reply, performance.now() - started, signal);
  });
}

/** A box reports its change only when it loses the focus, which may be to a click on Download. */
function runIfChanged() {
  const parts = ({ model, file, headers, values, files }) =>
    [JSON.stringify([model, headers, values, files]), file, ...files.flat()];
  const isShown = sent && source && ["running", "done"].includes(state) && !form.obstacle;
  if (!isShown || parts(form.request).some((part, index) => part !== parts(sent)[index])) run();
}

/** Gives false if the server cannot keep jobs, so that a plain request is tried. */
async function submit(request, signal) {
  const id = await server.submit(request, signal).catch((error) => {
    if (!["StoreFull", "FileError"].includes(error.type)) throw error;
  });
  if (id && signal.aborted) await server.discard(id);
  signal.throwIfAborted();
  if (!id) return false;
  const { file, files, ...choices } = request;
  const record = { id, name: file.name, request: choices };
  saved.save(record, { file, files });
  job = saved.savedJob() ?? record;
  return true;
}

async function finishJob(request, signal) {
  const { id } = job;
  const ended = await server.follow(id, signal, (now) => showProgress(request, now));
  const milliseconds = new Date(ended.finished_at) - new Date(ended.created_at);
  await showResult(request, await server.resultOf(id, signal), milliseconds, signal);
}

/** Goes on with the job that the page had before it was reloaded or lost the server, if it had one. */
function resume() {
  if (!job) return run();
  return attempt(async (signal) => {
    const kept = await saved.filesOf(job);
    signal.throwIfAborted();
    const next = await (opening ??= kept && opened(kept.file).catch(() => null));
    signal.throwIfAborted();
    const request = { ...job.request, file: new File([], job.name), files: [], ...kept };
    if (next !== source) {
      setSource(next);
      form.restore(request);
    }
    showProgress(request);
    await finishJob(request, signal);
  });
}

async function dropJob() {
  if (!job) return;
  const dropped = job;
  job = null;
  saved.forget(dropped);
  await server.discard(dropped.id);
}

function cancel() {
  return attempt(async (signal) => {
    if (job) await server.discard(job.id); // the page keeps the job if this fails
    signal.throwIfAborted();
    if (job) saved.forget(job);
    job = null;
    showSource("cancelled", "Cancelled.");
  });
}

function fail(error) {
  const { code, type } = error;
  const ask = server.access.token ? "The server refused that token." : "This server needs its token.";
  if (code && code !== 401 && state === "running") dropJob().catch(() => {});
  const canChange = !(code < 500) || [404, 409, 410, 429].includes(code);
  showSource(code === 401 ? "locked" : canChange ? "failed" : "refused");
  say("error", code === 401 ? ask : error.message);
  if (code === 401) $("token").select();
  // Only for a server that is not up yet: a photo that killed a worker must not go round again.
  if (type === "ModelUnavailable" || (type === "Unreachable" && !models.length)) whenServerIsBack = resume;
}

// What the page shows

function setSource(next) {
  source?.track?.close();
  form.setSource(source = next ?? null);
  showSource(state);
}

function showTracks(after, isAnswered = false) {
  result?.close();
  stage.show(source?.track, result = after, isAnswered);
  $("welcome").hidden = Boolean(source?.track || after || isAnswered);
  $("predictions").hidden = $("text").hidden = true;
}

function showSource(next, words) {
  showTracks(null);
  enter(next, words);
}

/** `now` is the job, or null if the server is away. Without it, the progress is not known. */
function showProgress({ model, file }, now) {
  let words = `Running ${model} on ${file.name}…`;
  if (now?.status === "queued") words = now.waiting_because ?? `${file.name} waits for ${model}…`;
  if (now === null) words = "The server cannot be reached. The job goes on once it is back.";
  if (now?.progress) $("progress").value = now.progress;
  else if (now !== null) $("progress").removeAttribute("value");
  enter("running", words);
}

async function showResult(request, { blob, headers }, milliseconds, signal) {
  const text = report.isText(blob) ? await blob.text() : null;
  const { kind, track } = text === null ? await open(blob) : {};
  // Without ImageDecoder, starting both at once is the nearest to playing them in step.
  if (kind === "animation" && track?.restart) await Promise.all([track, source?.track].map((each) => each?.restart?.()));
  if (signal.aborted) return track?.close();
  showTracks(track, text !== null);
  if (text !== null) report.showAnswer(text);
  const input = source ? [["Input", source.file, source.track]] : [];
  report.showDetails(headers, milliseconds, [...input, ["Output", blob, track]]);
  report.offerDownloadAndCode(request, blob);
  enter("done", `Finished ${request.file.name} in ${report.duration(milliseconds)}.`
    + (source?.track || text !== null ? "" : " This browser cannot show the original.")
    + (track || text !== null ? "" : " This browser cannot show the result, so download it."));
}

// What the user does

async function opened(file) {
  const refusal = (words) => Object.assign(new Error(`${file.name} ${words}`), { code: 400 });
  const found = await open(file).catch(() => {
    throw refusal("cannot be read. Choose a file, not a folder.");
  });
  if (!file.size) throw refusal("is empty. If it is still being copied, wait and choose it again.");
  return { file, ...found };
}

function take(file) {
  const chosen = (opening = opened(file));
  chosen.catch(() => chosen === opening && setSource(null));
  run();
}

$("pick").onclick = $("welcome").onclick = () => $("file").click();
whenChosen($("file"), take);
acceptFiles(document, $("stage"), take);
$("model").onchange = () => {
  say("model-news", "");
  form.setModel(model());
  run();
};
$("retry").onclick = $("again").onclick = resume;
$("cancel").onclick = cancel;
$("login").onsubmit = (event) => {
  event.preventDefault();
  server.access.token = $("token").value.trim();
  $("pick").focus();
  models = [];
  resume();
};

resume().then(saved.dropOldFiles);
watchServer();
