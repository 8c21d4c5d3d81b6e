// Descriptions of outages and positions that several panels share.

const OUTAGE_TEXTS = new Map([
  ["silent", "is silent"],
  ["unusable", "sends only late or invalid chips"],
  ["black", "shows a black image"],
  ["saturated", "shows a saturated image"],
  ["frozen", "is frozen"],
  ["covered", "is covered"],
  ["format", "sends frames that the bundle cannot use"],
  ["unreadable", "has a damaged file"],
  ["unknown_zone", "is defined by no camera"],
]);

/** Return the predicate for an outage's `reason`, as in "gate is silent". */
export const describeOutage = (reason) => OUTAGE_TEXTS.get(reason) ?? `is offline (${reason})`;

/** Describe the `zones` and the `location` of an event, track or chip. Return "" if it has neither. */
export function describePosition({ zones, location }) {
  const { lat, lon, bearing_deg: bearingDeg, elevation_deg: elevationDeg } = location ?? {};
  return [
    zones?.length && `in ${zones.join(", ")}`,
    lat !== undefined && `lat\u00a0${lat.toFixed(6)}, lon\u00a0${lon?.toFixed(6)}`,
    bearingDeg !== undefined && `bearing\u00a0${bearingDeg.toFixed(1)}°`,
    elevationDeg !== undefined && `elevation\u00a0${elevationDeg.toFixed(1)}°`,
  ]
    .filter(Boolean)
    .join(" · ");
}
