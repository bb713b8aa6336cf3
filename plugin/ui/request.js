// Works out from the state which controls apply, and which requests the user's choices make.
// A request is {model, file, headers, values, files}, where `values` and `files` are the model's
// further inputs as lists of pairs. A generator's has no file.

const FORMATS = {
  still: { "": "PNG", jpeg: "JPEG", webp: "WebP", avif: "AVIF", tiff: "TIFF" },
  clip: {
    "": "Unchanged", mp4: "MP4", webm: "WebM", mov: "MOV", gif: "GIF", apng: "APNG", webp: "WebP",
    png: "First frame",
  },
};
const NEVER_HIDDEN = ["format", "max_side"]; // an input with another option's name hides that one
const SCENE = { "x-kind": "picture" };
/** The page always names one, so that its code draws the same picture. */
const SEED = { "x-required": true, examples: [0], isSeed: true };
const HEADER = "X-Pixserve-";

export const chosenModels = ({ models, model, rival }) =>
  [model, rival].flatMap((name) => models?.find((each) => each.name === name) ?? []);

export const makesPictures = ({ gives }) => gives === "picture" || !gives;

export const draws = ({ task }) => task === "generate";

export const isClip = (source) => Boolean(source) && source.kind !== "still";

export const takesAFile = (state) => !chosenModels(state).length || !chosenModels(state).every(draws);

export const formatsFor = (state) => FORMATS[isClip(state.source) && takesAFile(state) ? "clip" : "still"];

/** The names of the options that mean something to this model, given the other choices. */
export function optionsOf(model, state) {
  if (!makesPictures(model)) return [];
  const [source, options] = [draws(model) ? null : state.source, state.options];
  const { format = "" } = options;
  const moves = runsFrames(model, state);
  const trims = cutsOut(model, state) && !moves;
  const applies = {
    format: true, output_width: true, output_height: true, max_side: !draws(model), strength: !draws(model),
    fit: options.output_width && options.output_height,
    trim: trims,
    margin: trims && options.trim,
    background: hasBackground(model, state) && !field(model, state, "background", SCENE).value,
    target_bytes: !isClip(source) && ["jpeg", "webp", "avif"].includes(format),
    smoothing: moves,
    fps: moves && model.interpolates,
    codec: format ? ["mp4", "webm", "mov"].includes(format) : source?.kind === "video",
  };
  return Object.keys(applies).filter((name) =>
    applies[name] && (NEVER_HIDDEN.includes(name) || !Object.hasOwn(model.inputs, name)));
}

const runsFrames = (model, { source, options }) => !draws(model) && isClip(source) && options.format !== "png";

function cutsOut(model, state) {
  const value = (name) => model.inputs[name] && field(model, state, name, model.inputs[name]).value;
  return value("matte") === "false" && (model.task !== "classes" || Boolean(value("keep")));
}

function hasBackground(model, state) {
  const { output_width, output_height, fit } = state.options;
  return makesPictures(model) && (cutsOut(model, state) || (output_width && output_height && fit === "contain"));
}

/** The model's further inputs, and a background's picture, which is sent as one. */
export function fieldsOf(model, state) {
  const hasScene = hasBackground(model, state) && !Object.hasOwn(model.inputs, "background");
  const seed = draws(model) && { ...model.inputs.seed, ...SEED };
  return Object.entries({ ...model.inputs, ...(seed && { seed }), ...(hasScene && { background: SCENE }) })
    .filter(([, schema]) => !(schema["x-for-stills"] && runsFrames(model, state)))
    .map(([name, schema]) => field(model, state, name, schema));
}

/** Models whose input has the same name and schema share its key, and so its value. */
function field(model, { inputs }, name, schema) {
  const key = JSON.stringify([name, schema]);
  const value = key in inputs ? inputs[key] : inputs[keyWithoutSchema(model.name, name)];
  const example = schema["x-required"] ? schema.examples?.[0] : "";
  const usual = schema["x-kind"] === "parameter" ? String(schema.default ?? example) : null;
  return { key, name, schema, usual, value: value ?? usual };
}

const keyWithoutSchema = (model, name) => `${model} ${name}`;

/** What keeps the requests from being sent, as a sentence. */
export function obstacle(state) {
  const models = chosenModels(state);
  const lacking = models.flatMap((model) => fieldsOf(model, state))
    .filter(({ schema, value }) => schema["x-required"] && !value).map(({ name }) => name);
  if (lacking.length) return `The model also needs ${[...new Set(lacking)].join(" and ")}.`;
  for (const name of models.flatMap((model) => optionsOf(model, state))) {
    const [value, subject] = [state.options[name], `The ${name.replace("_", " ")}`];
    if (value === null) return `${subject} is not a number. Type one, or clear it.`;
    if (/[^ -\xff]/.test(value)) return `${subject} has a sign that no request can carry. Use plain letters and digits.`;
  }
  return "";
}

export function requests(state) {
  const lacksAFile = !state.source && takesAFile(state);
  return lacksAFile || obstacle(state) ? [] : chosenModels(state).map((model) => requestTo(model, state));
}

function requestTo(model, state) {
  const { file, kind } = draws(model) ? {} : state.source;
  const given = fieldsOf(model, state).filter(({ schema, value, usual }) =>
    value && (schema["x-required"] || value !== usual));
  const values = given.filter(({ value }) => !value.file).map(({ name, value }) => [name, value]);
  const files = given.filter(({ value }) => value.file).map(({ name, value }) => [name, value.file]);
  const options = [
    ["frames", file && framesFor(model, state)],
    ...optionsOf(model, state).map((name) => [name, state.options[name]])
      .filter(([name, value]) => name !== "format" || file || value in FORMATS.still),
  ];
  const headers = Object.fromEntries(options.filter(([, value]) => value).map(([name, value]) =>
    [HEADER + name.replaceAll("_", "-").replace(/\b\w/g, (first) => first.toUpperCase()), value]));
  // Only so does the server take a video that is larger than a photo may be.
  if (kind === "video" && !given.length) headers["Content-Type"] = file.type || "video/mp4";
  if (model.gives === "payload" && file.type) headers["Content-Type"] = file.type;
  return { model: model.name, file, headers, values, files };
}

/** A browser cannot show a TIFF's pages, and a classifier takes only one frame. */
function framesFor(model, { source, options }) {
  if (isClip(source) && makesPictures(model)) return options.format === "png" ? "first" : "all";
  const hasSeveral = isClip(source) || source.file.type === "image/tiff";
  return hasSeveral && model.gives !== "payload" && !Object.hasOwn(model.inputs, "frames") && "first";
}

export function isSame(one, other) {
  const parts = ({ model, file, headers, values, files }) =>
    [JSON.stringify([model, headers, values, files]), file, ...files.flat()];
  return parts(one).every((part, at) => part === parts(other)[at]);
}

export const optionsIn = ({ headers }) => Object.fromEntries(Object.entries(headers)
  .filter(([name]) => name.startsWith(HEADER))
  .map(([name, value]) => [name.slice(HEADER.length).toLowerCase().replaceAll("-", "_"), value]));

/** The choices that made a request. Only a painted file has no type. */
export function choicesIn(request) {
  const files = request.files.map(([name, file]) => [name, { file, isPainted: !file.type }]);
  const inputs = [...request.values, ...files]
    .map(([name, value]) => [keyWithoutSchema(request.model, name), value]);
  return { model: request.model, options: optionsIn(request), inputs: Object.fromEntries(inputs) };
}
