"""Decoding and validation of chip messages. Each message is validated once, on receipt."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct, ValidationError, convert, msgpack

from chipnode.geometry.location import Location
from chipnode.geometry.zones import MAX_ZONE_COUNT, MAX_ZONE_NAME_LENGTH
from chipnode.imaging.chips import MAX_BANDS, MAX_PIXELS, MAX_SIDE
from chipnode.protocol.chips import DTYPES, ChipMessage, has_channels, is_per_chip
from chipnode.protocol.lenient_decoding import DECODE_ERRORS, decode_leniently
from chipnode.utils.errors import ChipnodeError

MAX_MESSAGE_BYTES = 64 << 20
MAX_HEADER_BYTES = 1 << 20
"""The maximum size of a message, excluding its `data`."""
MAX_CHIPS_PER_MESSAGE = 4096
MAX_NAME_LENGTH = 256
"""The maximum number of characters in `sensor`, `stream` or `track`."""
MAX_ENDED_TRACKS = 1000
"""The maximum length of `ended_tracks` in one heartbeat."""
MAX_SNAPSHOT_BYTES = 150_000
MAX_META_BYTES = 4096
MAX_META_DEPTH = 16
MAX_COORDINATE = 1e9
"""The maximum absolute value of each number in `box`, in pixels."""
MAX_DETAIL_LENGTH = 300
"""The maximum number of characters in a decision's `detail`."""


class InvalidMessageError(ChipnodeError):
    """The error for a chip message that fails decoding or validation.

    Args:
        reason: The decision's `reason`: `malformed`, `too_large` or `unsupported`.
        detail: The error text, which is truncated to `MAX_DETAIL_LENGTH`.
        message: The rejected message. The `message` attribute keeps its valid keys, and no pixels.
    """

    def __init__(self, reason: str, detail: str, message: ChipMessage | None = None) -> None:
        super().__init__(detail[:MAX_DETAIL_LENGTH])
        self.reason = reason
        self.message = _extract_valid_keys(message or ChipMessage(1, ""))


class _DataField(Struct):
    data: Raw = Raw()


_decode_strictly = msgpack.Decoder(ChipMessage).decode


def decode_chip_message(payload: bytes | memoryview) -> ChipMessage:
    """Decode a chip message. Call `validate_chip_message` before using it.

    Args:
        payload: The msgpack payload. The result's `data` is a view of it.

    Raises:
        InvalidMessageError: `payload` is malformed, or exceeds `MAX_MESSAGE_BYTES` or `MAX_HEADER_BYTES`.
    """
    try:
        # Check the sizes first, because a large header is slow to decode.
        violation = _check_size(payload) if len(payload) > MAX_HEADER_BYTES else None
        if not violation:
            return _decode_strictly(payload)
    except DECODE_ERRORS:
        violation = None
    message, decode_error = decode_leniently(payload, MAX_HEADER_BYTES)
    if not violation and decode_error:
        violation = "malformed", f"not a chip message: {decode_error}"
    if violation:
        raise InvalidMessageError(*violation, message)
    return message


def validate_chip_message(message: ChipMessage) -> None:
    """Check the keys, shape and limits of `message`. Later stages do not check them again.

    Raises:
        InvalidMessageError: A key is missing, malformed, unsupported or too large.
    """
    if violation := _check_message(message):
        raise InvalidMessageError(*violation, message)


Violation = tuple[str, str] | None
"""The `reason` and `detail` of a failed check, or `None` if the check passed."""


def _check_size(payload: bytes | memoryview) -> Violation:
    header_bytes = len(payload) - len(msgpack.decode(payload, type=_DataField).data)
    if len(payload) <= MAX_MESSAGE_BYTES and header_bytes <= MAX_HEADER_BYTES:
        return None
    return (
        "too_large",
        f"the message has {len(payload):,} bytes, {header_bytes:,} of them outside `data`; "
        f"the limits are {MAX_MESSAGE_BYTES:,} and {MAX_HEADER_BYTES:,}",
    )


def _check_message(message: ChipMessage) -> Violation:
    if message.v != 1:
        return "unsupported", f"`v` is {message.v}, but this node supports only version 1"
    if not 0 < len(message.sensor) <= MAX_NAME_LENGTH:
        return _check_name("sensor", message.sensor) or ("malformed", "`sensor` is empty; set it to the sensor's name")
    if violation := _check_name("stream", message.stream):
        return violation
    if message.data is None:
        return ("malformed", "`data` is missing") if message.last_seq is None else _check_heartbeat(message)
    if message.seq is None:
        return "malformed", "`seq` is missing"
    if message.dtype not in DTYPES:
        return "unsupported", f"`dtype` is {message.dtype[:40]!r}; expected one of {', '.join(DTYPES)}"
    if violation := _check_shape(message.shape, message.bands, message.dtype, len(message.data)):
        return violation
    has_no_keys = message.track is message.meta is message.box is message.zones is message.location is None
    if has_no_keys and type(message.time_ns) is not list:
        return None
    for key, check_value in _CHECK_BY_KEY.items():
        if (values := getattr(message, key)) is None:
            continue
        if (is_list := is_per_chip(key, values)) and len(values) != message.chip_count:
            return "malformed", f"`{key}` lists {len(values)} values for {message.chip_count} chips"
        for value in values if is_list else (values,):
            if violation := check_value(key, value):
                return violation
    return None


def _check_heartbeat(message: ChipMessage) -> Violation:
    ended_tracks = message.ended_tracks or ()
    if len(ended_tracks) > MAX_ENDED_TRACKS:
        return "too_large", f"`ended_tracks` lists {len(ended_tracks):,} tracks; the limit is {MAX_ENDED_TRACKS:,}"
    names = [("offline_reason", message.offline_reason), ("model", message.model)]
    for key, name in (*names, *(("ended_tracks", track) for track in ended_tracks)):
        if violation := _check_name(key, name):
            return violation
    if violation := _check_zones("zones", message.zones):
        return violation
    if message.snapshot is None:
        return None
    if len(message.snapshot) > MAX_SNAPSHOT_BYTES:
        return "too_large", f"`snapshot` has {len(message.snapshot):,} bytes; the limit is {MAX_SNAPSHOT_BYTES:,}"
    if message.track is None:
        return "malformed", "`snapshot` is set, but `track` is missing; set it to the track that the snapshot shows"
    return _check_name("track", message.track)


@lru_cache(4096)
def _check_shape(shape: tuple[int, ...], bands: int, dtype: str, data_bytes: int) -> Violation:
    """Check `shape` against `bands`, `dtype` and `data_bytes`. The result is cached, because a feed repeats shapes."""
    if bands > 1 and (len(shape) not in (3, 4) or shape[-1] != bands):
        return "malformed", f"`shape` is {list(shape)}; with `bands` set, expected [h, w, 2] or [n, h, w, 2]"
    if bands == 1 and (has_channels(shape) or (len(shape) == 4 and shape[-1] <= 4)):
        if shape[-1] == MAX_BANDS:
            return "unsupported", f"`shape` is {list(shape)}; if the last axis holds two bands, set `bands` to 2"
        return "unsupported", f"`shape` is {list(shape)}, which is a colour frame; send grey values as [h, w]"
    if (bands == 1 and len(shape) not in (2, 3)) or min(shape) < 1:
        return "malformed", f"`shape` is {list(shape)}; expected [h, w] or [n, h, w], with each size at least 1"
    *batch_shape, height, width = shape if bands == 1 else shape[:-1]
    if math.prod(batch_shape) > MAX_CHIPS_PER_MESSAGE or height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        return (
            "too_large",
            f"`shape` is {list(shape)}; the limits are {MAX_CHIPS_PER_MESSAGE} chips, of {MAX_PIXELS:,} pixels "
            f"and {MAX_SIDE:,} a side",
        )
    if data_bytes != (expected_bytes := math.prod(shape) * DTYPES[dtype].itemsize):
        return (
            "malformed",
            f"`data` has {data_bytes:,} bytes, but `shape` {list(shape)} of {dtype} needs {expected_bytes:,}",
        )
    return None


def _check_name(key: str, name: object) -> Violation:
    if isinstance(name, (str, bytes)):
        return (
            ("too_large", f"`{key}` has {len(name):,} characters; the limit is {MAX_NAME_LENGTH}")
            if len(name) > MAX_NAME_LENGTH
            else None
        )
    if name is None or isinstance(name, (int, float)):
        return None
    return "malformed", f"`{key}` has type {type(name).__name__}; expected a string or a number"


def _check_meta(key: str, meta: object) -> Violation:
    if meta is None or meta == []:
        return None
    if not isinstance(meta, dict):
        return "malformed", f"`{key}` has type {type(meta).__name__}; expected a map"
    containers: list[Any] = [meta]
    for _ in range(MAX_META_DEPTH):
        if any(not isinstance(name, str) for item in containers if isinstance(item, dict) for name in item):
            return "malformed", f"`{key}` has a key that is not a string"
        children = (value for item in containers for value in (item.values() if isinstance(item, dict) else item))
        if not (containers := [value for value in children if isinstance(value, (dict, list))]):
            break
    if containers or len(msgpack.encode(meta)) > MAX_META_BYTES:
        return "too_large", f"`{key}` exceeds {MAX_META_BYTES} bytes or a nesting depth of {MAX_META_DEPTH}"
    return None


def _check_box(key: str, box: object) -> Violation:
    if box is None or (
        isinstance(box, (list, tuple))
        and len(box) == 4
        and all(type(number) in (int, float) and abs(number) <= MAX_COORDINATE for number in box)
        and min(box[2:]) >= 0
    ):
        return None
    return "malformed", f"`{key}` is not four finite numbers [x, y, w, h], with w and h at least 0"


def _check_zones(key: str, zones: object) -> Violation:
    if zones is None:
        return None
    if type(zones) is not list or not all(type(name) is str and name for name in zones):
        return "malformed", f"`{key}` is not a list of non-empty strings"
    if len(zones) > MAX_ZONE_COUNT or any(len(name) > MAX_ZONE_NAME_LENGTH for name in zones):
        return "too_large", f"`{key}` exceeds {MAX_ZONE_COUNT} names, or {MAX_ZONE_NAME_LENGTH} characters in a name"
    return None


def _check_location(key: str, location: object) -> Violation:
    if location is None:
        return None
    try:
        keys = convert(location, Location)
    except ValidationError as error:
        return "malformed", f"`{key}`: {error}"
    return (
        None if ("lat" in keys) == ("lon" in keys) else ("malformed", f"`{key}` needs both `lat` and `lon`, or neither")
    )


_CHECK_BY_KEY: dict[str, Callable[[str, Any], Violation]] = {
    "time_ns": lambda key, time_ns: None,
    "track": _check_name,
    "meta": _check_meta,
    "box": _check_box,
    "zones": _check_zones,
    "location": _check_location,
}
"""The function that checks a single value, for each of `PER_CHIP_KEYS`."""


def _extract_valid_keys(message: ChipMessage) -> ChipMessage:
    """Return the valid keys of a rejected message, which are used for counting and echoed in its decisions."""
    chip_count = (
        message.chip_count
        if 1 <= message.chip_count <= MAX_CHIPS_PER_MESSAGE and not has_channels(message.shape)
        else 1
    )
    # With no pixels, the shape only counts the chips.
    sanitized = ChipMessage(
        1, "" if _check_name("", message.sensor) else message.sensor, message.seq, shape=(chip_count, 0, 0)
    )
    sanitized.stream = None if _check_name("", message.stream) else message.stream
    for key, check_value in _CHECK_BY_KEY.items():
        value = getattr(message, key)
        if not is_per_chip(key, value):
            setattr(sanitized, key, None if check_value(key, value) else value)
        elif len(value) == chip_count:
            setattr(sanitized, key, [None if check_value(key, item) else item for item in value])
    return sanitized
