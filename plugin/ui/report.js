// Draws what the page offers with a result: its download, its facts and timings, and its code.

import { $, bar, element } from "./dom.js";
import * as snippets from "./snippets.js";
import { state, update, whenChanged } from "./state.js";

const SUFFIXES = {
  jpeg: "jpg", apng: "png", quicktime: "mov", "x-matroska": "mkv", "x-npy": "npy", plain: "txt",
  "octet-stream": "bin",
};
const LANGUAGES = ["curl", "python", "javascript"];
const LONG_MS = 30_000;

export function duration(ms) {
  if (ms >= 100_000) return `${Math.round(ms / 60_000)} min`;
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

const downloads = [$("download"), $("download-rival")].map((link) => whenChanged((run, isPair) => {
  URL.revokeObjectURL(link.href);
  link.hidden = !run;
  if (!run) return;
  link.textContent = isPair ? `Download ${run.request.model}` : "Download";
  offer(link, run.result.blob, outputName(run));
}));

export function drawReport({ runs, source, token, language, detailed }) {
  downloads.forEach((draw, index) => draw(runs[index]?.result && runs[index], runs.length > 1));
  const done = runs.filter(({ result }) => result);
  const run = runs[detailed]?.result ? runs[detailed] : done[0];
  $("details").hidden = $("shell").hidden = !run;
  drawChoice(run, ...done);
  if (!run) return;
  drawDetails(run, source);
  drawCode(run, language, token);
}

const drawChoice = whenChanged((shown, ...runs) => {
  $("detailed").replaceChildren(...runs.map((run) => new Option(run.request.model, "", false, run === shown)));
  $("detailed").hidden = runs.length < 2;
});

const drawDetails = whenChanged(({ request, result }, source) => {
  const { headers, milliseconds } = result;
  const facts = [["Model", request.model], ["Output", describe(result.blob, result.track)]];
  if (source && request.file) facts.splice(1, 0, ["Input", describe(source.file, source.track)]);
  for (const [name, value] of headers) {
    if (name.startsWith("x-pixserve-")) facts.push([name.slice("x-pixserve-".length), value]);
  }
  $("facts").replaceChildren(
    ...facts.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  const timings = [...(headers.get("Server-Timing") ?? "").matchAll(/([\w-]+);dur=([\d.]+)/g)]
    .map(([, stage, spent]) => [stage, Number(spent)])
    .filter(([, spent]) => spent > 0)
    .concat([["in all", milliseconds]]);
  $("timings").replaceChildren(
    ...timings.map(([stage, spent]) => bar(stage, spent / milliseconds, duration(spent))));
});

const drawCode = whenChanged((run, chosen, token) => {
  const { job, result } = run;
  const { request, output, renamed } = snippets.withDistinctNames(run.request, outputName(run));
  const isLong = result.milliseconds > LONG_MS || (result.kind ?? "still") !== "still";
  for (const language of LANGUAGES) {
    // Node's fetch gives up after five minutes, which a larger file of the same kind may take.
    const asJob = Boolean(job) && (isLong || language === "javascript");
    const how = { output: result.text === undefined && output, hasToken: Boolean(token), asJob };
    Object.assign($(language), { textContent: snippets[language](request, how), hidden: language !== chosen });
  }
  $("languages").querySelector(`[value=${chosen}]`).checked = true;
  $("copy").textContent = "Copy";
  for (const link of $("renamed").querySelectorAll("a")) URL.revokeObjectURL(link.href);
  $("renamed").replaceChildren(...renamed.map(([input, file]) => element("p", {},
    `Two of your files have the same name, so the code needs a copy of ${input}: `,
    offer(element("a", {}, `save ${file.name}`), file, file.name))));
});

function outputName({ request, result }) {
  const subtype = result.blob.type.match(/\/([\w-]+)/)?.[1] ?? "bin";
  const seed = result.headers.get("X-Pixserve-Seed") ?? "result";
  const stem = request.file ? `${request.file.name.replace(/\.\w+$/, "")}-${request.model}` : `${request.model}-${seed}`;
  return `${stem}.${SUFFIXES[subtype] ?? subtype}`;
}

/** Opened in a tab, a script's HTML would run as this page if it kept its type. */
const offer = (link, blob, download) =>
  Object.assign(link, { download, href: URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" })) });

function describe(blob, track) {
  const [size, unit] = blob.size < 1e6 ? [blob.size / 1e3, "kB"] : [blob.size / 1e6, "MB"];
  return `${track ? `${track.width} × ${track.height}, ` : ""}${size.toFixed(1)} ${unit}`;
}

$("languages").onchange = ({ target }) => update({ language: target.value });
$("detailed").onchange = ({ target }) => update({ detailed: target.selectedIndex });
$("copy").onclick = async () => {
  getSelection().selectAllChildren($(state.language));
  // Plain http off loopback has no clipboard API, which leaves the code selected.
  await navigator.clipboard?.writeText($(state.language).textContent).then(
    () => { $("copy").textContent = "Copied"; }, () => {});
};
