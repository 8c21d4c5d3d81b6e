"""Selection of the chips to extract: filtering by recorded decision, and even sampling per track."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from chipnode.recording.entry import RecordedChip, RecordingEntry

_GroupKey = tuple[bool, str]
"""`(True, track)` for a tracked chip, or `(False, sensor)` for an untracked one."""


class DecisionFilter(NamedTuple):
    """The allowed values of a recorded decision's `outcome`, `reason` and `label`. An empty field allows any value."""

    outcomes: Sequence[str] = ()
    reasons: Sequence[str] = ()
    labels: Sequence[str] = ()

    def filter_chips(self, entries: Iterable[RecordingEntry]) -> Iterator[RecordedChip]:
        """Yield the chips of `entries` that have pixels and match every non-empty field."""
        for entry in entries:
            for chip in entry.iter_chips() if entry.data is not None else ():
                decision = chip.decision
                values = (decision.outcome, decision.reason, decision.label) if decision else (None, None, None)
                if all(
                    value in allowed_values
                    for value, allowed_values in zip(values, self, strict=True)
                    if allowed_values
                ):
                    yield chip


def sample_evenly(
    first_pass: Iterable[RecordedChip], second_pass: Iterable[RecordedChip], limit: int
) -> Iterator[RecordedChip]:
    """Yield a sample that is divided equally among the tracks, and evenly spaced within each.

    The untracked chips of a sensor get one quota, which is filled with the earliest of them.

    Args:
        first_pass: The chips, which are only counted.
        second_pass: The same chips again, from which the sample is taken.
        limit: The maximum sample size.
    """
    group_sizes = Counter(map(_get_group_key, first_pass))
    quotas = _allocate_quotas(group_sizes, limit)
    seen_counts = Counter[_GroupKey]()
    for chip in second_pass:
        key = _get_group_key(chip)
        is_tracked, _ = key
        if quota := quotas.get(key):
            index = seen_counts[key]
            size = group_sizes[key]
            seen_counts[key] += 1
            if index < size and (_is_sampled(index, quota, size) if is_tracked else index < quota):
                yield chip


def _get_group_key(chip: RecordedChip) -> _GroupKey:
    track = chip.message.track
    return (False, chip.message.sensor) if track is None else (True, str(track))


def _allocate_quotas(group_sizes: Counter[_GroupKey], limit: int) -> dict[_GroupKey, int]:
    """Divide `limit` among the groups with max-min fairness: a small group's unused quota goes to the larger ones."""
    if len(group_sizes) >= limit:
        return {key: 1 for index, key in enumerate(group_sizes) if _is_sampled(index, limit, len(group_sizes))}
    quotas = {}
    for allocated_count, (key, size) in enumerate(reversed(group_sizes.most_common())):
        quotas[key] = min(size, limit // (len(group_sizes) - allocated_count))
        limit -= quotas[key]
    return quotas


def _is_sampled(index: int, sample_count: int, size: int) -> bool:
    """Return `True` for exactly `sample_count` evenly spaced values of `index` in `range(size)`, including 0."""
    return index * sample_count % size < sample_count
