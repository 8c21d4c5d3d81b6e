"""Comparison of recorded and replayed decisions, as counts of transitions between their outcomes."""

from collections import Counter
from collections.abc import Iterable, Iterator

from chipnode.recognition.decision import Decision
from chipnode.recording.replay import ReplayedChip

_NO_DECISION = "(no decision)"


def format_outcome(decision: Decision) -> str:
    """Format the outcome and label of `decision`, such as "recognized tank".

    A `cannot_recognize` with the reason `budget` gets the suffix "(budget)", because the bundle did not cause it.
    """
    if decision.outcome == "recognized":
        return f"recognized {decision.label}"
    is_budget_limited = decision.outcome == "cannot_recognize" and decision.reason == "budget"
    return decision.outcome + " (budget)" * is_budget_limited


class TransitionCounter:
    """A counter of chips, keyed by their recorded and replayed outcomes as `format_outcome` formats them."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()

    def count_transitions(self, replayed: Iterable[ReplayedChip], only_changed: bool) -> Iterator[ReplayedChip]:
        """Add each chip's transition to `counts`, while iterating.

        Args:
            replayed: The replayed chips.
            only_changed: Whether to yield only the chips whose outcome or label changed.

        Yields:
            The chips, with `decision_seq` numbered consecutively per sensor, as a node numbers it.
        """
        next_decision_seq: Counter[str | None] = Counter()
        for chip in replayed:
            transition = (
                format_outcome(chip.recorded_decision) if chip.recorded_decision else _NO_DECISION,
                format_outcome(chip.decision),
            )
            self.counts[transition] += 1
            if _is_changed(*transition) or not only_changed:
                chip.decision.decision_seq = next_decision_seq[chip.decision.sensor]
                next_decision_seq[chip.decision.sensor] += 1
                yield chip

    @property
    def changed_count(self) -> int:
        """The number of chips whose replayed outcome or label differs from the recorded one."""
        return sum(count for transition, count in self.counts.items() if _is_changed(*transition))

    def get_rows(self) -> list[tuple[str, str, int, bool]]:
        """Return rows of (recorded, replayed, count, is changed): unchanged first, then by descending count."""
        rows = [(*transition, count, _is_changed(*transition)) for transition, count in self.counts.items()]
        return sorted(rows, key=lambda row: (row[3], -row[2], row[:2]))


def _is_changed(recorded_outcome: str, replayed_outcome: str) -> bool:
    return recorded_outcome not in (replayed_outcome, _NO_DECISION)
