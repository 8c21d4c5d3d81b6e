"""Reloading of bundles in a running process, on request."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from chipnode.utils.reload_requests import report_reload
from chipnode.utils.systemd import notify_systemd

log = logging.getLogger(__name__)


class Reloader[T]:
    """A reloader that loads in a thread, so that the main loop keeps running, and installs the result in that loop.

    Args:
        load: Loads the bundles. If it raises an exception, the old ones remain in use.
        install: Called from `tick` with the result of `load`.

    Attributes:
        reload_requested: Set this to request a reload. A signal handler may set it.
        problem: The error message of the latest reload, if it failed.
    """

    def __init__(self, load: Callable[[], T], install: Callable[[T], None]) -> None:
        self.reload_requested = False
        self.problem: str | None = None
        self._load = load
        self._install = install
        self._executor = ThreadPoolExecutor(1)
        self._load_future: Future[T] | None = None

    def tick(self, now: float) -> None:
        """Start a requested reload, or install a finished one. Report either to systemd, and to `chipnode reload`."""
        if self._load_future is None and self.reload_requested:
            self.reload_requested = False
            notify_systemd("RELOADING=1", f"MONOTONIC_USEC={int(now * 1e6)}")
            self._load_future = self._executor.submit(self._load)
        elif self._load_future and self._load_future.done():
            if error := self._load_future.exception():
                self.problem = f"the reload failed, so the old bundles remain in use: {error}"
                log.error("%s", self.problem)
            else:
                self.problem = None
                self._install(self._load_future.result())
            self._load_future = None
            notify_systemd("READY=1")
            if not self.reload_requested:
                report_reload(self.problem)

    def close(self) -> None:
        """Shut the executor down without waiting for a reload in progress."""
        self._executor.shutdown(wait=False)
