// Whatever comes from a file or the server reaches the page through these, as text and never as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** A live region is read out at every change, so the same text is not set twice. */
export function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

/** Calls `take` with the first file that is dropped on the zone, or pasted while it has focus. */
export function acceptFiles(zone, highlighted, take) {
  for (const type of ["dragover", "dragleave", "drop", "paste"]) {
    zone.addEventListener(type, (event) => {
      const data = event.dataTransfer ?? event.clipboardData;
      if (!data?.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation();
      highlighted.classList.toggle("dropping", type === "dragover");
      if (data.files.length && type !== "dragover") take(data.files[0]);
    });
  }
}

export function whenChosen(input, take) {
  input.onchange = () => {
    if (input.files.length) take(input.files[0]);
    input.value = ""; // so that the same file can be chosen again
  };
}

/** A row of a chart, whose bar has this share of the full length. */
export function bar(label, share, figure, colour) {
  const fill = element("i");
  fill.style.setProperty("--share", Math.min(Math.max(share, 0), 1));
  if (colour) fill.style.background = colour;
  return element("li", {}, element("span", {}, label), fill, element("b", {}, figure));
}
