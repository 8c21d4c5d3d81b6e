"""Watchdog pings from the `detect` loop, so that `chipnode run` restarts a frozen camera process."""

from chipnode.pipeline.pipeline import DetectionSink
from chipnode.utils.systemd import Watchdog


class WatchdogSink(Watchdog, DetectionSink):
    """A sink whose `tick` sends the pings. It ignores the detections."""
