// Formatting of outcomes, numbers and times for display.

export const OUTCOME_TITLES = {
  recognized: "Recognized",
  cannot_recognize: "Cannot recognize",
  late: "Late",
  invalid: "Invalid",
};

/** Return the CSS class that sets the colour of `outcome`. */
export const getOutcomeClass = (outcome) => (Object.hasOwn(OUTCOME_TITLES, outcome) ? outcome : "neutral");
export const formatInteger = (value) => Math.round(value ?? 0).toLocaleString("en");
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatDecimal = (value, digits = 2) => value?.toFixed(digits) ?? "–";
export const formatRate = (value) => (value >= 10 ? formatInteger(value) : formatDecimal(value, 1));
export const formatTime = (timeMs) => new Date(timeMs).toLocaleTimeString("en-GB");

/** Format `fraction` as a percentage. Only exactly 0 and 1 give "0%" and "100%". */
export function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.001) return "<0.1%";
  if (fraction > 0.999 && fraction < 1) return ">99.9%";
  const digits = fraction > 0 && fraction < 1 && Math.abs(fraction - 0.5) > 0.4 ? 1 : 0;
  return `${formatDecimal(100 * (fraction || 0), digits)}%`;
}

/** Replace the bidirectional overrides, embeddings and isolates in `name` with escapes, as they would reorder text. */
export const formatName = (name) =>
  String(name).replace(/[\u202a-\u202e\u2066-\u2069]/g, (control) => `\\u${control.charCodeAt(0).toString(16)}`);

export function formatDuration(seconds) {
  if (seconds < 120) return `${formatInteger(seconds)} s`;
  return seconds < 7200 ? `${formatInteger(seconds / 60)} min` : `${formatInteger(seconds / 3600)} h`;
}
