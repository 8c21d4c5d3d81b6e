// One card: an object's metadata, the node's result, the chips to save with its label, and the label.

import { createElement } from "./dom.js";
import { formatCount, formatDuration, formatName, getOutcomeClass } from "./format.js";

export const MODALITY_TITLES = { sar: "Radar", thermal: "Thermal", null: "Unknown modality" };
const LABEL_KIND_TITLES = { never: "unknown", skip: "skipped" };

export const createName = (name) => createElement("bdi", formatName(name));
const formatLabel = ({ kind, name }) => LABEL_KIND_TITLES[kind] ?? formatName(name || "no class");

export class Card {
  /** The server's latest description of the card. */
  #state;
  /** The chips that are excluded from the next label, by id. */
  #excludedIds = new Set();
  #tileById = new Map();
  #badge = createElement("b.badge");
  #chipList = createElement("div.chip-list");

  constructor(state) {
    this.key = state.key;
    this.modality = state.modality;
    this.title = state.track === null ? "No track" : `Track ${formatName(state.track)}`;
    this.element = createElement("article.panel.card", createCardHeader(state, this.#badge), this.#chipList);
    this.showState(state);
  }

  get version() {
    return this.#state.version;
  }

  get chipIds() {
    return this.#state.chips.map((chip) => chip.id);
  }

  get includedChipIds() {
    return this.#state.chips.filter((chip) => this.#isIncluded(chip)).map((chip) => chip.id);
  }

  get hasSavedChips() {
    return this.#state.chips.some((chip) => chip.label);
  }

  /** The saved label as text. An edit of the lists can give the chips different labels. */
  get labelText() {
    return this.#state.label ? formatLabel(this.#state.label) : this.version && "mixed labels";
  }

  /** Display `state`, the server's description of the card. */
  showState(state) {
    this.#state = state;
    if (this.hasSavedChips) this.#excludedIds = new Set(state.chips.filter((chip) => !chip.label).map(({ id }) => id));
    this.#badge.textContent = this.labelText;
    this.element.dataset.kind = state.label?.kind ?? (this.version && "mixed");
    this.#chipList.replaceChildren(...state.chips.map((chip, chipIndex) => this.#renderTile(chip, chipIndex)));
  }

  /** Exclude or include a chip of a card that has no saved chips. */
  toggleUnsavedChip(chipId) {
    if (!this.#excludedIds.delete(chipId)) this.#excludedIds.add(chipId);
    this.showState(this.#state);
  }

  /** Outline the chip that the keyboard has selected. An index of -1 selects none. */
  showSelectedChip(selectedIndex) {
    [...this.#chipList.children].forEach((tile, index) => tile.classList.toggle("selected", index === selectedIndex));
  }

  #isIncluded(chip) {
    return chip.is_available && !this.#excludedIds.has(chip.id);
  }

  #renderTile(chip, chipIndex) {
    // A tile is reused, because a new image element is blank until it is decoded.
    if (!this.#tileById.has(chip.id)) this.#tileById.set(chip.id, this.#createTile(chip, chipIndex));
    const tile = this.#tileById.get(chip.id);
    if (!chip.is_available) showPlaceholder(tile, "Deleted from the recording");
    Object.assign(tile.querySelector(".chip-toggle"), {
      ariaChecked: this.#isIncluded(chip),
      hidden: !chip.is_available,
    });
    tile.querySelector("figcaption").textContent = chip.label && !this.#state.label ? formatLabel(chip.label) : "";
    return tile;
  }

  #createTile(chip, chipIndex) {
    const image = Object.assign(createElement("img.image"), { loading: "lazy", alt: `chip ${chipIndex + 1}` });
    const toggle = Object.assign(createElement("button.chip-toggle"), {
      role: "checkbox",
      ariaLabel: `Include chip ${chipIndex + 1}`,
    });
    toggle.dataset.chipId = chip.id;
    const tile = createElement("figure.chip", image, toggle, createElement("figcaption"));
    image.addEventListener("error", () => showPlaceholder(tile, "Cannot be read"));
    if (chip.is_available) image.src = `cards/${this.key}/${encodeURIComponent(chip.id)}.png`;
    return tile;
  }
}

const showPlaceholder = (tile, text) => tile.firstChild.replaceWith(createElement("div.image.placeholder", text));

function createCardHeader(state, badge) {
  const { track, sensors, modality, first_ns: firstNs, last_ns: lastNs, chip_count: chipCount, outcome, best } = state;
  const outcomeParts = {
    recognized: ["Recognized as ", createName(best)],
    cannot_recognize: ["Cannot recognize"],
    undecided: ["No decision"],
  }[outcome];
  const hasTopClass = outcome === "cannot_recognize" && best !== null;
  const durationText = lastNs - firstNs >= 1e9 ? ` in ${formatDuration((lastNs - firstNs) / 1e9)}` : "";
  return createElement(
    "header",
    track === null ? createElement("h2", "No track") : createElement("h2", "Track ", createName(track)),
    createElement(
      "p",
      createElement(`b.result.${getOutcomeClass(outcome)}`, ...outcomeParts),
      hasTopClass && createElement("span.note", " top class: ", createName(best)),
    ),
    createElement("p.note", MODALITY_TITLES[modality], ...sensors.flatMap((sensor) => [" · ", createName(sensor)])),
    createElement("p.note", `${formatCount(chipCount, "chip")}${durationText}`),
    createElement("p.note", new Date(firstNs / 1e6).toLocaleString("sv")),
    badge,
  );
}
