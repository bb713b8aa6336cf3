// Writes a request as curl, Python and JavaScript. Each saves the reply as `output`, or prints it if
// there is none. A token is read from PIXSERVE_TOKEN, and never shown.

import { areAlike } from "./files.js";
import { ROOT, formFields, urlOf } from "./server.js";

const text = JSON.stringify; // which Python reads alike
const JOBS = new URL("jobs/", ROOT).href;

/** The code runs in one folder, in which no two files can share a name. */
export function withDistinctNames(request, output) {
  const named = new Map(request.file ? [[request.file.name.toLowerCase(), request.file]] : []);
  const free = (name, prefix) => (named.has(name.toLowerCase()) ? free(`${prefix}-${name}`, prefix) : name);
  const renamed = [];
  const files = request.files.map(([input, file]) => {
    const other = named.get(file.name.toLowerCase());
    if (other && !(other.name === file.name && areAlike(file, other))) {
      renamed.push([input, file = new File([file], free(file.name, input.replace(/\W/g, "_")))]);
    }
    named.set(file.name.toLowerCase(), file);
    return [input, file];
  });
  return { request: { ...request, files }, output: free(output, "result"), renamed };
}

const headersOf = ({ headers }, asJob) => Object.entries({ ...headers, ...(asJob && { Prefer: "respond-async" }) });

export function curl(request, { output, hasToken, asJob }) {
  const quote = (word) => /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
  const path = (name) => name.startsWith("-") ? `./${name}` : name; // "-" is standard input
  const field = ([name, value]) => {
    const isPlain = /^[\w./-]+$/.test(value.name ?? value);
    if (!(value instanceof File)) return `${isPlain ? "-F" : "--form-string"} ${quote(`${name}=${value}`)}`;
    const file = isPlain ? path(value.name) : `"${path(value.name).replace(/["\\]/g, "\\$&")}"`;
    return `-F ${quote(`${name}=@${file}`)}`;
  };
  const fields = formFields(request);
  // Brackets and braces are patterns unless -g is given.
  const start = /[[\]{}\\#]/.test((request.file?.name ?? "") + urlOf(request)) ? "curl -fg" : "curl -f";
  const token = hasToken ? ['-H "Authorization: Bearer $PIXSERVE_TOKEN"'] : [];
  const saving = output ? [`-o ${quote(path(output))}`] : [];
  const sending = [
    start,
    ...(fields.length ? fields.map(field) : [request.file ? `-T ${quote(path(request.file.name))}` : "-X POST"]),
    ...token,
    ...headersOf(request, asJob).map(([name, value]) => `-H ${quote(`${name}: ${value}`)}`),
    quote(urlOf(request)),
  ];
  if (!asJob) return [...sending, ...saving].join(" ");
  return [
    `job=$(${sending.join(" ")})`,
    `job=${quote(JOBS)}$(echo "$job" | grep -Eo '[0-9a-f]{32}' | head -n 1)`,
    [start, ...token, '-N "$job/events" >&2'].join(" "),
    [start, ...token, '"$job/result"', ...saving].join(" "),
  ].join(" &&\n");
}

const mapping = (pairs) => `{${pairs.map(([name, code]) => `${text(name)}: ${code}`).join(", ")}}`;

const quoted = (pairs) => pairs.map(([name, value]) => [name, text(value)]);

export function python(request, { output, hasToken, asJob }) {
  const read = (file) => `Path(${text(file.name)}).read_bytes()`;
  const fields = formFields(request);
  const files = fields.filter(([, value]) => value instanceof File);
  const keywords = Object.entries({
    files: files.map(([name, file]) => [name, read(file)]),
    [files.length ? "data" : "params"]: quoted(request.values),
    headers: quoted(headersOf(request, asJob)),
  }).filter(([, pairs]) => pairs.length).map(([name, pairs]) => `${name}=${mapping(pairs)}`);
  const body = request.file && !fields.length ? [`data=${read(request.file)}`] : [];
  const check = "if not reply.ok:\n    raise SystemExit(reply.text)";
  return [
    hasToken && "import os",
    asJob && "import time",
    "from pathlib import Path\n\nimport requests\n\nserver = requests.Session()",
    hasToken && 'server.headers["Authorization"] = "Bearer " + os.environ["PIXSERVE_TOKEN"]',
    "reply = server.post(",
    ...[text(urlOf(request)), ...body, ...keywords].map((argument) => `    ${argument},`),
    ")",
    check,
    ...asJob ? [
      `job = ${text(JOBS)} + reply.json()["id"]`,
      'while server.get(job).json().get("status") in {"queued", "running"}:\n    time.sleep(1)',
      'reply = server.get(job + "/result")',
      check,
    ] : [],
    output ? `Path(${text(output)}).write_bytes(reply.content)` : "print(reply.text)",
  ].filter(Boolean).join("\n");
}

export function javascript(request, { output, hasToken, asJob }) {
  const read = (file) => `await fs.readFile(${text(file.name)})`;
  const fields = formFields(request).map(([name, value]) =>
    `body.append(${text(name)}, ${value instanceof File ? `new Blob([${read(value)}])` : text(value)});`);
  const headers = quoted(headersOf(request, asJob));
  const lines = [
    'const fs = await import("node:fs/promises");',
    "async function call(url, options = {}) {",
    hasToken && '  options.headers = {...options.headers, Authorization: "Bearer " + process.env.PIXSERVE_TOKEN};',
    "  const reply = await fetch(url, options);",
    "  if (!reply.ok) throw new Error(await reply.text());",
    "  return reply;",
    "}",
    `const body = ${fields.length ? "new FormData()" : request.file ? read(request.file) : null};`,
    ...fields,
    `const ${asJob ? "accepted" : "reply"} = await call(${text(urlOf(request))}, {`,
    '  method: "POST",',
    headers.length && `  headers: ${mapping(headers)},`,
    "  body,",
    "});",
    ...asJob ? [
      `const job = ${text(JOBS)} + (await accepted.json()).id;`,
      "while (!(await (await call(job)).json()).finished_at) {",
      "  await new Promise((resolve) => setTimeout(resolve, 1000));",
      "}",
      'const reply = await call(job + "/result");',
    ] : [],
    output ? `await fs.writeFile(${text(output)}, reply.body);` : "console.log(await reply.text());",
  ].filter(Boolean);
  const comment = "// For Node.js 18 or later. In a browser, send a File in place of what fs reads.";
  return [comment, "async function main() {", ...lines.map((line) => `  ${line}`), "}\nmain();"].join("\n");
}
