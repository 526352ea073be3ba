// Label: one row at a time, answered with one key.

import { call, server } from "../api.js";
import { pickLabel } from "../dialogs.js";
import { actions, button, counted, empty, fill, h, percent } from "../dom.js";
import { rowContent } from "../rows.js";
import { decide, show } from "../screen.js";

export const label = { title: "Label", key: "L", busy: "Finding the next row…", draw };

const KEYS = 9;
const READING_MILLISECONDS = 200;
let explaining = Promise.resolve();

async function draw({ key, onlyRandom = false }) {
  const { row } = await call("next_row", { key, only_random: onlyRandom });
  if (!row) return nothingLeft(onlyRandom);
  const { several } = server.status;
  const chances = new Map(several || row.top?.length > 1 ? row.top : []);
  const offered = offeredLabels(chances);
  const ticked = new Set(several ? row.guess : chances.size ? row.guess : []);
  const added = [];
  const next = () => show("label", { onlyRandom });
  const answer = (labels) => decide("answer", { key: row.key, labels, new: added }, next);
  const choices = h("div", { class: "choices", role: "group", "aria-label": "Labels" });

  function choose(label) {
    if (!several) return answer([label]);
    if (!ticked.delete(label)) ticked.add(label);
    drawChoices();
    document.getElementById("view").focus({ preventScroll: true });
  }

  function drawChoices() {
    const all = [...new Set([...offered, ...ticked])];
    const buttons = all.map((label, place) =>
      button(
        choiceContent(label, chances.get(label)),
        place < KEYS && `${place + 1}`,
        () => choose(label),
        {
          class: ticked.has(label) && "chosen",
          "aria-pressed": several && String(ticked.has(label)),
        },
      ),
    );
    fill(choices, buttons);
  }

  async function search() {
    const found = await pickLabel("Label this row");
    if (found?.isNew) added.push(found.label);
    if (found) choose(found.label);
  }

  drawChoices();
  const accept = several ? "Save these labels" : ["Accept ", h("bdi", {}, String([...ticked][0]))];
  return [
    h("h1", { class: "unseen" }, "Label this row"),
    onlyRandom &&
      h("p", { class: "quiet" }, "Only random rows, to measure. Press L for the usual mix."),
    rowCard(row, chances.size > 1),
    actions(
      (several || ticked.size > 0) &&
        button(accept, "Enter", () => answer([...ticked]), { class: "primary" }),
      button(offered.length ? "Find or add a label" : "Add a label", "/", search),
      button("Skip", "S", () => decide("skip", { key: row.key }, next)),
    ),
    choices,
  ];
}

/** Return the labels that get keys. A few keep their keys, and of many the likeliest come first. */
function offeredLabels(chances) {
  const all = server.status.keyOrder;
  return all.length <= KEYS ? all : [...new Set([...chances.keys(), ...all])].slice(0, KEYS);
}

function choiceContent(label, chance) {
  const { description } = server.status.labels.find((each) => each.label === label) ?? {};
  const letters = (text) => String(text).toLowerCase().replace(/[\W_]/g, "");
  const saysMore = description && letters(description) !== letters(label);
  return [
    h(
      "span",
      { class: "name" },
      h("bdi", {}, String(label)),
      saysMore && h("small", {}, description),
    ),
    chance !== undefined && [
      h("progress", { value: chance, "aria-hidden": "true" }),
      h("span", { class: "chance" }, percent(chance)),
    ],
  ];
}

/** Return the row's card. If it stays on show, the words that carried the guess get marked. */
function rowCard(row, hasGuess) {
  const content = h("div", { class: "content", "aria-live": "polite" }, rowContent(row));
  const why = h("span");

  async function explain() {
    if (!content.isConnected) return;
    const { words, label } = await call("reasons", { key: row.key });
    if (!words.length) return;
    if (!row.isImage) fill(content, rowContent(row, words));
    fill(why, h("mark", {}, "Marked"), " words point to ", h("bdi", {}, String(label)));
  }

  if (hasGuess && row.texts.length) {
    setTimeout(() => {
      explaining = explaining.then(explain).catch(() => {}); // the row is whole without them
    }, READING_MILLISECONDS);
  }
  const foot = h("p", { class: "bar quiet" }, h("span", { class: "place" }, row.place), why);
  return h("section", { class: "card question", "aria-label": "Row" }, content, foot);
}

function nothingLeft(onlyRandom) {
  const { skipped, importing } = server.status;
  const toResults = button("See the results", "Enter", () => show("results"), { class: "primary" });
  if (importing) {
    return empty("Learning the file’s labels", `${counted(importing, "row")} still to come.`);
  }
  if (onlyRandom) {
    return empty(
      "No random rows are left",
      "You have answered all that were set aside.",
      toResults,
    );
  }
  if (!skipped) return empty("Every row has a label", "Review can look for mistakes.", toResults);
  const again = button("Go through them again", "G", () => decide("ask_skipped_again", {}));
  return empty(
    "Only skipped rows are left",
    `You skipped ${counted(skipped, "row")}.`,
    again,
    toResults,
  );
}
