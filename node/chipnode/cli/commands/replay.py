"""The `chipnode replay` command, which sends a recording to a node or classifies it offline."""

import contextlib
import logging
import math
import signal
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from chipnode.cli.formatting import format_message, print_json
from chipnode.cli.node_settings import parse_routes
from chipnode.cli.options import (
    DEFAULT_SECURITY,
    POSITIVE_PARAMETER,
    JsonFlag,
    PathList,
    PositiveFloat,
    SecurityOptions,
    StringList,
)
from chipnode.cli.recordings import DEFAULT_SELECTION, RecordingInput, SelectionOptions, format_transition_table
from chipnode.protocol.messages import Message
from chipnode.recording.changes import TransitionCounter
from chipnode.recording.playback import RecordingPlayer
from chipnode.recording.replay import ReplayedChip, iter_track_messages, replay_file, require_matching_bundle
from chipnode.server.router import ModelRouter
from chipnode.tracking.store import DEFAULT_TRACK_EXPIRY_S
from chipnode.transport.publisher import Publisher
from chipnode.utils.errors import ChipnodeError, require_extra

log = logging.getLogger(__name__)


@Parameter(name="*", group="Sending to a node")
@dataclass(frozen=True, kw_only=True)
class PlaybackOptions:
    """The options for sending a recording to a node."""

    to: str | None = None
    """The node's input endpoint. A leading @ binds it, for nodes that connect."""
    speed: float = 1.0
    """The playback speed as a multiple of the recorded rate. 0 disables rate limiting."""
    loop: bool = False
    """Repeat the recording until interrupted."""
    max_pause_s: PositiveFloat = 10.0
    """Shorten longer gaps in the recording, such as those between two runs, to this duration."""
    push: bool = False
    """Use a PUSH socket, for a node that runs with --pull."""
    wait_s: PositiveFloat = 10.0
    """The timeout for a node to subscribe or to accept more chips."""
    nodes: Annotated[int, POSITIVE_PARAMETER] = 1
    """The number of nodes to wait for when binding."""


@Parameter(name="*", group="Classifying offline")
@dataclass(frozen=True, kw_only=True)
class OfflineOptions:
    """The options for classifying a recording offline."""

    model: PathList = ()
    """A file from `chipnode train`. Repeatable."""
    route: StringList = ()
    """SENSOR=MODALITY, or SENSOR=BUNDLE, as for `serve`. Repeatable."""
    json: JsonFlag = False
    changed: bool = False
    """Print only the decisions that differ from the recorded ones."""
    tracks: bool = False
    """Print a track message for each observation, instead of decisions."""
    track_expiry_s: PositiveFloat = DEFAULT_TRACK_EXPIRY_S
    """End a track after this many seconds without an observation."""
    cluster: str | None = None
    """A Dask scheduler's address, or `local` for this host's cores. The workers need the files at the same paths."""


_DEFAULT_PLAYBACK = PlaybackOptions()
_DEFAULT_OFFLINE = OfflineOptions()


def replay(
    recording: Path,
    /,
    *,
    playback: PlaybackOptions = _DEFAULT_PLAYBACK,
    offline: OfflineOptions = _DEFAULT_OFFLINE,
    selection: SelectionOptions = DEFAULT_SELECTION,
    security: SecurityOptions = DEFAULT_SECURITY,
) -> None:
    """Send a recording to a node, or classify it offline and count the decisions that would change.

    Args:
        recording: A recording file, or a directory of them.
    """
    if playback.to is not None and offline == _DEFAULT_OFFLINE:
        _send_recording(RecordingInput(recording, selection), playback.to, playback, security)
    elif offline.model and playback == _DEFAULT_PLAYBACK:
        _classify_recording(RecordingInput(recording, selection), offline)
    else:
        raise ChipnodeError(
            "pass --to ENDPOINT to send the recording or --model BUNDLE to classify it offline, "
            "and none of the other's options"
        )


def _send_recording(source: RecordingInput, endpoint: str, options: PlaybackOptions, security: SecurityOptions) -> None:
    if not options.speed >= 0:
        raise ChipnodeError(f"--speed must be at least 0, not {options.speed:g}; pass 0 to disable rate limiting")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Publisher(
        endpoint, wait_s=options.wait_s, nodes=options.nodes, push=options.push, **vars(security)
    ) as publisher:
        player = RecordingPlayer(publisher, options.speed or math.inf, options.max_pause_s)
        # An interrupt is the normal end of --loop. Without --loop it leaves chips unsent.
        with contextlib.suppress(KeyboardInterrupt) if options.loop else contextlib.nullcontext():
            player.play_entries(source.iter_entries())
            source.require_chips(player.sent_count + player.skipped_count)
            while options.loop and player.sent_count:
                player.play_entries(source.iter_entries())
        if not source.is_damaged:
            publisher.finish_forwarded()
    log.info("sent %d chips", player.sent_count)
    if player.skipped_count:
        log.warning("skipped %d invalid chips, which were recorded without pixels", player.skipped_count)
    source.check_complete()


def _classify_recording(source: RecordingInput, options: OfflineOptions) -> None:
    if options.changed and options.tracks:
        raise ChipnodeError(
            "--changed cannot be combined with --tracks, as recordings contain no tracks; pass only one"
        )
    transitions = TransitionCounter()
    replayed_chips = transitions.count_transitions(
        require_matching_bundle(_iter_replayed_chips(source, options)), options.changed
    )
    messages: Iterable[Message] = (
        iter_track_messages(replayed_chips, options.track_expiry_s)
        if options.tracks
        else (chip.decision for chip in replayed_chips)
    )
    for message in messages:
        if options.json:
            print_json(message)
        elif options.changed or options.tracks:
            print(format_message(message))
    source.require_chips(transitions.counts.total())
    sys.stdout.flush()
    print(format_transition_table(transitions), file=sys.stderr if options.json else sys.stdout)
    source.check_complete()


def _iter_replayed_chips(source: RecordingInput, options: OfflineOptions) -> Iterator[ReplayedChip]:
    routes = parse_routes(options.route)
    router = ModelRouter.load(options.model, routes)
    prints_to_terminal = sys.stdout.isatty() and (options.json or options.changed or options.tracks)
    files = source.files if prints_to_terminal else source.iter_files_with_progress()
    if options.cluster is None:
        for path in files:
            yield from replay_file(path, source.selection, router, source.warn_once)
    else:
        require_extra("cluster", "--cluster")
        from chipnode.recording.cluster import replay_files_on_cluster

        yield from replay_files_on_cluster(
            options.cluster, files, len(source.files), source.selection, router, routes, source.warn_once
        )
