// Confirm: labelling a page of rows at once, which the model is sure of or a search has found.

import { call, server } from "../api.js";
import { pickLabel } from "../dialogs.js";
import { actions, button, counted, empty, h, heading } from "../dom.js";
import { tickHint, tickList } from "../rows.js";
import { decide, show } from "../screen.js";

export const confirm = { title: "Confirm", key: "C", busy: "Looking through the rows…", draw };

async function draw({ label, words = "" }) {
  const input = h("input", {
    type: "search",
    value: words,
    "aria-label": "Search the rows by words",
    placeholder: "Search the rows by words",
  });
  const submit = (event) => {
    event.preventDefault();
    show("confirm", { words: input.value.trim() });
  };
  return [
    heading("Confirm many rows at once", "Untick any that do not belong, and label the rest."),
    h(
      "form",
      { class: "actions", submit },
      input,
      button("Search", "F", (event) =>
        event.detail && input.value ? submit(event) : input.select(),
      ),
    ),
    await (words ? foundRows(words) : sureRows(label)),
  ];
}

async function sureRows(wanted) {
  const { counts, label, rows } = await call("sure_rows", { label: wanted });
  if (!rows.length) {
    return empty(
      "The model is not sure of any row yet",
      "Answer some more rows one at a time, or search for rows by their words.",
      button("Label rows", "Enter", () => show("label"), { class: "primary" }),
    );
  }
  const place = counts.findIndex(([each]) => each === label);
  const go = (at) => show("confirm", { label: counts.at(at % counts.length)[0] });
  const menu = h(
    "select",
    { "aria-label": "Label to confirm", change: () => go(menu.selectedIndex) },
    counts.map(([each, count], at) =>
      h("option", { selected: at === place }, `${each} (${count})`),
    ),
  );
  const verb = h("span");
  const { list, chosen, unticked } = tickList(rows, (count) => {
    verb.textContent = count ? `Label ${counted(count, "row")} “${label}”` : "None of these";
  });
  const accept = () =>
    decide("label_rows", { rows: chosen(label, true), unticked: unticked() }, () =>
      show("confirm", { label }),
    );
  return [
    h(
      "div",
      { class: "actions" },
      h("h2", {}, "Sure rows for"),
      menu,
      counts.length > 1 && [
        button("Previous", "P", () => go(place - 1)),
        button("Next label", "T", () => go(place + 1)),
      ],
    ),
    server.status.several && h("p", { class: "quiet" }, "Each also gets the other labels shown."),
    list,
    h(
      "div",
      { class: "actions sticky" },
      button(verb, "Enter", accept, { class: "primary" }),
      tickHint(),
    ),
  ];
}

async function foundRows(words) {
  const { count, reserved, rows } = await call("search", { words });
  const back = button("Back to sure rows", "B", () => show("confirm"));
  const held = `Set aside to measure the accuracy, and asked under Label: ${counted(reserved, "row")}.`;
  if (!rows.length) return empty("No row to show", reserved ? held : "Try other words.", back);
  const giveLabel = button("", "Enter", labelTicked, { class: "primary" });
  const verb = giveLabel.appendChild(h("span"));
  const { list, chosen } = tickList(rows, (ticked) => {
    verb.textContent = `Give ${counted(ticked, "row")} a label…`;
    giveLabel.disabled = !ticked;
  });

  async function labelTicked() {
    const found = await pickLabel("Label the ticked rows");
    if (!found) return;
    decide("label_rows", { rows: chosen(found.label), new: found.isNew ? [found.label] : [] });
  }

  const more = count > rows.length ? `, and here are ${rows.length}` : "";
  return [
    actions(h("h2", {}, `${counted(count, "row")} found${more}`), back),
    reserved > 0 && h("p", { class: "quiet" }, held),
    list,
    h("div", { class: "actions sticky" }, giveLabel, tickHint()),
  ];
}
