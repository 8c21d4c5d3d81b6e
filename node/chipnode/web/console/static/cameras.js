// The camera panel: each camera's latest frame, or a grey tile with the reason that it has none.

import { describeOutage } from "./descriptions.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import { formatDuration } from "./format.js";
import { createFrameView } from "./frame_view.js";
import { openPolygonEditor } from "./polygon_editor.js";

/** A frame older than this is greyed out, so that it is not mistaken for live video. */
const STALE_FRAME_AGE_S = 3;
const STATE_TEXTS = new Map([
  [null, null],
  ["finished", "has finished"],
  ["unknown", "is unknown, as its detector is silent"],
]);

let displayedCameras = [];

export function renderCameras(cameras) {
  displayedCameras = cameras;
  getElement("cameras-panel").hidden = cameras.length === 0;
  patchChildren(getElement("cameras"), cameras.map(createCameraTile));
}

function createCameraTile(camera) {
  const { sensor, state, picture, age_s: ageS } = camera;
  const isStale = !picture || ageS > STALE_FRAME_AGE_S;
  const stateText = STATE_TEXTS.has(state) ? STATE_TEXTS.get(state) : describeOutage(state);
  const warnings = [
    picture && isStale && `No frame for ${formatDuration(ageS)}.`,
    camera.lacks_labels && "Labels are unknown: no connected node receives this camera.",
  ];
  const drawButton = createElement("button.draw", "Draw a zone");
  return createElement(
    "figure.camera",
    createElement(
      `div.frame.${isStale ? "stale" : ""}`,
      picture ? createFrameView(camera) : createElement("div.view.no-frame", "No frame"),
    ),
    createElement(
      "figcaption",
      createElement("span.camera-name", createElement("span", sensor), stateText && createElement("b", ` ${stateText}`)),
      Object.assign(drawButton, { type: "button", value: sensor, disabled: !picture }),
    ),
    ...warnings.map((warning) => warning && createElement("p.warning", warning)),
  );
}

// The listener is on the panel, because `patchChildren` keeps old buttons in place of equal new ones.
getElement("cameras").addEventListener("click", ({ target }) => {
  if (target.matches(".draw")) openPolygonEditor(displayedCameras.find((camera) => camera.sensor === target.value));
});
