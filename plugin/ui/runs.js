// Keeps the runs in step with the user's choices, and ends the jobs that are no longer wanted.

import { requireUnchanged } from "./files.js";
import { chosenModels, isSame, requests } from "./request.js";
import { read } from "./results.js";
import * as server from "./server.js";
import { state, update, updateRun } from "./state.js";

const MOST_PIXELS_WITHOUT_A_JOB = 512 * 512;
const LONGEST_WAIT_MS = 500;

/** The AbortController of each run's work. */
const controllers = new WeakMap();
let sweeping = null;

/** Starts what the choices ask for. A run that already has that request stays, if `keeps` it. */
export function reconcile(keeps = ({ phase }) => ["running", "done"].includes(phase)) {
  const earlier = state.runs;
  const runs = requests(state).map((request) =>
    earlier.find((run) => isSame(run.request, request) && keeps(run)) ?? { request, phase: "running" });
  const dropped = earlier.filter((run) => !runs.includes(run));
  update({ runs, leftovers: [...state.leftovers, ...dropped.flatMap(ownJob)] });
  for (const run of dropped) {
    controllers.get(run)?.abort();
    run.result?.track?.close();
  }
  sweep();
  for (const run of runs) if (!earlier.includes(run)) attempt(run, send);
}

const ownJob = ({ job }) => (job && !job.isBorrowed ? [job] : []);

/** Goes on with the jobs that a reload, a token or a lost connection has interrupted. */
export function resume() {
  const interrupted = state.runs.filter(({ job, phase }) => job && ["failed", "restored"].includes(phase));
  for (const run of interrupted) attempt(run, follow);
}

/** Sends again what has no result, unless its job is still on the server. */
export function tryAgain() {
  const mayGoOn = ({ job, phase, error }) => job && phase === "failed" && error.code !== 404;
  if (state.runs.some(mayGoOn)) resume();
  else reconcile();
}

export function cancel() {
  for (const run of state.runs.filter(({ phase }) => phase === "running")) {
    controllers.get(run).abort();
    release(run, { phase: "cancelled" }, run.job ? [run.job] : []);
  }
}

function release(run, changes, jobs = ownJob(run)) {
  Object.assign(run, changes, { job: null });
  discard(jobs);
}

function discard(jobs) {
  update({ leftovers: [...state.leftovers, ...jobs] });
  sweep();
}

/** Ends the leftovers. Those that it cannot end are left for the next call. */
export function sweep() {
  sweeping ??= endLeftovers().catch(() => {}).finally(() => { sweeping = null; });
}

async function endLeftovers() {
  for (let job; !state.isLocked && (job = state.leftovers.find((each) => !each.isForeign));) {
    const kept = [];
    try {
      await server.cancel(job.id);
      if (!job.isBorrowed) await server.remove(job.id);
    } catch (error) {
      if (error.code !== 404) throw error;
      if (state.token) kept.push({ ...job, isForeign: true }); // another token may know it
    }
    update({ leftovers: [...state.leftovers.filter(({ id }) => id !== job.id), ...kept] });
  }
}

async function attempt(run, work) {
  controllers.get(run)?.abort();
  const { signal } = controllers.set(run, new AbortController()).get(run);
  const { token } = state;
  updateRun(run, { phase: "running", progress: null, error: null });
  try {
    await work(run, signal);
  } catch (error) {
    if (signal.aborted) return;
    if (error.code === 401 && token !== state.token) return attempt(run, work);
    updateRun(run, { phase: "failed", error });
    if (error.code === 401) update({ isLocked: true });
  }
}

async function send(run, signal) {
  const { request } = run;
  const check = () => requireUnchanged([request.file ?? [], request.files.map(([, file]) => file)].flat());
  // A browser reports a file that it cannot send as it does a server that is away.
  const explain = async (error) => {
    if (error.type === "Unreachable") await check();
    throw error;
  };
  const onUpload = (share) => signal.aborted || updateRun(run, { progress: share < 1 ? { uploaded: share } : null });
  await check();
  signal.throwIfAborted();
  if (needsAJob(request)) {
    const id = await server.submit(request, signal, onUpload).catch((error) =>
      ["StoreFull", "FileError"].includes(error.type) ? null : explain(error)); // a plain request may do
    if (id && signal.aborted) return discard([{ id }]);
    if (id) {
      updateRun(run, { job: { id }, progress: null });
      return follow(run, signal);
    }
  }
  const started = performance.now();
  const reply = await server.predict(request, signal, onUpload).catch(explain);
  await finish(run, reply, performance.now() - started, signal);
}

function needsAJob({ model, file }) {
  const { kind, track } = state.source ?? {};
  const isQuick = !file || (kind === "still" && track?.width * track?.height <= MOST_PIXELS_WITHOUT_A_JOB);
  return !isQuick && chosenModels(state).find(({ name }) => name === model).hasJobs;
}

async function follow(run, signal) {
  let job = null;
  for (let wait = 40; !job?.finished_at; wait = Math.min(1.3 * wait, LONGEST_WAIT_MS)) {
    await new Promise((resolve) => setTimeout(resolve, wait));
    signal.throwIfAborted();
    job = await server.job(run.job.id, signal).catch((error) => {
      if (error.code < 500) throw error;
    });
    signal.throwIfAborted();
    updateRun(run, { progress: job ? { job } : { ...run.progress, isAway: true } });
  }
  if (job.status === "cancelled") return release(run, { phase: "cancelled" });
  const reply = await server.resultOf(job.id, signal).catch((error) => {
    if (job.status === "failed" && !signal.aborted) release(run, {});
    throw error;
  });
  await finish(run, reply, new Date(job.finished_at) - new Date(job.created_at), signal);
}

async function finish(run, reply, milliseconds, signal) {
  const result = { ...reply, milliseconds, ...await read(reply) };
  // Without ImageDecoder, starting both at once is the nearest to playing them in step.
  if (result.kind === "animation" && result.track?.restart) {
    await Promise.all([result.track, state.source?.track].map((track) => track?.restart?.()));
  }
  if (signal.aborted) result.track?.close();
  else updateRun(run, { phase: "done", result });
}
