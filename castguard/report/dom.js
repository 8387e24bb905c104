// Elements are built, never parsed from text, so a model's names cannot become markup.

function filledWith(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function element(tag, attributes = {}, ...children) {
  return filledWith(document.createElement(tag), attributes, children);
}

function svgElement(tag, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return filledWith(node, attributes, children);
}

function legendOf(...items) {
  return element("p", { class: "legend note" }, ...items.map((parts) => element("span", {}, ...parts)));
}

function breakingAtSlashes(name) {
  return name.split(/(?=\/)/).flatMap((part) => [part, element("wbr")]);
}

// A cell is a text, or [text, tone, link].
const textOf = (cell) => (typeof cell === "string" ? cell : cell[0]);

// NaN for a cell that holds no number.
function numberOf(cell) {
  const text = textOf(cell);
  return text === "mismatch" ? Infinity : parseFloat(text.replace(/[,<]/g, ""));
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
