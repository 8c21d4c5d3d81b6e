"""The training and test splits of a data set of boxes, which share no image."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

Split = Literal["train", "test"]


def exclude_training_files(test_files: Sequence[Path], training_files: Sequence[Path], data_set: Path) -> list[Path]:
    """Return the `test_files` that are not among `training_files`, with a warning that counts the others.

    Raises:
        ChipnodeError: Every test file of `data_set` is a training file.
    """
    excluded = {path.resolve() for path in training_files}
    remaining = [path for path in test_files if path.resolve() not in excluded]
    if test_files and not remaining:
        raise ChipnodeError(
            f"every test image of {data_set} is in its training split too; list other images for the test split"
        )
    if overlap_count := len(test_files) - len(remaining):
        log.warning("skipping %d test images of %s that are in its training split too", overlap_count, data_set)
    return remaining
