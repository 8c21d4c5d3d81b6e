"""The main loop of `chipnode run`: ordered start-up, restarts, reloads and ordered shutdown."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from chipnode.deployment.site.plan import SitePlan
from chipnode.deployment.site.service import Service
from chipnode.utils.child_process import report_to_parent
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.reload_requests import report_reload, request_reload
from chipnode.utils.systemd import Watchdog, notify_systemd

if TYPE_CHECKING:
    from chipnode.deployment.site.lossless_consumer import LosslessConsumer

log = logging.getLogger(__name__)

STOP_TIMEOUT_S = 15.0
"""The time that each stage of a shutdown has between SIGTERM and SIGKILL."""

_TICK_INTERVAL_S = 0.05
_SUBSCRIBE_TIMEOUT_S = 30.0
"""How long the feeds are held back for `alerts` to reach a node. Its `connect` may name a host that is down."""
_RELOAD_TIMEOUT_S = 60.0


class Supervisor:
    """The owner of a site's processes.

    Args:
        plan: The processes to run.
        runtime_directory: A private directory for their notification sockets.
    """

    def __init__(self, plan: SitePlan, runtime_directory: Path) -> None:
        self.stop_request_count = 0
        """Increment this to drain the site, and again to kill its processes. A signal handler may do so."""
        self.reload_requested = False
        """Set this to reload every bundle. A signal handler may set it."""
        self._plan = plan
        self._services = [
            Service(process_plan, runtime_directory / f"notify-{index}")
            for index, process_plan in enumerate((plan.node, *plan.consumers, *plan.feeds))
        ]
        self._node = self._services[0]
        self._consumers = self._services[1 : 1 + len(plan.consumers)]
        self._feeds = self._services[1 + len(plan.consumers) :]
        self._lossless_consumer: LosslessConsumer | None = None
        self._watchdog = Watchdog()
        self._reload_thread: threading.Thread | None = None

    def run(self) -> None:
        """Run the site until a stop is requested or every feed has finished. Call it in the main thread.

        Raises:
            ChipnodeError: A process failed during start-up, or a file was not completely read and delivered.
            BrokenPipeError: Standard output was closed.
        """
        with ExitStack() as stack:
            try:
                if self._start_services(stack):
                    notify_systemd("READY=1")
                    log.info("the site is running")
                    report_to_parent("serving", console_http=self._plan.console_http)
                    self._wait_until(self._poll_running_site)
                    self._wait_for_idle_node()
            finally:
                self._stop_services()
        self._check_complete()

    def _start_services(self, stack: ExitStack) -> bool:
        """Start the node, then the consumers, then the feeds. Return `False` if a stop was requested first."""
        if not self._start_stage([self._node]):
            return False
        if self._plan.lossless_connection:
            # Imported on demand, so that the supervisor of a live site loads neither NumPy nor ZeroMQ.
            from chipnode.deployment.site.lossless_consumer import LosslessConsumer

            self._lossless_consumer = LosslessConsumer(self._plan.lossless_connection)
            stack.enter_context(closing(self._lossless_consumer)).start()
        if not self._start_stage(self._consumers):
            return False
        if not self._wait_until(self._is_alerts_subscribed, _SUBSCRIBE_TIMEOUT_S) and not self.stop_request_count:
            log.warning("[alerts] has reached no node after %g s; check its `connect`", _SUBSCRIBE_TIMEOUT_S)
            self._node.failure = "[alerts] had not reached the node when the feeds started"
        return self._start_stage(self._feeds)

    def _start_stage(self, services: Sequence[Service]) -> bool:
        if self.stop_request_count:
            return False
        for service in services:
            service.start(time.monotonic())
        return self._wait_until(lambda: all(service.was_ready or service.is_done for service in services))

    def _is_alerts_subscribed(self) -> bool:
        return all(
            service.process and service.process.poll_event("node_connected")
            for service in self._consumers
            if service.plan.command == "alerts"
        )

    def _poll_running_site(self) -> bool:
        """Start a requested reload, and return whether every feed is done."""
        if self.reload_requested and not (self._reload_thread and self._reload_thread.is_alive()):
            processes = {
                service.plan.name: service.process for service in (self._node, *self._feeds) if service.process
            }
            # A process that is still starting may have read the old bundle, and has no SIGHUP handler yet.
            if all(process.is_ready for process in processes.values()):
                self.reload_requested = False
                pids = {name: process.popen.pid for name, process in processes.items()}
                self._reload_thread = threading.Thread(target=self._reload_bundles, args=(pids,), daemon=True)
                self._reload_thread.start()
        return self._have_feeds_ended()

    def _have_feeds_ended(self) -> bool:
        return bool(self._feeds) and all(feed.is_done for feed in self._feeds)

    def _reload_bundles(self, pids: dict[str, int]) -> None:
        """Reload each process in `pids`, by table name. If the node rejects a bundle, the feeds keep theirs too."""
        errors = []
        for name, pid in pids.items():
            try:
                request_reload(pid, _RELOAD_TIMEOUT_S)
            except ChipnodeError as error:
                errors.append(f"[{name}] {error}")
                if name == self._node.plan.name:
                    break
        if errors:
            log.error("the reload is incomplete: %s", "; ".join(errors))
        else:
            log.info("reloaded every bundle")
        if not self.reload_requested:
            report_reload("; ".join(errors) or None)

    def _wait_for_idle_node(self) -> None:
        """Block until a lossless node has decided every chip that the feeds sent, or has failed."""
        if consumer := self._lossless_consumer:
            # The first report may have been in transit while the last chips were.
            expected_count = consumer.idle_report_count + 2
            self._wait_until(lambda: consumer.idle_report_count >= expected_count or bool(self._node.failure))

    def _stop_services(self) -> None:
        """Stop each stage after the one that feeds it, so that every message in transit is processed."""
        self._watchdog.close()
        is_job_complete = self._have_feeds_ended()
        for services in (self._feeds, [self._node], self._consumers):
            for service in services:
                service.stop()

            def is_stage_done(services: Sequence[Service] = services) -> bool:
                return all(service.is_done for service in services)

            # After a job, `alerts` applies its own timeout, which restarts with each delivered event.
            if is_job_complete and services is self._consumers:
                self._wait_until(is_stage_done, tick_services=services)
            self._wait_until(is_stage_done, STOP_TIMEOUT_S, services, max_stop_requests=1)
            for service in services:
                if not service.is_done:
                    log.warning("killing [%s], which has not stopped", service.plan.name)
                    service.stop(signal.SIGKILL)
            self._wait_until(is_stage_done, math.inf, services, max_stop_requests=math.inf)

    def _check_complete(self) -> None:
        file_feeds = [feed for feed in self._feeds if feed.plan.reads_only_files or feed.has_finished_sources]
        is_job = bool(file_feeds) and len(file_feeds) == len(self._feeds)
        failures = [service.failure for service in (self._services if is_job else file_feeds) if service.failure]
        failures += [
            f"[{feed.plan.name}] was stopped early"
            for feed in file_feeds
            if not (feed.failure or feed.has_finished_sources)
        ]
        if failures:
            raise ChipnodeError(
                f"not every file was read and its events delivered: {'; '.join(failures)}; "
                "correct the cause, and run the site again"
            )

    def _wait_until(
        self,
        condition: Callable[[], bool],
        timeout_s: float = math.inf,
        tick_services: Sequence[Service] | None = None,
        max_stop_requests: float = 0,
    ) -> bool:
        """Supervise `tick_services`, by default all, until `condition` holds.

        Returns:
            `False` if `timeout_s` passed first, or `stop_request_count` exceeded `max_stop_requests`.
        """
        deadline = time.monotonic() + timeout_s
        while self.stop_request_count <= max_stop_requests and (now := time.monotonic()) < deadline:
            for service in self._services if tick_services is None else tick_services:
                service.tick(now)
            self._watchdog.tick(now)
            if condition():
                return True
            time.sleep(_TICK_INTERVAL_S)
        return False
