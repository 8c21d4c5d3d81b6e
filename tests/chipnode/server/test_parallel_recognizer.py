import signal

import numpy as np
import pytest

from chipnode.recognition.recognizer import Recognizer
from chipnode.server import parallel_recognizer, shard_pool
from chipnode.server.router import ModelRouter
from tests.harness import PROJECT_ROOT

STORED_DIRECTORY = PROJECT_ROOT / "tests/stored/recipes-v1"
BUNDLE_PATHS = [STORED_DIRECTORY / "thermal.chipnode", STORED_DIRECTORY / "sar.chipnode"]


@pytest.fixture
def recognizers(monkeypatch):
    """A thermal and a radar recognizer that share two workers, and divide every batch."""
    recognizers = [model.recognizer for model in ModelRouter.load(BUNDLE_PATHS, threads=3).models]
    monkeypatch.setattr(parallel_recognizer, "_MIN_CHIP_S", 0)
    monkeypatch.setattr(parallel_recognizer, "_MIN_BYTE_S", 0)
    monkeypatch.setattr(parallel_recognizer, "_MIN_SHARD_S", 1e-12)
    return recognizers


def load_chips(modality):
    """Return the stored chips, with a blank one at the end, so that a worker reports an error."""
    with np.load(STORED_DIRECTORY / f"{modality}-chips.npz") as stored:
        return [*stored.values(), np.zeros((8, 8), np.uint8)]


def assert_matches_serial_result(recognizer, chips):
    expected_decisions = Recognizer(recognizer.bundle).classify(chips)
    for decision, expected in zip(recognizer.classify(chips), expected_decisions, strict=True):
        assert (decision.best, decision.level, decision.reason) == (expected.best, expected.level, expected.reason)
        assert decision.confidence == pytest.approx(expected.confidence, abs=1e-4)


def test_infer_batch_matches_serial_result_and_survives_worker_exit(recognizers, caplog, monkeypatch):
    thermal, radar = recognizers
    chips = load_chips("thermal")
    local_chip_counts = []
    find_errors = thermal._shard_recognizer.find_errors
    monkeypatch.setattr(
        thermal._shard_recognizer,
        "find_errors",
        lambda batch: local_chip_counts.append(len(batch)) or find_errors(batch),
    )
    assert_matches_serial_result(thermal, chips)
    assert set(local_chip_counts) == {len(chips) // 3}
    assert_matches_serial_result(radar, load_chips("sar"))
    radar._uses_accelerator = True
    assert_matches_serial_result(radar, load_chips("sar"))

    # The worker exits between cleaning its shard and scoring it.
    process = next(iter(thermal.pool._processes.values()))
    map_shards = thermal.pool.map_shards
    monkeypatch.setattr(thermal.pool, "map_shards", lambda *arguments: process.kill() or map_shards(*arguments))
    assert_matches_serial_result(thermal, chips)
    assert_matches_serial_result(thermal, chips)
    assert thermal.pool.worker_count == 1
    assert [record.levelname for record in caplog.records if record.name == shard_pool.__name__] == ["WARNING"]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("chip_count", [3, 96], ids=["request fits the socket buffer", "request exceeds it"])
def test_infer_batch_kills_only_stopped_worker(recognizers, monkeypatch, chip_count):
    recognizer = recognizers[0]
    stopped_process, running_process = recognizer.pool._processes.values()
    stopped_process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(shard_pool, "_REPLY_TIMEOUT_S", 2)

    assert_matches_serial_result(recognizer, np.random.default_rng(0).random((chip_count, 96, 96), np.float32))

    assert stopped_process.returncode == -signal.SIGKILL
    assert list(recognizer.pool._processes.values()) == [running_process]


def test_workers_exit_when_their_router_is_freed():
    router = ModelRouter.load(BUNDLE_PATHS[:1], threads=2)
    [process] = router.models[0].recognizer.pool._processes.values()
    assert process.poll() is None
    del router
    assert process.poll() is not None
