// Start: naming the labels.

import { server } from "../api.js";
import { actions, button, chips, counted, h, heading } from "../dom.js";
import { decide, say, show } from "../screen.js";

export const start = { title: "Start", key: "N", busy: "Opening…", draw };

async function draw() {
  const { labels, several, isEmpty, readsText } = server.status;
  const names = h("textarea", {
    id: "names",
    rows: 8,
    dir: "auto",
    "data-focus": !labels.length,
    placeholder: readsText
      ? "delivery: where a parcel is, or when it comes\nbilling: charges and refunds\nlogin"
      : "good\ndamaged\nunclear",
  });
  const box = h("input", { type: "checkbox", checked: several });

  function begin(next) {
    const typed = parsed(names.value);
    if (!typed.length && !labels.length && next === "label") {
      return say("Type at least one label, or start from the groups.", "error");
    }
    if (!typed.length && box.checked === several) return show(next);
    decide("add_labels", { labels: typed, several: box.checked }, () => show(next));
  }

  const hint = readsText
    ? "Names alone give a first guess at each row, and every answer makes it better."
    : "Once you have answered a few rows, the model suggests a label for each of the rest.";
  return [
    heading(labels.length ? "Add or describe labels" : "What should the labels be?", hint),
    h(
      "section",
      { class: "card" },
      h("label", { for: "names", class: "strong" }, "Labels, one on each line"),
      h("p", { class: "quiet" }, "To say what one means, add a colon and a few words."),
      names,
      isEmpty && h("label", { class: "check" }, box, "A row can have several labels, or none"),
      actions(
        button("Start labelling", "Control+Enter", () => begin("label"), { class: "primary" }),
        button("Not sure yet? Look at groups of similar rows", "G", () => begin("discover")),
      ),
    ),
    labels.length > 0 && [
      h("h2", {}, `${counted(labels.length, "label")} so far`),
      h("p", {}, chips(labels.map(({ label }) => label))),
    ],
  ];
}

/** Return each line's name and description. Two columns pasted from a spreadsheet will do. */
function parsed(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return lines.map((line) => {
    const [, name, description = ""] = line.trim().match(/^(.+?)(?:(?:\t|:(?:\s|$))(.*))?$/s);
    return [name, description];
  });
}
