// The playground. Whatever comes from a file or the server is set as text, never as HTML.

const $ = (id) => document.getElementById(id);
const ROOT = new URL("..", location.origin + new URL(import.meta.url).pathname);
const HEALTH_POLL_MS = 1500;
const LONGEST_TEXT = 20000;
const SUFFIXES = {
  "image/png": "png", "image/jpeg": "jpg", "image/webp": "webp", "application/json": "json",
};
const OUTCOME_PARTS = [
  "problem", "login", "frame", "predictions", "text", "zoom", "download", "shell", "details",
];

let token = "";
let photo = null;
let running = new AbortController();
const blobUrls = [];
let healthTimer;
let waitingForServer = false;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// The server

async function call(path, { headers, ...options } = {}) {
  headers = { ...headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const reply = await fetch(new URL(path, ROOT), { ...options, headers, cache: "no-store" })
    .catch(() => { throw new Error("The server cannot be reached. Check that it is running."); });
  if (reply.ok) return reply;
  const said = await reply.json().catch(() => null);
  const error = new Error(said?.message ?? `The server answered with status ${reply.status}.`);
  throw Object.assign(error, { code: reply.status, type: said?.type, health: said?.status });
}

async function watchHealth() {
  const error = await call("ping").then(() => null, (error) => error);
  const words = error ? `${error.health ?? "Offline"}: ${error.message}` : "Ready";
  if ($("health").textContent !== words) $("health").textContent = words;
  const recovered = !error && $("health").className === "down";
  $("health").className = error ? "down" : "up";
  clearTimeout(healthTimer);
  if (error) healthTimer = setTimeout(watchHealth, HEALTH_POLL_MS);
  if (recovered && waitingForServer) run();
}

async function listModels(signal) {
  const { models } = await (await call("ui/models", { signal })).json();
  $("model").replaceChildren(...models.map(({ name }) => new Option(name, name)));
}

// One run. A later one aborts it, so that a slow reply never replaces a newer one.

async function run() {
  running.abort();
  const { signal } = (running = new AbortController());
  clear();
  try {
    if (!$("model").value) await listModels(signal);
    if (photo) await predict(signal);
  } catch (error) {
    if (!signal.aborted) fail(error);
  }
  if (!signal.aborted) $("stage").ariaBusy = false;
}

async function predict(signal) {
  const model = $("model").value;
  const path = `predictions/${encodeURIComponent(model)}`;
  const options = {};
  if ($("format").value !== "png") options["X-Pixserve-Format"] = $("format").value;
  if ($("max-side").value) options["X-Pixserve-Max-Side"] = $("max-side").value;
  if (photo.type.startsWith("video/")) options["X-Pixserve-Frames"] = "first";
  $("stage").ariaBusy = true;
  $("status").textContent = `Running ${model} on ${photo.name}…`;
  watchHealth();

  const body = await photo.arrayBuffer().catch(() => {
    throw new Error(`${photo.name} cannot be read. Choose a file, not a folder.`);
  });
  const started = performance.now();
  const headers = { ...options, "Content-Type": "application/octet-stream" };
  const reply = await call(path, { method: "POST", body, headers, signal });
  const result = await reply.blob();
  const milliseconds = performance.now() - started;
  signal.throwIfAborted();

  const suffix = SUFFIXES[result.type.split(";")[0]] ?? "bin";
  const name = `${photo.name.replace(/\.\w+$/, "")}-${model}.${suffix}`;
  const isImage = result.type.startsWith("image/");
  const [before, after, text] = await Promise.all([
    load($("before"), photo),
    isImage && load($("after"), result),
    !isImage && result.text(),
  ]);
  signal.throwIfAborted();

  showPictures(before, after);
  if (!isImage) showAnswer(text);
  showDetails(reply.headers, milliseconds, [
    ["Input", describe(photo, before)],
    ["Output", describe(result, after)],
  ]);
  $("curl").textContent = curlLine(new URL(path, ROOT).href, options, isImage && name);
  $("copy").textContent = "Copy";
  $("shell").hidden = false;
  const file = new Blob([result], { type: "application/octet-stream" });
  Object.assign($("download"), { href: blobUrl(file), download: name, hidden: false });
  $("status").textContent = `Finished ${photo.name} in ${duration(milliseconds)}.`
    + (before ? "" : " This browser cannot show the original.")
    + (isImage && !after ? " It cannot show the result: download it." : "");
}

function clear() {
  waitingForServer = false;
  blobUrls.splice(0).forEach(URL.revokeObjectURL);
  for (const id of OUTCOME_PARTS) $(id).hidden = true;
  $("welcome").hidden = false;
  $("status").textContent = $("error").textContent = "";
}

function fail(error) {
  const locked = error.code === 401;
  const ask = token ? "The server refused that token." : "This server needs its token.";
  $("problem").hidden = false;
  $("status").textContent = "";
  $("error").textContent = locked ? ask : error.message;
  $("retry").hidden = error.code < 500;
  $("login").hidden = !locked;
  if (locked) $("token").select();
  // Only for a model that is not up yet: a photo that killed a worker must not go round again.
  waitingForServer = error.type === "ModelUnavailable" || !($("model").value || locked);
  watchHealth();
}

// Showing a result

function blobUrl(blob) {
  blobUrls.push(URL.createObjectURL(blob));
  return blobUrls.at(-1);
}

/** Gives the image element, or null if this browser cannot decode the file. */
function load(image, blob) {
  return new Promise((resolve) => {
    image.onload = () => resolve(image);
    image.onerror = () => resolve(null);
    image.src = blobUrl(blob);
  });
}

function showPictures(before, after) {
  const shown = after || before;
  $("welcome").hidden = true;
  $("before").hidden = !before;
  $("after").hidden = $("zoom").hidden = !after;
  $("compare").hidden = !(before && after);
  $("frame").hidden = !shown;
  $("frame").className = before && after ? "comparing" : after ? "" : "small";
  $("frame").style.setProperty("--width", shown?.naturalWidth);
  $("frame").style.setProperty("--height", shown?.naturalHeight);
}

function showAnswer(text) {
  try {
    const rows = JSON.parse(text).predictions.map(({ label, score }) =>
      bar(label, score, score.toFixed(3)));
    $("predictions").replaceChildren(...rows);
    $("predictions").hidden = false;
  } catch {
    $("text").textContent = text.slice(0, LONGEST_TEXT);
    $("text").hidden = false;
  }
}

function showDetails(headers, milliseconds, facts) {
  for (const [name, value] of headers) {
    if (name.startsWith("x-pixserve-")) facts.push([name.slice("x-pixserve-".length), value]);
  }
  $("facts").replaceChildren(...facts.flatMap(([k, v]) => [element("dt", k), element("dd", v)]));
  const timings = [...(headers.get("Server-Timing") ?? "").matchAll(/([\w-]+);dur=([\d.]+)/g)]
    .map(([, stage, spent]) => [stage, Number(spent)])
    .filter(([, spent]) => spent > 0)
    .concat([["round trip", milliseconds]]);
  $("timings").replaceChildren(
    ...timings.map(([stage, spent]) => bar(stage, spent / milliseconds, duration(spent))));
  $("details").hidden = false;
}

function bar(label, share, figure) {
  const fill = element("i");
  fill.style.setProperty("--share", Math.min(Math.max(share, 0), 1));
  return element("li", element("span", label), fill, element("b", figure));
}

function describe(blob, image) {
  const [size, unit] = blob.size < 1e6 ? [blob.size / 1e3, "kB"] : [blob.size / 1e6, "MB"];
  const sides = image ? `${image.naturalWidth} × ${image.naturalHeight}, ` : "";
  return `${sides}${size.toFixed(1)} ${unit}`;
}

function duration(ms) {
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

function curlLine(url, options, output) {
  const quote = (word) => /^[\w@%+:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
  // To curl, "-" is standard input, and brackets and braces are patterns unless -g is given.
  const path = (name) => quote(name.startsWith("-") ? `./${name}` : name);
  return [
    /[[\]{}\\]/.test(photo.name + url) ? "curl -g" : "curl",
    `-T ${path(photo.name)}`,
    ...(token ? ['-H "Authorization: Bearer $PIXSERVE_TOKEN"'] : []),
    ...Object.entries(options).map(([name, value]) => `-H ${quote(`${name}: ${value}`)}`),
    quote(url),
    ...(output ? [`-o ${path(output)}`] : []),
  ].join(" ");
}

// What the user does

function take(files) {
  if (!files.length) return;
  photo = files[0];
  run();
}

function split(percent) {
  $("split").value = percent;
  $("frame").style.setProperty("--split", `${$("split").value}%`);
}

$("compare").onpointerdown = $("compare").onpointermove = (event) => {
  if (event.buttons !== 1) return;
  $("compare").setPointerCapture(event.pointerId);
  const box = $("compare").getBoundingClientRect();
  split((100 * (event.clientX - box.left)) / box.width);
};
$("split").oninput = () => split($("split").value);
$("actual").onchange = () => $("stage").classList.toggle("actual", $("actual").checked);
$("pick").onclick = $("welcome").onclick = () => $("file").click();
$("file").onchange = () => {
  take($("file").files);
  $("file").value = ""; // so that the same file can be chosen again
};
$("model").onchange = $("format").onchange = $("max-side").onchange = $("retry").onclick = run;
$("login").onsubmit = (event) => {
  event.preventDefault();
  token = $("token").value.trim();
  $("pick").focus();
  run();
};
$("copy").onclick = async () => {
  getSelection().selectAllChildren($("curl"));
  // Plain http off loopback has no clipboard API, which leaves the line selected.
  await navigator.clipboard?.writeText($("curl").textContent).then(
    () => { $("copy").textContent = "Copied"; }, () => {});
};
document.addEventListener("paste", (event) => take(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    $("stage").classList.toggle("dropping", type === "dragover");
    if (type === "drop") take(event.dataTransfer.files);
  });
}

watchHealth();
run();
