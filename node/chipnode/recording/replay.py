"""Offline replay: recognizing the chips of a recording again, with no deadline."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import DecisionMessage, TrackMessage
from chipnode.recognition.batch import MAX_BATCH_CHIPS, MAX_BATCH_PIXELS, iter_batches
from chipnode.recognition.recognizer import Recognizer
from chipnode.recording.entry import RecordedChip, RecordingEntry
from chipnode.recording.reader import WarningCallback
from chipnode.recording.selection import EntrySelection
from chipnode.server.router import ModelRouter, RoutingError
from chipnode.server.tracks.message_builder import TrackMessageBuilder
from chipnode.utils.errors import ChipnodeError

REPLAY_NODE_NAME = "replay"
"""The `node` of replayed decisions and track messages."""

_SLOTS_PER_S = 50
"""The number of time slots per second. The observations of one slot are fused as a batch, as in a node."""


class ReplayedChip(NamedTuple):
    """One chip's new decision and its recorded decision, if any."""

    decision: DecisionMessage
    recorded_decision: DecisionMessage | None
    arrival_ns: int


def replay_file(
    path: Path, selection: EntrySelection, models: ModelRouter, on_warning: WarningCallback
) -> Iterator[ReplayedChip]:
    """Recognize the chips of one file again.

    No batch spans two files, so a cluster gives the same result as one process.

    Args:
        path: The MCAP file.
        selection: The entries to replay.
        models: The router that selects a bundle for each chip.
        on_warning: Called if the file is corrupt or truncated.

    Yields:
        The replayed chips, in arrival order.
    """
    for group in _iter_chip_groups(selection.iter_entries([path], on_warning)):
        decisions = _decide_group(group, models)
        for index, (message, recorded_decision, arrival_ns, _) in enumerate(group):
            message.copy_keys_to([decisions[index]], REPLAY_NODE_NAME)
            yield ReplayedChip(decisions[index], recorded_decision, arrival_ns)


def require_matching_bundle(replayed: Iterable[ReplayedChip]) -> Iterator[ReplayedChip]:
    """Yield `replayed` unchanged, and then check that a bundle was run on at least one chip.

    Raises:
        ChipnodeError: No bundle was run, and a chip that was not recorded as `invalid` is now `invalid`.
    """
    has_run_bundle = False
    rejection_detail = None
    for chip in replayed:
        has_run_bundle = has_run_bundle or chip.decision.model is not None
        if chip.decision.outcome == "invalid" and not (
            chip.recorded_decision and chip.recorded_decision.outcome == "invalid"
        ):
            rejection_detail = chip.decision.detail
        yield chip
    if rejection_detail and not has_run_bundle:
        raise ChipnodeError(f"no chip matched a bundle: {rejection_detail}")


def iter_track_messages(replayed: Iterable[ReplayedChip], expiry_s: float) -> Iterator[TrackMessage]:
    """Fuse replayed decisions into tracks, and yield one message per observation.

    Args:
        replayed: The replayed chips. Evidence decays by their `time_ns`, or else by their recorded arrival times.
        expiry_s: The time without an observation after which a track expires.
    """
    builder = TrackMessageBuilder(REPLAY_NODE_NAME, expiry_s)
    previous_slot_s = 0.0
    now = 0.0
    for slot, group in groupby(replayed, lambda chip: chip.arrival_ns * _SLOTS_PER_S // 10**9):
        step_s = slot / _SLOTS_PER_S - previous_slot_s
        previous_slot_s = slot / _SLOTS_PER_S
        if step_s < -expiry_s:
            # The next recording in an archive may start earlier than the previous one ended.
            builder = TrackMessageBuilder(REPLAY_NODE_NAME, expiry_s)
        now += max(step_s, 0)
        yield from builder.build_messages((chip.decision for chip in group), now)


def _iter_chip_groups(entries: Iterable[RecordingEntry]) -> Iterator[list[RecordedChip]]:
    """Yield the chips of `entries` in groups that are bounded in chip count and in bytes."""
    group: list[RecordedChip] = []
    group_bytes = 0
    for entry in entries:
        for chip in entry.iter_chips():
            group.append(chip)
            group_bytes += len(chip.message.data or b"")
            if len(group) >= MAX_BATCH_CHIPS or group_bytes >= 4 * MAX_BATCH_PIXELS:
                yield group
                group = []
                group_bytes = 0
    yield group


def _decide_group(group: list[RecordedChip], models: ModelRouter) -> dict[int, DecisionMessage]:
    """Return the decisions, keyed by index in `group`. A chip recorded without pixels keeps its `invalid` decision."""
    decisions: dict[int, DecisionMessage] = {}
    messages_by_recognizer: dict[Recognizer, dict[int, ChipMessage]] = {}
    for index, (message, recorded_decision, *_) in enumerate(group):
        if message.data is None and recorded_decision:
            decisions[index] = DecisionMessage(
                "invalid", reason=recorded_decision.reason, detail=recorded_decision.detail
            )
            continue
        try:
            messages_by_recognizer.setdefault(models.select_model(message).recognizer, {})[index] = message
        except RoutingError as error:
            decisions[index] = DecisionMessage("invalid", reason="unsupported", detail=str(error))
    for recognizer, messages in messages_by_recognizer.items():
        decisions.update(_recognize_messages(recognizer, messages))
    return decisions


def _recognize_messages(
    recognizer: Recognizer, messages: Mapping[int, ChipMessage]
) -> Iterator[tuple[int, DecisionMessage]]:
    indices = list(messages)
    for rows, batch in iter_batches([message.get_pixels()[0] for message in messages.values()]):
        batch_indices = [indices[row] for row in rows]
        tracked_rows = [row for row, index in enumerate(batch_indices) if messages[index].track is not None]
        decisions = recognizer.build_decisions(recognizer.infer_batch(batch), DecisionMessage, tracked_rows)
        for index, decision in zip(batch_indices, decisions, strict=True):
            decision.model = recognizer.bundle.id
            recognizer.add_motion_evidence(decision, messages[index].motion)
            yield index, decision
