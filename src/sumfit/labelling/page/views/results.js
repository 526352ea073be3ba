// Results: the accuracy so far, how much can be automated, and the export.

import { call, server } from "../api.js";
import { curveChart } from "../chart.js";
import { actions, button, counted, h, heading, percent } from "../dom.js";
import { say, show } from "../screen.js";

export const results = { title: "Results", key: "A", busy: "Adding up…", draw };

const PRECISIONS = [0.8, 0.9, 0.95, 0.99];

async function draw({ precision = 0.9 }) {
  const found = await call("results", { precision });
  return [
    heading(
      "Results",
      "Some of your rows were drawn at random, and the model guessed each before learning it.",
    ),
    h("section", { class: "card" }, h("h2", {}, "How often the model is right"), accuracy(found)),
    found.automation && automation(found, precision),
    exporting(precision),
  ];
}

function accuracy({ accuracy, curve, checks, leastChecks, skippedChecks, checksLeft }) {
  const measure =
    checksLeft > 0 &&
    actions(button("Answer only random rows", "M", () => show("label", { onlyRandom: true })));
  if (!accuracy) {
    const hint =
      checksLeft + checks < leastChecks
        ? "This file has too few rows left to draw that many."
        : "One row in five under Label is such a row.";
    return [
      h("p", { class: "figure" }, "Too early to tell"),
      h("p", {}, `That takes ${leastChecks} random rows, and you have answered ${checks}. ${hint}`),
      measure,
    ];
  }
  const range = `${percent(accuracy.low)} and ${percent(accuracy.high)}`;
  return [
    h(
      "p",
      { class: "figure" },
      percent(accuracy.accuracy),
      h("small", {}, ` very likely between ${range}`),
    ),
    h(
      "p",
      {},
      `From the latest ${counted(checks, "random row")}. More would narrow the range. `,
      server.status.several && "A row counts only if all its labels are right. ",
      skippedChecks > 0 && `It leaves out the ${skippedChecks} that you skipped.`,
    ),
    curve.length > 1 && curveChart(curve),
    measure,
  ];
}

function automation({ automation, checks, checksLeft }, precision) {
  const { share, promised, checksNeeded } = automation;
  const choices = PRECISIONS.map((each, place) =>
    button(percent(each), `${place + 1}`, () => show("results", { precision: each }), {
      "aria-pressed": String(each === precision),
      class: each === precision && "chosen",
    }),
  );
  const inAll = `To promise that takes about ${counted(checksNeeded ?? 0, "random row")} in all`;
  const needed =
    checksNeeded > checks + checksLeft ? `${inAll}, and this file has too few.` : `${inAll}.`;
  const remedy = checksNeeded ? needed : "It needs more answers to learn from.";
  return h(
    "section",
    { class: "card" },
    h("h2", {}, "How much it can label without you"),
    h(
      "div",
      { class: "actions", role: "group", "aria-label": "Precision" },
      "If it must be right",
      choices,
      "of the time",
    ),
    promised
      ? [
          h("p", { class: "figure" }, percent(promised), h("small", {}, " of the rows")),
          h(
            "p",
            {},
            "Such a promise holds nine times in ten. The export marks these rows as sure enough.",
          ),
        ]
      : [
          h("p", { class: "figure" }, "No promise yet"),
          h("p", {}, share > 0 && `It may be about ${percent(share)} of the rows. `, remedy),
        ],
  );
}

function exporting(precision) {
  const { file, read, rows } = server.status;

  async function download(form) {
    say(`Writing ${counted(rows, "row")}…`);
    try {
      const href = URL.createObjectURL(await call("export", { form, precision }));
      const name = `${file.replace(/(?<=.)\..*/, "")}-labelled.${form}`;
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      say(`Exported ${name}`);
    } catch (error) {
      say(error.message, "error");
    }
  }

  return h(
    "section",
    { class: "card" },
    h("h2", {}, "Export"),
    h(
      "p",
      {},
      "A copy of your file, with your labels in one column and the model’s in another. ",
      read < rows && `For now it has no guess for the ${counted(rows - read, "row")} still unread.`,
    ),
    actions(
      button("Excel workbook", "X", () => download("xlsx")),
      button("CSV", "V", () => download("csv")),
    ),
    h("p", { class: "quiet" }, `The model is saved as you go, in ${server.status.model}.`),
  );
}
