from collections import defaultdict
from itertools import product
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict, replace

from chipnode import ChipnodeError, Decision, Recognizer
from chipnode.protocol.messages import DecisionMessage
from chipnode.recognition.evidence import fuse_masses
from chipnode.recognition.track_policy import TrackEvidence
from chipnode.server.tracks.fusion_service import sanitize_decision
from chipnode.server.tracks.message_builder import TrackMessageBuilder
from chipnode.tracking.fusion import MAX_SENSORS, Observation, TrackFusion
from chipnode_export.metrics import compute_track_metrics, fuse_observations


def make_decision(other=0.0, frame=0.01, threshold=0.5, **classes):
    """Return the decision of a cascade with `threshold` on these unnormalized masses."""
    scale = (1 - frame) / (sum(classes.values()) + other)
    masses = {name: mass * scale for name, mass in (classes | {"<other>": other}).items()}
    second, first = sorted(classes.values())[-2:]
    best = max(classes, key=classes.get)
    confidence = (first - second) / first * (1 - masses["<other>"])
    reason = "unfamiliar" if masses["<other>"] > 0.5 else None if confidence > threshold else "ambiguous"
    outcome, label = ("cannot_recognize", None) if reason else ("recognized", best)
    return Decision(outcome, label, best, confidence, 1, reason=reason, masses=masses | {"<frame>": frame})


TANK = make_decision(tank=0.95, truck=0.03, other=0.02)
TRUCK = make_decision(tank=0.03, truck=0.95, other=0.02)
UNKNOWN = make_decision(tank=0.04, truck=0.01, other=0.95)
LATE = Decision("late", reason="budget")


def add_observations(fusion, *decisions, sensor="radar", track="a", now=0.0):
    return fusion.update([Observation(track, sensor, decision) for decision in decisions], now)[-1]


def fuse_sensors(*decisions):
    """Return the estimate after each of `decisions` has been observed by a separate sensor."""
    observations = [Observation("a", f"sensor-{index}", decision) for index, decision in enumerate(decisions)]
    return TrackFusion().update(observations, 0.0)[-1]


fractions = st.floats(0.001, 1)
decisions = st.builds(make_decision, other=fractions, threshold=st.floats(0, 1), tank=fractions, truck=fractions)


@given(decisions, st.integers(1, 100))
def test_track_fusion_repeated_observation_keeps_its_result(observation, repeat_count):
    for estimate in (
        fuse_observations([observation] * repeat_count)[-1],
        fuse_sensors(*[observation] * min(repeat_count, MAX_SENSORS)),
    ):
        assert estimate.label == observation.label
        assert estimate.confidence == pytest.approx(observation.confidence, abs=1e-9)


@pytest.mark.parametrize("bundle", ["sar_bundle", "hpsmcf_bundle"])
def test_track_fusion_single_observation_matches_cascade(request, bundle, radar_chips):
    observations = Recognizer.load(request.getfixturevalue(bundle)).classify(radar_chips, masses=True)
    assert {observation.outcome for observation in observations} == {"recognized", "cannot_recognize"}
    for observation in observations:
        (estimate,) = fuse_observations([observation])
        assert (estimate.label, estimate.best, estimate.reason) == (
            observation.label,
            observation.best,
            observation.reason,
        )
        assert estimate.confidence == pytest.approx(observation.confidence, abs=1e-5)


def test_track_fusion_correlated_ambiguous_observations_stay_rejected():
    observations = [
        make_decision(tank=0.62 + jitter, truck=0.38) for jitter in np.random.default_rng(0).normal(0, 0.08, 100)
    ]
    assert any(observation.label for observation in observations)
    estimates = fuse_observations(observations)
    assert {estimate.reason for estimate in estimates} == {"ambiguous"}
    assert estimates[-1].observation_count == 100


def test_track_fusion_outvotes_single_outlier():
    assert fuse_observations([TANK, UNKNOWN, TANK])[-1].label == "tank"
    assert fuse_observations([UNKNOWN, UNKNOWN, TANK])[-1].reason == "unfamiliar"


@pytest.mark.parametrize("conflicting_decision", [TRUCK, UNKNOWN])
def test_track_fusion_reports_conflict_regardless_of_repeat_count(conflicting_decision):
    fusion = TrackFusion()
    add_observations(fusion, conflicting_decision, sensor="camera")
    estimate = add_observations(fusion, *[TANK] * 100)
    assert (estimate.label, estimate.reason, estimate.sensors) == (None, "conflict", ["camera", "radar"])
    assert estimate.conflict > 0.9
    assert estimate.confidence < 0.1


def test_track_fusion_total_conflict_is_finite():
    estimate = fuse_sensors(make_decision(tank=1, truck=0, frame=0), make_decision(tank=0, truck=1, frame=0))
    assert (estimate.reason, estimate.conflict, estimate.confidence) == ("conflict", 1, 0)


def test_track_fusion_agreeing_sensors_raise_confidence():
    observations = [make_decision(tank=0.7 + 0.03 * index, truck=0.3 - 0.03 * index) for index in range(MAX_SENSORS)]
    estimate = fuse_sensors(*observations)
    assert (estimate.label, estimate.conflict) == ("tank", 0)
    assert estimate.confidence > max(observation.confidence for observation in observations)


def test_track_fusion_two_sensors_resolve_ambiguity():
    radar = make_decision(tank=0.5, truck=0.48, bus=0.02)
    camera = make_decision(tank=0.02, truck=0.48, bus=0.5)
    assert radar.label is camera.label is None
    assert fuse_sensors(radar, camera).label == "truck"


def test_track_fusion_missing_class_takes_mass_of_other():
    no_ship = make_decision(ferry=0.02, tanker=0.01, other=0.97)
    ferry = make_decision(ferry=0.95, tanker=0.03, other=0.02)
    assert fuse_sensors(TANK, no_ship).label == fuse_sensors(no_ship, TANK).label == "tank"
    assert fuse_sensors(UNKNOWN, ferry).label == "ferry"
    assert fuse_sensors(UNKNOWN, no_ship).reason == "unfamiliar"
    assert fuse_sensors(TANK, ferry).reason == "conflict"


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 3)), st.lists(fractions, min_size=6, max_size=6)), min_size=1, max_size=3)
)
def test_fuse_masses_with_different_class_sets_matches_dempsters_rule(sources):
    other = 4
    frame = frozenset(range(5))
    is_missing = np.array([[column in missing for column in range(6)] for missing, _ in sources])
    masses = np.array([parts for _, parts in sources]) * ~is_missing
    masses /= masses.sum(axis=1, keepdims=True)
    focal_sets = [[*({column} for column in range(4)), {other, *missing}, None] for missing, _ in sources]
    joint_masses = defaultdict(float)
    for columns in product(range(6), repeat=len(sources)):
        subsets = [sets[column] for sets, column in zip(focal_sets, columns, strict=True) if column < 5]
        if common := frame.intersection(*subsets):
            joint_masses[max(common) if subsets else 5] += prod(masses[range(len(sources)), columns])
    fused, conflict = fuse_masses(masses[:, None], is_missing[:, None])
    assert conflict[0] == pytest.approx(1 - sum(joint_masses.values()), abs=1e-9)
    assert fused[0] == pytest.approx(
        [joint_masses[column] / sum(joint_masses.values()) for column in range(6)], abs=1e-9
    )


def test_track_fusion_recovers_from_identity_switch():
    labels = [estimate.label for estimate in fuse_observations([TANK] * 1000 + [TRUCK] * 10)]
    assert (labels[999], labels[1005], labels[-1]) == ("tank", None, "truck")


@pytest.mark.parametrize("sensor", ["radar", "camera"])
@pytest.mark.parametrize(("elapsed_s", "label"), [(1.0, None), (50.0, "truck")])
def test_track_fusion_decays_old_observations(sensor, elapsed_s, label):
    fusion = TrackFusion(expiry_s=60)
    add_observations(fusion, TANK, TANK)
    assert add_observations(fusion, TRUCK, TRUCK, sensor=sensor, now=elapsed_s).label == label


def test_track_fusion_counts_observations_without_evidence_and_expires_means():
    fusion = TrackFusion(expiry_s=60)
    blank = Decision("cannot_recognize", reason="unfamiliar")
    assert add_observations(fusion, blank).reason == "unfamiliar"
    assert add_observations(fusion, TANK, blank).label == add_observations(fusion, blank, now=50).label == "tank"
    estimate = add_observations(fusion, blank, now=100)
    assert (estimate.observation_count, estimate.best, estimate.reason) == (5, None, "unfamiliar")


def test_track_fusion_deadline_misses_never_add_a_label():
    rng = np.random.default_rng(0)
    accepted = 0
    truncated = Decision("cannot_recognize", None, "tank", 0.9, 1, reason="budget", masses=TANK.masses)
    decision_pool = [
        TANK,
        TRUCK,
        UNKNOWN,
        make_decision(tank=0.55, truck=0.45),
        make_decision(tank=0.1, truck=0.9, threshold=0.95),
    ]
    for _ in range(500):
        observations = [decision_pool[index] for index in rng.choice(5, rng.integers(2, 20), p=[0.8, *[0.05] * 4])]
        # The observations that would reject are the costly ones, and so the most likely to miss their deadline.
        overloaded = [
            rng.choice([LATE, truncated]) if rng.random() < 0.1 + (observation is not TANK) / 2 else observation
            for observation in observations
        ]
        for unloaded, estimate in zip(fuse_observations(observations), fuse_observations(overloaded), strict=True):
            assert estimate.label in (None, unloaded.label)
            accepted += estimate.label is not None
    assert accepted > 2000


def test_track_fusion_label_survives_one_deadline_miss_and_recovers_from_many():
    estimates = fuse_observations([TANK] * 5 + [LATE] * 10 + [TANK] * 12)
    assert [estimates[index].reason for index in (5, 14, -1)] == [None, "budget", None]
    assert fuse_sensors(TANK, LATE).reason == "budget"


def test_track_fusion_expires_tracks_and_ignores_clock_regression():
    fusion = TrackFusion(expiry_s=10)
    add_observations(fusion, TANK, track="kept", now=100)
    add_observations(fusion, TANK, track="dropped", now=100)
    assert add_observations(fusion, TANK, track="kept", now=109).observation_count == 2
    assert add_observations(fusion, TANK, track="kept", now=-1e9).observation_count == 3
    fusion.expire(111)
    assert len(fusion) == 1
    assert add_observations(fusion, TRUCK, track="kept", now=120).observation_count == 1


def test_track_fusion_limits_track_and_sensor_counts():
    fusion = TrackFusion(max_tracks=5)
    for index in range(50):
        add_observations(fusion, TANK, track=str(index))
        estimate = add_observations(fusion, TANK if index else TRUCK, track="busy", sensor=str(index))
    assert (len(fusion), estimate.observation_count, len(estimate.sensors), estimate.label) == (
        5,
        50,
        MAX_SENSORS,
        "tank",
    )


@given(
    st.lists(
        st.builds(
            Observation,
            st.sampled_from("ab"),
            st.sampled_from("xyz"),
            decisions | st.just(LATE) | st.builds(make_decision, truck=fractions, bus=fractions, van=fractions),
        ),
        max_size=12,
    )
)
def test_track_fusion_batch_equals_sequential_updates(observations):
    fusion = TrackFusion()
    assert TrackFusion().update(observations, 0.0) == [
        fusion.update([observation], 0.0)[0] for observation in observations
    ]


def make_message(**keys):
    defaults = {"label": "tank", "confidence": 0.9, "masses": dict(TANK.masses), "sensor": "radar", "track": 7}
    return DecisionMessage("recognized", **defaults | keys)


def test_track_message_builder_ignores_untracked_decisions():
    builder = TrackMessageBuilder("north")
    messages = builder.build_messages([make_message(track=0), make_message(track=None), make_message(track="0")], 0.0)
    assert [(message.track, message.looks, message.label, message.node) for message in messages] == [
        (0, 1, "tank", "north"),
        ("0", 2, "tank", "north"),
    ]
    assert len(builder.fusion) == 1


def test_sanitize_decision_sorts_mass_keys():
    observations = [make_message(), make_message(masses=dict(reversed(TRUCK.masses.items())), label="truck")]
    assert [sanitize_decision(observation) for observation in observations] == [None, None]
    assert TrackMessageBuilder().build_messages(observations, 0.0)[-1].reason == "ambiguous"


@pytest.mark.parametrize(
    "keys",
    [
        {"masses": None},
        {"masses": {"tank": 0.9, "truck": 0.1}},
        {"masses": {"tank": 1.0, "<other>": 0.0, "<frame>": 0.0}},
        {"masses": TANK.masses | {"truck": np.nan}},
        {"masses": TANK.masses | {"tank": 1.5, "truck": -0.53}},
        {"masses": TANK.masses | {"tank": 2.0}},
        {"confidence": np.inf},
    ],
)
def test_sanitize_decision_reports_and_removes_invalid_evidence(keys):
    invalid = make_message(**keys)
    assert sanitize_decision(invalid)
    first, second = TrackMessageBuilder().build_messages([invalid, make_message()], 0.0)
    assert (first.outcome, first.reason) == ("cannot_recognize", "malformed")
    assert (second.label, second.looks) == ("tank", 2)


@pytest.mark.parametrize("keys", [{"track": ["a"]}, {"track": "a" * 300}, {"sensor": "a" * 300}])
def test_sanitize_decision_removes_invalid_track_id(keys):
    invalid = make_message(**keys)
    [key] = keys
    assert f"`{key}`" in sanitize_decision(invalid)
    assert TrackMessageBuilder().build_messages([invalid], 0.0) == []


def test_compute_track_metrics_samples_within_one_object():
    # The second tank is always misclassified as a truck, which only observations of the first could correct.
    known = [TANK] * 8 + [TRUCK] * 2 + [TRUCK, TRUCK, UNKNOWN], ["tank"] * 10 + ["truck"] * 3
    unknown = [UNKNOWN, UNKNOWN, TANK], ["crane"] * 3, [""] * 3
    grouped = compute_track_metrics(*known, ["one"] * 8 + ["two"] * 2 + [""] * 3, *unknown, 5)
    assert asdict(grouped) == pytest.approx(
        {
            "accuracy": 11 / 13,
            "balanced_accuracy": 0.9,
            "accepted": 1,
            "precision": 11 / 13,
            "rejected": 1,
            "observation_count": 5,
        }
    )
    assert compute_track_metrics(*known, [""] * 13, *unknown, 5).accuracy == 1
    assert compute_track_metrics(*known, [""] * 13, *unknown, 1).rejected == pytest.approx(2 / 3)
    assert compute_track_metrics(*known, [""] * 13, [], [], [], 2).rejected is None
    with pytest.raises(ChipnodeError, match=r"\b1\b"):
        compute_track_metrics(*known, [""] * 13, *unknown, 0)


def test_track_fusion_replaces_evidence_of_superseded_bundle():
    before = make_decision(tank=0.7, truck=0.3, threshold=0.6)
    after = make_decision(tank=0.69, truck=0.3, crane=0.01, threshold=0.6)
    estimate = add_observations(TrackFusion(), before, after)
    assert (estimate.label, estimate.confidence) == (None, pytest.approx(after.confidence))


def test_track_fusion_strict_threshold_requires_accepted_majority():
    accepted = make_decision(tank=0.99, truck=0.01, threshold=0.95)
    rejected = make_decision(tank=0.9, truck=0.1, threshold=0.95)
    accepted.threshold = rejected.threshold = 0.95
    assert fuse_observations([accepted, rejected, rejected])[-1].label is None
    assert fuse_observations([accepted, accepted, rejected])[-1].label == "tank"


def test_track_fusion_respects_permissive_threshold():
    observation = make_decision(tank=0.3, truck=0.001, other=0.7)
    observation.outcome = "recognized"
    observation.label = "tank"
    observation.reason = None
    observation.threshold = 0.1
    assert fuse_observations([observation] * 3)[-1].label == "tank"


def add_evidence(decision, masses=None, excluded=()):
    return replace(decision, track_evidence=TrackEvidence({"tank": 0.1, "truck": 0.25}, masses, excluded))


def test_track_fusion_applies_threshold_of_best_class():
    tank = add_evidence(make_decision(tank=0.8, truck=0.2, threshold=0.9))
    truck = add_evidence(make_decision(tank=0.2, truck=0.8, threshold=0.9))
    assert [estimate.label for estimate in fuse_observations([tank] * 2)] == [None, "tank"]
    assert [estimate.label for estimate in fuse_observations([truck] * 2)] == [None, None]


def test_track_fusion_lowers_threshold_with_accepted_fraction():
    rejected = add_evidence(make_decision(tank=0.6, truck=0.4))
    estimates = fuse_observations([rejected, add_evidence(TANK)])
    assert [estimate.threshold for estimate in estimates] == pytest.approx([1 - 0.9**10, 1 - 0.9 ** (1 / 0.55)])


@pytest.mark.parametrize(("reason", "expected_label"), [("ambiguous", "tank"), ("unfamiliar", None)])
def test_track_fusion_rejects_track_whose_chips_are_mostly_unfamiliar(reason, expected_label):
    rejected = replace(TANK, outcome="cannot_recognize", label=None, reason=reason)
    observations = [add_evidence(decision) for decision in (TANK, rejected, rejected, rejected)]
    assert fuse_observations(observations)[-1].label == expected_label


def test_track_fusion_multiplies_motion_masses_once():
    decision = add_evidence(make_decision(tank=0.6, truck=0.4), {"tank": 0.02, "truck": 0.98})
    for estimate in fuse_observations([decision] * 3):
        assert (estimate.label, estimate.confidence) == ("truck", pytest.approx(1 - 0.6 * 0.02 / (0.4 * 0.98)))


def test_track_fusion_rejects_excluded_class_at_once():
    observations = [add_evidence(TANK)] * 5 + [add_evidence(TANK, excluded=(name,)) for name in ("truck", "tank")]
    *_, accepted, rejected = fuse_observations(observations)
    assert (accepted.label, rejected.label, rejected.best, rejected.reason) == ("tank", None, "tank", "unfamiliar")
