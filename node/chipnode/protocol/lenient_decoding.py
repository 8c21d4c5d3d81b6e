"""Key-by-key decoding of a chip message that fails strict decoding as `ChipMessage`.

It accepts the encodings that other languages use for the same values. For an invalid message, it recovers the valid
keys, so that the sender can identify the rejected message.
"""

import struct
from typing import Any, get_type_hints

import msgspec
from msgspec import Raw, msgpack

from chipnode.protocol.chips import ChipMessage

DECODE_ERRORS = (msgspec.MsgspecError, RecursionError, TypeError, ValueError, OverflowError)
"""The exceptions that msgspec raises for malformed input."""

_NIL = Raw(b"\xc0")
_TYPE_BY_KEY = get_type_hints(ChipMessage, include_extras=True)
_REQUIRED_KEYS = ("v", "sensor")
_INTEGER_KEYS = ("v", "seq", "shape", "track", "bands", "last_seq", "first_seq", "ended_tracks", "dropped_count")
_RawKeys = msgspec.defstruct("_RawKeys", [(key, Raw, _NIL) for key in _TYPE_BY_KEY])


def decode_leniently(payload: bytes | memoryview, max_bytes: int) -> tuple[ChipMessage, str | None]:
    """Decode each key of a chip message independently.

    Args:
        payload: The msgpack payload.
        max_bytes: The maximum encoded size of a key other than `data`. Larger values are skipped.

    Returns:
        A message with the keys that could be decoded, and a description of the first error, or `None`.
    """
    message = ChipMessage(1, "")
    first_error = None
    try:
        raw_keys = msgpack.decode(payload, type=_RawKeys)
    except DECODE_ERRORS as error:
        return message, str(error)
    for key in _TYPE_BY_KEY:
        raw_value = getattr(raw_keys, key)
        if raw_value == _NIL:
            first_error = first_error or (f"`{key}` is missing" if key in _REQUIRED_KEYS else None)
        elif key == "data" or len(raw_value) <= max_bytes:
            try:
                setattr(message, key, _decode_value(key, raw_value))
            except DECODE_ERRORS as error:
                first_error = first_error or f"`{key}`: {error}"
    return message, first_error


def _decode_value(key: str, raw_value: Raw) -> Any:
    try:
        return msgpack.decode(raw_value, type=_TYPE_BY_KEY[key])
    except msgspec.ValidationError:
        if key != "time_ns" and key not in _INTEGER_KEYS:
            raise
    try:
        value: Any = [_decode_number(item) for item in msgpack.decode(raw_value, type=list[Raw])]
    except msgspec.ValidationError:
        value = _decode_number(raw_value)
    return msgspec.convert(value, _TYPE_BY_KEY[key])


def _decode_number(raw_value: Raw) -> Any:
    """Decode a msgpack timestamp to Unix nanoseconds, an integral float to `int`, and any other value unchanged."""
    content = bytes(raw_value)
    # msgspec rounds timestamps to microseconds, and the decision must echo the exact value.
    if content.startswith(b"\xd6\xff"):
        return int.from_bytes(content[2:]) * 10**9
    if content.startswith(b"\xd7\xff"):
        nanoseconds, seconds = divmod(int.from_bytes(content[2:]), 1 << 34)
        return seconds * 10**9 + nanoseconds
    if content.startswith(b"\xc7\x0c\xff"):
        nanoseconds, seconds = struct.unpack(">Iq", content[3:])
        # The zero time of Go and C# is the year 1, which means that no time was set.
        return seconds * 10**9 + nanoseconds if 0 <= seconds < 1 << 34 else None
    value = msgpack.decode(raw_value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 63 else value
