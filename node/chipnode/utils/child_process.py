"""Running a chipnode command as a child process, as `run`, `demo`, `bench` and the tests do."""

import ctypes
import json
import math
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Literal, Self

from chipnode.utils.errors import ChipnodeError

EPHEMERAL_ENDPOINT = "tcp://127.0.0.1:*"
"""A loopback endpoint with a port assigned by the operating system."""

_DEFAULT_PROGRAM = (sys.executable, "-m", "chipnode")
_EVENT_DESCRIPTOR_VARIABLE = "CHIPNODE_EVENT_FD"
"""The environment variable with the inherited file descriptor to which a child writes events, as JSON lines."""
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
"""Resolved at import, because the dynamic linker is not safe to call between `fork` and `exec`."""

type EventName = Literal["serving", "http_listening", "node_connected", "finished", "stopped"]


def report_to_parent(event_name: EventName, **fields: object) -> None:
    """Send an event to the `ChildProcess` that started this process. It does nothing if there is none.

    Args:
        event_name: The name to pass to `ChildProcess.wait_for_event`.
        **fields: JSON-serializable values, such as bound endpoints.
    """
    if descriptor := os.environ.get(_EVENT_DESCRIPTOR_VARIABLE):
        with suppress(OSError):
            os.write(int(descriptor), f"{json.dumps({'event': event_name, **fields})}\n".encode())


def exit_with_parent(parent_pid: int) -> None:
    """Make the kernel send SIGKILL to this process when the thread that started it exits.

    Args:
        parent_pid: The parent's process id. If the parent has already exited, this process exits immediately.
    """
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(1)


class ChildProcess:
    """A command that runs in the background. Exiting its `with` block stops it.

    Args:
        *arguments: The command-line arguments, each converted with `str`.
        program: The executable and its leading arguments. The default runs chipnode with this interpreter.
        **options: Keyword arguments for `subprocess.Popen`.
    """

    timeout_s = math.inf
    """The timeout of `wait_for_event` and `wait`. It is infinite by default, because a node starts slowly on a slow
    host.
    """

    def __init__(self, *arguments: object, program: Sequence[str | Path] = _DEFAULT_PROGRAM, **options: Any) -> None:
        read_descriptor, write_descriptor = os.pipe()
        self._event_queue: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._events: dict[str, dict[str, Any]] = {}
        self._event_thread = threading.Thread(target=self._read_events, args=(read_descriptor,), daemon=True)
        self._event_thread.start()
        options["env"] = {**options.get("env", os.environ), _EVENT_DESCRIPTOR_VARIABLE: str(write_descriptor)}
        command = [*program, *map(str, arguments)]
        try:
            self.popen = subprocess.Popen(
                command, stderr=subprocess.PIPE, text=True, pass_fds=[write_descriptor], **options
            )
        finally:
            os.close(write_descriptor)
        self.log: list[str] = []
        """The lines of the command's standard error so far. A thread reads them, so a full pipe never blocks it."""
        self._log_thread = threading.Thread(target=self._read_log, args=(self.popen.stderr,), daemon=True)
        self._log_thread.start()

    def wait_for_event(self, event_name: EventName) -> dict[str, Any]:
        """Block until the command has called `report_to_parent` with `event_name`.

        Returns:
            The event's fields.

        Raises:
            ChipnodeError: The command exited first. The message is the command's own error.
            TimeoutError: No event arrived within `timeout_s`.
        """
        while event_name not in self._events:
            try:
                event = self._event_queue.get(timeout=None if self.timeout_s == math.inf else self.timeout_s)
            except Empty:
                raise TimeoutError(f"no {event_name!r} event within {self.timeout_s} s; log: {self.log}") from None
            if event is None:
                self._event_queue.put(None)  # Later calls must also see the end of the stream.
                exit_status = self.wait()
                last_line = self.log[-1] if self.log else f"a child process exited with status {exit_status}"
                raise ChipnodeError(last_line.removeprefix("chipnode: error: ").strip())
            self._events[event.pop("event")] = event
        return self._events[event_name]

    def poll_event(self, event_name: EventName) -> dict[str, Any] | None:
        """Return the fields of the event named `event_name`, or `None` if it has not arrived. Never block."""
        for _ in range(self._event_queue.qsize()):
            if (event := self._event_queue.get()) is None:
                self._event_queue.put(None)
            else:
                self._events[event.pop("event")] = event
        return self._events.get(event_name)

    def _read_log(self, lines: Iterable[str]) -> None:
        self.log.extend(lines)

    def _read_events(self, descriptor: int) -> None:
        """Queue each event, and then `None` at end of file."""
        with open(descriptor, "rb") as pipe:
            for line in pipe:
                self._event_queue.put(json.loads(line))
        self._event_queue.put(None)

    def wait(self) -> int:
        """Block until the command has exited and its log and events are complete, and return the exit status.

        Raises:
            subprocess.TimeoutExpired: The command did not exit within `timeout_s`.
        """
        exit_status = self.popen.wait(None if self.timeout_s == math.inf else self.timeout_s)
        self._log_thread.join()
        self._event_thread.join()
        return exit_status

    def stop(self, stop_signal: signal.Signals = signal.SIGTERM) -> int:
        """Send `stop_signal`, wait for the command to exit, and return the exit status."""
        self.popen.send_signal(stop_signal)
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class ChildNode(ChildProcess):
    """A `chipnode serve` process. The constructor blocks until the node is serving.

    Args:
        *arguments: The arguments of `serve`. Endpoints that they do not set default to `EPHEMERAL_ENDPOINT`.
        **options: Keyword arguments for `ChildProcess`.

    Raises:
        ChipnodeError: The node exited during start-up.
    """

    def __init__(self, *arguments: object, **options: Any) -> None:
        argument_set = {str(argument) for argument in arguments}
        if not argument_set & {"--listen", "--connect", "--config"}:
            arguments += ("--listen", EPHEMERAL_ENDPOINT)
        if not argument_set & {"--publish", "--config"}:
            arguments += ("--publish", EPHEMERAL_ENDPOINT)
        super().__init__("serve", *arguments, **options)
        try:
            endpoints = self.wait_for_event("serving")
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        self.inputs: list[str] = endpoints["inputs"]
        self.publish: str = endpoints["publish"]
        self.listen = self.inputs[0]
