"""A recognizer that divides a batch between the node and the worker processes of a `ShardPool`."""

import time
from itertools import accumulate, pairwise

import numpy as np

from chipnode.imaging.arrays import IndexArray, MassArray
from chipnode.recognition.batch import Batch
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import AdmissionFunction, CascadeResults
from chipnode.recognition.recognizer import Recognizer
from chipnode.recognition.session import CPU_PROVIDER
from chipnode.server.shard_pool import ShardPool

_MIN_CHIP_S = 25e-6
"""A batch is divided only if its CPU time per chip exceeds this, plus `_MIN_BYTE_S` per byte of the chip.

That sum is well above the cost of sending the chip to a worker.
"""
_MIN_BYTE_S = 1e-9
_MIN_SHARD_S = 1e-3
"""The minimum CPU time of a shard that justifies waking a worker."""


class ParallelRecognizer(Recognizer):
    """A recognizer that cleans and scores the shards of a batch in parallel. Exit tests and admission stay serial.

    A batch that is too cheap to divide uses onnxruntime's threads instead. The arguments are those of `Recognizer`.
    """

    def __init__(self, bundle: Bundle, *, threads: int = 1, provider: str = CPU_PROVIDER) -> None:
        super().__init__(bundle, threads=threads, provider=provider)
        self.pool: ShardPool | None = None
        """The workers, which must have loaded `bundle`. Only one thread may pass batches of several chips."""
        self._uses_accelerator = provider != CPU_PROVIDER
        # The workers occupy the other cores, so the local shard must not use onnxruntime's threads.
        self._shard_recognizer = Recognizer(bundle)
        self._cpu_s_per_chip = 0.0
        """The CPU time per chip of the most recent batch of several chips."""

    def infer_batch(self, batch: Batch, admit: AdmissionFunction | None = None) -> CascadeResults:
        if not self.pool or len(batch) == 1:
            return super().infer_batch(batch, admit)
        started_at = time.thread_time()
        shard_count = min(self.pool.worker_count + 1, len(batch), int(len(batch) * self._cpu_s_per_chip / _MIN_SHARD_S))
        if shard_count > 1 and self._cpu_s_per_chip > _MIN_CHIP_S + _MIN_BYTE_S * batch.stacks[0][0].nbytes:
            results = self._infer_shards(self.pool, batch.split(shard_count), admit)
        else:
            shard_count = 1
            results = super().infer_batch(batch, admit)
        self._cpu_s_per_chip = (time.thread_time() - started_at) * shard_count / len(batch)
        return results

    def _infer_shards(self, pool: ShardPool, shards: list[Batch], admit: AdmissionFunction | None) -> CascadeResults:
        offsets = [0, *accumulate(map(len, shards))]
        error_codes = {
            offset + row: code
            for offset, shard_codes in zip(offsets, pool.load_shards(self._shard_recognizer, shards), strict=False)
            for row, code in shard_codes.items()
        }

        def compute_masses(index: int, rows: IndexArray) -> MassArray:
            boundaries = pairwise(rows.searchsorted(offsets).tolist())
            shard_rows = [rows[start:stop] - offset for (start, stop), offset in zip(boundaries, offsets, strict=False)]
            if self._uses_accelerator:  # Only this process has a session on it.
                return self.run_level(index, np.concatenate(pool.map_shards(Recognizer.get_view, index, shard_rows)))
            return np.concatenate(pool.map_shards(Recognizer.compute_masses, index, shard_rows))

        try:
            return self._run_cascade(offsets[-1], error_codes, compute_masses, admit)
        finally:
            pool.release_shards()
