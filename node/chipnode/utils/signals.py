"""Handling of the signals that request a clean shutdown."""

import signal
from collections.abc import Callable

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def handle_stop_signals(on_stop: Callable[[], object]) -> None:
    """Call `on_stop` on each of `STOP_SIGNALS`, instead of raising `KeyboardInterrupt` or terminating."""
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda *_: on_stop())
