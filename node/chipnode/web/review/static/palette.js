// The class buttons and their shortcuts, the dialog for a class name, and the table of saved labels.

import { MODALITY_TITLES, createName } from "./card.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import { formatCount, formatInteger } from "./format.js";

/** The shortcut of each class, by its index in the palette. Classes beyond these have no shortcut. */
export const CLASS_KEYS = [..."1234567890abdfghijklmopqrtvwyz"];

const classDialog = getElement("class-dialog");
let submitClassName;

/** Show a button for each class of `palette`, which is undefined while no card is selected. */
export function renderPalette(palette) {
  const classes = palette?.classes ?? [];
  const buttons = classes.map(({ name, index }) => {
    const key = CLASS_KEYS[index];
    const button = createElement("button", key && createElement("kbd", key), " ", createName(name));
    button.dataset.className = name;
    return button;
  });
  patchChildren(getElement("classes"), palette?.problem ? [createElement("p.problem", palette.problem)] : buttons);
  patchChildren(
    getElement("names"),
    classes.map(({ name }) => new Option(name)),
  );
}

/** Return the class of `palette` that `enteredName` matches in any letter case, or else `enteredName`. */
export function resolveClassName(palette, enteredName) {
  // Otherwise "Boat" and "boat" would split one class's chips between two classes.
  const matches = palette.classes.filter(({ name }) => name.toLowerCase() === enteredName.toLowerCase());
  return (matches.find(({ name }) => name === enteredName) ?? matches[0])?.name ?? enteredName;
}

/** Open the dialog with `prompt` and `initialName`. Unless it is cancelled, call `onSubmit` with the name. */
export function promptClassName(prompt, initialName, onSubmit) {
  submitClassName = onSubmit;
  getElement("class-prompt").textContent = prompt;
  classDialog.querySelector("input").value = initialName;
  classDialog.showModal();
  classDialog.querySelector("input").select();
}

/** Show the server's counts of saved labels, and each modality's training command. */
export function renderSavedLabels(summary) {
  const otherText = `, including ${formatCount(summary.other_count, "card")} that this recording does not have`;
  const totalText = formatCount(summary.done_count + summary.other_count, "card") + (summary.other_count ? otherText : "");
  const kindText = `${formatInteger(summary.unknown_count)} unknown, ${formatInteger(summary.skipped_count)} skipped`;
  patchChildren(getElement("saved"), [
    createElement("h2", "Saved labels"),
    createElement("p.note", `${totalText}: ${kindText}.`),
    ...summary.palettes.filter((palette) => !palette.problem).map(createModalitySection),
  ]);
}

function createModalitySection({ modality, classes, train_command: trainCommand }) {
  const rows = classes.map(({ name, card_count: cardCount, chip_count: chipCount, is_in_bundle: isInBundle }) => {
    const renameButton = createElement("button", "Rename");
    Object.assign(renameButton.dataset, { rename: name, modality: modality ?? "" });
    const cells = [createName(name), formatInteger(cardCount), formatInteger(chipCount), !isInBundle && renameButton];
    return createElement("tr", ...cells.map((cell) => createElement("td", cell)));
  });
  const header = createElement("tr", ...["Class", "Cards", "Chips", ""].map((title) => createElement("th", title)));
  const recipeNote = modality
    ? "If the bundle was trained with another recipe, use that one."
    : "The recording does not state the modality, so replace RECIPE with the bundle's recipe: sar or thermal.";
  return createElement(
    "div.modality",
    createElement("h3", MODALITY_TITLES[modality]),
    rows.length > 0 && createElement("table", header, ...rows),
    createElement("code", trainCommand),
    createElement("p.note", `OLD_DATA is the bundle's training data. ${recipeNote}`),
  );
}

classDialog.addEventListener("submit", ({ target }) => {
  const name = target.elements.class.value.trim().normalize();
  if (name) submitClassName(name);
});
