"""The `sample/` messages: thumbnails of a few chips per second, built only while they have a subscriber."""

import math
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.thumbnails import encode_thumbnail, subsample
from chipnode.protocol.messages import SAMPLE_TOPIC, DecisionMessage, SampleMessage, build_topic, encode_message
from chipnode.recognition.cascade import CascadeResults
from chipnode.recognition.evidence import with_other_mass
from chipnode.recognition.recognizer import Recognizer
from chipnode.recognition.rejection import explain_rejection
from chipnode.server.decision_publisher import DecisionBatch, Observer
from chipnode.transport.publisher_socket import PublisherSocket

SAMPLES_PER_TICK = 4
"""The maximum number of samples per tick: 20 per second."""
_MAX_SAMPLE_KEYS = 4096
"""The maximum number of keys whose last sample time is stored. Exceeding it clears them all."""

_SampleKey = tuple[str | None, str]
"""A sensor name and an outcome."""


class _Candidate(NamedTuple):
    """A chip that may be published at the next tick. `pixels` is a subsampled copy, so that its batch can be freed."""

    decision: DecisionMessage
    pixels: ImageArray | None
    recognizer: Recognizer | None
    results: CascadeResults | None
    row: int


class SampleObserver(Observer):
    """An observer that publishes sample chips on `output`.

    It samples pairs of sensor and outcome round-robin, so that rare ones also appear.
    """

    def __init__(self, output: PublisherSocket) -> None:
        self._output = output
        self._candidates: dict[_SampleKey, list[_Candidate]] = {}
        """The candidates of the `SAMPLES_PER_TICK` least recently sampled keys."""
        self._excluded_keys: set[_SampleKey] = set()
        """The keys that accept no more candidates until the next tick."""
        self._last_sampled_at: dict[_SampleKey, float] = {}
        encode_thumbnail(np.eye(2))  # The first thumbnail imports modules, which would block the loop for 50 ms.

    def on_decisions(self, batch: DecisionBatch) -> None:
        """Collect candidates for the next tick from `batch`, if samples have a subscriber."""
        if not self._output.has_explicit_subscriber(SAMPLE_TOPIC):
            return
        sample_keys = [(decision.sensor, decision.outcome) for decision in batch.decisions]
        if self._excluded_keys.issuperset(sample_keys):
            return
        chips = ((request, offset) for request in batch.requests for offset in range(request.chip_count))
        for row, (sample_key, (request, offset)) in enumerate(zip(sample_keys, chips, strict=True)):
            if sample_key not in self._excluded_keys and self._try_select_key(sample_key):
                pixels = subsample(request.message.get_pixels()[offset]).copy() if request.message.data else None
                candidates = self._candidates[sample_key]
                candidates.append(_Candidate(batch.decisions[row], pixels, batch.recognizer, batch.results, row))
                if len(candidates) == SAMPLES_PER_TICK:
                    self._excluded_keys.add(sample_key)

    def tick(self, now: float) -> None:
        """Publish up to `SAMPLES_PER_TICK` candidates, round-robin over their keys, and discard the rest."""
        if len(self._last_sampled_at) > _MAX_SAMPLE_KEYS:
            self._last_sampled_at.clear()
        candidate_rounds = zip_longest(*self._candidates.values())
        for candidate in [*filter(None, chain(*candidate_rounds))][:SAMPLES_PER_TICK]:
            self._output.try_send(
                build_topic(SAMPLE_TOPIC, candidate.decision.sensor or ""), encode_message(_build_sample(candidate))
            )
        self._last_sampled_at |= dict.fromkeys(self._candidates, now)
        self._candidates.clear()
        self._excluded_keys.clear()

    def _try_select_key(self, sample_key: _SampleKey) -> bool:
        """Return `True` if `sample_key` is selected for this tick. It may evict the most recently sampled key."""
        self._candidates.setdefault(sample_key, [])
        if len(self._candidates) > SAMPLES_PER_TICK:
            evicted_key = max(
                reversed(self._candidates), key=lambda sample_key: self._last_sampled_at.get(sample_key, -math.inf)
            )
            del self._candidates[evicted_key]
            self._excluded_keys.add(evicted_key)
        return sample_key in self._candidates


def _build_sample(candidate: _Candidate) -> SampleMessage:
    decision, pixels, recognizer, results, row = candidate
    sample = SampleMessage(decision=decision, thumbnail=None if pixels is None else encode_thumbnail(pixels), levels=[])
    if recognizer and results:
        sample.why = explain_rejection(recognizer, results, row)
        for level_index, level in enumerate(recognizer.manifest.levels[: decision.level]):
            sample.levels.append((level.name, recognizer.to_mass_dict(results.evidence[level_index, row].tolist())))
        if decision.fused:
            sample.fused_masses = recognizer.to_mass_dict(with_other_mass(results.masses, results.other)[row].tolist())
    return sample
