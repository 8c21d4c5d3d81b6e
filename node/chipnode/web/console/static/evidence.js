// The dialog that explains one chip's decision: the reason, its fields, and the masses before and after fusion.

import { describePosition } from "./descriptions.js";
import { createElement, getElement } from "./dom.js";
import { OUTCOME_TITLES, formatDecimal, formatInteger, formatTime, getOutcomeClass } from "./format.js";
import { createBar, createBlock, createImage } from "./widgets.js";

const MAX_DISPLAYED_CLASSES = 5;
/** The display name and colour class of each mass key that is not a class. */
const NON_CLASS_MASSES = new Map([
  ["<other>", ["None of these", "cannot_recognize"]],
  ["<frame>", ["Don't know", "neutral"]],
]);
/** Explanations for a chip that no level scored, keyed by reason or else by outcome. */
const REJECTION_EXPLANATIONS = {
  overload: "The node had more chips than it could decide in time, so no level ran on this one.",
  internal: "The node failed on this chip, which is a bug. Its log has the traceback.",
  late: "It could not be decided within its latency budget, so no level ran.",
  invalid: "The node could not use this message, so no level ran.",
};

const dialog = getElement("evidence");

export function showEvidence(chip) {
  const fields = {
    Outcome: OUTCOME_TITLES[chip.outcome],
    Reason: chip.reason,
    Detail: chip.detail,
    "Best class": chip.label === null ? chip.best : null,
    Confidence: chip.level ? formatDecimal(chip.confidence) : null,
    Level: chip.level ? `${chip.level}${chip.fused ? ", fused with those before" : ""}` : null,
    Latency: `${formatDecimal(chip.latency_ms, 1)} ms`,
    Sensor: chip.sensor,
    Seq: chip.seq,
    Track: chip.track,
    Box: chip.box?.join(", ") ?? null,
    Position: describePosition(chip) || null,
    Node: chip.node,
    Bundle: chip.model,
    Received: formatTime(chip.seen_ms),
    Meta: chip.meta,
  };
  const rows = Object.entries(fields).flatMap(([name, value]) =>
    value === null ? [] : [createElement("dt", name), createElement("dd", value)],
  );
  const explanation = chip.why ?? REJECTION_EXPLANATIONS[chip.reason] ?? REJECTION_EXPLANATIONS[chip.outcome];
  const title = createElement(`h2.result.${getOutcomeClass(chip.outcome)}`, chip.label ?? OUTCOME_TITLES[chip.outcome]);
  getElement("evidence-body").replaceChildren(
    createElement("header", title, explanation && createElement("p.explanation", explanation)),
    createElement("div.details", createImage(chip.thumbnail), createElement("dl", ...rows)),
    createElement(
      "div.levels",
      ...chip.levels.map(([name, masses], index) => createMassBars(`Level ${index + 1}`, name, masses)),
      chip.fused_masses && createMassBars("Fused", `levels 1 to ${chip.level}`, chip.fused_masses),
    ),
  );
  dialog.showModal();
}

function createMassBars(title, note, masses) {
  const classMasses = Object.entries(masses).filter(([key]) => !NON_CLASS_MASSES.has(key));
  const hiddenCount = classMasses.length - MAX_DISPLAYED_CLASSES;
  return createBlock(
    title,
    note,
    ...classMasses
      .sort((a, b) => b[1] - a[1])
      .slice(0, MAX_DISPLAYED_CLASSES)
      .map(([key, mass]) => createBar(key, mass)),
    hiddenCount > 0 && createElement("p.note", `and ${formatInteger(hiddenCount)} more`),
    ...[...NON_CLASS_MASSES].map(([key, [name, colourClass]]) => createBar(name, masses[key], colourClass)),
  );
}

dialog.addEventListener("click", (event) => {
  // The second click of a double-click on a tile hits the dialog that the first click opened.
  if (event.detail > 1) event.preventDefault();
  else if (event.target === dialog) dialog.close();
});
