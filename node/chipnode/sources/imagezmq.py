"""imagezmq senders as a frame source."""

import logging
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

import zmq

from chipnode.files.video import DEFAULT_FPS
from chipnode.monitoring.health import HealthMonitor
from chipnode.protocol.validation import MAX_NAME_LENGTH, InvalidMessageError
from chipnode.sources.base import SILENCE_TIMEOUT_S, Frame, FrameSource
from chipnode.sources.health import CameraHealthMonitor
from chipnode.transport.adapters.imagezmq import DEFAULT_SENSOR, ImagezmqInput
from chipnode.transport.sockets import Endpoint, SocketFactory

log = logging.getLogger(__name__)

MAX_SENDERS = 64
"""The maximum number of cameras at one endpoint. Each has a detector and a frame in memory."""

_POLL_TIMEOUT_MS = 200


def is_zeromq_source(address: str) -> bool:
    """Return `True` if the `detect` source `address` is an endpoint for imagezmq senders."""
    return bool(re.match(r"[@>]?(tcp|ipc)://", address))


class ImagezmqSource(FrameSource):
    """A live source with one sensor for each imagezmq sender.

    Args:
        name: The ZeroMQ endpoint.
        sensor: A prefix for the names that the senders give themselves, or an empty string.
        insecure: The values of `--insecure`.

    Raises:
        ChipnodeError: The endpoint is invalid, or cannot be bound.
    """

    is_live = True
    is_single = False

    def __init__(self, name: str, sensor: str, insecure: Sequence[str]) -> None:
        super().__init__(name, sensor)
        self.fps = DEFAULT_FPS
        self._started_at = time.monotonic()
        self._sockets = SocketFactory(None, insecure)
        self._input = ImagezmqInput(self._sockets, Endpoint.parse(name, binds=True))
        self._frame_counts: Counter[str] = Counter()
        self._liveness = HealthMonitor[str](SILENCE_TIMEOUT_S)
        self._health_by_sensor = defaultdict[str, CameraHealthMonitor](CameraHealthMonitor)
        self._offline_reasons: dict[str, str] = {}
        log.info("receiving imagezmq frames on %s", self._input.address)

    def get_offline_reasons(self) -> dict[str, str]:
        """Return the reason for each sender that is offline. Until one connects, the source itself is `silent`."""
        return dict(self._offline_reasons)

    def iter_frames(self) -> Iterator[Frame | None]:
        """Yield each sender's frames, timed by their arrival, and `None` while there is none."""
        with closing(self._sockets):
            while True:
                frame = self._receive_frame() if self._input.socket.poll(_POLL_TIMEOUT_MS) else None
                self._input.tick()
                self._update_offline_reasons(time.monotonic())
                yield frame

    def _update_offline_reasons(self, now: float) -> None:
        reasons = {
            sensor: reason
            for sensor, health in self._health_by_sensor.items()
            if (reason := "silent" if self._liveness.is_stale(sensor, now) else health.offline_reason)
        }
        if not self._liveness and now - self._started_at > SILENCE_TIMEOUT_S:
            reasons[self.sensor or DEFAULT_SENSOR] = "silent"
        self._offline_reasons = reasons
        outages = ", ".join(f"{sensor!r} is {reason}" for sensor, reason in reasons.items())
        self.report_problem(f"on {self.name}, {outages}" if outages else None)

    def _receive_frame(self) -> Frame | None:
        try:
            [message] = self._input.read_messages()
        except zmq.Again:
            return None
        except InvalidMessageError as error:
            self._record_rejection(str(error))
            return None
        sensor = f"{self.sensor}/{message.sensor}" if self.sensor else message.sensor
        if len(sensor) > MAX_NAME_LENGTH:
            self._record_rejection(f"with --sensor, its name exceeds {MAX_NAME_LENGTH} characters; shorten either")
            return None
        if sensor not in self._liveness and len(self._liveness) >= MAX_SENDERS:
            self._record_rejection(f"it has reached its limit of {MAX_SENDERS} senders")
            return None
        now = time.monotonic()
        if self._liveness.is_stale(sensor, now):
            # The indices skip the frames of an outage.
            self._frame_counts[sensor] += round(self._liveness.get_silence_s(sensor, now) * DEFAULT_FPS)
        self._liveness.record_heartbeat(sensor, now)
        self._frame_counts[sensor] += 1
        pixels = message.get_pixels()[0]
        time_s = round(now - self._started_at, 6)
        self._health_by_sensor[sensor].update(pixels, time_s)
        return Frame(self, sensor, self._frame_counts[sensor] - 1, pixels, time_s=time_s)

    def _record_rejection(self, cause: str) -> None:
        if not self.counts["damaged"]:
            log.warning("dropping a frame received on %s: %s", self.name, cause)
        self.counts["damaged"] += 1
