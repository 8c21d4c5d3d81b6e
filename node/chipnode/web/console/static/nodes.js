// One card for each node: its throughput, outcomes, latency and exits. A `detect` process has only the header.

import { createElement, setCssVariables } from "./dom.js";
import { OUTCOME_TITLES, formatDuration, formatInteger, formatPercent, formatRate, getOutcomeClass } from "./format.js";
import { createBar, createBlock } from "./widgets.js";

const HISTORY_DURATION_S = 60;

const sumValues = (values) => values.reduce((total, value) => total + value, 0);

export function createNodeCard(node) {
  const header = createElement(
    "header",
    createElement("h2", node.name),
    createElement("span.state", describeState(node)),
    node.kind === "detect" && createFrameCounts(node),
    ...node.problems.map((problem) => createElement("span.problem", problem)),
    createElement("span.note", node.endpoint),
  );
  const hasMetrics = ["node", "fuse"].includes(node.kind);
  return createElement(`section.panel.node.${node.state}`, header, hasMetrics && createMetrics(node));
}

function describeState({ state, silent_s: silentS, has_reported: hasReported }) {
  if (state !== "silent") return { live: "Live", connecting: "Connecting", unknown: "Unknown" }[state];
  // The silence of a node that has never reported began before the console started.
  return silentS === null ? "Silent" : `Silent for ${hasReported ? "" : "at least "}${formatDuration(silentS)}`;
}

function createMetrics(node) {
  const { counts, health } = node;
  if (!("received" in counts)) {
    return createElement(
      "p.empty",
      "No message has arrived. Check that the node is running, and that the endpoint and the keys are correct.",
    );
  }
  const details = health ? [createLatencyBlock(health.latency), createExitsBlock(health)] : [];
  return createElement("div.metrics", createThroughputBlock(node), createOutcomesBlock(counts), ...details);
}

/** Create one column of a chart. `fraction` is its height, in [0, 1]. */
const createColumn = (classes, fraction, title = "") =>
  setCssVariables(Object.assign(createElement(`i.${classes}`), { title }), { fraction });

function createFrameCounts({ counts, rate }) {
  const totals = ["frames", "skipped", "damaged", "detections"].map((key) => `${formatInteger(counts[key])} ${key}`);
  return createElement(
    "span.frames",
    createElement("b", formatRate(rate)),
    " frames/s ",
    createElement("span.note", totals.join(" · ")),
  );
}

/** Create the throughput chart. A null in `rates` is a second without a status. */
function createThroughputBlock({ rates, rate, health }) {
  const maxValue = Math.max(...rates);
  const columns = [...Array(HISTORY_DURATION_S).fill(0), ...rates]
    .slice(-HISTORY_DURATION_S)
    .map((value) => (value === null ? createColumn("gap", 1) : createColumn(value ? "" : "zero", value / maxValue)));
  const gapCount = rates.filter((value) => value === null).length;
  return createBlock(
    "Throughput",
    health ? `${formatInteger(health.waiting)} waiting` : "",
    createElement("p.metric-value", createElement("b", formatRate(rate)), " chips/s decided"),
    createElement("div.columns.history", ...columns),
    createElement(
      "div.axis",
      createElement("span", "a minute ago"),
      gapCount > 0 && createElement("b", `${gapCount} s unreported`),
      createElement("span", "now"),
    ),
  );
}

function createOutcomesBlock(counts) {
  const total = counts.received + (counts.lost ?? 0);
  const rows = Object.entries({ ...OUTCOME_TITLES, lost: "Lost" }).map(([key, name]) =>
    createElement(
      `div.outcome-count.${key}.${getOutcomeClass(key)}.${counts[key] ? "" : "none"}`,
      createElement("span", name),
      createElement("span.number", formatInteger(counts[key])),
      createElement("span.number.note", formatPercent(counts[key] / total)),
    ),
  );
  return createBlock("Outcomes", "since start", ...rows);
}

/** Create the latency histogram: a bin up to each edge, one above the last edge, and one for late chips. */
function createLatencyBlock(latency) {
  const { edges_ms: edgesMs, counts, span_s: windowS, budget_ms: budgetMs } = latency;
  const ranges = [...edgesMs.map((edge) => `≤ ${edge} ms`), `> ${edgesMs.at(-1)} ms`];
  const isOverBudget = (index) => budgetMs !== null && edgesMs[index - 1] >= budgetMs;
  const bins = counts.map((count, index) => ({
    count,
    range: ranges[index] ?? "late",
    colourClass: isOverBudget(index) || !ranges[index] ? "over" : "",
  }));
  const maxValue = Math.max(...counts);
  const columns = bins.map((bin) =>
    createColumn(
      bin.count ? bin.colourClass : "zero",
      bin.count / maxValue,
      `${bin.range}: ${formatInteger(bin.count)}`,
    ),
  );
  if (budgetMs !== null) {
    const fraction = getBinPosition(budgetMs, edgesMs) / bins.length;
    columns.push(setCssVariables(createElement("span.budget"), { fraction }));
  }
  const axis = createElement(
    "div.axis",
    createElement("span", `${edgesMs[0]} ms`),
    budgetMs === null ? createElement("span", "no budget") : createElement("span.budget-name", `budget ${budgetMs} ms`),
    createElement("span", "late"),
  );
  return createBlock(
    "Latency",
    `last ${formatDuration(windowS)}`,
    createElement("p.metric-value", ...describeLatency(latency, bins)),
    createElement("div.columns", ...columns),
    axis,
  );
}

/** Return the position of `latencyMs` on the histogram's axis, as a fractional bin index. */
function getBinPosition(latencyMs, edgesMs) {
  const upperEdgeIndex = edgesMs.findIndex((edge) => edge >= latencyMs);
  const lowerEdgeMs = edgesMs[upperEdgeIndex - 1] ?? 0;
  return upperEdgeIndex < 0
    ? edgesMs.length
    : upperEdgeIndex + (latencyMs - lowerEdgeMs) / (edgesMs[upperEdgeIndex] - lowerEdgeMs);
}

/** State whether the budget is met. If that is unknown, describe the bins of the 99th percentile and the median. */
function describeLatency(latency, bins) {
  const { total, budget_ms: budgetMs, is_budget_met: isMet } = latency;
  if (!total) return [createElement("b", "–"), " no chip was decided"];
  const medianText = `median ${bins[latency.median_bin].range}`;
  if (isMet !== null) {
    return [
      createElement(`b.${isMet ? "" : "over"}`, isMet ? "Budget met" : "Budget missed"),
      " ",
      createElement("span", `${formatPercent(latency.on_time_fraction)} on time, ${medianText}`),
    ];
  }
  const budgetText = budgetMs === null ? "" : "; this node does not report whether its budget is met";
  return [createElement("b", bins[latency.tail_bin].range), ` for 99%, ${medianText}${budgetText}`];
}

function createExitsBlock(health) {
  const models = health.exits.map(([model, exitCounts]) =>
    createElement(
      "div.model",
      createElement("p.note", `bundle ${model}`),
      ...exitCounts.map((count, index) => createBar(`Level ${index + 1}`, count / sumValues(exitCounts))),
    ),
  );
  return createBlock("Exits by level", "since start", ...models);
}
