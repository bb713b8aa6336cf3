// api.ts is what openapi-typescript makes of the server's openapi.json, with no options.
import createClient from "openapi-fetch";
import type { components, paths } from "./api.js";
import given from "./given.js";

type Job = components["schemas"]["Job"];

const client = createClient<paths>({
  baseUrl: given.url,
  headers: { Authorization: `Bearer ${given.token}` },
});
const blob = (text: string) => new Blob([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))]);
const photo = blob(given.photo);
const raw = { bodySerializer: (file: unknown) => file, headers: { "Content-Type": "image/png" } };

function form(fields: object): FormData {
  const data = new FormData();
  for (const [name, value] of Object.entries(fields)) data.append(name, value);
  return data;
}

async function bytes(picture: Blob | undefined): Promise<number[]> {
  if (!picture) throw new Error("no picture came");
  return [...new Uint8Array(await picture.arrayBuffer())];
}

const small = await client.POST("/predictions/{name}", {
  params: { path: { name: "up" }, query: { output_scale: 0.5, format: "png", strict: true } },
  body: photo,
  parseAs: "blob",
  ...raw,
});

const filled = await client.POST("/predictions/fill", {
  body: { image: photo, mask: blob(given.mask), level: 0.2, inverted: true },
  bodySerializer: form,
  parseAs: "blob",
});

const json = await client.PUT("/predictions/up", {
  params: { query: { format: "json" } },
  body: photo,
  ...raw,
});
const width: number | false =
  typeof json.data === "object" && "image" in json.data && json.data.width;

const best = await client.POST("/predictions/colours", { body: { image: given.photo } });
const label: string | false | undefined =
  best.data && "predictions" in best.data && best.data.predictions[0].label;

const rows = await client.POST("/predictions/linear", { body: { instances: [[1, 2, 3]] } });
const row: number[] =
  typeof rows.data === "object" && "predictions" in rows.data ? rows.data.predictions[0] : [];

const refused = await client.PUT("/predictions/up", { body: new Blob(["no picture"]), ...raw });
const error = refused.error && `${refused.error.type} ${refused.error.code.toFixed()}`;

const submitted = await client.POST("/predictions/{name}", {
  params: { path: { name: "up" }, header: { Prefer: "respond-async", "Idempotency-Key": "one" } },
  body: { image: photo },
  bodySerializer: () => form({ image: photo }),
});
if (typeof submitted.data !== "object" || !("status" in submitted.data)) throw new Error("no job");
let job: Job = submitted.data;
const params = { path: { id: job.id } };
while (job.status === "queued" || job.status === "running") {
  await new Promise((resolve) => setTimeout(resolve, 50));
  const { data, error } = await client.GET("/jobs/{id}", { params });
  if (error) throw new Error(error.message);
  job = data;
}
if (job.error) throw new Error(job.error.message);
const result = await client.GET("/jobs/{id}/result", { params, parseAs: "blob" });

console.log(
  JSON.stringify({
    raw: await bytes(small.data),
    form: await bytes(filled.data),
    result: await bytes(result.data),
    ...{ width, label, row: row.length, error },
  }),
);

export function mistakes(): void {
  // @ts-expect-error: the mask is missing
  client.POST("/predictions/fill", { body: { image: photo } });
  // @ts-expect-error: the level is a number
  client.POST("/predictions/fill", { body: { image: photo, mask: photo, level: "high" } });
  // @ts-expect-error: there is no such format
  client.PUT("/predictions/up", { body: photo, params: { query: { format: "bmp" } } });
  // @ts-expect-error: each instance is a row
  client.POST("/predictions/linear", { body: { instances: [1, 2, 3] } });
}
