import pytest

from chipnode.tracking.debouncing import LabelDebouncer


def run_debouncer(labels, period_s=1 / 30, silence_s=10, **settings):
    """Return the time and label of each confirmation, for observations at a fixed rate followed by `silence_s`."""
    debouncer = LabelDebouncer(**settings)
    confirmations = []
    for step in range(len(labels) + round(silence_s / period_s)):
        now = step * period_s
        if step < len(labels):
            debouncer.update(labels[step], now)
        if debouncer.try_confirm(now):
            confirmations.append((round(now, 1), debouncer.label))
    return confirmations


def get_confirmed_labels(*arguments, **settings):
    return [label for _, label in run_debouncer(*arguments, **settings)]


def test_label_debouncer_confirms_stable_label_once_within_one_second():
    assert run_debouncer(["tank"] * 300) == [(0.5, "tank")]
    assert run_debouncer([None] * 300) == [(0.5, None)]
    assert run_debouncer([None] * 300, period_s=0.1) == [(1, None)]


def test_label_debouncer_ignores_initial_uncertainty():
    assert get_confirmed_labels([None] * 12 + ["truck"] * 4 + ["tank"] * 100) == ["tank"]


def test_label_debouncer_requires_min_observations():
    assert run_debouncer(["tank"] * 2) == []
    assert get_confirmed_labels(["tank"], min_observations=1) == ["tank"]


def test_label_debouncer_confirms_flickering_label_once():
    assert len(run_debouncer((["tank"] * 4 + [None] * 4) * 100)) == 1


@pytest.mark.parametrize("other", ["truck", None])
def test_label_debouncer_confirms_only_persistent_change(other):
    assert get_confirmed_labels(["tank"] * 30 + [other] * 45 + ["tank"] * 30) == ["tank"]
    assert get_confirmed_labels(["tank"] * 30 + [other] * 90) == ["tank", other]
    # The last few observations, as the object leaves.
    assert get_confirmed_labels(["tank"] * 30 + [other] * 8) == ["tank"]


def test_label_debouncer_requires_three_observations_at_low_rate():
    observations = ["tank"] * 4 + ["truck"] * 2 + ["tank"] + ["truck"] * 3
    assert run_debouncer(observations, period_s=10) == [(20, "tank"), (90, "truck")]
