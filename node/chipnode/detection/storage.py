"""How a bundle stores its detector, and loading one of any kind. docs/reference/bundle.md specifies the attachments."""

from dataclasses import dataclass
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from chipnode.detection.base import BoxDetector
from chipnode.detection.chips import select_min_chip_side
from chipnode.detection.convolutional import ConvolutionalConfig, ConvolutionalDetector
from chipnode.detection.discriminator import Discriminator
from chipnode.detection.prescreener import DEFAULT_PRESCREENER_CONFIGS, Prescreener, PrescreenerConfig
from chipnode.detection.yolo import YoloDetector
from chipnode.recognition.bundle import Bundle, Modality, Scale
from chipnode.tracking.config import TrackerConfig
from chipnode.utils.errors import ChipnodeError

CONFIG_FILE = "detector.json"
GRAPH_FILE = "detector.onnx"

type _ChipSide = Annotated[int, Meta(ge=1)]


class _NetworkRecord(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    """The fields of `detector.json` for any network. Release 0.2.0 rejects `kind`, and asks for an upgrade."""

    tracker: TrackerConfig
    min_chip_side: _ChipSide = 16


class ConvolutionalRecord(_NetworkRecord, frozen=True, kw_only=True, tag="convolutional"):
    """`detector.json` for the network that `train` learns from boxes."""

    network: ConvolutionalConfig


class YoloRecord(_NetworkRecord, frozen=True, kw_only=True, tag="yolo"):
    """`detector.json` for an imported YOLO graph."""

    score_threshold: Annotated[float, Meta(gt=0, lt=1)]


class DiscriminatorRecord(PrescreenerConfig, frozen=True, forbid_unknown_fields=True):
    """`detector.json` as release 0.2.0 wrote it, without `kind`."""

    speed: float = 0.3
    """A parameter of that release's tracker, which is not used."""
    min_chip_side: _ChipSide = 16


type DetectorRecord = ConvolutionalRecord | YoloRecord | DiscriminatorRecord


class _RecordHeader(Struct):
    kind: str | None = None


@dataclass(frozen=True)
class LoadedDetector:
    """A detector that is ready to run, with the parameters for tracking its boxes and cropping their chips."""

    still_detector: BoxDetector
    video_detector: BoxDetector
    """The same as `still_detector`, except for a `Discriminator`."""
    score_threshold: float
    """The score from which a detection in a still image is reported."""
    tracker_config: TrackerConfig
    min_chip_side: int
    isolates_chips: bool = False
    """Whether a chip's padding to `min_chip_side` stops at a higher-scoring box.

    The prescreener also fires on speckle beside a vehicle. A radar view centres on the brightest pixels of its chip,
    so that speckle would otherwise get the vehicle's label.
    """


@dataclass(frozen=True)
class StoredDetector:
    """A trained detector's two attachments."""

    record: DetectorRecord
    graph: bytes

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self | None:
        """Return the detector in `bundle`, or `None` if it has none.

        Raises:
            ChipnodeError: The detector is incomplete, or of a kind that this release does not know.
        """
        if not has_detector(bundle):
            return None
        content = bundle.attachments[CONFIG_FILE]
        try:
            has_kind = msgspec.json.decode(content, type=_RecordHeader).kind is not None
            record_type = ConvolutionalRecord | YoloRecord if has_kind else DiscriminatorRecord
            record = msgspec.json.decode(content, type=record_type)
        except msgspec.MsgspecError as error:
            raise ChipnodeError(f"cannot use the bundle's {CONFIG_FILE} ({error}); upgrade chipnode") from None
        if GRAPH_FILE not in bundle.attachments:
            raise ChipnodeError(f"the bundle has {CONFIG_FILE} but no {GRAPH_FILE}; train it again")
        return cls(record, bundle.attachments[GRAPH_FILE])

    def attach_to(self, bundle: Bundle, min_chip_side: int) -> Bundle:
        """Return a copy of `bundle` with this detector, which will crop chips of at least `min_chip_side` pixels."""
        content = msgspec.json.encode(replace(self.record, min_chip_side=min_chip_side))
        return bundle.with_attachment(CONFIG_FILE, content).with_attachment(GRAPH_FILE, self.graph)

    def load(self, modality: Modality, scale: Scale) -> LoadedDetector:
        """Load the graph, for frames of `modality` whose values are in `scale`.

        Raises:
            ChipnodeError: The graph cannot be loaded, or its layout is not that of its kind.
        """
        record = self.record
        if isinstance(record, DiscriminatorRecord):
            still_detector = Discriminator(self.graph, record, modality, scale, is_video=False)
            video_detector = Discriminator(self.graph, record, modality, scale, is_video=True)
            return _wrap_prescreeners(still_detector, video_detector, record.min_chip_side)
        if isinstance(record, YoloRecord):
            yolo = YoloDetector(self.graph)
            return LoadedDetector(yolo, yolo, record.score_threshold, record.tracker, record.min_chip_side)
        network = ConvolutionalDetector(self.graph, replace(record.network, pixel_scale=scale))
        return LoadedDetector(network, network, record.network.score_threshold, record.tracker, record.min_chip_side)


def load_detector(bundle: Bundle) -> LoadedDetector:
    """Load the detector in `bundle`, or the prescreener if it has none.

    Raises:
        ChipnodeError: The stored detector is damaged, or needs a later release.
    """
    manifest = bundle.manifest
    if stored_detector := StoredDetector.from_bundle(bundle):
        return stored_detector.load(manifest.modality, manifest.scale)
    prescreener = Prescreener(DEFAULT_PRESCREENER_CONFIGS[manifest.modality], manifest.modality, manifest.scale)
    return _wrap_prescreeners(prescreener, prescreener, select_min_chip_side(manifest))


def _wrap_prescreeners(still_detector: Prescreener, video_detector: Prescreener, min_chip_side: int) -> LoadedDetector:
    return LoadedDetector(
        still_detector,
        video_detector,
        still_detector.score_threshold,
        video_detector.build_tracker_config(),
        min_chip_side,
        isolates_chips=True,
    )


def has_detector(bundle: Bundle) -> bool:
    """Return whether `bundle` stores a detector."""
    return CONFIG_FILE in bundle.attachments
