"""Track fusion accuracy and speed: `python -m benchmarks.tracks`, with CHIPNODE_DATA set."""

import time
from functools import cache

from msgspec.structs import asdict

from benchmarks.bundles import load_recognizer
from benchmarks.utils import format_percentages, get_list_path, print_table
from chipnode.files.datasets import list_labelled, read_chips
from chipnode.protocol.messages import DecisionMessage
from chipnode.server.tracks.message_builder import TrackMessageBuilder
from chipnode_export.metrics import (
    PredictionOutcomes,
    compute_track_metrics,
    fuse_observations,
    group_indices_by_object,
)

LISTS = {"sar": ("three", "three-test", "confusers"), "thermal": ("air", "air-test")}


@cache
def classify_test_lists(recipe, accept=None):
    """Return the decisions, the labels and the object ids of each test list of `recipe`."""
    name, *test_lists = LISTS[recipe]
    recognizer = load_recognizer(name, recipe, accept)
    test_entries = [list_labelled(get_list_path(list_name)) for list_name in test_lists]
    # A clip is a group. MSTAR has no groups, but stores each vehicle in its own directory.
    return [
        (
            recognizer.classify(read_chips(entries), masses=True),
            [entry.label for entry in entries],
            [entry.group or entry.path.parent.name for entry in entries],
        )
        for entries in test_entries
    ]


def evaluate_vehicles(observation_count):
    known_results, confusers = classify_test_lists("sar")
    return compute_track_metrics(*known_results, *confusers, observation_count)


def evaluate_clips(accept=None):
    """Return, by title, the metrics of single frames, of tracks at every frame, and of tracks at their last frame."""
    ((decisions, labels, groups),) = classify_test_lists("thermal", accept)
    clip_indices = group_indices_by_object(labels, groups)
    tracks = [fuse_observations([decisions[index] for index in clip]) for clip in clip_indices]
    return {
        "Single frames": compute_track_metrics(decisions, labels, groups, [], [], [], 1),
        "Tracks, at every frame": PredictionOutcomes.from_predictions(
            [estimate for track in tracks for estimate in track],
            [labels[index] for clip in clip_indices for index in clip],
        ).compute_metrics(),
        "Tracks, at each clip's end": PredictionOutcomes.from_predictions(
            [track[-1] for track in tracks], [labels[clip[0]] for clip in clip_indices]
        ).compute_metrics(),
    }


def measure_cost_us(sensor_count, batch_size, track_count):
    """Return the CPU µs per decision for `track_count` tracks, observed round-robin by `sensor_count` sensors."""
    decisions = [
        DecisionMessage(
            **asdict(decision),
            sensor=f"radar-{index % sensor_count}",
            track=index % track_count if track_count else None,
        )
        for index, decision in enumerate(classify_test_lists("sar")[0][0] * 10)
    ]
    builder = TrackMessageBuilder()
    start = time.process_time()
    for index in range(0, len(decisions), batch_size):
        builder.build_messages(decisions[index : index + batch_size], now=index / 10_000)
    return (time.process_time() - start) / len(decisions) * 1e6


def format_cells(result, *keys):
    return format_percentages(*(getattr(result, key) for key in keys))


def main():
    print_table(
        ("Observations", "Accuracy", "Known accepted", "Confusers rejected"),
        (
            (observation_count, *format_cells(evaluate_vehicles(observation_count), "accuracy", "accepted", "rejected"))
            for observation_count in (1, 2, 3, 5)
        ),
    )
    print_table(
        ("air-test", "Accuracy", "Balanced", "Accepted", "Precision"),
        (
            (title, *format_cells(result, "accuracy", "balanced_accuracy", "accepted", "precision"))
            for title, result in evaluate_clips().items()
        ),
    )
    print_table(
        ("Chips", "In batches of 64, µs", "Alone, µs"),
        (
            (
                title,
                *(
                    f"{min(measure_cost_us(sensor_count, batch_size, track_count) for _ in range(5)):.2f}"
                    for batch_size in (64, 1)
                ),
            )
            for title, sensor_count, track_count in (
                ("No track", 1, 0),
                ("One sensor", 1, 101),
                ("Two sensors", 2, 101),
            )
        ),
    )


if __name__ == "__main__":
    main()
