"""The entries of a recording: chip messages with their arrival times and decisions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple, Self

from msgspec import Meta, Struct, msgpack
from msgspec.structs import astuple

from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import DecisionMessage
from chipnode.protocol.validation import validate_chip_message

FORMAT_NAME = "chipnode-recording"
FORMAT_VERSION = 1

MAX_TIME_NS = (1 << 63) - 1
UnixTimeNs = Annotated[int, Meta(ge=0, le=MAX_TIME_NS)]
"""A Unix time in nanoseconds that fits a signed 64-bit integer."""


class BundleSummary(Struct, frozen=True, omit_defaults=True, gc=False):
    """The properties of the bundle that classified an entry's chips, as far as labelling and retraining need them."""

    modality: str
    classes: tuple[str, ...]
    """The labels that the bundle can give."""
    scale: str = "linear"
    has_detector: bool = False


class RecordedChip(NamedTuple):
    """A single chip of a `RecordingEntry`."""

    message: ChipMessage
    decision: DecisionMessage | None
    arrival_ns: int
    bundle: BundleSummary | None = None


class RecordingEntry(ChipMessage, gc=False):
    """A chip message with `arrival_ns`, `decisions` and `bundle`. A reader that ignores them sees a chip message.

    An entry with no `data` represents a message that the node rejected as invalid, and has decisions but no pixels.
    """

    arrival_ns: UnixTimeNs = 0
    decisions: Sequence[DecisionMessage] = ()
    """The decision on each chip; empty if the entry was recorded from a feed."""
    bundle: BundleSummary | None = None
    """`None` if no bundle classified the chips."""

    @classmethod
    def from_message(
        cls,
        message: ChipMessage,
        arrival_ns: int,
        decisions: Sequence[DecisionMessage] = (),
        bundle: BundleSummary | None = None,
    ) -> Self:
        """Create an entry that shares the fields of `message`.

        Args:
            message: The chip message.
            arrival_ns: The Unix time at which it was received.
            decisions: One decision per chip, or none.
            bundle: The bundle that made `decisions`.
        """
        return cls(*astuple(message), arrival_ns, decisions, bundle)  # type: ignore[call-arg]

    def to_message(self) -> ChipMessage:
        """Return the chip message, without `arrival_ns`, `decisions` and `bundle`."""
        return ChipMessage(*astuple(self)[:-3])

    def get_chip(self, index: int) -> RecordedChip:
        """Return the chip at `index`, with its decision if one was recorded."""
        return RecordedChip(
            self.slice_chips(index, index + 1),
            self.decisions[index] if self.decisions else None,
            self.arrival_ns,
            self.bundle,
        )

    def iter_chips(self) -> Iterator[RecordedChip]:
        """Iterate over the chips in order."""
        return map(self.get_chip, range(self.chip_count))


_decode_payload = msgpack.Decoder(RecordingEntry).decode


def decode_entry(payload: bytes | memoryview) -> RecordingEntry:
    """Decode and validate the entry in a msgpack `payload`.

    Raises:
        ValueError: The payload is malformed, its chip message is invalid, or its decision count is wrong.
    """
    try:
        entry = _decode_payload(payload)
    except (RecursionError, TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    if entry.data is not None:
        validate_chip_message(entry)
    if (entry.decisions or entry.data is None) and len(entry.decisions) != entry.chip_count:
        raise ValueError(f"the entry has {len(entry.decisions)} decisions for {entry.chip_count} chips")
    return entry
