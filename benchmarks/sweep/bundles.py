"""The bundles of `make sweep`, each trained on simulated data when it is first needed."""

from benchmarks.sweep import simulated_chips
from benchmarks.sweep.simulated_chips import keep_unchanged, simulate_dataset, write_dataset
from chipnode.recognition.bundle import Bundle
from chipnode_export import train
from chipnode_export.simulation import radar, thermal, video
from tests.harness import STORED_DIRECTORY

TRAINING_CASES = {
    # The recipe, the simulator, the transform, and the typical number of training chips.
    "sar": ("sar", radar, keep_unchanged, 150),
    "dual": ("sar", radar, simulated_chips.add_second_band, 90),
    "thermal": ("thermal", thermal, keep_unchanged, 60),
}


def write_training_chips(directory, name, count):
    """Write `count` chips for the case `name` of `TRAINING_CASES`, and return their directory."""
    _, simulator, transform, _ = TRAINING_CASES[name]
    chips, labels = simulate_dataset(simulator, count, seed=0)
    return write_dataset(directory / f"train-{name}-{count}", [*map(transform, chips)], labels)


def get_chip_bundle(workspace, name):
    """Return the path of the bundle `name`: a key of `TRAINING_CASES`, "db", or a stored bundle's recipe."""
    if name not in (*TRAINING_CASES, "db"):
        return STORED_DIRECTORY / f"recipes-v1/{name}.chipnode"
    if (path := workspace.directory / f"{name}.chipnode").exists():
        return path
    if name == "db":
        Bundle.load(get_chip_bundle(workspace, "sar")).replace_manifest_fields(scale="db").save(path)
    else:
        recipe, *_, count = TRAINING_CASES[name]
        train(write_training_chips(workspace.directory, name, count), recipe=recipe, out=path)
    return path


def get_video_bundle(workspace):
    """Return the path of a thermal bundle with a learned detector."""
    path = workspace.thermal_bundle or workspace.directory / "video.chipnode"
    if not (workspace.thermal_bundle or path.exists()):
        list_path = video.write_clips(workspace.directory, range(9), 16)
        train(list_path, recipe="thermal", accept=0.97, detector_effort=2, out=path)
    return path
