"""Loss counting from gaps in sequence numbers, which are untrusted input."""

MAX_SEQUENCE_GAP = 1 << 32
"""The largest gap in `seq` that counts as a loss. A larger gap is a renumbering, such as from a clock."""

MAX_COUNT = (1 << 53) - 1
"""The value at which counts saturate: the largest integer that all msgpack and JSON decoders represent exactly."""


def add_sequence_gap(lost_count: int, gap: int) -> int:
    """Return `lost_count + gap`, capped at `MAX_COUNT`. A `gap` outside (0, `MAX_SEQUENCE_GAP`] is ignored."""
    return min(lost_count + gap, MAX_COUNT) if 0 < gap <= MAX_SEQUENCE_GAP else lost_count
