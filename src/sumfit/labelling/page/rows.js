// Showing rows: one in full, or a list of them to tick.

import { server } from "./api.js";
import { chips, h, percent } from "./dom.js";

/** Return a row's image, texts and other cells. `words` are those of its texts to mark. */
export function rowContent(row, words = []) {
  const texts = row.texts.map(([name, text], place) => {
    const own = words.filter(({ field }) => field === name || field === place);
    return (
      text.trim() && [
        row.texts.length > 1 && h("p", { class: "field" }, name),
        h("p", { class: "text", dir: "auto" }, marked(text, own)),
      ]
    );
  });
  const cells = row.cells.map((cell) => h("div", {}, h("dt", {}, cell[0]), h("dd", {}, cell[1])));
  const isBare = !row.isImage && !texts.length && !cells.length;
  return [
    row.isImage && h("img", { src: `image/${row.key}`, alt: row.place }),
    texts,
    cells.length > 0 && h("dl", { class: texts.length || row.isImage ? "minor" : "" }, cells),
    isBare && h("p", { class: "text" }, row.place),
  ];
}

function marked(text, words) {
  const letters = [...text]; // since sumfit counts whole characters
  const parts = [];
  let done = 0;
  for (const { start, end } of words.toSorted((a, b) => a.start - b.start)) {
    parts.push(letters.slice(done, start).join(""));
    parts.push(start < letters.length && h("mark", {}, letters.slice(start, end).join("")));
    done = end;
  }
  return [parts, letters.slice(done).join("")];
}

/**
 * Return a `list` of rows to tick, and `chosen(label)`, which gives the ticked rows that label
 * as the call "label_rows" takes them. A row that may have several keeps those that it has, and
 * takes the model's guess only if that is what the person is `confirming`.
 */
export function tickList(rows, onChange = () => {}) {
  const { several } = server.status;
  const boxes = rows.map((row) => h("input", { type: "checkbox", checked: !row.labels }));
  const items = rows.map((row, place) =>
    h(
      "label",
      {},
      boxes[place],
      h("div", { class: "content" }, rowContent(row)),
      h("div", { class: "aside" }, aside(row)),
    ),
  );
  const ticked = () => rows.filter((_, place) => boxes[place].checked);
  const change = () => onChange(ticked().length);
  change();
  return {
    list: h("div", { class: rows[0]?.isImage ? "ticks grid" : "ticks", change }, items),
    unticked: () => rows.filter((row) => !ticked().includes(row)).map((row) => row.key),
    chosen: (label, confirming = false) =>
      ticked().map((row) => ({
        key: row.key,
        was: row.labels,
        labels: several ? [...(row.labels ?? (confirming ? row.guess : [])), label] : [label],
      })),
  };
}

function aside(row) {
  if (row.labels) return ["labelled ", chips(row.labels)];
  if (!row.guess) return null;
  return [row.guess.join(", ") || "no label", " · ", percent(row.confidence)];
}

export function tickHint() {
  const keys = (...names) => names.map((name) => h("kbd", {}, name));
  return h("p", { class: "quiet" }, keys("↑", "↓"), " move ", keys("Space"), " tick");
}
