// Small components that several of the console's panels share.

import { createElement, setCssVariables } from "./dom.js";
import { formatPercent } from "./format.js";

/** Create a block of `children` under `title`, with `note` right-aligned in the heading. */
export function createBlock(title, note, ...children) {
  return createElement("div.block", createElement("h3", title, createElement("span", note)), ...children);
}

/** Create a horizontal bar that is labelled `name` and shows `fraction`, in [0, 1]. */
export function createBar(name, fraction, colourClass = "") {
  const gauge = createElement("span.gauge", setCssVariables(createElement(`i.${colourClass}`), { fraction }));
  return createElement(
    "div.bar",
    createElement("span", name),
    gauge,
    createElement("span.number", formatPercent(fraction)),
  );
}

/** Create an image from `base64Data`, or a placeholder if there is no data. */
export function createImage(base64Data, imageFormat = "png") {
  if (!base64Data) return createElement("span.image", "no pixels");
  return Object.assign(createElement("img.image"), { src: `data:image/${imageFormat};base64,${base64Data}`, alt: "" });
}
