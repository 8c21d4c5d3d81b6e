"""The console's camera tiles: each camera's latest frame, or the reason that it has none."""

from collections.abc import Collection, Mapping

from msgspec import structs

from chipnode.protocol.messages import FrameBox, FrameMessage
from chipnode.web.server import JsonObject

MAX_CAMERAS = 64
"""The maximum number of cameras whose frames are stored."""

TrackLabels = Mapping[tuple[str, str], str | None]
"""The confirmed label of each object, by sensor and track. It is `None` for an unknown object."""


class CameraFrames:
    """The latest frame of each camera."""

    def __init__(self) -> None:
        self._frames: dict[str, tuple[float, FrameMessage]] = {}

    def add(self, frame: FrameMessage, now: float) -> None:
        """Store `frame`, received at `now`, unless it is from a camera beyond `MAX_CAMERAS`."""
        if frame.sensor in self._frames or len(self._frames) < MAX_CAMERAS:
            self._frames[frame.sensor] = now, frame

    def clear(self) -> None:
        """Discard the frames, which would be out of date when a page next opens."""
        self._frames.clear()

    def to_json(
        self, now: float, states: Mapping[str, str | None], labels: TrackLabels, node_sensors: Collection[str]
    ) -> list[JsonObject]:
        """Serialize a tile for each camera, sorted by name.

        Args:
            now: The current time, on the clock passed to `add`.
            states: The `cameras` of the detectors' statuses. Each has a tile, even without a frame.
            labels: The labels that live nodes have confirmed.
            node_sensors: The sensors of the live nodes. Another camera's boxes have only the labels of `detect`.
        """
        tiles = []
        for sensor in sorted({*self._frames, *[*states][:MAX_CAMERAS]}):
            tile: JsonObject = {"sensor": sensor, "state": states.get(sensor), "picture": None, "lacks_labels": False}
            if sensor in self._frames:
                received_at, frame = self._frames[sensor]
                boxes = [_serialize_box(box, frame, labels) for box in frame.boxes]
                has_labels = frame.has_labels or sensor in node_sensors or any(box["confirmed"] for box in boxes)
                tile |= structs.asdict(frame) | {
                    "boxes": boxes,
                    "age_s": now - received_at,
                    "lacks_labels": not has_labels,
                }
            tiles.append(tile)
        return tiles


def _serialize_box(box: FrameBox, frame: FrameMessage, labels: TrackLabels) -> JsonObject:
    if frame.has_labels:
        return {"box": box.box, "confirmed": True, "label": box.label}
    key = frame.sensor, box.track or ""
    return {"box": box.box, "confirmed": key in labels, "label": labels.get(key)}
