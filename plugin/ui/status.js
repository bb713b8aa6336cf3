// Draws what the page says about the server and the work, and the buttons that go with that.

import { $, say } from "./dom.js";
import { duration } from "./report.js";
import { obstacle, takesAFile } from "./request.js";

/** Where the focus goes when what had it is hidden. */
const FOCUSES = ["token", "retry", "again", "cancel", "download", "pick"];

const isGone = (part) => part.disabled || Boolean(part.closest("[hidden]"));

export function drawStatus(state, focused) {
  const { health, runs, isLocked, token } = state;
  const { error } = health ?? {};
  say("health", !health ? "Connecting" : error ? `${error.health ?? "Offline"}: ${error.message}` : "Ready");
  $("health").className = !health ? "" : error ? "down" : "up";

  const inPhase = (...phases) => runs.filter(({ phase }) => phases.includes(phase));
  const [running, failed] = [inPhase("running"), inPhase("failed").filter((run) => run.error.code !== 401)];
  const problems = [
    state.notice,
    isLocked && (token ? "The server refused that token." : "This server needs its token."),
    state.source && state.models?.length === 0 && "The server has no model. Register one.",
    ...failed.map(({ request, error }) => (runs.length > 1 ? `${request.model}: ` : "") + error.message),
  ].filter(Boolean);
  say("error", problems.join("\n"));
  say("status", [...progressInWords(state), leftoversInWords(state)].filter(Boolean).join(" "));

  const wantsToken = isLocked || (token && failed.some(({ job, error }) => job && error.code === 404));
  const wasAsking = !$("login").hidden;
  const shown = {
    problem: problems.length,
    login: wantsToken,
    retry: !isLocked && failed.some(({ error }) => !(error.code < 500) || [404, 409, 410, 429].includes(error.code)),
    progress: running.length,
    again: !running.length && !isLocked && inPhase("cancelled", "restored").length,
    // It keeps its place, so that the second click of a double click does not land on another button.
    cancel: running.length || inPhase("cancelled").length,
  };
  for (const [id, isShown] of Object.entries(shown)) $(id).hidden = !isShown;
  $("cancel").disabled = !running.length;

  const shares = running.map(({ progress }) => progress?.uploaded ?? progress?.job?.progress ?? 0);
  if (shares.some(Boolean)) $("progress").value = shares.reduce((sum, share) => sum + share) / shares.length;
  else $("progress").removeAttribute("value");

  if (wantsToken && !wasAsking) $("token").select();
  else if (isGone(focused)) FOCUSES.map($).find((part) => !isGone(part))?.focus();
}

function progressInWords(state) {
  const { runs, source } = state;
  if (runs.length) return new Set(runs.map((run) => runInWords(run, state)));
  return [(source || !takesAFile(state)) && obstacle(state)];
}

function runInWords({ request: { model, file }, phase, progress, result }, state) {
  const { source, runs, health, leftovers } = state;
  const name = file?.name ?? "the picture";
  if (phase === "failed") return "";
  if (phase === "restored") return "Your choices have been restored.";
  if (phase === "cancelled") {
    return leftovers.every(({ isForeign }) => isForeign) ? "Cancelled." : health?.error ? "" : "Cancelling…";
  }
  if (phase === "done") {
    const isPicture = result.text === undefined;
    return `Finished ${name} ${runs.length > 1 ? `on ${model} ` : ""}in ${duration(result.milliseconds)}.`
      + (isPicture && file && !source?.track ? " This browser cannot show the original." : "")
      + (isPicture && !result.track ? " This browser cannot show the result, so download it." : "");
  }
  if (progress?.isAway) return "The server cannot be reached. The job goes on once it is back.";
  if (progress?.uploaded !== undefined) return `Uploading ${name}…`;
  const condition = state.models?.find((each) => each.name === model)?.state;
  if (["not loaded", "loading"].includes(condition)) return `Loading ${model}…`;
  if (progress?.job?.status === "queued") return progress.job.waiting_because ?? `${name} waits for ${model}…`;
  return file ? `Running ${model} on ${name}…` : `Running ${model}…`;
}

function leftoversInWords({ leftovers, health }) {
  const isWaiting = health?.error && leftovers.some(({ isForeign }) => !isForeign);
  return isWaiting && "The job that you left will be stopped once the server answers.";
}
