// The tables of sensors and tracks.

import { describeOutage, describePosition } from "./descriptions.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import {
  formatCount,
  formatDecimal,
  formatDuration,
  formatInteger,
  formatPercent,
  formatRate,
  formatTime,
  getOutcomeClass,
} from "./format.js";

const MAX_DISPLAYED_SENSORS = 200;
/** A last chip younger than this is shown as "now", because a node reports only once per second. */
const RECENT_CHIP_AGE_S = 3;
/** The sensor warnings, in decreasing severity. */
const WARNING_ORDER = ["stale", "failing", "quiet", null, "finished"];

export function renderSensors(nodes, hasMultipleNodes) {
  const sensors = nodes
    .flatMap((node) => node.sensors.map((sensor) => ({ ...sensor, node })))
    .sort((a, b) => WARNING_ORDER.indexOf(a.warning) - WARNING_ORDER.indexOf(b.warning) || (a.name < b.name ? -1 : 1));
  const rows = sensors.slice(0, MAX_DISPLAYED_SENSORS).map((sensor) => createSensorRow(sensor, hasMultipleNodes));
  const senders = nodes.filter((node) => ["node", "upstream"].includes(node.kind));
  const isListComplete = senders.length > 0 && senders.every((node) => node.has_sensor_list && node.state === "live");
  const emptyText = isListComplete ? "No sensor has sent anything." : "Unknown: no node has reported its sensors.";
  renderRows("sensors", rows, sensors.length, emptyText);
  if (!rows.length && !isListComplete) getElement("sensors-note").textContent = "";
}

export function renderTracks({ rows, count, sampled }, hasMultipleNodes) {
  const trackRows = rows.map((track) => createTrackRow(track, hasMultipleNodes));
  renderRows("tracks", trackRows, count, "No track was received in the last minute.");
  if (sampled) getElement("tracks-note").append(" or more: their rate exceeds the console's limit");
}

/** Render `rows` in the table `id` with `setChildren`, and show the total `count`, which may exceed their number. */
export function renderRows(id, rows, count, emptyText, setChildren = patchChildren) {
  const emptyRow = createElement("tr", Object.assign(createElement("td.empty", emptyText), { colSpan: 5 }));
  setChildren(getElement(id), rows.length ? rows : [emptyRow]);
  getElement(`${id}-note`).textContent =
    count > rows.length ? `${formatInteger(rows.length)} of ${formatInteger(count)}` : formatInteger(count);
}

function createSensorRow(sensor, hasMultipleNodes) {
  const { name, node, missing, error_fractions: errorFractions = {} } = sensor;
  const isLive = node.state === "live";
  const warning = isLive ? sensor.warning : node.state === "silent" ? "node silent" : "unknown";
  const isMeasured = "received" in sensor;
  const errorTexts = Object.entries(errorFractions).map(
    ([outcome, fraction]) => `${formatPercent(fraction)} ${outcome}`,
  );
  if (missing) errorTexts.push("no message since the node restarted");
  if (sensor.reason && !["silent", "unusable"].includes(sensor.reason)) errorTexts.push(describeOutage(sensor.reason));
  const lossNote =
    sensor.lost && createElement("span.note", formatPercent(sensor.lost / (sensor.received + sensor.lost)));
  return createElement(
    `tr.${warning && !["quiet", "finished"].includes(warning) ? "has-warning" : ""}`,
    createElement(
      "td.name",
      createElement("span", name),
      hasMultipleNodes && createElement("span.note", node.name),
      errorTexts.length > 0 && createElement("span.note.error-rate", errorTexts.join(", ")),
    ),
    createElement("td.number", formatRate(isLive ? sensor.rate : null)),
    createElement(
      `td.number.${lossNote ? "loss" : ""}`,
      createElement("span", isMeasured ? formatInteger(sensor.lost) : "–"),
      lossNote || null,
    ),
    createElement(
      "td.number",
      warning && createElement("b", warning),
      createElement(`span.${warning ? "note" : ""}`, isMeasured ? describeLastChip(sensor) : "–"),
    ),
  );
}

function describeLastChip({ received, idle_s: idleS }) {
  if (!received) return "none";
  return idleS < RECENT_CHIP_AGE_S ? "now" : `${formatDuration(idleS)} ago`;
}

function createTrackRow(track, hasMultipleNodes) {
  const sources = track.sensors.join(", ") + (hasMultipleNodes ? ` · ${track.node}` : "");
  const reasonText = track.reason === "conflict" ? `conflict ${formatDecimal(track.conflict)}` : track.reason;
  const position = describePosition(track);
  return createElement(
    `tr.${track.is_node_silent ? "has-warning" : ""}`,
    createElement(
      "td.name",
      createElement("span", track.track),
      createElement("span.note", sources),
      position && createElement("span.note", position),
    ),
    createElement(
      "td.name",
      createElement(`b.result.${getOutcomeClass(track.outcome)}`, track.label ?? "Cannot recognize"),
      createElement("span.note", reasonText ?? `confidence ${formatDecimal(track.confidence)}`),
      createElement("span.note", formatCount(track.looks, "observation")),
      createConfirmationNote(track),
    ),
    createElement("td.number", formatTime(track.seen_ms)),
  );
}

/** Explain a track whose estimate is out of date, or differs from the label of its events. */
function createConfirmationNote(track) {
  if (track.is_node_silent) return createElement("span.note.warning", "its node is silent");
  if (!track.is_confirmed || track.confirmed_label === track.label) return null;
  return createElement("span.note.warning", `still confirmed as ${track.confirmed_label ?? "an unknown object"}`);
}
