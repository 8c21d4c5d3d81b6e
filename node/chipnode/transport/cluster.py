"""A connection to a dask.distributed cluster, for `detect --cluster` and `replay --cluster`."""

import asyncio
import concurrent.futures
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask.config
from distributed import Client, Future, LocalCluster, wait
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError, get_address_host_port

from chipnode.utils.errors import ChipnodeError
from chipnode.utils.interval_timer import IntervalTimer
from chipnode.utils.urls import redact_url

LOCAL_ADDRESS = "local"
"""The value of `--cluster` that starts one worker for each core of this host."""

_TIMEOUT_S = 10
_LOCAL_RESTART_TIMEOUT_S = 120
"""How long a local cluster may have no worker. It restarts each one that dies."""
_POLL_INTERVAL_S = 1
_SILENT_LOG_LEVEL = logging.CRITICAL + 1


class Cluster:
    """A cluster's task queue. Dask reruns the tasks of a lost worker. Create it with `open_cluster`."""

    def __init__(self, client: Client, address: str) -> None:
        self._client = client
        self._address = address
        self._thread_count = self._wait_for_threads()
        self._count_timer = IntervalTimer(_POLL_INTERVAL_S)

    @property
    def max_pending_tasks(self) -> int:
        """The number of tasks that keeps every worker busy. It follows the workers that join and leave."""
        return 2 * self._thread_count + 1

    def upload_value(self, value: object) -> Future:
        """Send `value` once, and return a reference to it that `submit_task` takes as an argument."""
        # A task, unlike scattered data, outlives the worker that held it.
        return self.submit_task(_Constant(value))

    def submit_task(self, function: Callable[..., object], *arguments: object) -> Future:
        """Queue a call of `function` with `arguments`."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Dask warns of a bundle over 10 MB.
            return self._client.submit(function, *arguments, pure=False)

    def wait_for_any(self, futures: Collection[Future]) -> list[Future]:
        """Block until at least one of `futures` is done, and return those that are.

        Dask alone would wait indefinitely for a worker or an unresponsive scheduler.

        Raises:
            ChipnodeError: The cluster has had no worker for `_TIMEOUT_S` seconds.
        """
        while not (done_futures := [future for future in futures if future.done()]):
            self._count_threads()
            with suppress(TimeoutError), self._client.as_current():
                wait(list(futures), _POLL_INTERVAL_S, return_when="FIRST_COMPLETED")
        return done_futures

    def wait_for_result(self, future: Future) -> Any:
        """Return the result of `future`.

        Raises:
            KilledWorker: Several workers died while they had the task.
            ChipnodeError: The cluster has no worker, or cannot import chipnode.
        """
        # A timeout on `future.result` would abort the transfer, so a large result would never arrive.
        transfer = asyncio.run_coroutine_threadsafe(_fetch_result(future), self._client.loop.asyncio_loop)
        while not (transfer.done() or concurrent.futures.wait([transfer], _POLL_INTERVAL_S).done):
            self._count_threads()
        try:
            return transfer.result()
        except (ImportError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "deserializ" not in str(error):
                raise
            raise ChipnodeError(
                f"--cluster {self._address} cannot load the task ({str(error).strip().splitlines()[0]}); "
                "install this version of chipnode on its scheduler and its workers"
            ) from None

    def _count_threads(self) -> None:
        if self._count_timer.poll(time.monotonic()):
            self._thread_count = self._wait_for_threads()

    def _wait_for_threads(self) -> int:
        """Return the cluster's worker thread count, once it is positive."""
        is_local = self._address == LOCAL_ADDRESS
        timeout_s = _LOCAL_RESTART_TIMEOUT_S if is_local else _TIMEOUT_S
        deadline = time.monotonic() + timeout_s
        while True:
            if (scheduler := self._client.scheduler) is None:
                raise CommClosedError
            try:
                thread_counts: dict[str, int] = self._client.sync(scheduler.ncores, callback_timeout=_TIMEOUT_S)
            except OSError as error:
                raise CommClosedError from error
            if thread_counts:
                return sum(thread_counts.values())
            if time.monotonic() > deadline:
                remedy = "check the host's free memory" if is_local else f"start one with `dask worker {self._address}`"
                raise ChipnodeError(f"--cluster has had no worker for {timeout_s} s; {remedy}")
            time.sleep(_POLL_INTERVAL_S)


async def _fetch_result(future: Future) -> Any:
    return await future


class _Constant:
    """A function that returns `value`. Dask would search an argument for tasks, and does not search a function."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self) -> object:
        return self._value


@contextmanager
def open_cluster(address: str, task_count: int) -> Iterator[Cluster]:
    """Connect to a cluster, and wait for a worker.

    Args:
        address: The scheduler's address; or `LOCAL_ADDRESS`, for a cluster that lasts as long as the block.
        task_count: The number of tasks, which limits the number of local workers.

    Raises:
        ChipnodeError: The scheduler is unreachable or is lost within the block, or the cluster has no worker.
    """
    # The client logs a traceback for each failed reconnection. The error below reports the cause once.
    for logger_name in ("distributed", "distributed.client", "tornado.application"):
        logging.getLogger(logger_name).setLevel(_SILENT_LOG_LEVEL)
    with ExitStack() as stack:
        if address == LOCAL_ADDRESS:
            client = Client(_start_local_cluster(stack, task_count), set_as_default=False)
        else:
            client = _connect_client(address)
        try:
            yield Cluster(stack.enter_context(client), address)
        except concurrent.futures.CancelledError, ClosedClientError, CommClosedError:
            raise ChipnodeError(
                f"lost the connection to the scheduler at --cluster {address}, so the output is incomplete; "
                "restart it, and run the command again"
            ) from None


def _start_local_cluster(stack: ExitStack, task_count: int) -> LocalCluster:
    """Start a cluster on loopback, which `stack` stops."""
    directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="chipnode-dask-", ignore_cleanup_errors=True))
    settings = {
        "temporary-directory": directory,
        # Dask would stop restarting a worker that is down 15 s after a crash, as when one file kills it repeatedly.
        "distributed.deploy.lost-worker-timeout": "365d",
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,
    }
    stack.enter_context(dask.config.set(settings))
    cluster = LocalCluster(
        n_workers=max(min(os.process_cpu_count() or 1, task_count), 1),
        threads_per_worker=1,
        host="127.0.0.1",
        # A cluster runs any code that it is sent. Temporary TLS credentials exclude the host's other users.
        security=True,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        # Dask would restart a worker that holds more than an equal share of the memory, as for one large scene.
        memory_limit=0,
        # Ctrl-C reaches the whole process group. This process stops the workers, which would print tracebacks.
        preload=["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"],
        silence_logs=_SILENT_LOG_LEVEL,
    )
    return stack.enter_context(cluster)


def _connect_client(address: str) -> Client:
    if redact_url(address) != address:  # dask's own errors would quote parts of it.
        raise ChipnodeError(f"--cluster {redact_url(address)} takes only a host and a port, as from `dask scheduler`")
    try:
        # Validate first: a `Client` with a malformed address hangs when it is garbage-collected.
        get_address_host_port(address)
        client = Client(address, timeout=_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ChipnodeError(
            f"cannot reach a scheduler at --cluster {address} ({error}); start one with `dask scheduler`, "
            f"or pass --cluster {LOCAL_ADDRESS}"
        ) from None
    return client
