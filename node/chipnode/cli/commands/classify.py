"""The `chipnode classify` command."""

import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from chipnode.cli.formatting import escape_control_characters, format_decision, print_json
from chipnode.cli.options import POSITIVE_PARAMETER, BandOption, JsonFlag
from chipnode.files.datasets import list_chips
from chipnode.files.formats.bands import BandNumbers
from chipnode.files.images import LIST_SUFFIXES, read_chip
from chipnode.files.text import path_to_text
from chipnode.files.video import is_video_file
from chipnode.imaging.arrays import ImageArray
from chipnode.recognition.batch import MAX_BATCH_CHIPS, MAX_BATCH_PIXELS
from chipnode.recognition.decision import Decision
from chipnode.recognition.recognizer import Recognizer
from chipnode.recognition.session import CPU_PROVIDER
from chipnode.utils.errors import ChipnodeError, TooLargeError, require_extra
from chipnode.utils.progress import iter_with_progress

log = logging.getLogger(__name__)

_MIN_SCENE_SIDE_PX = 240
"""The shorter side, in pixels, from which an image may be a full frame, as from a 320×240 camera."""


def classify(
    bundle: Path,
    files: Annotated[list[str], Parameter(required=True)],
    /,
    *,
    band: BandOption = (),
    json: JsonFlag = False,
    explain: Path | None = None,
    threads: Annotated[int, POSITIVE_PARAMETER] = 1,
    provider: str = CPU_PROVIDER,
) -> None:
    """Classify chip files, and print one line per chip in input order. The exit status is 1 if any is invalid.

    Each file is one object. For whole scenes and video, use `chipnode detect`.

    Args:
        bundle: A file from `chipnode train`.
        files: Chip files, directories of them, or CSV lists.
        explain: A directory for one image per chip, which shows each level's view and masses.
        threads: The number of inference threads.
        provider: An onnxruntime execution provider.
    """
    if explain:
        require_extra("train", "--explain")
        from chipnode_export.evaluation.explanation import save_explanation

        if explain.is_file():
            raise ChipnodeError(f"--explain {explain} is a file; pass a directory")
        explain.mkdir(parents=True, exist_ok=True)
    recognizer = Recognizer.load(bundle, threads=threads, provider=provider)
    if any("://" in name for name in files):
        raise ChipnodeError("FILES contains a URL, but `classify` reads only files; use `chipnode detect` for streams")
    paths = [path for name in files for path in _list_chip_paths(name)]
    bands = recognizer.manifest.resolve_bands(band)
    errors = []
    scene_paths = []
    for chip_number, (path, chip, decision) in enumerate(_classify_files(recognizer, paths, bands), start=1):
        if decision.outcome == "invalid":
            errors.append(decision.detail if chip is None else f"{path}: {decision.detail}")
        if chip is not None and min(chip.shape[:2]) >= _MIN_SCENE_SIDE_PX:
            scene_paths.append(path)
        if explain and chip is not None and decision.level:
            name = Path(path).name
            save_explanation(recognizer, chip, explain / f"{chip_number:04}-{name.removesuffix('.png')}.png", name)
        if json:
            print_json({"path": path_to_text(path), **msgspec.structs.asdict(decision), "model": recognizer.bundle.id})
        else:
            print(f"{escape_control_characters(path)}  {format_decision(decision)}")
    sys.stdout.flush()
    if scene_paths:
        log.warning(
            "%s as large as a whole scene, but `classify` treats each image as one object; "
            "use `chipnode detect` for scenes",
            f"{escape_control_characters(scene_paths[0])} "
            + ("is" if len(scene_paths) == 1 else f"and {len(scene_paths) - 1} more are"),
        )
    if errors:
        raise ChipnodeError(f"{len(errors)} of {len(paths)} chips are invalid; the first: {errors[0]}")


def _list_chip_paths(name: str) -> list[str]:
    if Path(name).is_dir() or (name.lower().endswith(LIST_SUFFIXES) and Path(name).exists()):
        return [str(entry.path) for entry in list_chips(name)]
    return [name]


def _classify_files(
    recognizer: Recognizer, paths: Sequence[str], bands: BandNumbers
) -> Iterator[tuple[str, ImageArray | None, Decision]]:
    """Yield `(path, chip, decision)` for each of `paths`. `chip` is `None` for an unreadable file.

    Files are read one batch at a time, so memory use does not grow with their number.
    """
    batch: list[tuple[str, ImageArray | Decision]] = []
    pixel_count = 0
    for chip_number, path in enumerate(
        paths if sys.stdout.isatty() else iter_with_progress(paths, "Classifying"), start=1
    ):
        batch.append((path, chip_or_decision := _try_read_chip(path, bands)))
        pixel_count += 0 if isinstance(chip_or_decision, Decision) else chip_or_decision.size
        if len(batch) >= MAX_BATCH_CHIPS or pixel_count >= MAX_BATCH_PIXELS or chip_number == len(paths):
            decisions = iter(recognizer.classify([chip for _, chip in batch if not isinstance(chip, Decision)]))
            for chip_path, chip in batch:
                yield (chip_path, None, chip) if isinstance(chip, Decision) else (chip_path, chip, next(decisions))
            batch = []
            pixel_count = 0


def _try_read_chip(path: str, bands: BandNumbers) -> ImageArray | Decision:
    """Read the chip at `path`, or return an `invalid` decision that explains why it cannot be read."""
    if is_video_file(Path(path)):
        detail = f"{path_to_text(path)} is a video; use `chipnode detect` for videos"
        return Decision("invalid", reason="unsupported", detail=detail)
    try:
        return read_chip(path, bands=bands, allow_multiband=False)
    except TooLargeError as error:
        detail = f"{path_to_text(str(error))}, or process it with `chipnode detect`"
        return Decision("invalid", reason="too_large", detail=detail)
    except ChipnodeError as error:
        return Decision("invalid", reason="malformed", detail=path_to_text(str(error)))
