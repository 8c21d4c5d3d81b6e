"""The data of `chipnode demo`: training chips, and chips to stream that include an unknown class."""

from collections.abc import Sequence
from pathlib import Path

from chipnode.files.datasets import list_labelled, read_chips
from chipnode.recognition.bundle import Modality
from chipnode.utils.errors import ChipnodeError
from chipnode_export.dataset import ChipDataset
from chipnode_export.simulation import radar, thermal
from chipnode_export.training.cross_validation import MIN_CHIPS_PER_CLASS


def simulate_demo_datasets(modality: Modality, stream_count: int) -> tuple[ChipDataset, ChipDataset]:
    """Return simulated training chips, and `stream_count` new chips of each class to stream."""
    simulator = radar if modality == "sar" else thermal

    def simulate_dataset(classes: Sequence[str], count: int, seed: int) -> ChipDataset:
        chips = [chip for label in classes for chip in simulator.simulate_chips(label, count, seed)]
        return ChipDataset(chips, [label for label in classes for _ in range(count)])

    training = simulate_dataset(simulator.KNOWN_CLASSES, 150 if modality == "sar" else 40, seed=0)
    return training, simulate_dataset((*simulator.KNOWN_CLASSES, simulator.UNKNOWN_CLASS), stream_count, seed=1)


def split_demo_dataset(data: Path) -> tuple[ChipDataset, ChipDataset]:
    """Split `data` into chips to train on and chips to stream.

    A fifth of each class's groups is streamed, and the whole of the last class if two others remain.

    Raises:
        ChipnodeError: `data` cannot be read, or has too few chips to stream any.
    """
    entries = list_labelled(data)
    dataset = ChipDataset.from_entries(entries, read_chips(entries))
    class_indices: dict[str, list[int]] = {}
    for index, label in enumerate(dataset.labels):
        class_indices.setdefault(label, []).append(index)
    training: list[int] = []
    streamed = class_indices.pop(max(class_indices)) if len(class_indices) > 2 else []
    for indices in class_indices.values():
        groups = [dataset.groups[index] or dataset.names[index] for index in indices]
        held_out = set(list(dict.fromkeys(groups))[1::5])
        if sum(group not in held_out for group in groups) < MIN_CHIPS_PER_CLASS:
            held_out = set()
        for group, index in zip(groups, indices, strict=True):
            (streamed if group in held_out else training).append(index)
    if not streamed:
        raise ChipnodeError(
            f"{data} has too few chips to hold any out; the demo requires {MIN_CHIPS_PER_CLASS + 1} per class"
        )
    return dataset.select_indices(training), dataset.select_indices(streamed)
