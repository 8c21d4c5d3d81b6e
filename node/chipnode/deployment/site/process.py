"""One run of a site's command, with its settings, its log relay and its systemd notifications."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from chipnode.deployment.site.plan import ProcessPlan
from chipnode.utils.child_process import ChildProcess, exit_with_parent
from chipnode.utils.urls import redact_urls_in_text


class SiteProcess(ChildProcess):
    """A child process that receives SIGKILL if this process dies. Create it in the main thread.

    Args:
        plan: The command and its settings.
        notify_path: The path to bind as the child's `NOTIFY_SOCKET`.
    """

    def __init__(self, plan: ProcessPlan, notify_path: Path) -> None:
        self.is_ready = False
        self.last_ping_at = math.inf
        """The time of the last watchdog ping. It is infinite before the first, and once the child is stopping."""
        self._plan = plan
        notify_path.unlink(missing_ok=True)
        self._notify_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._notify_socket.bind(str(notify_path))
        super().__init__(
            *(plan.command, "--config", "/dev/stdin"),
            stdin=subprocess.PIPE,
            # `alerts` inherits standard output, so that an event counts as delivered only once it is written.
            stdout=subprocess.PIPE if plan.command == "detect" else None,
            encoding="utf-8",
            errors="backslashreplace",
            env={**os.environ, "NOTIFY_SOCKET": str(notify_path)},
            # A terminal's Ctrl-C must reach only the supervisor, which stops the children in order.
            start_new_session=True,
            preexec_fn=partial(exit_with_parent, os.getpid()),
        )
        # The settings may contain passwords, so they go through a pipe, and not an argument or a file.
        assert self.popen.stdin
        with suppress(BrokenPipeError), self.popen.stdin as config_pipe:
            config_pipe.write(plan.format_config())
        self._stdout_thread = threading.Thread(target=_relay_stdout, args=(self.popen.stdout,), daemon=True)
        self._stdout_thread.start()

    def read_notifications(self, now: float) -> None:
        """Update `is_ready` and `last_ping_at` from the notifications received before `now`."""
        with suppress(BlockingIOError):
            while True:
                states = self._notify_socket.recv(4096).split()
                self.is_ready |= b"READY=1" in states
                if b"WATCHDOG=1" in states:
                    self.last_ping_at = now
                if b"STOPPING=1" in states:
                    self.last_ping_at = math.inf

    def close(self) -> int:
        """Kill the child and its descendants if they are running, relay their output, and return the exit status."""
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        exit_status = self.wait()
        self._stdout_thread.join()
        self._notify_socket.close()
        return exit_status

    def _read_log(self, lines: Iterable[str]) -> None:
        option_values = list(chain(*self._plan.settings.values()))
        for line in lines:
            text = redact_urls_in_text(line.removeprefix("chipnode: ").rstrip("\n"), option_values)
            with suppress(OSError):  # A closed log must not block the child.
                sys.stderr.write(f"[{self._plan.name}] {text}\n")


def _relay_stdout(pipe: IO[str] | None) -> None:
    """Copy whole lines from `pipe`, so that several feeds do not interleave. On a write error, close `pipe`."""
    if pipe:
        with pipe, suppress(OSError):
            for line in pipe:
                sys.stdout.write(line)
                sys.stdout.flush()
