// Writes a request as curl, Python and JavaScript. Each saves the reply as `output`, or prints it if
// that is null. A token is read from PIXSERVE_TOKEN, and never shown.

import { access, formFields, urlOf } from "./server.js";

const text = JSON.stringify; // which Python reads alike

export function curl(request, output) {
  const quote = (word) => /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
  const path = (name) => name.startsWith("-") ? `./${name}` : name; // "-" is standard input
  const field = ([name, value]) => {
    const isPlain = /^[\w./-]+$/.test(value.name ?? value);
    if (!(value instanceof File)) return `${isPlain ? "-F" : "--form-string"} ${quote(`${name}=${value}`)}`;
    const file = isPlain ? path(value.name) : `"${path(value.name).replace(/["\\]/g, "\\$&")}"`;
    return `-F ${quote(`${name}=@${file}`)}`;
  };
  const fields = formFields(request);
  return [
    // Brackets and braces are patterns unless -g is given.
    /[[\]{}\\#]/.test(request.file.name + urlOf(request)) ? "curl -fg" : "curl -f",
    ...(fields.length ? fields.map(field) : [`-T ${quote(path(request.file.name))}`]),
    ...(access.token ? ['-H "Authorization: Bearer $PIXSERVE_TOKEN"'] : []),
    ...Object.entries(request.headers).map(([name, value]) => `-H ${quote(`${name}: ${value}`)}`),
    quote(urlOf(request)),
    ...(output ? [`-o ${quote(path(output))}`] : []),
  ].join(" ");
}

function headers(request, tokenCode) {
  const pairs = Object.entries(request.headers).map(([name, value]) => [name, text(value)]);
  return access.token ? [...pairs, ["Authorization", `"Bearer " + ${tokenCode}`]] : pairs;
}

const mapping = (pairs) => `{${pairs.map(([name, code]) => `${text(name)}: ${code}`).join(", ")}}`;

export function python(request, output) {
  const read = (file) => `Path(${text(file.name)}).read_bytes()`;
  const fields = formFields(request);
  const files = fields.filter(([, value]) => value instanceof File);
  const keywords = Object.entries({
    files: files.map(([name, file]) => [name, read(file)]),
    data: request.values.map(([name, value]) => [name, text(value)]),
    headers: headers(request, 'os.environ["PIXSERVE_TOKEN"]'),
  }).filter(([, pairs]) => pairs.length).map(([name, pairs]) => `${name}=${mapping(pairs)}`);
  const body = fields.length ? [] : [`data=${read(request.file)}`];
  return [
    ...(access.token ? ["import os"] : []),
    "from pathlib import Path\n\nimport requests\n\nreply = requests.post(",
    ...[text(urlOf(request)), ...body, ...keywords].map((argument) => `    ${argument},`),
    ")\nif not reply.ok:\n    raise SystemExit(reply.text)\n",
    output ? `Path(${text(output)}).write_bytes(reply.content)` : "print(reply.text)",
  ].join("\n");
}

export function javascript(request, output) {
  const read = (file) => `await fs.readFile(${text(file.name)})`;
  const fields = formFields(request).map(([name, value]) =>
    `body.append(${text(name)}, ${value instanceof File ? `new Blob([${read(value)}])` : text(value)});`);
  const pairs = headers(request, "process.env.PIXSERVE_TOKEN");
  const lines = [
    'const fs = await import("node:fs/promises");',
    `const body = ${fields.length ? "new FormData()" : read(request.file)};`,
    ...fields,
    `const reply = await fetch(${text(urlOf(request))}, {`,
    '  method: "POST",',
    ...(pairs.length ? [`  headers: ${mapping(pairs)},`] : []),
    "  body,",
    "});",
    "if (!reply.ok) throw new Error(await reply.text());",
    output ? `await fs.writeFile(${text(output)}, reply.body);` : "console.log(await reply.text());",
  ];
  const comment = "// For Node.js 18 or later. In a browser, send a File in place of what fs reads.";
  return [comment, "async function main() {", ...lines.map((line) => `  ${line}`), "}\nmain();"].join("\n");
}
