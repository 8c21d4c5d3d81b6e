"""The objects that have started and not ended, and their identity across a restart of their node."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from chipnode.alerts.events import Event
from chipnode.protocol.messages import ConfirmedTrackMessage
from chipnode.tracking.reidentification import MAX_CANDIDATES, MAX_INTERRUPTION_S, find_nearest_object

OBJECT_TIMEOUT_S = 15.0
"""An object ends as `lost` after this long without a confirmed track message, which is three missed repeats."""
OFFLINE_OBJECT_TIMEOUT_S = 60.0
"""The timeout of an object while its node is offline, or has only just returned."""

ObjectKey = tuple[str, str]
"""An object's source id, and the `id` of its confirmed track messages."""


@dataclass
class ActiveObject:
    """An object whose `start` event has been emitted, and whose `end` event has not."""

    event: Event
    """The object's current state, from its latest confirmed track message. It has no snapshot."""
    key: ObjectKey
    last_received_at: float
    stream: Any = None
    """The stream of its track, or `None` if that is unknown, as for an object from the journal."""


class PreviousRunObjects:
    """An index of the objects of one source's earlier runs, which its current run may report under new ids."""

    def __init__(self, run_id: str, objects: Iterable[ActiveObject]) -> None:
        self.run_id = run_id
        """The id of the current run."""
        self._objects = {
            active_object.key: active_object for active_object in objects if get_run_id(active_object.key[1]) != run_id
        }
        self._keys_by_track = {
            (str(active_object.event.track), sensor): key
            for key, active_object in self._objects.items()
            for sensor in active_object.event.sensors
        }

    def discard(self, key: ObjectKey) -> None:
        """Remove the object `key`, if it is in the index."""
        self._objects.pop(key, None)

    def find_object(self, message: ConfirmedTrackMessage) -> ActiveObject | None:
        """Return the object with the sensor and track of `message`; or else with its sensor, label and position."""
        first_time_ns = message.first_time_ns or message.time_ns
        for sensor in message.sensors:
            key = self._keys_by_track.get((str(message.track), sensor))
            if key in self._objects and _is_same_track(self._objects[key], message, first_time_ns):
                return self._objects[key]
        if not message.in_view_at_start:
            # The node had the sensor's view without this object, so it is a new one, wherever it appears.
            return None
        # The stored `time_ns` may be as old as the intervals between a node's repeats and between saves.
        max_gap_ns = (MAX_INTERRUPTION_S + OBJECT_TIMEOUT_S) * 1e9
        candidates = (
            (event.box, active_object)
            for active_object in itertools.islice(self._objects.values(), MAX_CANDIDATES)
            if (event := active_object.event).label == message.label
            and 0 <= first_time_ns - event.time_ns <= max_gap_ns
            and not {*event.sensors}.isdisjoint(message.sensors)
        )
        return find_nearest_object(message.box, candidates)


def _is_same_track(active_object: ActiveObject, message: ConfirmedTrackMessage, first_time_ns: int) -> bool:
    """Return `True` if `message` continues the object with its track id, which a restarted feed may have reused."""
    if active_object.stream is not None and active_object.stream == message.stream:
        return True
    if active_object.stream is None and first_time_ns <= active_object.event.time_ns <= message.time_ns:
        return True  # The journal's observation is one of this track's, so the node restarted before it was stored.
    is_recent = abs(first_time_ns - active_object.event.time_ns) <= OFFLINE_OBJECT_TIMEOUT_S * 1e9
    return is_recent and (active_object.stream is None or message.in_view_at_start)


def get_run_id(message_id: str) -> str:
    """Return the id of the node's run, from the `id` of a confirmed track message."""
    return message_id.rpartition("-")[0]
