// The polling loop. The next request is sent only after the previous response is rendered, so no backlog builds up.

import { fetchJson } from "./api.js";
import { renderCameras } from "./cameras.js";
import { addChips, clearChips, preserveGridPosition } from "./chips.js";
import { getElement, getFormValues, patchChildren, setSelectOptions, syncFormWithUrl } from "./dom.js";
import { refreshEvents } from "./events.js";
import { formatName, formatTime } from "./format.js";
import { createNodeCard } from "./nodes.js";
import { renderSensors, renderTracks } from "./tables.js";

const POLL_INTERVAL_MS = 500;
/** The timeout of the request for all stored chips, which have up to 10 MB of thumbnails. */
const ALL_CHIPS_TIMEOUT_MS = 30_000;

const filters = getElement("filters");
/** The sequence number up to which chips have been requested. */
let lastChipNumber = 0;
/** The current pause, or null: its `startedAtMs`, and the `chips` up to that time, once they have arrived. */
let pauseState = null;
/** Whether the grid must be cleared and reloaded, as after a filter change. */
let needsGridReset = false;

async function pollState() {
  const isGridReset = needsGridReset && !pauseState;
  needsGridReset = false;
  try {
    const state = await fetchJson("state", { ...getFormValues(filters), after: isGridReset ? 0 : lastChipNumber });
    if (isGridReset && !pauseState) clearChips();
    preserveGridPosition(() => renderState(state));
    await refreshEvents(state.history);
  } catch (error) {
    needsGridReset ||= isGridReset;
    renderSummary({ level: "offline", items: ["No response from the console: everything below is out of date"] });
    console.warn(error);
  }
  setTimeout(pollState, POLL_INTERVAL_MS);
}

function renderState({ summary, nodes, chips, last_chip: latestChipNumber, tracks, cameras }) {
  const hasMultipleNodes = nodes.filter((node) => node.kind !== "detect").length > 1;
  renderSummary(summary);
  patchChildren(getElement("nodes"), nodes.map(createNodeCard));
  renderSensors(nodes, hasMultipleNodes);
  const sensorNames = nodes.flatMap((node) => node.sensors.map((sensor) => sensor.name));
  setSelectOptions(filters.elements.sensor, [...sensorNames, ...(pauseState?.chips ?? []).map((chip) => chip.sensor)]);
  if (pauseState) return;
  const hasOnlyFuse = nodes.some((node) => node.kind === "fuse") && !nodes.some((node) => node.kind === "node");
  addChips(chips, hasOnlyFuse ? "fuse sends no chips. Add its nodes with --connect to see them." : "No chips yet.");
  lastChipNumber = latestChipNumber;
  renderTracks(tracks, hasMultipleNodes);
  renderCameras(cameras);
}

function renderSummary({ level, items }) {
  const text = formatName(items.join(" · "));
  document.body.dataset.level = level;
  document.title = `${["alarm", "offline"].includes(level) ? `⚠ ${text} · ` : ""}chipnode console`;
  patchChildren(getElement("summary"), [new Text(text)]);
}

/** Pause, and copy the server's chips, as it keeps evicting them. */
function startPause() {
  const pause = { startedAtMs: Date.now(), chips: null };
  pauseState = pause;
  pause.request = fetchJson("chips", {}, ALL_CHIPS_TIMEOUT_MS).then(
    ({ chips }) => (pause.chips = chips.filter((chip) => chip.number <= lastChipNumber)),
    console.warn,
  );
}

async function filterPausedChips() {
  const pause = pauseState;
  await pause.request;
  if (pause !== pauseState) return;
  const conditions = Object.entries(getFormValues(filters));
  clearChips();
  if (!pause.chips) return addChips([], "The paused chips are unknown, as the console did not respond.", true);
  const matchingChips = pause.chips.filter((chip) => conditions.every(([key, value]) => chip[key] === value));
  addChips(matchingChips, "No chips before the pause.");
}

syncFormWithUrl(filters, () => (pauseState ? filterPausedChips() : (needsGridReset = true)));
getElement("pause").addEventListener("click", ({ target }) => {
  if (pauseState) {
    pauseState = null;
    needsGridReset = true;
  } else startPause();
  target.textContent = pauseState ? "Resume" : "Pause";
  target.setAttribute("aria-pressed", pauseState !== null);
  getElement("chips-note").hidden = pauseState !== null;
  for (const note of document.querySelectorAll(".paused")) {
    note.textContent = pauseState && `paused at ${formatTime(pauseState.startedAtMs)}`;
  }
});
pollState();
