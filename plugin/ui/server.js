// Calls the server. An error has the server's `code`, `type` and `message`, or the type "Unreachable".

import { state } from "./state.js";

export const ROOT = new URL("..", location.origin + new URL(import.meta.url).pathname);

const POLL_TIMEOUT_MS = 10_000;
const LARGE_UPLOAD_BYTES = 2 ** 23;

let hasGateway = true;

/** Gives {blob, headers}. Unlike `fetch`, XMLHttpRequest tells how far an upload has got. */
async function call(method, path, { headers, body, signal, timeout = 0, onUpload } = {}) {
  signal?.throwIfAborted();
  const request = new XMLHttpRequest();
  request.open(method, new URL(path, ROOT));
  Object.assign(request, { responseType: "blob", timeout });
  const all = { ...headers, ...(state.token && { Authorization: `Bearer ${state.token}` }) };
  for (const [name, value] of Object.entries(all)) request.setRequestHeader(name, value);
  if (onUpload) request.upload.onprogress = ({ loaded, total }) => onUpload(loaded / total);
  const abort = () => request.abort();
  signal?.addEventListener("abort", abort);
  await new Promise((resolve) => {
    request.onloadend = resolve;
    request.send(body);
  });
  signal?.removeEventListener("abort", abort);
  signal?.throwIfAborted();
  const { status: code, response: blob } = request;
  if (!code || !blob) {
    const error = new Error("The server cannot be reached. Check that it is running.");
    throw Object.assign(error, { type: "Unreachable" });
  }
  if (code >= 400) {
    const said = await blob.text().then(JSON.parse).catch(() => null);
    const error = new Error(said?.message ?? `The server answered with status ${code}.`);
    throw Object.assign(error, { code, type: said?.type, health: said?.status });
  }
  const lines = request.getAllResponseHeaders().matchAll(/^(.+?): (.*)$/gm);
  return { blob, headers: new Headers([...lines].map(([, name, value]) => [name, value])) };
}

const json = async (...given) => JSON.parse(await (await call(...given)).blob.text());

/** The header keeps these requests out of the server's log while all is well. */
const poll = (path, signal) =>
  json("GET", path, { headers: { "X-Poll": "1" }, timeout: POLL_TIMEOUT_MS, signal });

export const ping = () => poll("ping");

/** Plain TorchServe tells only the models' names, and has no jobs. */
export async function listModels() {
  try {
    const { models } = await poll(hasGateway ? "ui/signatures" : "ui/models");
    return models.map((model) => ({ inputs: {}, hasJobs: hasGateway, ...model }));
  } catch (error) {
    if (error.code !== 404 || !hasGateway) throw error;
    hasGateway = false;
    return listModels();
  }
}

export const urlOf = ({ model }) => new URL(`predictions/${encodeURIComponent(model)}`, ROOT).href;

/** The fields of the request's form, or none if the file is the whole body. */
export function formFields({ file, values, files }) {
  const further = [...values, ...files];
  const name = further.some(([name]) => name === "image") ? "photo" : "image";
  return further.length && file ? [[name, file], ...further] : further;
}

function encoded(request, more) {
  const fields = formFields(request);
  const form = new FormData();
  for (const field of fields) form.append(...field);
  const kind = fields.length ? {} : { "Content-Type": "application/octet-stream" };
  return { headers: { ...kind, ...request.headers, ...more }, body: fields.length ? form : request.file };
}

export const predict = (request, signal, onUpload) =>
  call("POST", urlOf(request), { ...encoded(request), signal, onUpload });

/** The photo as this model's decoder sees it. */
export const preview = (model, file) =>
  call("POST", `ui/preview/${encodeURIComponent(model)}`, encoded({ file, values: [], files: [] }));

/** Gives the job's id. An upload near its end is let finish, or no one could end its job. */
export async function submit(request, signal, onUpload) {
  const upload = new AbortController();
  let left = request.file.size;
  signal.addEventListener("abort", () => left > LARGE_UPLOAD_BYTES && upload.abort());
  const { id } = await json("POST", urlOf(request), {
    ...encoded(request, { Prefer: "respond-async" }),
    signal: upload.signal,
    onUpload(share) {
      left = request.file.size * (1 - share);
      onUpload(share);
    },
  });
  return id;
}

/** A stream of events would hold one of the six connections that all of a browser's tabs share. */
export const job = (id, signal) => poll(`jobs/${id}`, signal);

export const resultOf = (id, signal) => call("GET", `jobs/${id}/result`, { signal });

export const cancel = (id) => call("POST", `jobs/${id}/cancel`, { timeout: POLL_TIMEOUT_MS });

export const remove = (id) => call("DELETE", `jobs/${id}`, { timeout: POLL_TIMEOUT_MS });
