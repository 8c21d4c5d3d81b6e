"""The sink that writes events to standard output."""

import os
from collections.abc import Callable

from msgspec import UNSET
from msgspec.structs import replace

from chipnode.alerts.events import Event
from chipnode.alerts.sink import AlertSink

_STDOUT_DESCRIPTOR = 1


class StdoutSink(AlertSink):
    """A sink that prints each event as one line, without its images (`picture` and `snapshot`).

    Args:
        format_event: Returns an event's line, without the newline.
    """

    name = "standard output"
    id = "stdout"

    def __init__(self, format_event: Callable[[Event], bytes]) -> None:
        self._format_event = format_event

    def deliver(self, event: Event) -> None:
        """Write the line for `event`, blocking while standard output is full."""
        line = self._format_event(replace(event, picture=UNSET, snapshot=UNSET)) + b"\n"
        # Bypass `sys.stdout`: a thread blocked on a full pipe would hold its lock, and Python would abort at exit.
        while line:
            line = line[os.write(_STDOUT_DESCRIPTOR, line) :]
