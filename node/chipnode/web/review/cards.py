"""Grouping of recorded chips into cards: one per track, and one per cluster of similar untracked chips."""

import hashlib
import math
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from chipnode.imaging.arrays import FloatArray
from chipnode.protocol.messages import DecisionMessage
from chipnode.recognition.bundle import Modality
from chipnode.recording.entry import RecordedChip
from chipnode.recording.extraction import format_arrival_time, slugify
from chipnode.recording.track_results import TrackResult
from chipnode.tracking.fusion import MAX_SENSORS
from chipnode.tracking.store import DEFAULT_TRACK_EXPIRY_S, MAX_TRACKS, TrackStore
from chipnode.utils.expiring_dict import ExpiringDict
from chipnode.web.review.similarity import DESCRIPTOR_LENGTH, DiverseSampler, compute_chip_descriptor

MIN_CLUSTER_SIMILARITY = 0.9
"""The minimum correlation with a cluster's first chip for joining it. Lower values mix classes in a cluster."""
_MAX_SIZE_RATIO = 1.35
"""The maximum ratio between a chip's height or width and that of its cluster's first chip."""
_MAX_OPEN_CLUSTERS = 512
"""The number of most recently updated clusters that a chip is compared with. It bounds the cost per chip."""

CardOutcome = Literal["cannot_recognize", "undecided", "recognized"]
"""A card's outcomes, in review order. A card is `undecided` if each chip is late, invalid or has no decision."""


class ChipLocation(NamedTuple):
    """The location of one chip in a recording. Locations sort in write order."""

    file_index: int
    offset: int
    record_index: int
    """`offset` and `record_index` are the entry's `RecordPosition` in the file."""
    row_index: int


class CardChip(NamedTuple):
    """One of the chips that a card shows."""

    location: ChipLocation
    sensor: str
    seq: int | None
    arrival_ns: int

    @property
    def id(self) -> str:
        """The chip's identity, as from `compute_chip_id`."""
        return compute_chip_id(self.sensor, self.seq, format_arrival_time(self.arrival_ns))


class Card(Struct, array_like=True):
    """One object to label. All its chips have one modality."""

    key: str
    """The card's id, which is stable across reads of the recording. It is the `group` column of the CSV lists."""
    track: str | None
    sensors: list[str]
    modality: Modality | None
    first_ns: int
    last_ns: int
    chip_count: int
    outcome: CardOutcome
    best: str | None
    """The node's label, or the top class of a rejected object. `None` if rejected chips have different top classes."""
    sample: list[CardChip]
    """A diverse sample of the chips, in write order."""


def compute_chip_id(sensor: str, seq: int | str | None, time: str) -> str:
    """Return an identity for a chip that depends only on its `sensor`, `seq` and `time` columns in a chip list."""
    return hashlib.sha256(f"{sensor}/{seq}/{time}".encode()).hexdigest()[:12]


class _CardAccumulator:
    """The state of an open card, to which later chips of the recording may be added."""

    def __init__(self, first_chip: RecordedChip, modality: Modality | None) -> None:
        message = first_chip.message
        self.track = None if message.track is None else str(message.track)
        self.modality = modality
        self.sensors: list[str] = []
        identity = repr((self.track, message.sensor, message.stream, message.seq, first_chip.arrival_ns))
        key_prefix = "alike" if self.track is None else f"track-{slugify(self.track)}"
        self.key = f"{key_prefix}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
        self._first_ns = first_chip.arrival_ns
        self.last_ns = first_chip.arrival_ns
        self._chip_count = 0
        self._track_result: TrackResult | None = None
        self._latest_decision: DecisionMessage | None = None
        """The latest decision that was neither `late` nor `invalid`."""
        self._is_best_unanimous = True
        self._sampler = DiverseSampler[CardChip]()

    def add(
        self, chip: RecordedChip, location: ChipLocation, descriptor: FloatArray, result: TrackResult | None
    ) -> None:
        message = chip.message
        self._chip_count += 1
        self._first_ns = min(self._first_ns, chip.arrival_ns)
        self.last_ns = max(self.last_ns, chip.arrival_ns)
        if message.sensor not in self.sensors and len(self.sensors) < MAX_SENSORS:
            self.sensors.append(message.sensor)
        self._track_result = result or self._track_result
        if (decision := chip.decision) and decision.outcome in ("recognized", "cannot_recognize"):
            self._is_best_unanimous &= (self._latest_decision or decision).best == decision.best
            self._latest_decision = decision
        self._sampler.try_add(CardChip(location, message.sensor, message.seq, chip.arrival_ns), descriptor)

    def finish(self) -> Card:
        outcome, best = self._get_result()
        return Card(
            self.key,
            self.track,
            self.sensors,
            self.modality,
            self._first_ns,
            self.last_ns,
            self._chip_count,
            outcome,
            best,
            sorted(self._sampler.items),
        )

    def _get_result(self) -> tuple[CardOutcome, str | None]:
        if (decision := self._latest_decision) is None:
            return "undecided", None
        if (result := self._track_result) and (best := result.get_estimate().best) is not None:
            return ("recognized", label) if (label := result.get_label()) else ("cannot_recognize", best)
        # The chips of a cluster all have the same label, or all have none.
        if decision.label is not None:
            return "recognized", decision.label
        return "cannot_recognize", decision.best if self._is_best_unanimous else None


class _Cluster(NamedTuple):
    """A cluster of untracked chips that are similar to its first chip."""

    source: tuple[str, str | None]
    """The chips' sensor and label."""
    shape: tuple[int, ...]
    accumulator: _CardAccumulator


class CardBuilder:
    """A single-pass grouper of chips into cards, whose memory use is independent of the recording's length."""

    def __init__(self) -> None:
        self.unusable_count = 0
        """The number of chips skipped because they are blank or not finite."""
        self._closed_accumulators: list[_CardAccumulator] = []
        # Timestamps may decrease, so the store has no timeout, and `_assign_to_track` checks expiry per track.
        self._tracks = TrackStore[list[_CardAccumulator]](math.inf, MAX_TRACKS, on_end=self._closed_accumulators.extend)
        self._clusters = ExpiringDict[int, _Cluster]()
        """The open clusters, by their row index in `_leader_descriptors`."""
        self._leader_descriptors = np.zeros((_MAX_OPEN_CLUSTERS, DESCRIPTOR_LENGTH), np.float32)

    def add_chip(
        self, chip: RecordedChip, location: ChipLocation, modality: Modality | None, result: TrackResult | None
    ) -> str | None:
        """Add a chip to its card.

        Args:
            chip: The next chip of the recording.
            location: Where `chip` can be read again.
            modality: The chip's modality, if it is known.
            result: The node's result for the chip's track, if it has one.

        Returns:
            The card's key, or `None` if the chip is unusable.
        """
        if (descriptor := compute_chip_descriptor(chip.message.get_pixels()[0])) is None:
            self.unusable_count += 1
            return None
        if chip.message.track is None:
            accumulator = self._assign_to_cluster(chip, modality, descriptor)
        else:
            accumulator = self._assign_to_track(chip, modality, bool(result and result.estimate.sensors_disagree))
        accumulator.add(chip, location, descriptor, result)
        return accumulator.key

    def drain_closed_cards(self) -> Iterator[Card]:
        """Yield the cards that were closed since the last call, because their tracks expired or they were evicted."""
        while self._closed_accumulators:
            yield self._closed_accumulators.pop().finish()

    def finish(self) -> Iterator[Card]:
        """Yield the cards that are still open. Call this once, after the last chip."""
        for accumulator in chain(*self._tracks.values(), (cluster.accumulator for cluster in self._clusters.values())):
            yield accumulator.finish()

    def _assign_to_track(
        self, chip: RecordedChip, modality: Modality | None, sensors_disagree: bool
    ) -> _CardAccumulator:
        """Return the open card for a tracked chip.

        An id that is reused after `DEFAULT_TRACK_EXPIRY_S` starts a new card. So does a sensor that joins the track
        with another modality, or that observes another object under the same id.
        """
        track_id = str(chip.message.track)
        now = chip.arrival_ns / 1e9
        accumulators = self._tracks.touch(track_id, now)
        if not accumulators or abs(now - max(card.last_ns for card in accumulators) / 1e9) > DEFAULT_TRACK_EXPIRY_S:
            accumulators = self._tracks.start(track_id, [], now)
        for accumulator in accumulators:
            if chip.message.sensor in accumulator.sensors and accumulator.modality in (None, modality):
                accumulator.modality = modality
                return accumulator
        for accumulator in accumulators:
            if accumulator.modality == modality and not sensors_disagree:
                return accumulator
        if len(accumulators) == MAX_SENSORS:
            self._closed_accumulators.append(accumulators.pop(0))
        accumulators.append(_CardAccumulator(chip, modality))
        return accumulators[-1]

    def _assign_to_cluster(
        self, chip: RecordedChip, modality: Modality | None, descriptor: FloatArray
    ) -> _CardAccumulator:
        """Return the open card for an untracked chip, by leader clustering."""
        source = (chip.message.sensor, chip.decision.label if chip.decision else None)
        shape = chip.message.chip_shape
        similarities = self._leader_descriptors @ descriptor
        candidate_rows = np.flatnonzero(similarities >= MIN_CLUSTER_SIMILARITY)
        for row in candidate_rows[np.argsort(-similarities[candidate_rows])].tolist():
            cluster = self._clusters[row]
            is_compatible = cluster.source == source and cluster.accumulator.modality in (None, modality)
            if is_compatible and _is_similar_size(cluster.shape, shape):
                cluster.accumulator.modality = modality
                self._clusters.touch(row)
                return cluster.accumulator
        row = len(self._clusters)
        if row == _MAX_OPEN_CLUSTERS:
            row, evicted = self._clusters.pop_oldest()
            self._closed_accumulators.append(evicted.accumulator)
        accumulator = _CardAccumulator(chip, modality)
        self._clusters.put(row, _Cluster(source, shape, accumulator))
        self._leader_descriptors[row] = descriptor
        return accumulator


def _is_similar_size(shape: tuple[int, ...], other_shape: tuple[int, ...]) -> bool:
    return all(max(sides) <= _MAX_SIZE_RATIO * min(sides) for sides in zip(shape[:2], other_shape[:2], strict=True))
