// Builds the controls from a model's signature, and reads a request from them.

import { paint } from "./brush.js";
import { $, acceptFiles, element, whenChosen } from "./dom.js";

const FORMATS = {
  still: { "": "PNG", jpeg: "JPEG", webp: "WebP" },
  clip: {
    "": "Unchanged", mp4: "MP4", webm: "WebM", gif: "GIF", apng: "APNG", webp: "WebP",
    png: "First frame",
  },
};
const OPTIONS = ["format", "max_side", "output_width", "output_height", "strength", "smoothing"];
const NEVER_HIDDEN = ["format", "max_side"]; // an input with another option's name hides that one

const control = (option) => $(option.replace("_", "-"));

export class Form {
  #model = { inputs: {} };
  #source = null;
  #fields = new Map();
  #family = null;

  constructor(onChange) {
    this.onChange = onChange;
    for (const option of OPTIONS) control(option).onchange = onChange;
    $("strength").oninput = () => { $("strength-value").value = $("strength").value; };
  }

  /** An input that the new model shares with the last one keeps its value. */
  setModel(model) {
    if (JSON.stringify(model) === JSON.stringify(this.#model)) return;
    const earlier = this.#fields;
    this.#model = model;
    this.#fields = new Map(Object.entries(model.inputs).map(([name, schema]) => {
      const isSame = JSON.stringify(earlier.get(name)?.schema) === JSON.stringify(schema);
      const Field = schema["x-kind"] === "parameter" ? Parameter : FileInput;
      return [name, isSame ? earlier.get(name) : new Field(name, schema, this.onChange)];
    }));
    $("inputs").replaceChildren(...[...this.#fields.values()].map((field) => field.root));
    this.setSource(this.#source);
  }

  setSource(source) {
    this.#source = source;
    for (const field of this.#fields.values()) field.setSource?.(source);
    const { gives, inputs } = this.#model;
    const makesPictures = gives === "picture" || !gives;
    const family = makesPictures && source && source.kind !== "still" ? "clip" : "still";
    if (family !== this.#family) {
      const formats = Object.entries(FORMATS[this.#family = family]);
      $("format").replaceChildren(...formats.map(([value, words]) => new Option(words, value)));
    }
    for (const option of OPTIONS) {
      const isOwn = Object.hasOwn(inputs, option) && !NEVER_HIDDEN.includes(option);
      const applies = option === "smoothing" ? family === "clip" : makesPictures;
      control(option).closest("label").hidden = isOwn || !applies;
    }
    $("options").hidden = !makesPictures;
  }

  /** What keeps the request from being sent, as a sentence. */
  get obstacle() {
    const lacking = [...this.#fields.values()]
      .filter((field) => field.schema["x-required"] && !field.value).map((field) => field.name);
    if (lacking.length) return `The model also needs ${lacking.join(" and ")}.`;
    const unread = OPTIONS.find((option) => control(option).validity.badInput);
    return unread ? `The ${unread.replace("_", " ")} is not a number. Type one, or clear it.` : "";
  }

  get request() {
    const { file, kind } = this.#source;
    const given = [...this.#fields.values()].filter((field) => field.value && !field.isDefault);
    const [values, files] = [Parameter, FileInput].map((Field) =>
      given.filter((field) => field instanceof Field).map(({ name, value }) => [name, value]));
    const headers = {};
    for (const [option, value] of this.#options()) {
      const words = option.split("_").map((word) => word[0].toUpperCase() + word.slice(1));
      headers[`X-Pixserve-${words.join("-")}`] = value;
    }
    // Only so does the server take a video that is larger than a photo may be.
    if (kind === "video" && !given.length) headers["Content-Type"] = file.type || "video/mp4";
    if (this.#model.gives === "payload" && file.type) headers["Content-Type"] = file.type;
    return { model: this.#model.name, file, headers, values, files };
  }

  /** A browser cannot show a TIFF's pages, and a classifier takes only one frame. */
  get #mayLoseFrames() {
    const [{ file, kind }, { gives, inputs }] = [this.#source, this.#model];
    const hasSeveral = kind !== "still" || file.type === "image/tiff";
    return hasSeveral && gives !== "payload" && !Object.hasOwn(inputs, "frames");
  }

  *#options() {
    const isStill = this.#family === "still" || $("format").value === "png";
    if (this.#family === "clip") yield ["frames", isStill ? "first" : "all"];
    else if (this.#mayLoseFrames) yield ["frames", "first"];
    for (const option of OPTIONS) {
      const input = control(option);
      if (input.closest("[hidden]")) continue;
      const value = input.type === "checkbox" ? input.checked && !isStill && "on" : input.value;
      if (value && value !== input.defaultValue) yield [option, value];
    }
  }

  /** Puts a request's choices back into the controls. */
  restore({ headers, values, files }) {
    const chosen = new Headers(headers);
    for (const option of OPTIONS) {
      const input = control(option);
      const value = chosen.get(`X-Pixserve-${option.replace("_", "-")}`);
      if (input.type === "checkbox") input.checked = Boolean(value);
      else input.value = value ?? input.defaultValue ?? "";
    }
    $("strength").oninput();
    for (const [name, value] of [...values, ...files]) this.#fields.get(name)?.set(value);
  }
}

/** A number with both bounds has a slider beside its box. Any number may be a fraction, as 25/255. */
class Parameter {
  constructor(name, schema, onChange) {
    Object.assign(this, { name, schema });
    const { type, minimum: min, maximum: max } = schema;
    if (schema.enum) {
      this.box = element("select", {}, ...schema.enum.map((each) => new Option(each, each)));
    } else {
      this.box = element("input", { type: type === "boolean" ? "checkbox" : "text" });
    }
    Object.assign(this.box, { title: schema.description, ariaLabel: name, onchange: onChange });
    const parts = type === "boolean" ? [this.box, ` ${name}`] : [name, this.box];
    this.root = element("div", { className: "field" }, element("label", {}, ...parts));
    if (!schema.enum && min !== undefined && max > min) {
      const step = type === "integer" ? 1 : 10 ** Math.floor(Math.log10((max - min) / 100));
      this.slider = element("input", { type: "range", min, max, step, ariaLabel: name });
      this.slider.oninput = () => { this.box.value = this.slider.value; };
      this.slider.onchange = onChange;
      this.box.oninput = () => this.set(this.box.value);
      this.root.prepend(this.slider);
      this.root.classList.add("sliding");
    }
    this.set(String(schema.default ?? schema.examples[0]));
  }

  get value() {
    return this.box.type === "checkbox" ? String(this.box.checked) : this.box.value;
  }

  get isDefault() {
    return !this.schema["x-required"] && this.value === String(this.schema.default);
  }

  set(value) {
    Object.assign(this.box, this.box.type === "checkbox" ? { checked: value === "true" } : { value });
    const [number, divisor = 1] = value.split("/");
    if (this.slider && Number.isFinite(number / divisor)) this.slider.value = number / divisor;
  }
}

/** A drop zone for a picture, a mask or a tensor. A mask can be painted too. */
class FileInput {
  value = null;
  #source = null;
  #strokes = null;

  constructor(name, schema, onChange) {
    Object.assign(this, { name, schema });
    const isTensor = schema["x-kind"] === "tensor";
    const input = element("input", { type: "file", hidden: true, ariaLabel: `File for ${name}` });
    input.accept = isTensor ? ".npy,.json" : "image/*,.heic,.heif,.tif,.tiff,.npy";
    this.hint = isTensor ? "Drop an npy or JSON file" : "Drop a picture, or choose one";
    this.preview = element("img", { alt: "" });
    this.preview.onload = () => { this.preview.hidden = false; };
    this.words = element("span");
    const label = `${name}${schema["x-required"] ? "" : " (optional)"}`;
    this.zone = element("button", { type: "button", className: "zone", onclick: () => input.click() },
      this.preview, element("span", {}, element("b", {}, label), this.words));

    const take = (file, strokes) => {
      this.set(file, strokes);
      onChange();
    };
    const action = (words, onclick) =>
      element("button", { type: "button", ariaLabel: `${words} ${name}`, onclick }, words);
    this.remove = action("Remove", () => {
      this.zone.focus();
      take(null);
    });
    this.paint = action("Paint", async () => {
      const mask = await paint(this.#source.track, schema["x-fill"], this.#strokes);
      const fileName = `${name.replace(/\W/g, "_")}.png`;
      if (mask !== undefined) take(mask && new File([mask.file], fileName), mask?.strokes);
    });
    this.paint.hidden = schema["x-kind"] !== "mask";
    this.save = element("a", { className: "button", ariaLabel: `Save ${name}` }, "Save");
    this.root = element("div", { className: "field" }, this.zone, input,
      element("div", { className: "actions" }, this.paint, this.save, this.remove));
    acceptFiles(this.zone, this.zone, take);
    whenChosen(input, take);
    this.set(null);
  }

  /** A painted mask belongs to its photo. */
  setSource(source) {
    if (source !== this.#source && this.#strokes) this.set(null);
    this.#source = source;
    this.paint.disabled = !source?.track;
  }

  set(file, strokes = null) {
    this.value = file;
    this.#strokes = strokes;
    URL.revokeObjectURL(this.preview.src);
    this.preview.hidden = true;
    if (file) this.preview.src = URL.createObjectURL(file);
    this.words.textContent = file?.name ?? this.hint;
    this.remove.hidden = !file;
    Object.assign(this.save, { hidden: !strokes, href: this.preview.src, download: file?.name });
  }
}
