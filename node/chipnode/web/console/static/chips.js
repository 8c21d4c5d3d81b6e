// The grid of recent chips. It is not updated while it has the pointer or the keyboard focus.

import { showEvidence } from "./evidence.js";
import { createElement, getElement, getFormValues } from "./dom.js";
import { OUTCOME_TITLES, formatDecimal, getOutcomeClass } from "./format.js";
import { createImage } from "./widgets.js";

const MAX_DISPLAYED_CHIPS = 60;

const grid = getElement("chips");
/** The received chips that are not in the grid yet, oldest first. */
let pendingChips = [];

const isGridInUse = () => grid.matches(":hover, :has(:focus-visible)") || getElement("evidence").open;

export function clearChips() {
  pendingChips = [];
  grid.replaceChildren();
}

/**
 * Prepend `chips` to the grid. Buffer them instead if it is not empty, and is in use.
 * An empty grid shows `emptyText`, unless the filters explain it and `isError` is false.
 */
export function addChips(chips, emptyText, isError = false) {
  pendingChips = [...pendingChips, ...chips].slice(-MAX_DISPLAYED_CHIPS);
  const isInUse = grid.children.length > 0 && isGridInUse();
  if (!isInUse) {
    grid.prepend(...pendingChips.splice(0).reverse().map(createTile));
    [...grid.children].slice(MAX_DISPLAYED_CHIPS).forEach((child) => child.remove());
  }
  const hasFilters = Object.keys(getFormValues(getElement("filters"))).length > 0;
  getElement("no-chips").hidden = grid.children.length > 0;
  getElement("no-chips").textContent = hasFilters && !isError ? "No recent chip matches these filters." : emptyText;
  getElement("chips-note").textContent = isInUse ? "frozen while in use" : "a sample, newest first";
}

/** Call `render`. If the grid is in use, scroll to compensate for any height change of the panels above it. */
export function preserveGridPosition(render) {
  const isInUse = isGridInUse();
  const previousTop = grid.getBoundingClientRect().top;
  render();
  if (isInUse) scrollBy(0, grid.getBoundingClientRect().top - previousTop);
}

function createTile(chip) {
  const button = createElement(
    `button.chip.${getOutcomeClass(chip.outcome)}`,
    createImage(chip.thumbnail),
    createElement("b", chip.label ?? chip.reason),
    createElement("span", OUTCOME_TITLES[chip.outcome]),
    createElement("span", chip.level ? `${formatDecimal(chip.confidence)} · level ${chip.level}` : "no level ran"),
    createElement("span.source", chip.sensor ?? "no sensor"),
  );
  button.addEventListener("click", () => showEvidence(chip));
  return button;
}

grid.addEventListener("keydown", (event) => {
  const tiles = [...grid.children];
  const columnCount = tiles.filter((tile) => tile.offsetTop === tiles[0].offsetTop).length;
  const indexOffset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
  if (event.key === "Escape") event.target.blur();
  if (!indexOffset || event.altKey || event.metaKey) return;
  event.preventDefault();
  tiles[tiles.indexOf(event.target) + indexOffset]?.focus();
});
