// Making elements. Every string becomes a text node, so no row is ever read as markup.

const SVG_TAGS = new Set(["svg", "line", "polyline", "polygon", "circle", "text"]);

/** Return an element. A function among the attributes listens, and false or null is left out. */
export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

/** Replace an element's children, which may be nested in arrays. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

function isPresent(value) {
  return value !== false && value !== null && value !== undefined;
}

/** Return a button that shows its key, if it has one. keys.js presses it. */
export function button(content, key, click, attributes = {}) {
  return h(
    "button",
    { type: "button", "aria-keyshortcuts": key, click, ...attributes },
    key &&
      h("kbd", { "aria-hidden": "true" }, key.replace("Control", "Ctrl").replace("Escape", "Esc")),
    content,
  );
}

export function heading(title, hint) {
  return h("hgroup", {}, h("h1", {}, title), hint && h("p", {}, hint));
}

/** Return what a view shows when it has nothing else: why, and what to do. */
export function empty(title, hint, ...buttons) {
  return h("section", { class: "empty" }, h("h2", {}, title), h("p", {}, hint), actions(buttons));
}

export function actions(...buttons) {
  return h("div", { class: "actions" }, buttons);
}

export function chips(labels) {
  if (!labels.length) return h("span", { class: "chip none" }, "no label");
  return labels.map((label) => h("bdi", { class: "chip" }, String(label)));
}

export function percent(share) {
  if (share >= 0.995 && share < 1) return ">99%";
  return `${Math.round(100 * share)}%`;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
