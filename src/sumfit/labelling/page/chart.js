// The curve of accuracy against labelled rows, with its interval as a band.

import { h, percent } from "./dom.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [220, 44, 16, 10, 40];

/** Return the chart of two or more points, each with its rows, accuracy, low and high. */
export function curveChart(points) {
  const width = Math.min(720, document.documentElement.clientWidth - 72);
  const [first, last] = [points[0], points.at(-1)];
  const floor = Math.floor(5 * Math.min(...points.map((point) => point.low))) / 5;
  const x = (rows) =>
    LEFT + ((rows - first.rows) / (last.rows - first.rows)) * (width - LEFT - RIGHT);
  const y = (share) => TOP + ((1 - share) / (1 - floor)) * (HEIGHT - TOP - BOTTOM);
  const path = (name) => points.map((point) => `${x(point.rows)},${y(point[name])}`);
  const levels = [0, 0.2, 0.4, 0.6, 0.8, 1].filter((level) => level >= floor);
  const words = (text, attributes) => h("text", attributes, text);
  const summary =
    `Accuracy went from ${percent(first.accuracy)} at ${first.rows} rows ` +
    `to ${percent(last.accuracy)} at ${last.rows}.`;
  return h(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": summary },
    levels.map((level) => [
      h("line", { x1: LEFT, x2: width - RIGHT, y1: y(level), y2: y(level) }),
      words(percent(level), { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" }),
    ]),
    h("polygon", { points: [...path("high"), ...path("low").reverse()].join(" ") }),
    h("polyline", { points: path("accuracy").join(" ") }),
    h("circle", { cx: x(last.rows), cy: y(last.accuracy), r: 4 }),
    words(first.rows.toLocaleString("en"), { x: LEFT, y: HEIGHT - 20 }),
    words(last.rows.toLocaleString("en"), {
      x: width - RIGHT,
      y: HEIGHT - 20,
      "text-anchor": "end",
    }),
    words("labelled rows", { x: (LEFT + width) / 2, y: HEIGHT - 20, "text-anchor": "middle" }),
  );
}
