// The keyboard. A key presses the button that shows it, and the arrows move among ticks.

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const scope = document.querySelector("dialog[open]") ?? document;
  const isTyping = target.matches("textarea, select, input:not([type=checkbox])");
  if (event.altKey || event.isComposing) return;
  if (event.ctrlKey || event.metaKey) {
    if (key === "Enter") press(scope, "Control+Enter", event);
  } else if (isTyping) {
    if (key === "Escape" && scope === document) document.getElementById("view").focus();
  } else if (key === "ArrowDown" || key === "ArrowUp") {
    moveAmongTicks(key === "ArrowDown" ? 1 : -1, event);
  } else if (key !== "Enter" || !target.matches("button, a, summary")) {
    press(scope, key.length === 1 ? key.toUpperCase() : key, event);
  }
});

function press(scope, key, event) {
  const buttons = [...scope.querySelectorAll("[aria-keyshortcuts]")];
  const found = buttons.find((each) => each.getAttribute("aria-keyshortcuts") === key);
  if (!found) return;
  event.preventDefault();
  // A key that is held down would answer rows that nobody has read.
  if (!event.repeat && !found.closest("[inert]")) found.click();
}

function moveAmongTicks(step, event) {
  const ticks = [...document.querySelectorAll(".ticks input")];
  if (!ticks.length) return;
  event.preventDefault();
  ticks[Math.max(ticks.indexOf(event.target) + step, 0)]?.focus();
}
