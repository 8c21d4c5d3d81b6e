"""Building, decoding and validating chip messages."""

import msgpack
import numpy as np
import pytest

from chipnode.protocol import chips, validation
from chipnode.protocol.messages import CHIP_TOPIC, DecisionMessage, build_topic, encode_message
from chipnode.protocol.validation import InvalidMessageError
from tests.harness import make_chip_map

TWO_CHIPS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


def decode_and_validate(message):
    decoded = validation.decode_chip_message(msgpack.packb(message))
    validation.validate_chip_message(decoded)
    return decoded


def make_nested_map(depth):
    return {"inner": make_nested_map(depth - 1)} if depth else 0


def test_build_chip_message_encodes_documented_bytes():
    message = chips.build_chip_message(np.array([[1, 258]], ">u2"), "r", 7)
    assert encode_message(message) == (
        b"\xde\x00\x06\xa1v\x01\xa6sensor\xa1r\xa3seq\x07\xa5shape\x92\x01\x02"
        b"\xa5dtype\xa6uint16\xa4data\xc4\x04\x01\x00\x02\x01"
    )
    assert build_topic(CHIP_TOPIC, "mast 1/é") == b"chip/mast%201%2F%C3%A9/"


@pytest.mark.parametrize("dtype", chips.DTYPES)
def test_decode_preserves_dtype_and_ignores_unknown_keys(dtype):
    assert np.array_equal(
        decode_and_validate(make_chip_map(TWO_CHIPS.astype(dtype), novelty=[1])).get_pixels(), TWO_CHIPS
    )


def test_slice_chips_selects_per_chip_values():
    second_chip = decode_and_validate(
        make_chip_map(TWO_CHIPS, 10, time_ns=[5, 6], track="t", meta=[None, {"a": 1}])
    ).slice_chips(1, 2)
    assert (second_chip.seq, second_chip.time_ns, second_chip.track, second_chip.meta) == (11, 6, "t", {"a": 1})
    assert np.array_equal(second_chip.get_pixels(), TWO_CHIPS[1:])


def test_slice_chips_handles_shared_and_per_chip_boxes():
    four_chips = np.zeros((4, 6, 6), np.uint8)
    assert decode_and_validate(make_chip_map(four_chips, box=[1, 2, 3, 4.5])).slice_chips(2, 3).box == [1, 2, 3, 4.5]
    message = decode_and_validate(make_chip_map(four_chips, box=[None, [0, 0, 1, 1], [-1, 2, 3, 4], None]))
    assert [message.slice_chips(index, index + 1).box for index in (0, 2)] == [None, [-1, 2, 3, 4]]


@pytest.mark.parametrize("shape", [(9, 7, 2), (3, 9, 7, 2)])
def test_build_chip_message_puts_bands_on_last_axis(shape):
    pixels = np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)
    message = decode_and_validate(msgpack.unpackb(encode_message(chips.build_chip_message(pixels, "radar", 0))))
    last_chip = message.slice_chips(message.chip_count - 1, message.chip_count)
    assert np.array_equal(message.get_pixels(), pixels.reshape(-1, 9, 7, 2))
    assert np.array_equal(last_chip.get_pixels(), message.get_pixels()[-1:])
    with pytest.raises(InvalidMessageError, match="`bands`") as error_info:
        decode_and_validate(make_chip_map(pixels))
    assert error_info.value.message.chip_count == 1


@pytest.mark.parametrize("time_ns", [1_900_000_000_000_000_000, 1_900_000_000_123_456_789])
def test_decode_reads_timestamp_with_nanosecond_precision(time_ns):
    timestamp = msgpack.Timestamp.from_unix_nano(time_ns)
    assert decode_and_validate(make_chip_map(TWO_CHIPS, time_ns=timestamp)).time_ns == time_ns
    assert decode_and_validate(
        make_chip_map(TWO_CHIPS, time_ns=[timestamp, msgpack.Timestamp(-62135596800)])
    ).time_ns == [time_ns, None]


def test_decode_accepts_integral_floats_and_nil_values():
    plain_map = make_chip_map(TWO_CHIPS, 2**40, track=[2**35, "t"], first_seq=3)
    float_values = {"v": 1.0, "seq": 2.0**40, "shape": [2.0, 3.0, 4.0], "track": [2.0**35, "t"], "first_seq": 3.0}
    nil_values = dict.fromkeys(chips.ChipMessage.__struct_fields__)
    assert (
        encode_message(decode_and_validate(plain_map | float_values))
        == encode_message(decode_and_validate(nil_values | plain_map))
        == encode_message(decode_and_validate(plain_map))
    )
    assert decode_and_validate(nil_values | {"v": 1, "sensor": "radar", "last_seq": 4.0}).last_seq == 4
    for meta in [], [[], []]:
        assert decode_and_validate(plain_map | {"meta": meta}).slice_chips(1, 2).meta == []


@pytest.mark.parametrize(
    ("overrides", "reason", "detail_pattern"),
    [
        ({"v": 2}, "unsupported", "`v`.* 2"),
        ({"v": None}, "malformed", "`v`"),
        ({"v": 1.5}, "malformed", "`v`"),
        ({"first_seq": "3"}, "malformed", "`first_seq`"),
        ({"bands": 3}, "malformed", "`bands`"),
        ({"dtype": "object"}, "unsupported", "`dtype`"),
        ({"data": b"short"}, "malformed", "`data`.* 5 .* 24"),
        ({"data": "text"}, "malformed", "data"),
        ({"data": None}, "malformed", "`data`"),
        ({"shape": [2, 0, 4], "data": b""}, "malformed", "`shape`"),
        ({"shape": [2, -3, -4]}, "malformed", "`shape`"),
        ({"shape": [2, 5000, 5000]}, "too_large", "`shape`.*5000"),
        ({"track": ["one"]}, "malformed", "`track`.* 1 .* 2 "),
        ({"track": "t" * 257}, "too_large", "`track`"),
        ({"box": [1, 2, 3]}, "malformed", "`box`"),
        ({"box": [1, 2, -3, 4]}, "malformed", "`box`"),
        ({"box": [1, 2, 3, float("nan")]}, "malformed", "`box`"),
        ({"box": [[1, 2, 3, 4]]}, "malformed", "`box`.* 1 .* 2 "),
        ({"stream": [1]}, "malformed", "`stream`"),
        ({"budget_ms": float("nan")}, "malformed", "budget_ms"),
        ({"time_ns": float("inf")}, "malformed", "time_ns"),
        ({"meta": "text"}, "malformed", "`meta`.* str"),
        ({"meta": {"a": [{1: 2}]}}, "malformed", "`meta`"),
        ({"meta": {"a": "x" * 5000}}, "too_large", "`meta`"),
        ({"meta": make_nested_map(17)}, "too_large", "`meta`"),
        ({"meta": {"a": [0] * (1 << 20)}}, "too_large", "`data`.*1,048,576"),
    ],
)
def test_validate_rejects_invalid_message_and_keeps_valid_keys(overrides, reason, detail_pattern):
    with pytest.raises(InvalidMessageError, match=detail_pattern) as error_info:
        decode_and_validate(make_chip_map(TWO_CHIPS, 40) | overrides)
    rejected = error_info.value.message
    assert (error_info.value.reason, rejected.sensor, rejected.seq, rejected.chip_count, rejected.meta) == (
        reason,
        "radar",
        40,
        2,
        None,
    )


def test_validate_counts_oversized_batch_as_one_chip():
    with pytest.raises(InvalidMessageError) as error_info:
        decode_and_validate(make_chip_map(TWO_CHIPS) | {"shape": [10**12, 1, 1]})
    assert (error_info.value.reason, error_info.value.message.chip_count) == ("too_large", 1)


def test_validate_counts_colour_frame_as_one_chip():
    with pytest.raises(InvalidMessageError, match=r"\[96, 96, 3\]") as error_info:
        decode_and_validate(make_chip_map(np.zeros((96, 96, 3), np.uint8)))
    assert (error_info.value.reason, error_info.value.message.chip_count) == ("unsupported", 1)


def test_slice_chips_handles_shared_and_per_chip_zones_and_locations():
    location = {"lat": 1.5, "lon": -180}
    shared = decode_and_validate(make_chip_map(TWO_CHIPS, zones=["a", "b"], location=location | {"height": 3}))
    assert not shared.has_per_chip_values
    assert (shared.slice_chips(1, 2).zones, shared.slice_chips(1, 2).location) == (["a", "b"], location)
    message = decode_and_validate(make_chip_map(TWO_CHIPS, zones=[[], ["b"]], location=[None, location]))
    assert message.has_per_chip_values
    decisions = [DecisionMessage("late"), DecisionMessage("late")]
    for index, decision in enumerate(decisions):
        message.slice_chips(index, index + 1).copy_keys_to([decision], "north")
    first, second = (msgpack.unpackb(encode_message(decision)) for decision in decisions)
    assert (first["zones"], "location" in first, second["zones"], second["location"]) == ([], False, ["b"], location)


@pytest.mark.parametrize(
    "keys",
    [
        {"zones": "gate"},
        {"zones": ["gate", 1]},
        {"zones": [["gate"]]},
        {"zones": ["x" * 65]},
        {"location": "gate"},
        {"location": {"lat": 1.0}},
        {"location": {"lat": 91, "lon": 0}},
        {"location": {"bearing_deg": float("nan")}},
    ],
)
def test_validate_rejects_invalid_zones_or_location(keys):
    with pytest.raises(InvalidMessageError, match=next(iter(keys))) as error:
        decode_and_validate(make_chip_map(TWO_CHIPS, **keys))
    assert (error.value.message.zones, error.value.message.location, error.value.message.seq) == (None, None, 0)
