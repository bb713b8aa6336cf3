// Calls the server. A request is {model, file, headers, values, files}, where `values` and `files`
// are the model's further inputs as lists of pairs.

export const ROOT = new URL("..", location.origin + new URL(import.meta.url).pathname);
export const access = { token: "" };

const POLL_TIMEOUT_MS = 5000;
const RECONNECT_MS = 1500;
const LARGE_UPLOAD_BYTES = 2 ** 23;

let hasGateway = true;

function unreachable() {
  const error = new Error("The server cannot be reached. Check that it is running.");
  throw Object.assign(error, { type: "Unreachable" });
}

async function call(path, { headers, ...options } = {}) {
  headers = { ...headers, ...(access.token && { Authorization: `Bearer ${access.token}` }) };
  const reply = await fetch(new URL(path, ROOT), { ...options, headers, cache: "no-store" })
    .catch(unreachable);
  if (reply.ok) return reply;
  const said = await reply.json().catch(() => null);
  const error = new Error(said?.message ?? `The server answered with status ${reply.status}.`);
  throw Object.assign(error, { code: reply.status, type: said?.type, health: said?.status });
}

const json = async (...given) => (await call(...given)).json().catch(unreachable);

async function content(...given) {
  const reply = await call(...given);
  return { headers: reply.headers, blob: await reply.blob().catch(unreachable) };
}

/** The header keeps these requests out of the server's log while all is well. */
const poll = (path) =>
  json(path, { headers: { "X-Poll": "1" }, signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });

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
  return further.length ? [[name, file], ...further] : [];
}

function encoded(request, more) {
  const fields = formFields(request);
  const form = new FormData();
  for (const field of fields) form.append(...field);
  const kind = fields.length ? {} : { "Content-Type": "application/octet-stream" };
  const headers = { ...kind, ...request.headers, ...more };
  return { method: "POST", headers, body: fields.length ? form : request.file };
}

export const predict = (request, signal) => content(urlOf(request), { ...encoded(request), signal });

/** Gives the job's id. A small upload is let finish, or its job might run on with no one to end it. */
export async function submit(request, signal) {
  const options = encoded(request, { Prefer: "respond-async" });
  if (request.file.size > LARGE_UPLOAD_BYTES) options.signal = signal;
  return (await json(urlOf(request), options)).id;
}

/** Gives the job once it has ended. `onChange` gets it until then, or null while the server is away. */
export async function follow(id, signal, onChange) {
  while (true) {
    try {
      for await (const job of events(`jobs/${id}/events`, signal)) {
        if (job.finished_at) return job;
        onChange(job);
      }
    } catch (error) {
      signal.throwIfAborted();
      if (error.code < 500) throw error;
      onChange(null);
    }
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
  }
}

/** EventSource cannot send a token. */
async function* events(path, signal) {
  const { body } = await call(path, { signal });
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done;) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)));
  }
}

export const resultOf = (id, signal) => content(`jobs/${id}/result`, { signal });

/** Stops the job if it still runs, and removes it from the server. */
export async function discard(id) {
  try {
    const { status } = await json(`jobs/${id}`, { method: "DELETE" });
    if (status === "cancelled") await call(`jobs/${id}`, { method: "DELETE" });
  } catch (error) {
    if (error.code !== 404) throw error;
  }
}
