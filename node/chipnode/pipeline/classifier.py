"""In-process classification of detections, by the cascade and the track fusion that a node runs."""

from collections.abc import Sequence
from itertools import compress, groupby

from msgspec import UNSET, Struct

from chipnode.detection.detector import Detection
from chipnode.pipeline.schedule import ChipSchedule
from chipnode.recognition.decision import Decision
from chipnode.recognition.recognizer import Recognizer
from chipnode.tracking.fusion import Observation, TrackFusion
from chipnode.tracking.store import TrackStore


class ClassifiedDetection(Struct, gc=False):
    """A detection with the latest decision on a chip of its object, and its track's label so far."""

    detection: Detection
    decision: Decision
    track_label: str | None = None

    @property
    def label(self) -> str | None:
        """The track's label or, in a still image, the chip's."""
        return self.track_label if self.detection.track else self.decision.label


class _TrackState(Struct, gc=False):
    """A track's schedule, and the result of its latest classification."""

    schedule: ChipSchedule
    result: tuple[Decision, str | None] = Decision("cannot_recognize"), None


class DetectionClassifier:
    """The classifier of one source's detections. It classifies a track less often as the track ages.

    The schedule depends on boxes and capture times only, so the results do not depend on the batch size.
    """

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._fusion = TrackFusion()
        self._tracks = TrackStore[_TrackState]()

    def classify(self, detections: Sequence[Detection]) -> list[ClassifiedDetection]:
        """Classify the next `detections`, of one frame or of several in order. A larger batch costs less per chip."""
        states = [self._get_track_state(detection) for detection in detections]
        is_due = [self._schedule_chip(detection, state) for detection, state in zip(detections, states, strict=True)]
        results = iter(self._classify_chips(list(compress(detections, is_due))) if any(is_due) else ())
        classified = []
        for detection, state, has_result in zip(detections, states, is_due, strict=True):
            if has_result:
                state.result = next(results)
            classified.append(ClassifiedDetection(detection, *state.result))
        if detections:
            self._tracks.expire(detections[-1].time_s)
        return classified

    def _get_track_state(self, detection: Detection) -> _TrackState:
        time_s = detection.time_s
        if detection.track and (state := self._tracks.get(detection.track)):
            return state
        state = _TrackState(ChipSchedule(time_s))
        return self._tracks.start(detection.track, state, time_s) if detection.track else state

    def _schedule_chip(self, detection: Detection, state: _TrackState) -> bool:
        """Return whether to classify the chip of `detection`, and if so record that in `state`."""
        if not detection.track:
            return True
        if not state.schedule.poll(detection):
            return False
        self._tracks.touch(detection.track, detection.time_s)
        return True

    def _classify_chips(self, detections: Sequence[Detection]) -> list[tuple[Decision, str | None]]:
        """Return each chip's decision, and its track's label after fusing that decision."""
        decisions = self._recognizer.classify([detection.chip for detection in detections], masses=True)
        for detection, decision in zip(detections, decisions, strict=True):
            self._recognizer.add_motion_evidence(decision, detection.motion)
        track_labels: list[str | None] = []
        for time_s, pairs in groupby(zip(detections, decisions, strict=True), lambda pair: pair[0].time_s):
            observations = [
                Observation(detection.track or "", "", decision, time_s * 1e9) for detection, decision in pairs
            ]
            tracked = [observation for observation in observations if observation.track_id]
            estimates = iter(self._fusion.update(tracked, time_s))
            track_labels += [next(estimates).label if observation.track_id else None for observation in observations]
        for decision in decisions:
            decision.masses = None
            decision.track_evidence = UNSET
        return list(zip(decisions, track_labels, strict=True))
