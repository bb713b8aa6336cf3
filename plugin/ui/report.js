// What the page says about a result: an answer in words, facts and timings, and the request as code.

import { $, element } from "./dom.js";
import * as snippets from "./snippets.js";

const LONGEST_TEXT = 20000;
const SUFFIXES = {
  jpeg: "jpg", apng: "png", quicktime: "mov", "x-matroska": "mkv", "x-npy": "npy", plain: "txt",
  "octet-stream": "bin",
};
const LANGUAGES = ["curl", "python", "javascript"];

export const isText = (blob) => /^text\/|json/.test(blob.type);

export function duration(ms) {
  if (ms >= 100_000) return `${Math.round(ms / 60_000)} min`;
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

export function showAnswer(text) {
  try {
    const rows = JSON.parse(text).predictions.map(({ label, score }) =>
      bar(label, score, score.toFixed(3)));
    $("predictions").replaceChildren(...rows);
    $("predictions").hidden = false;
  } catch {
    const cut = text.length > LONGEST_TEXT ? "… Download it to see the rest." : "";
    $("text").textContent = text.slice(0, LONGEST_TEXT) + cut;
    $("text").hidden = false;
  }
}

/** `files` has a name, a blob and a track for each. */
export function showDetails(headers, milliseconds, files) {
  const facts = files.map(([name, blob, track]) => [name, describe(blob, track)]);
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
}

export function offerDownloadAndCode(request, blob) {
  const subtype = blob.type.match(/\/([\w-]+)/)?.[1] ?? "bin";
  const stem = request.file.name.replace(/\.\w+$/, "");
  const name = `${stem}-${request.model}.${SUFFIXES[subtype] ?? subtype}`;
  URL.revokeObjectURL($("download").href);
  // Opened in a tab, a script's HTML would otherwise run as this page.
  const file = new Blob([blob], { type: "application/octet-stream" });
  Object.assign($("download"), { href: URL.createObjectURL(file), download: name });
  for (const language of LANGUAGES) {
    $(language).textContent = snippets[language](request, isText(blob) ? null : name);
  }
  showLanguage();
}

function bar(label, share, figure) {
  const fill = element("i");
  fill.style.setProperty("--share", Math.min(Math.max(share, 0), 1));
  return element("li", {}, element("span", {}, label), fill, element("b", {}, figure));
}

function describe(blob, track) {
  const [size, unit] = blob.size < 1e6 ? [blob.size / 1e3, "kB"] : [blob.size / 1e6, "MB"];
  return `${track ? `${track.width} × ${track.height}, ` : ""}${size.toFixed(1)} ${unit}`;
}

const chosenCode = () => $($("languages").querySelector(":checked").value);

function showLanguage() {
  for (const language of LANGUAGES) $(language).hidden = $(language) !== chosenCode();
  $("copy").textContent = "Copy";
}

$("languages").onchange = showLanguage;
$("copy").onclick = async () => {
  getSelection().selectAllChildren(chosenCode());
  // Plain http off loopback has no clipboard API, which leaves the code selected.
  await navigator.clipboard?.writeText(chosenCode().textContent).then(
    () => { $("copy").textContent = "Copied"; }, () => {});
};
