"""The chip message, which a feed sends to a node. See docs/reference/wire.md."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import UNSET, Meta, Struct
from msgspec.structs import replace

from chipnode.geometry.location import Location
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import MAX_BANDS, amplitude, to_chip
from chipnode.protocol.messages import DecisionMessage
from chipnode.recognition.track_policy import Motion

DTYPES = {
    name: np.dtype(name).newbyteorder("<") for name in ("uint8", "uint16", "int16", "float32", "float64", "complex64")
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

PER_CHIP_KEYS = ("time_ns", "track", "meta", "box", "zones", "location")
"""The keys that hold one value for the whole message, or a list with one value for each chip."""

Seq = Annotated[int, Meta(ge=0, le=1 << 62)]
Timestamp = int | Annotated[float, Meta(ge=0, le=1e19)] | None
Identifier = str | int | None


class ChipMessage(Struct, omit_defaults=True, gc=False):
    """A message with one or more chips. docs/reference/wire.md describes each key.

    With `last_seq` and no `data`, it is a heartbeat that reports the last sequence number sent. The keys from
    `ended_tracks` on are read only from a heartbeat.
    """

    v: int
    sensor: str
    seq: Seq | None = None
    stream: Any = None
    shape: Annotated[tuple[int, ...], Meta(max_length=8)] = ()
    dtype: str = ""
    data: memoryview | None = None
    time_ns: Timestamp | list[Timestamp] = None
    modality: str | None = None
    track: Identifier | list[Identifier] = None
    budget_ms: Annotated[float, Meta(gt=0)] | None = None
    meta: Any = None
    box: Any = None
    bands: Annotated[int, Meta(ge=1, le=MAX_BANDS)] = 1
    last_seq: Annotated[int, Meta(ge=-1, le=1 << 62)] | None = None
    first_seq: Seq | None = None
    moving: bool | None = None
    zones: Any = None
    location: Location | list[Location | None] | None = None
    motion: Motion | None = None
    ended_tracks: list[str | int] | None = None
    offline_reason: str | None = None
    finished: bool | None = None
    dropped_count: Seq | None = None
    model: str | None = None
    snapshot: bytes | None = None
    interrupted: bool | None = None
    keep_tracks: bool | None = None

    @property
    def chip_count(self) -> int:
        """The number of chips: the first axis of `shape` for a batch, and otherwise 1."""
        return self.shape[0] if len(self.shape) == (3 if self.bands == 1 else 4) else 1

    @property
    def chip_shape(self) -> tuple[int, ...]:
        """The shape of one chip: `(h, w)`, or `(h, w, bands)`."""
        return self.shape[-2:] if self.bands == 1 else self.shape[-3:]

    @property
    def has_per_chip_values(self) -> bool:
        """Whether any of `PER_CHIP_KEYS` holds a list with one value per chip."""
        if self.track is self.meta is self.box is self.zones is self.location is None:
            return type(self.time_ns) is list
        return any(is_per_chip(key, getattr(self, key)) for key in PER_CHIP_KEYS)

    def get_pixels(self) -> ImageArray:
        """Return the chips of a validated message as a view of `data`: `[n, h, w]` or `[n, h, w, bands]`."""
        return np.ndarray((self.chip_count, *self.chip_shape), DTYPES[self.dtype], self.data)

    def slice_chips(self, start: int, stop: int) -> ChipMessage:
        """Return a message with a range of this message's chips, without copying `data`.

        Args:
            start: The index of the first chip. A key with per-chip values takes the value at this index.
            stop: The index after the last chip.
        """
        chip_bytes = len(self.data or b"") // self.chip_count
        chip_shape = self.chip_shape
        time_ns = self.time_ns
        track = self.track
        meta = self.meta
        box = self.box
        zones = self.zones
        location = self.location
        return ChipMessage(
            self.v,
            self.sensor,
            None if self.seq is None else self.seq + start,
            self.stream,
            chip_shape if chip_shape == self.shape else (stop - start, *chip_shape),
            self.dtype,
            self.data and self.data[start * chip_bytes : stop * chip_bytes],
            time_ns[start] if isinstance(time_ns, list) else time_ns,
            self.modality,
            track[start] if isinstance(track, list) else track,
            self.budget_ms,
            meta[start] if is_per_chip("meta", meta) else meta,
            box[start] if is_per_chip("box", box) else box,
            self.bands,
            None,
            None,
            self.moving,
            zones[start] if zones and is_per_chip("zones", zones) else zones,
            location[start] if type(location) is list else location,
            self.motion,
        )

    def clear_per_chip_keys(self) -> ChipMessage:
        """Return a copy in which all of `PER_CHIP_KEYS` are `None`."""
        return replace(self, **dict.fromkeys(PER_CHIP_KEYS))

    def copy_keys_to(self, decisions: Iterable[DecisionMessage], node: str) -> None:
        """Copy this message's keys into its chips' decisions.

        If `has_per_chip_values` is true, split the message with `slice_chips` first.

        Args:
            decisions: One decision per chip, in order. They are modified in place, and get consecutive `seq` values.
            node: The name of the node that made the decisions.
        """
        seq = self.seq
        moving = self.moving
        zones = self.zones
        location: Any = self.location
        has_optional_keys = moving is not None or zones is not None or location is not None
        for decision in decisions:
            decision.sensor = self.sensor or None
            decision.seq = seq
            decision.stream = self.stream
            decision.time_ns = self.time_ns
            decision.track = self.track
            decision.meta = self.meta
            decision.box = self.box
            decision.node = node
            if has_optional_keys:
                decision.moving = UNSET if moving is None else moving
                decision.zones = UNSET if zones is None else zones
                decision.location = location or UNSET
            if seq is not None:
                seq += 1


def is_per_chip(key: str, value: Any) -> bool:
    """Return whether `value`, the value of `key`, is a list with one item per chip.

    A list of numbers is a single `box`, and a list of strings a single `zones`. An empty list is a single `zones`, and
    a single `meta`, because Lua and PHP encode an empty map as an empty list.
    """
    if type(value) is not list:
        return False
    if not value:
        return key not in ("meta", "zones")
    if key == "zones":
        return type(value[0]) is not str
    return key != "box" or not isinstance(value[0], (int, float))


def has_channels(shape: Sequence[int]) -> bool:
    """Return whether `shape` is one image `[h, w, channels]`, rather than a batch of very narrow chips."""
    return len(shape) == 3 and shape[2] <= 4 < min(shape[:2])


def build_chip_message(pixels: ImageArray, sensor: str, seq: int, **keys: Any) -> ChipMessage:
    """Build a chip message from an array. The message is not validated.

    Args:
        pixels: One chip `[h, w]` or a batch `[n, h, w]`, optionally with two bands on a last axis. A dtype that is not
            in `DTYPES` is converted with `amplitude`.
        sensor: The name of the sensor.
        seq: The sequence number of the first chip.
        **keys: Optional fields of `ChipMessage`, such as `track`.
    """
    # The wire format has no mask, so masked pixels are replaced here.
    if isinstance(pixels, np.ma.MaskedArray):
        pixels = to_chip(pixels) if pixels.ndim == 2 or has_channels(pixels.shape) else pixels.filled(0)
    pixels = np.asarray(pixels)
    if pixels.dtype not in _DTYPE_NAMES:
        pixels = pixels.astype(DTYPES[pixels.dtype.name]) if pixels.dtype.name in DTYPES else amplitude(pixels)
    if pixels.shape[-1:] == (MAX_BANDS,) and (pixels.ndim == 4 or has_channels(pixels.shape)):
        keys.setdefault("bands", MAX_BANDS)
    data = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8).data
    return ChipMessage(1, sensor, seq, shape=pixels.shape, dtype=_DTYPE_NAMES[pixels.dtype], data=data, **keys)
