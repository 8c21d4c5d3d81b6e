// Keyboard and pointer input, with the guards that keep a label from being set by accident.

import { getElement, getFormValues, syncFormWithUrl } from "./dom.js";

const filters = getElement("filters");
const timeDialog = getElement("time-dialog");

/** Call `onKey` with the lower-case key of each shortcut. It returns whether it has a use for the key. */
export function bindShortcuts(onKey) {
  document.addEventListener("keydown", (event) => {
    if (document.querySelector("dialog[open]") || event.altKey) return;
    if (event.target.matches("#filters select")) {
      if (event.key === "Escape") event.target.blur();
      return;
    }
    // Ignore auto-repeat, so that a held key makes only one change.
    if (event.repeat && !event.key.startsWith("Arrow")) {
      if (event.target.matches("button") && event.key === "Enter") event.preventDefault();
      return;
    }
    const key = event.key.toLowerCase();
    if (onKey(event.ctrlKey || event.metaKey ? `ctrl+${key}` : key)) event.preventDefault();
  });
}

/** Call `onChange` whenever the filters change. They are stored in the URL. */
export function bindFilters(onChange) {
  let isTyping = false;
  filters.addEventListener("keydown", () => (isTyping = true));
  for (const type of ["pointerdown", "focusout"]) filters.addEventListener(type, () => (isTyping = false));
  syncFormWithUrl(filters, () => {
    // A select changes with each typed letter, so it must keep the focus, or the next letter would label a card.
    if (!isTyping && document.activeElement.matches("select")) document.activeElement.blur();
    renderTimeRange();
    onChange();
  });
  renderTimeRange();
}

function renderTimeRange() {
  const { start, end } = getFormValues(filters);
  const parts = [start && `from ${start}`, end && `to ${end}`].filter(Boolean);
  getElement("time-range").textContent = parts.join(" ").replaceAll("T", " ") || "Any";
}

// The time fields are in a dialog, so that a shortcut can never edit them.
getElement("time-range").addEventListener("click", () => timeDialog.showModal());
getElement("any-time").addEventListener("click", () => {
  for (const input of timeDialog.querySelectorAll("input")) input.value = "";
  filters.dispatchEvent(new Event("change"));
});
timeDialog.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.matches("input")) return;
  event.preventDefault();
  timeDialog.close();
});
document.addEventListener("click", ({ target }) => target.matches("[data-close]") && target.closest("dialog").close());

// A clicked button does not take the focus, or Space and Enter would click it again.
document.addEventListener("mousedown", (event) => {
  if (!event.target.closest("button") || event.target.closest("dialog")) return;
  event.preventDefault();
  document.activeElement.blur();
});
// The second click of a double click would apply to the next card.
document.addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), { capture: true });
