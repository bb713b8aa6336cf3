// Draws the controls: the models, a field for each further input, and the options.

import { paint } from "./brush.js";
import { $, acceptFiles, element, say, whenChosen } from "./dom.js";
import { chosenModels, fieldsOf, formatsFor, optionsOf, takesAFile } from "./request.js";
import { state, whenChanged } from "./state.js";

/** A control is set only when its value has changed, which leaves alone what is being typed. */
const options = [...$("options").querySelectorAll("[name]")].map((control) => ({
  control,
  draw: whenChanged((value) => {
    if (control.type === "checkbox") control.checked = Boolean(value);
    else if (value !== null) control.value = value || (control.defaultValue ?? "");
    control.oninput?.();
  }),
}));
/** The fields that have been made, by key. */
const fields = new Map();
let actions = null;

export function listenToForm(given) {
  actions = given;
  $("model").onchange = ({ target: { value: model } }) =>
    actions.choose({ model, rival: model === state.rival ? state.model : state.rival, news: "" });
  $("rival").onchange = ({ target: { value: rival } }) => actions.choose({ rival, detailed: 0 });
  for (const { control } of options) {
    control.onchange = () => actions.choose({ options: { ...state.options, [control.name]: textOf(control) } });
  }
  $("strength").oninput = () => { $("strength-value").value = $("strength").value; };
}

function textOf({ type, checked, value, defaultValue, validity }) {
  if (type === "checkbox") return checked ? value : "";
  return validity.badInput ? null : value === defaultValue ? "" : value.trim();
}

export function drawForm(state) {
  const models = chosenModels(state);
  drawModels(state.model, state.rival, ...state.models?.map(({ name }) => name) ?? []);
  say("model-news", [state.news, ...models.map(stateInWords)].filter(Boolean).join(" "));
  $("pick").hidden = !takesAFile(state);

  const wanted = new Map(models.flatMap((model) => fieldsOf(model, state)).map((field) => [field.key, field]));
  for (const [key, field] of wanted) {
    if (!fields.has(key)) {
      const make = field.schema["x-kind"] === "parameter" ? parameter : fileInput;
      fields.set(key, make(field, (value) => actions.chooseInput(key, value)));
    }
    fields.get(key).draw(field.value, state.source);
  }
  drawFields(...[...wanted.keys()].map((key) => fields.get(key).root));

  const applying = (models.length ? models : [{ inputs: {} }]).flatMap((model) => optionsOf(model, state));
  const formats = formatsFor(state);
  drawFormats(formats);
  for (const { control, draw } of options) {
    control.closest("label").hidden = !applying.includes(control.name);
    draw(state.options[control.name], formats);
  }
  $("options").hidden = !applying.length;
}

function stateInWords({ name, state, cause }) {
  if (state === "broken") return `${name} is broken: ${cause}`;
  return { "not loaded": `${name} is not loaded. Its first run loads it.`, loading: `${name} is loading.` }[state];
}

const drawModels = whenChanged((model, rival, ...names) => {
  const others = names.filter((name) => name !== model);
  setChoices($("model"), names.map((name) => [name, name]), model);
  setChoices($("rival"), [["", "No other model"], ...others.map((name) => [name, name])], rival);
  $("rival").closest("label").hidden = !others.length;
});
const drawFields = whenChanged((...roots) => $("inputs").replaceChildren(...roots));
const drawFormats = whenChanged((formats) => setChoices($("format"), Object.entries(formats), ""));

function setChoices(select, choices, chosen) {
  select.replaceChildren(...choices.map(([value, words]) => new Option(words, value, false, value === chosen)));
}

/** A number with both bounds has a slider beside its box. Any number may be a fraction, as 25/255. */
function parameter({ name, schema, usual }, take) {
  const { type, minimum: min, maximum: max } = schema;
  const box = schema.enum
    ? element("select", {}, ...[...new Set([...schema.enum.map(String), usual])].map((each) => new Option(each, each)))
    : element("input", { type: type === "boolean" ? "checkbox" : "text" });
  const isTick = box.type === "checkbox";
  Object.assign(box, { title: schema.description, ariaLabel: name, placeholder: schema["x-required"] ? "" : usual });
  box.onchange = () => take(isTick ? String(box.checked) : box.value);
  const root = element("div", { className: "field" }, element("label", {}, ...isTick ? [box, ` ${name}`] : [name, box]));
  if (!schema.enum && min !== undefined && max > min) {
    const step = type === "integer" ? 1 : 10 ** Math.floor(Math.log10((max - min) / 100));
    const slider = element("input", { type: "range", min, max, step, ariaLabel: name, onchange: box.onchange });
    slider.oninput = () => { box.value = slider.value; };
    box.oninput = () => {
      const [number, divisor = 1] = (box.value.trim() || usual).split("/");
      if (number && Number.isFinite(number / divisor)) slider.value = number / divisor;
    };
    root.prepend(slider);
    root.classList.add("sliding");
  }
  if (schema.isSeed) {
    const onclick = () => take(String(crypto.getRandomValues(new Uint32Array(1))[0]));
    root.append(element("div", { className: "actions" }, element("button", { type: "button", onclick }, "Another picture")));
  }
  const set = whenChanged((value) => {
    Object.assign(box, isTick ? { checked: value === "true" } : { value });
    box.oninput?.();
  });
  return { root, draw: (value) => set(value) };
}

/** A drop zone for a picture, a mask or a tensor. A mask can be painted too. */
function fileInput({ name, schema }, take) {
  const isTensor = schema["x-kind"] === "tensor";
  const input = element("input", { type: "file", hidden: true, ariaLabel: `File for ${name}` });
  input.accept = isTensor ? ".npy,.json" : "image/*,.heic,.heif,.tif,.tiff,.npy";
  const hint = isTensor ? "Drop an npy or JSON file" : "Drop a picture, or choose one";
  const preview = element("img", { alt: "", onload: () => { preview.hidden = false; } });
  const words = element("span");
  const zone = element("button", { type: "button", className: "zone", onclick: () => input.click() },
    preview, element("span", {}, element("b", {}, `${name}${schema["x-required"] ? "" : " (optional)"}`), words));
  const button = (words) => element("button", { type: "button", ariaLabel: `${words} ${name}` }, words);
  const [brush, remove] = [button("Paint"), button("Remove")];
  const save = element("a", { className: "button", ariaLabel: `Save ${name}` }, "Save");
  brush.hidden = schema["x-kind"] !== "mask";
  remove.onclick = () => {
    zone.focus();
    take(null);
  };
  acceptFiles(zone, zone, (file) => take({ file }));
  whenChosen(input, (file) => take({ file }));

  const draw = whenChanged((value, source) => {
    const { file, isPainted } = value ?? {};
    URL.revokeObjectURL(preview.src);
    preview.hidden = true;
    if (file) preview.src = URL.createObjectURL(file);
    words.textContent = file?.name ?? hint;
    remove.hidden = !file;
    Object.assign(save, { hidden: !isPainted, href: preview.src, download: file?.name });
    brush.disabled = !source?.poster;
    brush.onclick = async () => {
      const mask = await paint(source.poster, schema["x-fill"], file, `${name.replace(/\W/g, "_")}.png`);
      if (mask !== undefined && source.file === state.source.file) take(mask && { file: mask, isPainted: true });
    };
  });
  const buttons = element("div", { className: "actions" }, brush, save, remove);
  return { root: element("div", { className: "field" }, zone, input, buttons), draw };
}
