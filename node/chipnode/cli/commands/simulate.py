"""The `chipnode simulate` command."""

from pathlib import Path

from chipnode.utils.errors import ChipnodeError
from chipnode_export.simulation import video

_TRAINING_SEEDS = range(12)
_SKY_SEED = 12
_TEST_SEEDS = range(13, 17)
_CLIP_FRAME_COUNT = 30
_SKY_FRAME_COUNT = 150


def simulate(directory: Path, /) -> None:
    """Write simulated thermal video of aircraft, with box annotations, to try the other commands on.

    Args:
        directory: A new or empty directory. It receives the annotated clips in `train/` and `test/`, and `sky.avi`,
            which also shows an object of a class that they lack.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.iterdir()):
        raise ChipnodeError(f"DIRECTORY {directory} is not empty; pass a new directory, so that no file is replaced")
    class_list = ", ".join(video.KNOWN_CLASSES)
    for split_name, seeds in ("train", _TRAINING_SEEDS), ("test", _TEST_SEEDS):
        (directory / split_name).mkdir()
        box_list = video.write_clips(directory / split_name, seeds, _CLIP_FRAME_COUNT)
        print(f"Wrote {box_list}: {len(seeds)} annotated clips of {class_list}.")
    frames = video.simulate_frames(_SKY_FRAME_COUNT, _SKY_SEED, (*video.KNOWN_CLASSES, video.UNKNOWN_CLASS))
    sky_path = video.write_video(directory / "sky.avi", (image for image, _ in frames))
    print(f"Wrote {sky_path}: one object of each class, and a {video.UNKNOWN_CLASS}, which is in no annotated clip.")
