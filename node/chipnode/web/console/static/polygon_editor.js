// The dialog in which an operator clicks out a polygon on a still frame, and copies it as a setting.

import { ResponseError, fetchJson } from "./api.js";
import { createElement, getElement, setCssVariables } from "./dom.js";
import { createFrameView, createOverlay, createPolygon } from "./frame_view.js";

const MIN_VERTEX_COUNT = 3;
/** A click this close to the frame's edge, in CSS pixels, is on the edge. */
const EDGE_DISTANCE_PX = 8;

const dialog = getElement("editor");
const canvas = getElement("editor-frame");
const form = getElement("editor-form");
let frame = null;
/** The polygon's vertices, each `[x, y]` in pixels of the original frame. */
let vertices = [];
/** The number of the latest request for the settings. The response to an earlier one is discarded. */
let requestNumber = 0;

export function openPolygonEditor(camera) {
  frame = camera;
  vertices = [];
  getElement("editor-title").replaceChildren("Draw on ", createElement("span", camera.sensor));
  setCssVariables(canvas, { aspect: frame.width / frame.height });
  renderPolygon();
  dialog.showModal();
}

function renderPolygon() {
  const view = createFrameView({ ...frame, boxes: [] });
  view.append(
    createOverlay(frame, createPolygon("draft", vertices.length ? [vertices] : [])),
    ...vertices.map(([x, y]) => setCssVariables(createElement("i.vertex"), { x: x / frame.width, y: y / frame.height })),
  );
  // The image is kept, because a new element would be blank until it is decoded.
  const previousImage = canvas.querySelector("img");
  if (previousImage?.src === view.firstChild.src) view.firstChild.replaceWith(previousImage);
  canvas.replaceChildren(view);
  form.elements.undo.disabled = vertices.length === 0;
  form.elements.clear.disabled = vertices.length === 0;
  refreshSettings();
}

/** Request the settings from the server, which validates the polygon as `detect` would. */
async function refreshSettings() {
  const { option, zone } = form.elements;
  const currentNumber = ++requestNumber;
  zone.disabled = option.value !== "zone";
  if (vertices.length < MIN_VERTEX_COUNT) return renderSettings({}, "Click at least three vertices, in order.");
  const query = { option: option.value, sensor: frame.sensor, name: zone.value.trim(), vertices: vertices.join() };
  const result = await fetchJson("setting", query).catch((error) => error);
  if (currentNumber !== requestNumber) return;
  if (!(result instanceof Error)) return renderSettings(result, "Add one of these to detect, and restart it.");
  renderSettings({}, result instanceof ResponseError ? `Invalid: ${result.message}` : "No response from the console.");
}

function renderSettings(settings, message) {
  for (const button of form.querySelectorAll(".copy")) {
    form.elements[button.value].value = settings[button.value] ?? "";
    button.disabled = !settings[button.value];
  }
  showMessage(message, vertices.length >= MIN_VERTEX_COUNT && !settings.toml);
}

function showMessage(message, isWarning) {
  getElement("editor-message").replaceChildren(createElement(`span.${isWarning ? "warning" : ""}`, message));
}

/** Convert an `offsetPx` within a displayed length of `lengthPx` to a pixel of a frame that is `frameLength` long. */
function toFrameCoordinate(offsetPx, lengthPx, frameLength) {
  if (offsetPx < EDGE_DISTANCE_PX) return 0;
  return offsetPx > lengthPx - EDGE_DISTANCE_PX ? frameLength : Math.round((offsetPx / lengthPx) * frameLength);
}

canvas.addEventListener("click", ({ clientX, clientY }) => {
  const { left, top, width, height } = canvas.getBoundingClientRect();
  const vertex = [
    toFrameCoordinate(clientX - left, width, frame.width),
    toFrameCoordinate(clientY - top, height, frame.height),
  ];
  if (vertices.some((other) => other.join() === vertex.join())) return;
  vertices.push(vertex);
  renderPolygon();
});
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", refreshSettings);
form.elements.undo.addEventListener("click", () => {
  vertices.pop();
  renderPolygon();
});
form.elements.clear.addEventListener("click", () => {
  vertices = [];
  renderPolygon();
});
for (const button of form.querySelectorAll(".copy")) {
  button.addEventListener("click", () => {
    form.elements[button.value].select();
    // `navigator.clipboard` exists only on HTTPS and loopback, whereas this also works over HTTP on a LAN.
    const isCopied = document.execCommand("copy");
    showMessage(isCopied ? "Copied." : "The browser denied the copy. Copy the selected text yourself.", !isCopied);
  });
}
