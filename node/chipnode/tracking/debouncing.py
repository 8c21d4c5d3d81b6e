"""Debouncing of a track's label, so that an alert ignores initial uncertainty and flicker."""

from msgspec import Struct

MIN_OBSERVATIONS = 3
"""The minimum number of observations with evidence before a label is confirmed. One or two may be a glint."""
STABLE_OBSERVATIONS = 15
"""The number of consecutive observations without a capture time after which a label is stable.

Such observations may arrive in a burst, so arrival time understates how long the label has held.
"""
HOLD_S = 0.5
"""The hold time for confirming a first label, unless it is stable sooner. Longer times gain little."""
UNKNOWN_HOLD_S = 1.0
"""The hold time for "unknown", as a track is often rejected before it is accepted. If stable, `HOLD_S` applies."""
CONFIRMATION_TIMEOUT_S = 3.0
"""If the label still flickers this long after the first observation, its current value is confirmed."""
CHANGE_HOLD_S = 2.0
"""The hold time for replacing a confirmed label."""


class LabelDebouncer(Struct, gc=False):
    """A debouncer for one track's label. `None` is the label "unknown". Times are seconds on any one clock."""

    min_observations: int = MIN_OBSERVATIONS
    is_confirmed: bool = False
    label: str | None = None
    """The confirmed label."""
    _observation_count: int = 0
    _first_observed_at: float = 0.0
    _last_observed_at: float = 0.0
    _candidate: str | None = None
    """The latest label. It has been unchanged for `_run_length` observations, since `_run_started_at`."""
    _run_length: int = 0
    _untimed_run_length: int = 0
    _run_started_at: float = 0.0

    @property
    def is_pending(self) -> bool:
        """Whether there is a candidate label that `try_confirm` may still confirm."""
        return self._observation_count >= self.min_observations and not (
            self.is_confirmed and self._candidate == self.label
        )

    def update(self, label: str | None, now: float, is_timed: bool = False) -> None:
        """Record the track's `label` after an observation with evidence. `is_timed` means `now` is capture time."""
        if not self._observation_count:
            self._first_observed_at = now
        if label != self._candidate or not self._observation_count:
            self._candidate = label
            self._run_length = 0
            self._untimed_run_length = 0
            self._run_started_at = now
        self._observation_count += 1
        self._run_length += 1
        if not is_timed:
            self._untimed_run_length += 1
        self._last_observed_at = now

    def try_confirm(self, now: float, *, is_final: bool = False) -> bool:
        """Confirm the pending label if its hold time has elapsed.

        Args:
            now: The current time.
            is_final: No more observations will follow, so a first label is confirmed without a hold time.

        Returns:
            `True` if this call confirmed a label.
        """
        if not self.is_pending:
            return False
        held_s = now - self._run_started_at
        is_stable = self._untimed_run_length >= STABLE_OBSERVATIONS
        if self.is_confirmed:
            # Time without observations counts only for a stable label: those of a departing object are often poor.
            observed_s = held_s if is_stable else self._last_observed_at - self._run_started_at
            is_due = self._run_length >= self.min_observations and observed_s >= CHANGE_HOLD_S
        elif is_final or now - self._first_observed_at >= CONFIRMATION_TIMEOUT_S:
            is_due = True
        elif self._candidate is None:
            is_due = held_s >= (HOLD_S if is_stable else UNKNOWN_HOLD_S)
        else:
            is_due = is_stable or held_s >= HOLD_S
        if is_due:
            self.is_confirmed = True
            self.label = self._candidate
        return is_due

    def confirm_short_track(self) -> bool:
        """Confirm the latest label of an unconfirmed track that is complete, however few its observations.

        An object in a still image has one observation. Clutter has too, so "unknown" is not confirmed.

        Returns:
            `True` if this call confirmed a label.
        """
        if self.is_confirmed or self._candidate is None:
            return False
        self.is_confirmed = True
        self.label = self._candidate
        return True
