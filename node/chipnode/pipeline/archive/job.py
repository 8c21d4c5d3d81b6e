"""The client of `detect --cluster`: it submits the files, stores their results, and yields those in order."""

import logging
import pickle
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from distributed import Future, KilledWorker

from chipnode.detection.frames import FrameFormatError
from chipnode.pipeline.archive.result_store import ResultStore, compute_key, compute_source_keys, open_result_store
from chipnode.pipeline.archive.worker import (
    FileResult,
    JobSettings,
    compute_code_hash,
    decode_file_result,
    run_file_task,
)
from chipnode.pipeline.drawing import DrawingSink
from chipnode.pipeline.pipeline import FrameDetections, PipelineOptions
from chipnode.pipeline.statistics import SensorStatistics
from chipnode.recognition.bundle import Bundle
from chipnode.sources.base import Frame, FrameSource
from chipnode.transport.cluster import Cluster, open_cluster
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.interval_timer import IntervalTimer

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL_S = 5.0


class _Task(NamedTuple):
    """A scene or a video: the unit of work."""

    source: FrameSource
    part_index: int
    part: FrameSource
    """The item of `source.split_into_parts()` at `part_index`."""
    key: str


@contextmanager
def open_archive_job(address: str, sources: Sequence[FrameSource], bundle: Bundle) -> Iterator[ArchiveJob]:
    """Connect to a cluster, for a job on `sources`.

    Args:
        address: The scheduler's address, or `local`.
        sources: The files and directories. The workers must see them at the same paths.
        bundle: The bundle to send to the workers.

    Raises:
        ChipnodeError: A source is not a file or a directory, or the cluster is unreachable, empty or lost.
    """
    for source in sources:
        if not source.files:
            raise ChipnodeError(f"--cluster takes files and directories, not {source.name}; run it without --cluster")
    parts = [(source, index, part) for source in sources for index, part in enumerate(source.split_into_parts())]
    keys = compute_source_keys(part for _, _, part in parts)
    tasks = [_Task(*part, key) for part, key in zip(parts, keys, strict=True)]
    with open_cluster(address, len(tasks)) as cluster:
        yield ArchiveJob(cluster, tasks, bundle)


class ArchiveJob:
    """The counterpart of `DetectionPipeline` on a cluster. Create it with `open_archive_job`.

    Attributes:
        statistics: The number of detections that each sensor has dropped.
    """

    def __init__(self, cluster: Cluster, tasks: Sequence[_Task], bundle: Bundle) -> None:
        self.statistics = defaultdict[str, SensorStatistics](SensorStatistics)
        self._cluster = cluster
        self._tasks = tasks
        self._bundle = bundle

    def process(self, options: PipelineOptions, drawing_sink: DrawingSink | None) -> Generator[FrameDetections]:
        """Yield what `DetectionPipeline.process` would, with empty frames and chips, and update the sources likewise.

        The stored results are deleted if every file was processed completely.

        Args:
            options: The options of each worker's pipeline. `on_rejected` is called in this process.
            drawing_sink: The sink that stores what the workers draw. Pass it none of the results.

        Raises:
            ChipnodeError: The pipeline raised it on a worker, or a result cannot be stored.
        """
        drawing_suffix = drawing_sink.file_suffix if drawing_sink else None
        settings = JobSettings(replace(options, on_rejected=None), drawing_suffix, compute_code_hash())
        job_key = compute_key(self._bundle.id, settings, str(Path(self._tasks[0].part.name).parent))
        is_complete = True
        with open_result_store(job_key) as store:
            runner = _TaskRunner(self._cluster, store, pickle.dumps((self._bundle, settings)), self._tasks)
            for task in self._tasks:
                file_result = decode_file_result(runner.wait_for_result(task))
                is_complete = is_complete and file_result.is_complete
                yield from self._merge_result(task, file_result, options, drawing_sink)
            if is_complete:
                store.delete_results(task.key for task in self._tasks)

    def _merge_result(
        self, task: _Task, file_result: FileResult, options: PipelineOptions, drawing_sink: DrawingSink | None
    ) -> Iterator[FrameDetections]:
        for level, text in file_result.log_lines:
            log.log(level, "%s", _restore_paths(text, task.source))
        if file_result.rejection and options.on_rejected:
            frame, text = file_result.rejection
            options.on_rejected(_restore_frame(frame, task), FrameFormatError(_restore_paths(text, task.source)))
        for result in file_result.results:
            result.frame = _restore_frame(result.frame, task)
            yield result
        if drawing_sink and file_result.drawing:
            drawing_sink.write_drawing(file_result.results[0].frame, *file_result.drawing)
        if file_result.error:
            raise ChipnodeError(_restore_paths(file_result.error, task.source))
        self.statistics[task.source.sensor].candidates.over_limit += file_result.over_limit_count
        problem = file_result.problem and _restore_paths(file_result.problem, task.source)
        task.source.merge_part(task.part_index, file_result.counts, problem)


class _TaskRunner:
    """The submitter of the `tasks` without a result in `store`. It stores each result as it arrives, in any order.

    `job` is the first argument of `run_file_task`.
    """

    def __init__(self, cluster: Cluster, store: ResultStore, job: bytes, tasks: Sequence[_Task]) -> None:
        self._cluster = cluster
        self._store = store
        self._job = cluster.upload_value(job)
        # A file that is passed twice is processed once.
        tasks_by_key = {task.key: task for task in tasks}
        self._queued_tasks = deque(task for key, task in tasks_by_key.items() if not store.has_complete_result(key))
        self._unfinished_keys = {task.key for task in self._queued_tasks}
        self._pending_tasks: dict[Future, _Task] = {}
        self._suspect_tasks: deque[_Task] = deque()
        """The tasks on which workers died. Dask fails all tasks of a dead worker, so each is retried alone."""
        self._is_retrying = False
        self._total_count = len(tasks_by_key)
        self._submitted_count = len(self._queued_tasks)
        self._first_result_at = 0.0
        self._progress_timer = IntervalTimer(_PROGRESS_INTERVAL_S)
        if resumed_count := self._total_count - self._submitted_count:
            log.info("resuming: %d of %d files are already finished", resumed_count, self._total_count)

    def wait_for_result(self, task: _Task) -> bytes:
        """Run tasks until `task` has finished, and return its encoded result."""
        while True:
            for future in [future for future in self._pending_tasks if future.done()]:
                self._store_result(future)
            self._submit_tasks()
            if task.key not in self._unfinished_keys:
                return self._store.read_result(task.key)
            self._cluster.wait_for_any(self._pending_tasks)

    def _submit_tasks(self) -> None:
        if not self._pending_tasks:
            self._is_retrying = bool(self._suspect_tasks)
            if self._is_retrying:
                self._submit_task(self._suspect_tasks.popleft())
        if not (self._is_retrying or self._suspect_tasks):
            while self._queued_tasks and len(self._pending_tasks) < self._cluster.max_pending_tasks:
                self._submit_task(self._queued_tasks.popleft())

    def _submit_task(self, task: _Task) -> None:
        self._pending_tasks[self._cluster.submit_task(run_file_task, self._job, task.part)] = task

    def _store_result(self, future: Future) -> None:
        task = self._pending_tasks.pop(future)
        try:
            payload, is_complete = self._cluster.wait_for_result(future)
        except KilledWorker:
            if not self._is_retrying:
                self._suspect_tasks.append(task)
                return
            problem = f"cannot read {task.part.name}: it repeatedly killed workers; check their logs and memory limits"
            result = FileResult(problem=problem, log_lines=[(logging.WARNING, problem)])
            result.counts["damaged"] = 1
            payload = result.encode()
            is_complete = False
        self._store.write_result(task.key, payload, is_complete)
        self._unfinished_keys.remove(task.key)
        self._log_progress()

    def _log_progress(self) -> None:
        now = time.monotonic()
        remaining_count = len(self._unfinished_keys)
        text = f"finished {self._total_count - remaining_count} of {self._total_count} files"
        # The rate is measured from the first result, which excludes the workers' start-up.
        timed_count = self._submitted_count - remaining_count - 1
        if not timed_count:
            self._first_result_at = now
        elif remaining_count:
            remaining_s = (now - self._first_result_at) * remaining_count / timed_count
            text += f"; about {timedelta(seconds=round(remaining_s))} remains"
        if self._progress_timer.poll(now) or not remaining_count:
            log.info("%s", text)


def _restore_frame(frame: Frame, task: _Task) -> Frame:
    """Modify a worker's `frame` to be the one that `task.source` would have yielded, and return it."""
    source = task.source
    source.fps = frame.source.fps
    frame.source = source
    frame.index += task.part_index
    frame.file = frame.file and source.files[frame.index]
    return frame


def _restore_paths(text: str, source: FrameSource) -> str:
    """Return a worker's `text`, with the absolute paths of `source` made relative if the user's were."""
    path = Path(source.name)
    return text if path.is_absolute() else text.replace(str(path.absolute()), str(path))
