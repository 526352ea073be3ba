// Starting the page, and all that stands around the view: its tabs, progress, alerts and Undo.

import { call, server } from "./api.js";
import { button, counted, fill, h } from "./dom.js";
import "./keys.js";
import { decide, redraw, say, show, shown, views } from "./screen.js";
import { confirm } from "./views/confirm.js";
import { discover } from "./views/discover.js";
import { label } from "./views/label.js";
import { results } from "./views/results.js";
import { review } from "./views/review.js";
import { start } from "./views/start.js";

const POLL_MILLISECONDS = 1500;
const part = (id) => document.getElementById(id);
const undoButton = button("Undo", "Z", undo, { disabled: true });
const undoWords = h("bdi", { class: "quiet" });
let alerts = "";

function undo() {
  if (part("view").inert) return; // the last step may not be known yet
  const { step, words } = server.status.undo;
  decide("undo", { step }, async ({ key }) => {
    await show(shown.name, {
      ...shown.options,
      key,
      doubts: undefined,
      groups: undefined,
      place: 0,
    });
    say(`Undone: ${words}`);
  });
}

function drawStatus() {
  const { status, cutOff } = server;
  const problems = cutOff ? [cutOff] : status.problems;
  if (String(problems) !== alerts) {
    alerts = String(problems);
    fill(
      part("alerts"),
      problems.map((text) => h("p", {}, text)),
    );
  }
  if (!status) return;
  document.title = `${status.file} · sumfit`;
  part("file").textContent = status.file;
  part("progress").textContent =
    `${status.labelled.toLocaleString("en")} of ${counted(status.rows, "row")} labelled`;
  undoButton.disabled = !status.undo;
  undoWords.textContent = status.undo?.words ?? "";
  const waiting = status.importing ? `, with ${counted(status.importing, "label")} to come` : "";
  part("reading").hidden = status.read === status.rows && !status.importing;
  fill(
    part("reading"),
    h("progress", { max: status.rows, value: status.read, "aria-label": "Rows read" }),
    `Read ${status.read.toLocaleString("en")} of ${counted(status.rows, "row")}${waiting}. `,
    "You need not wait.",
  );
}

function drawTabs() {
  fill(
    part("views"),
    Object.entries(views).map(([name, { title, key }]) =>
      button(title, key, () => show(name), { "aria-current": name === shown.name && "page" }),
    ),
  );
}

/** Ask for the status again and again, and draw any view that was waiting for it. */
async function poll() {
  const before = { ...server };
  const { status } = await call("status").catch(() => ({}));
  if (status && !shown.name) {
    const asked = location.hash.slice(1);
    const hasLabels = status.labels.length || status.importing;
    await show(Object.hasOwn(views, asked) ? asked : hasLabels ? "label" : "start");
  } else if (status) {
    const hasMore = ["read", "importing"].some((name) => status[name] !== before.status[name]);
    const isWaiting = document.querySelector("main:not([inert]) > .empty");
    const lacksChoices = document.querySelector("main:not([inert]) > .choices:empty");
    const isTyping = document.querySelector("dialog[open]");
    if (isWaiting && (hasMore || (shown.failed && before.cutOff))) await redraw();
    else if (lacksChoices && status.labels.length && !isTyping) await redraw();
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

Object.assign(views, { start, label, confirm, discover, review, results });
fill(part("undo"), undoWords, undoButton);
server.addEventListener("change", drawStatus);
shown.addEventListener("change", drawTabs);
poll();
