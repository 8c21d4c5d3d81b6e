"""Offline replay on dask.distributed, with one task per file. Workers must see the files at the same paths."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from distributed import KilledWorker

from chipnode.recognition.bundle import Bundle
from chipnode.recognition.recognizer import Recognizer
from chipnode.recording.reader import WarningCallback
from chipnode.recording.replay import ReplayedChip, replay_file
from chipnode.recording.selection import EntrySelection
from chipnode.server.router import ModelRouter, ServedModel
from chipnode.transport.cluster import open_cluster
from chipnode.utils.errors import ChipnodeError

NamedBundles = Sequence[tuple[str, Bundle]]


def replay_files_on_cluster(
    address: str,
    files: Iterable[Path],
    file_count: int,
    selection: EntrySelection,
    models: ModelRouter,
    routes: Mapping[str, str],
    on_warning: WarningCallback,
) -> Iterator[ReplayedChip]:
    """Run `replay_file` on each file on a cluster. Dask reruns the files of a lost worker.

    Args:
        address: The scheduler's address, or `local`.
        files: The MCAP files.
        file_count: Their number.
        selection: The entries to replay.
        models: The bundles to send to the workers.
        routes: The routing rules, for each worker's `ModelRouter`.
        on_warning: Called with each file's warnings, after its chips have been yielded.

    Yields:
        The replayed chips, in the order of `files`.

    Raises:
        ChipnodeError: The scheduler is unreachable, the cluster has no worker, or one file repeatedly kills workers.
    """
    with open_cluster(address, file_count) as cluster:
        bundles = cluster.upload_value([(model.name, model.recognizer.bundle) for model in models.models])
        tasks = (
            cluster.submit_task(_run_replay_task, path.resolve(), selection, bundles, dict(routes)) for path in files
        )
        # Few tasks are pending at once, which bounds the memory of their results.
        pending_tasks = deque(islice(tasks, cluster.max_pending_tasks))
        while pending_tasks:
            try:
                replayed, warnings = cluster.wait_for_result(pending_tasks.popleft())
            except KilledWorker:
                raise ChipnodeError(
                    f"one file repeatedly killed workers of --cluster {address}; check their logs and memory limits"
                ) from None
            pending_tasks += islice(tasks, max(cluster.max_pending_tasks - len(pending_tasks), 0))
            yield from replayed
            for warning in warnings:
                on_warning(warning)


def _run_replay_task(
    path: Path, selection: EntrySelection, bundles: NamedBundles, routes: Mapping[str, str]
) -> tuple[list[ReplayedChip], list[str]]:
    models = ModelRouter([ServedModel(name, Recognizer(bundle)) for name, bundle in bundles], routes)
    warnings: list[str] = []
    return list(replay_file(path, selection, models, warnings.append)), warnings
