"""A streaming writer of tracks in the MOTChallenge format, which TrackEval reads."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.pipeline.output_file import OutputFile, reserve_file_name

_UNTRACKED_ID = -1


class MotWriter(OutputFile):
    """A writer of one source's tracks: `frame,id,left,top,width,height,score,-1,-1,-1` for each box.

    The format counts frames and pixels from 1. Its eighth column stays −1, because TrackEval rejects other classes.
    """

    def write_frame(self, frame_index: int, boxes: ScoredBoxes, track_ids: Sequence[int] | None) -> None:
        """Append the boxes of one frame.

        Args:
            frame_index: The frame's index in its source, from 0.
            boxes: The boxes, in pixels from 0.
            track_ids: The positive id of each box's track. With `None`, the ids are −1, as in a detection file.

        Raises:
            ChipnodeError: The file cannot be written.
        """
        if track_ids is None:
            track_ids = [_UNTRACKED_ID] * len(boxes)
        rows = zip(track_ids, boxes.xywh.tolist(), boxes.scores.tolist(), strict=True)
        lines = (
            f"{frame_index + 1},{track_id},{x + 1:.2f},{y + 1:.2f},{width:.2f},{height:.2f},{score:.4f},-1,-1,-1\n"
            for track_id, (x, y, width, height), score in rows
        )
        self._write("".join(lines).encode())


def build_mot_paths(path: Path, source_names: Sequence[str]) -> list[Path]:
    """Choose one file for each source, because a MOT file holds one sequence.

    Args:
        path: The requested file.
        source_names: Each source's file name or sensor name. They must not contain passwords.

    Returns:
        `[path]` for one source. For several, `out.txt` becomes `out-NAME.txt`, where NAME is the stem of the source's
        name; a repeated NAME gains `-2`, `-3` and so on.
    """
    if len(source_names) == 1:
        return [path]
    used_names: set[str] = set()
    stems = (path.stem + "-" + re.sub(r"[^\w.-]", "_", PurePath(name).stem) for name in source_names)
    return [path.with_name(reserve_file_name(stem, path.suffix, used_names)) for stem in stems]
