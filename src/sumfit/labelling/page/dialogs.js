// Questions that a person answers before going on: which label, and whether to go ahead.

import { server } from "./api.js";
import { actions, button, counted, fill, h } from "./dom.js";

const MOST_MATCHES = 50;

/** Show a dialog, and return what its content passes to `finish`, or null if it is closed. */
function ask(title, content) {
  return new Promise((resolve) => {
    const finish = (value) => {
      dialog.close();
      dialog.remove();
      resolve(value);
    };
    const dialog = h(
      "dialog",
      { "aria-label": title, close: () => finish(null) },
      h(
        "div",
        { class: "bar" },
        h("h2", {}, title),
        button("Close", "Escape", () => finish(null)),
      ),
      content(finish),
    );
    document.body.append(dialog);
    dialog.showModal();
  });
}

export function goAhead(title, warning, verb) {
  return ask(title, (finish) => [
    h("p", {}, warning),
    actions(button(verb, "Y", () => finish(true), { class: "danger" })),
  ]);
}

/**
 * Let a person search the labels, and return `{label, isNew}` or null.
 * `offer` is "known", "new" or "both". The label `except` is not offered.
 */
export function pickLabel(title, offer = "both", except = null) {
  return ask(title, (finish) => {
    const list = h("div", { id: "matches", role: "listbox", "aria-label": "Labels" });
    let choices = [];
    let active = 0;

    function draw() {
      const options = choices.map((choice, place) =>
        h(
          "div",
          {
            id: `match-${place}`,
            role: "option",
            "aria-selected": String(place === active),
            click: () => finish(choice),
          },
          h(
            "bdi",
            {},
            choice.isNew && offer === "both" ? `Add “${choice.label}”` : `${choice.label}`,
          ),
          h("span", { class: "quiet" }, choice.isNew ? "new" : counted(choice.rows, "row")),
        ),
      );
      fill(list, options);
      input.setAttribute("aria-activedescendant", `match-${active}`);
      options[active]?.scrollIntoView({ block: "nearest" });
    }

    function find() {
      choices = matches(input.value.trim(), offer, except);
      active = 0;
      draw();
    }

    function keydown(event) {
      const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
      if (step === undefined || event.isComposing || !choices.length) return;
      event.preventDefault();
      event.stopPropagation();
      if (!step) return finish(choices[active]);
      active = (active + step + choices.length) % choices.length;
      draw();
    }

    const prompts = {
      known: "Search labels",
      new: "New name",
      both: "Search, or type a new label",
    };
    const input = h("input", {
      role: "combobox",
      "aria-label": prompts[offer],
      "aria-controls": "matches",
      "aria-expanded": "true",
      placeholder: prompts[offer],
      autocomplete: "off",
      autofocus: true,
      input: find,
      keydown,
    });
    find();
    const keys = ["↑", "↓"].map((key) => h("kbd", {}, key));
    const hint = h("p", { class: "quiet" }, keys, " move ", h("kbd", {}, "Enter"), " choose");
    return [input, list, hint];
  });
}

/** Return the labels whose names or descriptions have all the typed words, the closest first. */
function matches(typed, offer, except) {
  const folded = (text) =>
    String(text)
      .toLowerCase()
      .replace(/[\s_]+/g, " ");
  const wanted = folded(typed);
  const hasAll = (text) => wanted.split(" ").every((word) => folded(text).includes(word));
  const rank = ({ label }) =>
    [folded(label) === wanted, folded(label).startsWith(wanted), hasAll(label), true].indexOf(true);
  const known = server.status.labels
    .filter((each) => each.label !== except && hasAll(`${each.label} ${each.description}`))
    .toSorted((a, b) => rank(a) - rank(b));
  const exact = known.filter((each) => rank(each) === 0);
  const added = typed && !exact.length && offer !== "known" ? [{ label: typed, isNew: true }] : [];
  return [...(offer === "new" ? exact : known.slice(0, MOST_MATCHES)), ...added];
}
