"""Worker processes that each clean and score one shard of a batch.

A thermal view makes many small calls from Python, which threads cannot parallelize, so the workers are processes.
A worker holds the bundles and its latest shard; the queue, the clock and the cascade stay in the node. Each worker runs
this module as a script.
"""

import logging
import os
import pickle
import select
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from chipnode.imaging.arrays import FloatArray, IndexArray
from chipnode.recognition.batch import Batch
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import ResultCode
from chipnode.recognition.recognizer import Recognizer
from chipnode.utils.allocator import keep_freed_memory

log = logging.getLogger(__name__)

LevelMethod = Callable[[Recognizer, int, Batch, IndexArray], FloatArray]
"""A method of `Recognizer` that takes a level's index, a batch and its rows."""

_REPLY_TIMEOUT_S = 5.0
"""The total timeout for one round of requests and replies. A worker that exceeds it is killed."""
_STARTUP_TIMEOUT_S = 300.0
_LENGTH_PREFIX = struct.Struct("Q")
_RECEIVE_BYTES = 1 << 18


class _Exchange:
    """One request and its reply, on a non-blocking socket."""

    def __init__(self, connection: socket.socket, request: object) -> None:
        self.connection = connection
        self.unsent_bytes = memoryview(pickle.dumps(request))
        self.received_bytes = bytearray()
        self.has_failed = False

    @property
    def has_reply(self) -> bool:
        payload_size = len(self.received_bytes) - _LENGTH_PREFIX.size
        return payload_size >= 0 and payload_size == _LENGTH_PREFIX.unpack_from(self.received_bytes)[0]

    def transfer_chunk(self) -> None:
        """Send or receive once. The socket must be ready."""
        try:
            if self.unsent_bytes:
                self.unsent_bytes = self.unsent_bytes[self.connection.send(self.unsent_bytes) :]
            else:
                chunk = self.connection.recv(_RECEIVE_BYTES)
                self.received_bytes += chunk
                self.has_failed = not chunk
        except OSError:
            self.has_failed = True


def _run_exchanges(exchanges: Sequence[_Exchange], timeout_s: float, *, until_sent: bool) -> float:
    """Advance `exchanges` concurrently, so that a stopped process cannot make another miss the timeout.

    Returns:
        What remains of `timeout_s` once every reply is complete or, with `until_sent`, every request is sent.
    """
    deadline = time.monotonic() + timeout_s
    while True:
        pending_exchanges = {
            exchange.connection.fileno(): exchange
            for exchange in exchanges
            if not exchange.has_failed and not exchange.has_reply
        }
        remaining_s = max(deadline - time.monotonic(), 0)
        if not any(exchange.unsent_bytes or not until_sent for exchange in pending_exchanges.values()):
            return remaining_s
        poller = select.poll()
        for descriptor, exchange in pending_exchanges.items():
            poller.register(descriptor, select.POLLOUT if exchange.unsent_bytes else select.POLLIN)
        if not (events := poller.poll(remaining_s * 1000)):
            return 0
        for descriptor, _ in events:
            pending_exchanges[descriptor].transfer_chunk()


class ShardPool:
    """A pool of processes that each handle one shard of a batch, while the caller handles the first.

    The constructor blocks until the workers are ready. They exit when the pool is freed, or when the calling process
    exits. Not thread-safe.

    Args:
        process_count: The number of worker processes.
        bundles: The bundles that each worker loads, on the CPU provider.
    """

    def __init__(self, process_count: int, bundles: Sequence[Bundle]) -> None:
        self._processes: dict[socket.socket, subprocess.Popen[bytes]] = {}
        weakref.finalize(self, _stop_workers, self._processes)
        for _ in range(process_count):
            parent_socket, child_socket = socket.socketpair()
            with child_socket:
                # A new session keeps Ctrl-C from the worker, which the node needs during graceful shutdown.
                command = [sys.executable, "-P", "-m", __name__]
                self._processes[parent_socket] = subprocess.Popen(
                    command, stdin=child_socket.fileno(), start_new_session=True
                )
            parent_socket.setblocking(False)
        request = {bundle.id: Bundle(bundle.manifest, bundle.graphs) for bundle in bundles}
        exchanges = [_Exchange(connection, request) for connection in self._processes]
        _run_exchanges(exchanges, _STARTUP_TIMEOUT_S, until_sent=False)
        for exchange in exchanges:
            self._collect_reply(exchange)
        self._shards: list[tuple[Recognizer, Batch]] = []
        self._connections: dict[int, socket.socket] = {}
        """By shard index, the worker that has the shard."""

    @property
    def worker_count(self) -> int:
        """The number of workers that have not failed."""
        return len(self._processes)

    def load_shards(self, recognizer: Recognizer, shards: Sequence[Batch]) -> list[dict[int, ResultCode]]:
        """Send all `shards` but the first to the workers, and return `recognizer.find_errors` for each."""
        self._shards = [(recognizer, shard) for shard in shards]
        self._connections = dict(zip(range(1, len(shards)), self._processes, strict=False))
        # Pickling an array takes several times as long as pickling its bytes.
        requests = {
            index: (
                recognizer.bundle.id,
                [(stack.shape, stack.dtype, stack.tobytes()) for stack in shards[index].stacks],
            )
            for index in self._connections
        }
        return self._run_round(
            {index: partial(recognizer.find_errors, shard) for index, shard in enumerate(shards)}, requests
        )

    def map_shards(self, method: LevelMethod, level_index: int, shard_rows: Sequence[IndexArray]) -> list[FloatArray]:
        """Call `method` for the level at `level_index` on each loaded shard that has any `shard_rows`, in order."""
        requests = {index: (method, level_index, rows) for index, rows in enumerate(shard_rows) if rows.size}

        def compute_locally(index: int) -> FloatArray:
            recognizer, shard = self._shards[index]
            recognizer.find_errors(shard)  # The shard of a worker that has just failed is not yet cleaned here.
            return method(recognizer, level_index, shard, shard_rows[index])

        return self._run_round({index: partial(compute_locally, index) for index in requests}, requests)

    def release_shards(self) -> None:
        """Drop the references to the loaded shards and their recognizer."""
        self._shards = []

    def _run_round[T](self, functions: dict[int, Callable[[], T]], requests: Mapping[int, object]) -> list[T]:
        """Return a result for each shard index in `functions`: its worker's reply to `requests`, or else its call."""
        exchanges = {
            index: _Exchange(self._connections[index], requests[index])
            for index in functions
            if index in self._connections
        }
        remaining_s = _run_exchanges([*exchanges.values()], _REPLY_TIMEOUT_S, until_sent=True)
        try:
            results = {index: function() for index, function in functions.items() if index not in exchanges}
        finally:
            _run_exchanges([*exchanges.values()], remaining_s, until_sent=False)
            replies = {index: self._collect_reply(exchange) for index, exchange in exchanges.items()}
        for index, reply in replies.items():
            if reply is None:  # A failed shard is recomputed locally, so that an exception reaches the caller.
                del self._connections[index]
            results[index] = functions[index]() if reply is None else reply
        return [results[index] for index in functions]

    def _collect_reply(self, exchange: _Exchange) -> Any:
        """Return the reply, which is `None` if the request raised an exception. Stop a worker that sent none."""
        if exchange.has_reply:
            return pickle.loads(memoryview(exchange.received_bytes)[_LENGTH_PREFIX.size :])
        log.warning("a worker process for --threads exited or timed out; the node continues without it")
        _stop_workers({exchange.connection: self._processes.pop(exchange.connection)})
        return None


def _stop_workers(processes: dict[socket.socket, subprocess.Popen[bytes]]) -> None:
    for connection, process in processes.items():
        with connection, process:
            process.kill()


def _serve_requests(connection: socket.socket) -> None:
    keep_freed_memory()
    request_stream = connection.makefile("rb")
    recognizers = {bundle_id: Recognizer(bundle) for bundle_id, bundle in pickle.load(request_stream).items()}
    reply: object = "ready"
    while True:
        payload = pickle.dumps(reply)
        connection.sendall(_LENGTH_PREFIX.pack(len(payload)) + payload)
        request = pickle.load(request_stream)
        try:
            match request:
                case bundle_id, stacks:
                    recognizer = recognizers[bundle_id]
                    shard = Batch([np.ndarray(*arguments) for arguments in stacks])
                    reply = recognizer.find_errors(shard)
                case method, level_index, rows:
                    reply = method(recognizer, level_index, shard, rows)
        except Exception:
            reply = None


if __name__ == "__main__":
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        _serve_requests(socket.socket(fileno=os.dup(sys.stdin.fileno())))
