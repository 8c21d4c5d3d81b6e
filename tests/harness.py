"""Processes and sockets for tests. The clients use only ZeroMQ and msgpack, as a third-party client would."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq

from chipnode.transport.subscriber import Subscriber
from chipnode.utils.child_process import EPHEMERAL_ENDPOINT as EPHEMERAL_ENDPOINT
from chipnode.utils.child_process import ChildNode, ChildProcess

PROJECT_ROOT = Path(__file__).parents[1]
STORED_DIRECTORY = PROJECT_ROOT / "tests" / "stored"
TIMEOUT_S = 60
"""The timeout for events that should occur immediately. It is long, as no test measures time with it."""
LONG_BUDGET_ARGS = ("--budget-ms", 60_000)
"""Node options with a budget so long that no chip is late, even on a busy host."""


def run_cli(*arguments, check=True, timeout=840, **options):
    """Run `chipnode` with `arguments` and return the completed process. If `check`, assert that it succeeded."""
    command = [sys.executable, "-m", "chipnode", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def run_cli_expecting_error(*arguments, **options):
    """Run `chipnode`, assert a nonzero exit status and one line on stderr, and return that line."""
    result = run_cli(*arguments, check=False, **options)
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def wait_until(condition, description="the condition"):
    """Poll `condition` until it returns a truthy value, and return that value. Fail after `TIMEOUT_S`."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_S} s waiting for {description}"
        time.sleep(0.01)
    return result


def wait_until_finished(endpoint, *sensors):
    """Block until the node that publishes on `endpoint` reports each of `sensors` as finished."""
    with Subscriber(endpoint, topics=["health/"]) as subscriber:

        def are_finished():
            health = subscriber.receive(TIMEOUT_S)
            return health and all(name in health.sensors and health.sensors[name].finished for name in sensors)

        wait_until(are_finished, f"the end of {sensors}")


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def require_tool(tool, name):
    """Return `tool` if it is truthy. Otherwise skip the test, or fail it in CI, where every test must run."""
    if not tool:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return tool


class CliProcess(ChildProcess):
    """A background chipnode process whose stdout lines are collected in `output`."""

    timeout_s = TIMEOUT_S

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, stdout=subprocess.PIPE, **options)
        self.output = []
        self._output_reader = threading.Thread(target=self.output.extend, args=(self.popen.stdout,), daemon=True)
        self._output_reader.start()

    def wait_for_log(self, pattern):
        """Block until the standard error matches `pattern`, and return the match."""

        def search_log():
            is_running = self._log_thread.is_alive()
            match = re.search(pattern, "".join(self.log))
            assert match or is_running, f"the process exited without logging {pattern!r}: {self.log}"
            return match

        return wait_until(search_log, f"{pattern!r} in the log")

    def wait(self):
        status = super().wait()
        self._output_reader.join()
        return status


class NodeProcess(ChildNode, CliProcess):
    """A `chipnode serve` process with the test timeout. The constructor blocks until it is ready."""


def make_chip_map(pixels, seq=0, sensor="radar", **keys):
    pixels = np.asarray(pixels)
    shape = list(pixels.shape)
    dtype = pixels.dtype.name
    return {"v": 1, "sensor": sensor, "seq": seq, "shape": shape, "dtype": dtype, "data": pixels.tobytes()} | keys


class RawFeed:
    def __init__(self, context, endpoint, *, bind=False, kind=zmq.XPUB, **options):
        """Open the socket. If it connects, wait for the node's subscription; if it binds, call `wait_for_node`."""
        self.socket = context.socket(kind)
        for name, value in ({"sndhwm": 0, "rcvtimeo": TIMEOUT_S * 1000} | options).items():
            setattr(self.socket, name, value)
        (self.socket.bind if bind else self.socket.connect)(endpoint)
        self.address = self.socket.last_endpoint.decode()
        if kind == zmq.XPUB and not bind:
            self.wait_for_node()

    def wait_for_node(self):
        while self.socket.recv()[0] != 1:
            pass

    def send(self, pixels, seq=0, sensor="radar", **keys):
        self.send_map(make_chip_map(pixels, seq, sensor, **keys))

    def send_map(self, message):
        self.socket.send_multipart([f"chip/{message.get('sensor', 'radar')}/".encode(), msgpack.packb(message)])


class RawConsumer:
    def __init__(self, context, endpoint, topics=("decision/",), **options):
        """Subscribe to `topics` and wait for a status message, so that no later message is missed."""
        self.socket = context.socket(zmq.SUB)
        for name, value in ({"rcvhwm": 0, "rcvtimeo": TIMEOUT_S * 1000} | options).items():
            setattr(self.socket, name, value)
        for topic in (*topics, "status/"):
            self.socket.subscribe(topic)
        self.socket.connect(endpoint)
        self.unread = []
        """The received `(topic, message)` pairs, except status messages, that have not been returned yet."""
        self.status = None
        self.wait_for_status(lambda status: True)

    def receive_messages(self, count, kind="decision/"):
        """Return the next `count` messages whose topic starts with `kind`, and buffer the others."""
        matching = []
        other_items = []
        deadline = time.monotonic() + TIMEOUT_S
        buffered = self.unread[::-1]
        self.unread = []
        while len(matching) < count:
            assert time.monotonic() < deadline, (
                f"timed out with {len(matching)} of {count} messages; status: {self.status}"
            )
            if item := buffered.pop() if buffered else self._receive_message():
                (matching if item[0].startswith(kind) else other_items).append(item)
        self.unread = other_items + buffered[::-1]
        return [message for _, message in matching]

    def wait_for_status(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            assert time.monotonic() < deadline, f"timed out waiting for a matching status; latest: {self.status}"
            if item := self._receive_message():
                self.unread.append(item)
            elif condition(self.status):
                return self.status

    def _receive_message(self):
        topic, payload = self.socket.recv_multipart()
        if topic != b"status/":
            return topic.decode(), msgpack.unpackb(payload)
        self.status = msgpack.unpackb(payload)
        return None
