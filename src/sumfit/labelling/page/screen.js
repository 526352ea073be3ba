// Showing one view at a time, and making a person's decisions one at a time.

import { call } from "./api.js";
import { button, empty, fill, h } from "./dom.js";

/** By name, each view's title, key, words while busy, and its function that returns elements. */
export const views = {};
export const shown = Object.assign(new EventTarget(), { name: null, options: {}, failed: false });

const SLOW_MILLISECONDS = 250;
const main = document.getElementById("view");
const message = document.getElementById("message");
let turn = 0;

/** Draw a view. Until it is there the last one is inert, so no key answers a row unseen. */
export async function show(name, options = {}) {
  const mine = ++turn;
  if (name !== shown.name) {
    say("");
    history.replaceState(null, "", `#${name}`);
    scrollTo(0, 0);
  }
  Object.assign(shown, { name, options, failed: false }).dispatchEvent(new Event("change"));
  main.inert = true;
  const slow = setTimeout(() => {
    if (mine === turn) fill(main, h("p", { class: "busy" }, views[name].busy));
  }, SLOW_MILLISECONDS);
  const content = await views[name].draw(options).catch((error) => {
    shown.failed = mine === turn;
    return empty("This could not be shown", error.message, button("Try again", "Enter", redraw));
  });
  clearTimeout(slow);
  if (mine !== turn) return;
  fill(main, content).inert = false;
  (main.querySelector("[data-focus]") ?? main).focus({ preventScroll: true });
}

export function redraw() {
  return show(shown.name, shown.options);
}

/**
 * Make a call that changes something, and then go on with `then(reply)`.
 * If it is refused, say why, and draw the view afresh only if another tab was the cause.
 */
export async function decide(name, values, then = redraw) {
  const mine = turn;
  const focused = document.activeElement;
  say("");
  main.inert = true;
  const reply = await call(name, values).catch((error) => error);
  if (mine === turn) {
    main.inert = false;
    focused.focus({ preventScroll: true });
    if (!(reply instanceof Error)) await then(reply);
    else if (reply.isStale) await show(shown.name);
  }
  if (reply instanceof Error) say(reply.message, "error");
}

export function say(text, kind = "") {
  message.textContent = text;
  message.className = kind;
}
