// A camera's frame, with its zones, its ignored regions and a box around each detection.

import { createElement, setCssVariables } from "./dom.js";
import { createImage } from "./widgets.js";

export function createFrameView(frame) {
  const polygons = [
    ...frame.ignored.map((rings) => createPolygon("ignored", rings)),
    ...frame.zones.map((zone) => createPolygon("zone", zone.rings)),
  ];
  const view = createElement(
    "div.view",
    createImage(frame.picture, "jpeg"),
    createOverlay(frame, ...polygons),
    ...frame.ignored.map((rings) => createPolygonName("ignored", "ignored", rings, frame)),
    ...frame.zones.map((zone) => createPolygonName("zone", zone.name, zone.rings, frame)),
    ...frame.boxes.map((box) => createBoxOutline(box, frame)),
  );
  return setCssVariables(view, { aspect: frame.width / frame.height });
}

/** Create an SVG element that covers a frame, and whose coordinates are that frame's pixels. */
export function createOverlay({ width, height }, ...children) {
  const overlay = createSvgElement("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" });
  overlay.append(...children);
  return overlay;
}

/** Create a path from `rings`, each a list of `[x, y]`. */
export const createPolygon = (className, rings) =>
  createSvgElement("path", { class: className, d: rings.map((ring) => `M${ring.join("L")}Z`).join("") });

function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Create a label at the polygon's vertex that is nearest to the frame's top left corner, within the frame. */
function createPolygonName(className, name, rings, { width, height }) {
  const clamp = (fraction) => Math.min(Math.max(fraction, 0), 0.93);
  const positions = rings.flat().map(([x, y]) => ({ x: clamp(x / width), y: clamp(y / height) }));
  const [position] = positions.sort((a, b) => a.x + a.y - b.x - b.y);
  return position && setCssVariables(createElement(`span.polygon-name.${className}`, name), position);
}

function createBoxOutline({ box: [x, y, boxWidth, boxHeight], confirmed, label }, { width, height }) {
  const colourClass = !confirmed ? "neutral" : label === null ? "cannot_recognize" : "recognized";
  // Position the label on the side of the box that has room for it within the frame.
  const labelSideClasses = `${x > width / 2 ? "right" : ""}.${y < height / 10 ? "below" : ""}`;
  const box = createElement(
    `div.box.${colourClass}.${labelSideClasses}`,
    confirmed && createElement("span", label ?? "unknown"),
  );
  return setCssVariables(box, { x: x / width, y: y / height, w: boxWidth / width, h: boxHeight / height });
}
