"""The `chipnode watch` command."""

import itertools
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Annotated

from chipnode.cli.formatting import format_message, print_json
from chipnode.cli.options import DEFAULT_SECURITY, POSITIVE_PARAMETER, JsonFlag, SecurityOptions, StringList
from chipnode.protocol.messages import DECISION_TOPIC, STATUS_TOPIC, TRACK_TOPIC, Message, build_topic
from chipnode.transport.sockets import DEFAULT_PUBLISH_ENDPOINT
from chipnode.transport.subscriber import Subscriber
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.signals import STOP_SIGNALS, handle_stop_signals

log = logging.getLogger(__name__)

_STOP_POLL_S = 0.1


def watch(
    *,
    connect: tuple[str, ...] = (DEFAULT_PUBLISH_ENDPOINT,),
    json: JsonFlag = False,
    sensor: StringList = (),
    tracks: bool = False,
    status: bool = False,
    count: Annotated[int | None, POSITIVE_PARAMETER] = None,
    security: SecurityOptions = DEFAULT_SECURITY,
) -> None:
    """Print decisions as they arrive, one per line, until interrupted.

    On SIGINT or SIGTERM it first prints what a node with --pull has already sent; a second signal ends it at once.
    It exits with 1 if it missed a decision.

    Args:
        connect: A node's output endpoint. Repeatable.
        sensor: Print only this sensor's decisions. Repeatable.
        tracks: Print tracks instead of decisions.
        status: Print the status instead of decisions.
        count: Stop after this many lines.
    """
    topics = (
        [TRACK_TOPIC] * tracks + [STATUS_TOPIC] * status
        or [build_topic(DECISION_TOPIC, name) for name in sensor]
        or [DECISION_TOPIC]
    )
    stop_event = threading.Event()

    def request_stop() -> None:
        stop_event.set()
        for stop_signal in STOP_SIGNALS:
            signal.signal(stop_signal, signal.SIG_DFL)

    # An exception from the handler could discard a message between its receipt and its output.
    handle_stop_signals(request_stop)
    with Subscriber(*connect, topics=topics, **vars(security)) as subscriber:
        _log_connection_state(subscriber, connect)
        for message in itertools.islice(_receive_messages(subscriber, stop_event), count):
            if json:
                print_json(message)
            else:
                print(format_message(message))
            if stop_event.is_set():
                sys.stdout.flush()
        sys.stdout.flush()
    if subscriber.missed:
        raise ChipnodeError(
            f"missed {subscriber.missed} decisions, because of slow reading or a dropped connection; "
            "for lossless delivery, run the node with --pull"
        )


def _log_connection_state(subscriber: Subscriber, endpoints: tuple[str, ...]) -> None:
    try:
        subscriber.wait_for_nodes(2)
        log.info("watching %s", ", ".join(endpoints))
    except ChipnodeError:
        log.warning("still waiting for a node at %s; check the endpoint and the keys", ", ".join(endpoints))


def _receive_messages(subscriber: Subscriber, stop_event: threading.Event) -> Iterator[Message]:
    """Yield messages until `stop_event` is set, and then those that a lossless node has already sent."""
    while not stop_event.is_set():
        if not (message := subscriber.receive(0)):
            # A blocking `receive` acknowledges the earlier messages, so they must be written first.
            sys.stdout.flush()
            message = subscriber.receive(_STOP_POLL_S)
        if message:
            yield message
    sys.stdout.flush()
    yield from subscriber.drain()
