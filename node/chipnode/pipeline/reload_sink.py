"""Reloading of the bundle in a running `detect`."""

import logging
from collections.abc import Sequence
from pathlib import Path

from chipnode.pipeline.api import Detector
from chipnode.pipeline.pipeline import DetectionPipeline, DetectionSink
from chipnode.recognition.bundle import Manifest
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.reloader import Reloader

log = logging.getLogger(__name__)


class ReloadSink(DetectionSink):
    """A sink that replaces the pipeline's bundle between two frames, when `reloader` is requested to.

    Args:
        path: The bundle's file.
        manifest: The manifest of the bundle in use. A replacement must take the same modality and bands.
        pipeline: The running pipeline.
        sinks: The sinks to notify of a new bundle.
    """

    def __init__(
        self, path: Path, manifest: Manifest, pipeline: DetectionPipeline, sinks: Sequence[DetectionSink]
    ) -> None:
        self.reloader = Reloader(self._load_detector, self._install_detector)
        self._path = path
        self._manifest = manifest
        self._pipeline = pipeline
        self._sinks = sinks

    def tick(self, now: float) -> None:
        self.reloader.tick(now)

    def close(self) -> None:
        self.reloader.close()

    def _load_detector(self) -> Detector:
        detector = Detector.load(self._path)
        old = self._manifest
        new = detector.recognizer.manifest
        if (new.modality, new.bands) != (old.modality, old.bands):
            raise ChipnodeError(
                f"{self._path} now takes {new.modality} frames of {new.bands} band(s), not {old.modality} frames of "
                f"{old.bands}; restart `detect` to change its input type"
            )
        if new.source_bands != old.source_bands:
            raise ChipnodeError(
                f"{self._path} was trained with another --band than the bundle in use; restart `detect`"
            )
        return detector

    def _install_detector(self, detector: Detector) -> None:
        self._pipeline.replace_model(detector.recognizer, detector.loaded_detector)
        for sink in self._sinks:
            sink.set_bundle(detector.recognizer.bundle)
        log.info("reloaded; now using the bundle %s", detector.recognizer.bundle.id)
