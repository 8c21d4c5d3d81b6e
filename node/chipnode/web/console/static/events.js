// The events panel: the filters, the counts by hour and label, and the newest events.

import { ResponseError, fetchJson } from "./api.js";
import { describeOutage, describePosition } from "./descriptions.js";
import {
  createElement,
  getElement,
  getFormValues,
  patchChildren,
  setCssVariables,
  setSelectOptions,
  syncFormWithUrl,
} from "./dom.js";
import { formatInteger, formatTime } from "./format.js";
import { renderRows } from "./tables.js";

const PAGE_SIZE = 30;
/** The server's label for an unknown object. */
const UNKNOWN_LABEL = "<other>";
const TIME_BOUND_TEXTS = { before: "at or before", after: "after" };

const filters = getElement("event-filters");
let rowLimit = PAGE_SIZE;
let maxRowLimit = PAGE_SIZE;
/** The history's version and the query for which the panel was last rendered. */
let renderedKey = null;

const formatDate = (timeMs) => new Date(timeMs).toLocaleDateString("en-GB", { dateStyle: "medium" });
const isToday = (timeMs) => formatDate(timeMs) === formatDate(Date.now());

/** Fetch and render the events, if the history's `version`, the filters or the date have changed. */
export async function refreshEvents({ version, problem, started_ms: startedMs }) {
  getElement("events-problem").hidden = !problem;
  patchChildren(getElement("events-problem"), [createElement("span", problem)]);
  getElement("events-source").textContent = startedMs
    ? `Kept in memory since the console started, ${formatDate(startedMs)} at ${formatTime(startedMs)}.`
    : "The stored events of chipnode alerts, after its filters.";
  const { camera: sensor = "", label = "", zone = "" } = getFormValues(filters);
  const query = { sensor, label, zone, limit: rowLimit, utc_offset_s: -60 * new Date().getTimezoneOffset() };
  const key = JSON.stringify([version, query, formatDate(Date.now())]);
  if (version === null || key === renderedKey) return;
  try {
    renderEvents(await fetchJson("events", query), Boolean(sensor || label || zone));
    renderedKey = key;
  } catch (error) {
    if (!(error instanceof ResponseError)) throw error;
    getElement("events-problem").hidden = false;
    getElement("events-problem").replaceChildren(createElement("span", error.message));
  }
}

function renderEvents({ rows, count, max_limit: maxLimit, hours, filter_values: filterValues }, hasFilters) {
  const emptyText = hasFilters ? "No event matches these filters." : "No events.";
  renderRows("events", rows.map(createEventRow), count, emptyText, mergeRows);
  maxRowLimit = maxLimit;
  getElement("more-events").hidden = rows.length >= Math.min(count, maxLimit);
  setSelectOptions(filters.elements.camera, filterValues.sensor);
  setSelectOptions(filters.elements.label, filterValues.label);
  setSelectOptions(filters.elements.zone, filterValues.zone);
  for (const option of filters.elements.label.options) {
    if (option.value === UNKNOWN_LABEL) option.text = "Unknown object";
  }
  const maxTotal = Math.max(...hours.map((hour) => hour.total));
  getElement("hours-block").hidden = hours.length === 0;
  patchChildren(
    getElement("hours"),
    hours.map((hour) => createHourRow(hour, maxTotal)),
  );
}

/** Give `table` the children `rows`. An unchanged row keeps its element, so that its image is not loaded again. */
function mergeRows(table, rows) {
  const oldRows = new Map([...table.children].map((row) => [row.dataset.id, row]));
  const mergedRows = rows.map((row) => (oldRows.get(row.dataset.id)?.isEqualNode(row) ? oldRows.get(row.dataset.id) : row));
  for (const row of oldRows.values()) if (!mergedRows.includes(row)) row.remove();
  mergedRows.forEach((row, index) => table.children[index] === row || table.insertBefore(row, table.children[index]));
}

function createHourRow({ start_ms: startMs, total, counts }, maxTotal) {
  const labelCounts = counts.map(([label, count]) =>
    createElement(
      "span.label-count",
      createElement("span", label === UNKNOWN_LABEL ? "Unknown object" : label),
      " ",
      createElement("b", formatInteger(count)),
    ),
  );
  return createElement(
    "div.hour",
    createElement(
      "span.hour-start",
      formatTime(startMs).slice(0, 5),
      !isToday(startMs) && createElement("span.note", formatDate(startMs)),
    ),
    createElement(
      "div",
      createElement("div.gauge", setCssVariables(createElement("i"), { fraction: total / maxTotal })),
      createElement("div.label-counts", ...labelCounts),
    ),
    createElement("b.number", formatInteger(total)),
  );
}

function createEventRow(event) {
  const [subject, change, ...notes] = describeEvent(event);
  const row = createElement(
    "tr",
    createElement("td.thumbnail", createEventImage(event)),
    createElement(
      "td.name",
      createElement("span", subject, ` ${change}`),
      ...notes.map((note) => note && createElement("span.note", note)),
    ),
    createElement(
      "td.number",
      event.time_bound && createElement("span.note", TIME_BOUND_TEXTS[event.time_bound]),
      createElement("span", formatTime(event.time_ms)),
      !isToday(event.time_ms) && createElement("span.note", formatDate(event.time_ms)),
    ),
  );
  row.dataset.id = event.id;
  return row;
}

/** Create the event's snapshot or else its thumbnail, as a link to its full size. */
function createEventImage({ id, image_kind: kind, track }) {
  if (!kind) return track !== null && createElement("span.note", "no image");
  const url = `image?${new URLSearchParams({ event: id, kind })}`;
  const image = Object.assign(createElement("img.image"), { loading: "lazy", src: url, alt: `The event's ${kind}` });
  return Object.assign(createElement(`a.${kind}`, image), { href: url, target: "_blank" });
}

/** Return the subject element, the predicate, and any number of notes. */
function describeEvent(event) {
  if (event.event === "dropped") return describeDropEvent(event);
  return event.track === null ? describeOutageEvent(event) : describeObjectEvent(event);
}

function describeDropEvent({ count, reason, node, sensors }) {
  const subject = createElement("b.result.invalid", count ? `${formatInteger(count)} dropped` : "Possible gap");
  return [subject, `(${reason})`, [node, ...sensors].join(" · ")];
}

function describeObjectEvent(event) {
  const { label, track, sensors } = event;
  const colourClass = label === null ? "cannot_recognize" : "recognized";
  const subject = createElement(`b.result.${colourClass}`, label ?? "Unknown object");
  const [change, explanation] = describeObjectChange(event);
  return [subject, change, explanation, describePosition(event), `${sensors.join(", ")} · track ${track}`];
}

function describeObjectChange({ event, reason, cause, node, previous_label: previousLabel, label }) {
  if (event === "start") return ["appeared"];
  if (event === "update" && previousLabel === null) return ["changed its label or zones"];
  if (event === "update" && previousLabel === (label ?? UNKNOWN_LABEL)) return ["changed zones"];
  if (event === "update") return [`was relabelled from ${previousLabel === UNKNOWN_LABEL ? "unknown" : previousLabel}`];
  if (reason === "left") return ["left the zone"];
  if (!cause && reason !== "lost") return ["is gone"];
  const causeText = cause
    ? `${cause.sensors[0] ?? `The node ${cause.node}`} ${describeOutage(cause.reason)}`
    : `The node ${node} stopped reporting it`;
  return ["– contact lost", `${causeText}, so the object may still be there.`];
}

function describeOutageEvent({ event, reason, node, source, sensors: [sensor] }) {
  const name = reason === "unknown_zone" ? source : (sensor ?? node);
  const subject = createElement(`b.result.${event === "online" ? "recognized" : "invalid"}`, name);
  return [subject, event === "online" ? "is back" : describeOutage(reason), sensor && node];
}

syncFormWithUrl(filters, () => (rowLimit = PAGE_SIZE));
getElement("more-events").addEventListener("click", () => (rowLimit = Math.min(2 * rowLimit, maxRowLimit)));
