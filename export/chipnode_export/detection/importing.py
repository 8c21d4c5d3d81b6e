"""`train --detector`: importing a YOLO graph, or the detector of another bundle."""

import zipfile
from pathlib import Path

from msgspec.structs import replace

from chipnode.detection.storage import StoredDetector, YoloRecord
from chipnode.detection.yolo import DEFAULT_MIN_SCORE
from chipnode.recognition.bundle import MAX_BUNDLE_BYTES, Bundle, Modality
from chipnode.recognition.training_record import DetectorSummary, TrainingRecord
from chipnode.tracking.config import TrackerConfig
from chipnode.utils.errors import ChipnodeError
from chipnode_export.detection.training import DetectorResult

_MAX_GRAPH_BYTES = MAX_BUNDLE_BYTES // 2


def import_detector(path: Path, modality: Modality) -> DetectorResult:
    """Read and verify the detector in a file.

    Args:
        path: An ONNX export of YOLOv8, YOLO11 or YOLO26, or a bundle with a detector.
        modality: The modality of the bundle being trained, which a bundle in `path` must have too.

    Returns:
        The detector and its summary.

    Raises:
        ChipnodeError: The file is unreadable or has an unknown layout; or it is a bundle without a detector, or of
            another modality.
    """
    try:
        result = _import_from_bundle(path, modality) if zipfile.is_zipfile(path) else _import_yolo(path)
        result.detector.load(modality, "linear")
    except OSError as error:
        raise ChipnodeError(f"cannot read --detector {path}: {error.strerror}; check the path") from None
    except ChipnodeError as error:
        raise ChipnodeError(f"--detector {path}: {error}") from None
    return result


def _import_from_bundle(path: Path, modality: Modality) -> DetectorResult:
    if path.suffix == ".pt":
        raise ChipnodeError("it is a PyTorch checkpoint; export it with `yolo export format=onnx`")
    bundle = Bundle.load(path)
    detector = StoredDetector.from_bundle(bundle)
    if detector is None:
        raise ChipnodeError("the bundle has no detector; pass one that was trained on boxes")
    if bundle.manifest.modality != modality:
        raise ChipnodeError(
            f"the bundle's modality is {bundle.manifest.modality}, and the recipe's is {modality}; change --recipe"
        )
    summary = TrainingRecord.from_manifest(bundle.manifest).detector or DetectorSummary()
    return DetectorResult(detector, replace(summary, imported_from=bundle.id), bundle.manifest)


def _import_yolo(path: Path) -> DetectorResult:
    if (byte_count := path.stat().st_size) > _MAX_GRAPH_BYTES:
        raise ChipnodeError(
            f"its {byte_count >> 20} MiB exceed the limit of {_MAX_GRAPH_BYTES >> 20}; use a smaller model"
        )
    record = YoloRecord(
        score_threshold=DEFAULT_MIN_SCORE, tracker=TrackerConfig.from_score_threshold(DEFAULT_MIN_SCORE)
    )
    return DetectorResult(StoredDetector(record, path.read_bytes()), DetectorSummary(imported_from="a YOLO export"))
