"""Generate the stored bundle and recording: `python -m tests.stored.make`.

Run this only for a new format version. Keep the files of earlier versions, as users still have such files.
"""

import tempfile
from pathlib import Path

import numpy as np
import zmq

from chipnode.recognition import bundle
from chipnode.recording import entry
from chipnode_export.dataset import ChipDataset
from chipnode_export.simulation import radar
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import load_recipe
from tests.harness import NodeProcess, RawConsumer, RawFeed

STORED_DIRECTORY = Path(__file__).parent


def make_bundle(path):
    chips = [chip for class_name in radar.KNOWN_CLASSES for chip in radar.simulate_chips(class_name, 40)]
    train_bundle(
        ChipDataset(chips, np.repeat(radar.KNOWN_CLASSES, 40)), load_recipe(STORED_DIRECTORY / "tiny.toml")
    ).save(path)


def make_recording(path, bundle_path):
    """Record a node's chips and decisions to `path`. Each valid chip's true class is in `meta["kind"]`."""
    with tempfile.TemporaryDirectory() as directory, zmq.Context() as context:
        node = NodeProcess(bundle_path, "--record", directory, "--budget-ms", 60_000, "--name", "stored")
        consumer = RawConsumer(context, node.publish)
        feed = RawFeed(context, node.listen)
        for index, class_name in enumerate((*radar.KNOWN_CLASSES, radar.UNKNOWN_CLASS)):
            chips = radar.simulate_chips(class_name, 4, seed=1)[:, 36:60, 36:60]
            feed.send(chips[:3], 3 * index, "north", meta={"kind": class_name}, track=class_name)
            feed.send(chips[3].astype(np.float32), index, "south/2", meta={"kind": class_name})
        feed.send(chips[0], 4, "south/2", dtype="int4")
        consumer.receive_messages(17)
        node.stop()
        context.destroy(linger=0)
        path.write_bytes(next(Path(directory).glob("*.mcap")).read_bytes())


if __name__ == "__main__":
    bundle_path = STORED_DIRECTORY / f"bundle-v{bundle.FORMAT_VERSION}.chipnode"
    recording_path = STORED_DIRECTORY / f"recording-v{entry.FORMAT_VERSION}.mcap"
    if not bundle_path.exists():
        make_bundle(bundle_path)
    if not recording_path.exists():
        make_recording(recording_path, bundle_path)
