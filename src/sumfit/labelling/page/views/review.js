// Review: the labels that the model doubts, the pairs that it confuses, and changing labels.

import { call, server } from "../api.js";
import { goAhead, pickLabel } from "../dialogs.js";
import { actions, button, chips, counted, empty, h, heading, percent } from "../dom.js";
import { rowContent } from "../rows.js";
import { decide, show } from "../screen.js";

export const review = { title: "Review", key: "R", busy: "Checking the answers so far…", draw };

async function draw({ doubts }) {
  const { rows, pairs } = doubts?.rows.length ? doubts : await call("doubts");
  const title = heading("Review", "Each answer is judged by what the other answers teach.");
  if (!server.status.labels.length) {
    const begin = button("Name some labels", "Enter", () => show("start"), { class: "primary" });
    return [title, empty("There is nothing to review yet", "No row has a label.", begin)];
  }
  const next = () => show("review", { doubts: { rows: rows.slice(1), pairs } });
  return [
    title,
    h("h2", {}, "Answers that the model doubts"),
    rows.length ? doubtCard(rows, next) : h("p", { class: "quiet" }, "None, so far."),
    h("h2", {}, "Labels that it mixes up"),
    pairs.length ? table(pairs.map(pairCells)) : h("p", { class: "quiet" }, "None, so far."),
    allLabels(),
  ];
}

function doubtCard([row, ...others], next) {
  const change = (labels, added = []) =>
    decide("label_rows", { rows: [{ key: row.key, was: row.labels, labels }], new: added }, next);

  async function pickAnother() {
    const { several } = server.status;
    const found = await pickLabel(several ? "Add a label, or take one off" : "Label this row");
    if (!found) return;
    const labels = new Set(several ? row.labels : []);
    if (!labels.delete(found.label)) labels.add(found.label);
    change([...labels], found.isNew ? [found.label] : []);
  }

  const more = others.length ? `${others.length} more after this` : "";
  return h(
    "section",
    { class: "card doubt" },
    h("div", { class: "content" }, rowContent(row)),
    h(
      "p",
      {},
      ["Labelled ", chips(row.labels), " but it looks like ", chips(row.guess)],
      h("span", { class: "quiet" }, ` ${percent(row.confidence)} sure`),
    ),
    actions(
      button("Keep the label", "K", () => decide("keep", { key: row.key }, next)),
      button("Take the suggestion", "T", () => change(row.guess)),
      button("Another label", "/", pickAnother),
    ),
    h("p", { class: "bar quiet" }, h("span", { class: "place" }, row.place), more),
  );
}

function pairCells([first, second, count]) {
  const about = { "aria-label": `Merge ${first} into ${second}` };
  return [
    [chips([first]), " and ", chips([second])],
    counted(count, "row"),
    button("Merge", null, () => revise(first, second), about),
  ];
}

function allLabels() {
  const verbs = [
    ["Rename", "E", rename],
    ["Merge", "M", merge],
    ["Retire", "X", (label) => revise(label, null)],
  ];
  const buttons = verbs.map(([verb, key, act]) =>
    button(`${verb}…`, key, async () => {
      const found = await pickLabel(`${verb} which label?`, "known");
      if (found) act(found.label);
    }),
  );
  const { labels } = server.status;
  return [
    actions(h("h2", {}, counted(labels.length, "label")), buttons),
    h("p", { class: "quiet" }, "The rows of a retired label go back to having none."),
    table(labels.map(({ label, rows }) => [h("bdi", {}, String(label)), counted(rows, "row")])),
  ];
}

function table(rows) {
  const cells = (row) => row.map((cell) => h("td", {}, cell));
  return h(
    "table",
    {},
    rows.map((row) => h("tr", {}, cells(row))),
  );
}

async function rename(label) {
  const found = await pickLabel(`Rename “${label}” to`, "new", label);
  if (!found) return;
  const warning = `There is already a label “${found.label}”, so the two would become one.`;
  if (found.isNew || (await goAhead("Merge the labels?", warning, "Merge")))
    revise(label, found.label);
}

async function merge(label) {
  const found = await pickLabel(`Merge “${label}” into`, "known", label);
  if (found) revise(label, found.label);
}

/** Rename, merge or retire. What cannot be undone is done only once the person has agreed. */
function revise(label, into, forGood = false) {
  decide("revise", { label, into, for_good: forGood }, async ({ others }) => {
    if (!others) return show("review");
    const warning =
      `The model also has ${counted(others, "row")} of “${label}” that are not in this file, ` +
      `and ${into === null ? "they would be lost" : "they would change too"}. ` +
      "After this, nothing up to here can be undone.";
    if (await goAhead("This cannot be undone", warning, "Go ahead")) revise(label, into, true);
  });
}
