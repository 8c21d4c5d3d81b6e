"""The restart policy of one of a site's commands."""

import logging
import math
import signal
from pathlib import Path

from chipnode.deployment.site.plan import ProcessPlan
from chipnode.deployment.site.process import SiteProcess
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

MIN_RESTART_DELAY_S = 0.5
"""The delay before the first restart. It doubles with each further one, up to `MAX_RESTART_DELAY_S`."""
MAX_RESTART_DELAY_S = 15.0
STABLE_UPTIME_S = 30.0
"""The uptime after which the restart delay returns to `MIN_RESTART_DELAY_S`."""
WATCHDOG_TIMEOUT_S = 30.0
"""A process is killed after this long without a watchdog ping, if it has ever sent one."""
START_TIMEOUT_S = 300.0
"""A process is killed if it is not ready after this long."""


class Service:
    """A command that is restarted, with the same settings, until it finishes its sources or is stopped.

    Every `now` argument is in monotonic seconds.

    Args:
        plan: The command and its settings.
        notify_path: The path for its `NOTIFY_SOCKET`.
    """

    def __init__(self, plan: ProcessPlan, notify_path: Path) -> None:
        self.plan = plan
        self.process: SiteProcess | None = None
        self.was_ready = False
        """Whether any of its processes has been ready."""
        self.is_done = False
        """Whether it has exited, and will not be restarted."""
        self.has_finished_sources = False
        self.failure: str | None = None
        """The first cause of possible data loss: an unexpected exit, or losses that the process reported."""
        self._notify_path = notify_path
        self._started_at = math.inf
        self._restart_at = math.inf
        self._restart_delay_s = MIN_RESTART_DELAY_S
        self._is_stopping = False

    def start(self, now: float) -> None:
        """Start a process."""
        self.process = SiteProcess(self.plan, self._notify_path)
        self._started_at = now
        self._restart_at = math.inf
        log.info("started [%s] with process id %d", self.plan.name, self.process.popen.pid)

    def stop(self, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        """Send `stop_signal` to the process, if there is one, and disable restarts."""
        self._is_stopping = True
        self._restart_at = math.inf
        if self.process:
            self.process.popen.send_signal(stop_signal)
        else:
            self.is_done = True

    def tick(self, now: float) -> None:
        """Handle the process's exit or timeout, and restart it if that is due.

        Raises:
            ChipnodeError: The first process exited before it was ready, which indicates an invalid setting.
            BrokenPipeError: The process exited because standard output was closed.
        """
        if not (process := self.process):
            if now >= self._restart_at:
                self.start(now)
            return
        has_exited = process.popen.poll() is not None
        process.read_notifications(now)
        self.was_ready |= process.is_ready
        if has_exited:
            self.process = None
            self._handle_exit(process, now)
        elif not process.is_ready and now - self._started_at > START_TIMEOUT_S:
            log.error("killing [%s]: it is not ready after %g s", self.plan.name, START_TIMEOUT_S)
            process.popen.kill()
        # A feed of files may spend any time on one large scene.
        elif now - process.last_ping_at > WATCHDOG_TIMEOUT_S and not self.plan.reads_only_files:
            log.error("killing [%s]: it has not responded for %g s", self.plan.name, WATCHDOG_TIMEOUT_S)
            process.last_ping_at = math.inf
            process.popen.kill()

    def _handle_exit(self, process: SiteProcess, now: float) -> None:
        exit_status = process.close()
        cause = f"was killed by signal {-exit_status}" if exit_status < 0 else f"exited with status {exit_status}"
        description = f"[{self.plan.name}] {cause}"
        self.has_finished_sources = process.poll_event("finished") is not None
        self.is_done = self._is_stopping or self.has_finished_sources or self.plan.reads_only_files
        if exit_status or not self.is_done:
            self.failure = self.failure or description
        elif lost_count := (process.poll_event("stopped") or {}).get("lost_count"):
            self.failure = self.failure or f"[{self.plan.name}] dropped or did not deliver {lost_count} messages"
        if self._is_stopping:
            return
        if exit_status == 128 + signal.SIGPIPE:
            raise BrokenPipeError
        if not self.was_ready and exit_status > 0:
            raise ChipnodeError(f"{description} during start-up; correct the error that it logged")
        if self.is_done:
            log.info("%s", description if exit_status else f"[{self.plan.name}] has read all of its sources")
            return
        if now - self._started_at >= STABLE_UPTIME_S:
            self._restart_delay_s = MIN_RESTART_DELAY_S
        log.warning("%s; restarting it in %g s", description, self._restart_delay_s)
        self._restart_at = now + self._restart_delay_s
        self._restart_delay_s = min(2 * self._restart_delay_s, MAX_RESTART_DELAY_S)
