"""Construction of a node from `NodeSettings`. Optional components are imported on demand, to keep start-up short."""

import logging
import socket
from collections.abc import Iterator

import zmq

from chipnode.cli.node_settings import NodeSettings
from chipnode.server.decision_publisher import Observer
from chipnode.server.lossless_node import LosslessNode
from chipnode.server.node import Node
from chipnode.server.observers.samples import SampleObserver
from chipnode.server.observers.status import StatusObserver
from chipnode.server.observers.systemd import WatchdogObserver
from chipnode.server.router import ModelRouter
from chipnode.server.tracks.observer import TrackObserver
from chipnode.transport.input_socket import InputSocket
from chipnode.transport.lossless_socket import LosslessPublisherSocket
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.transport.sockets import DEFAULT_LISTEN_ENDPOINT, Endpoint, SocketFactory
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)


def make_node(sockets: SocketFactory, router: ModelRouter, settings: NodeSettings) -> Node:
    """Create a node with its input and output sockets.

    Args:
        sockets: The factory that opens and owns the sockets.
        router: The loaded bundles and their routes.
        settings: The options of `chipnode serve`.

    Returns:
        A `LosslessNode` if `settings.pull` is set, and otherwise a `Node`. It has no observers yet.

    Raises:
        ChipnodeError: An endpoint is invalid or cannot be opened.
    """
    output = (LosslessPublisherSocket if settings.pull else PublisherSocket)(
        sockets, Endpoint.parse(settings.publish, binds=True)
    )
    inputs = list(_make_inputs(sockets, settings))
    name = settings.name or f"{socket.gethostname()}:{output.address.rpartition(':')[2].rpartition('/')[2]}"
    if isinstance(output, LosslessPublisherSocket):
        return LosslessNode(name, router, inputs, output, settings.sensor)
    return Node(name, router, inputs, output, settings.budget_ms, settings.sensor)


def make_observers(node: Node, sockets: SocketFactory, settings: NodeSettings) -> Iterator[Observer]:
    """Create the observers that `settings` enables.

    Args:
        node: The node to observe.
        sockets: The factory for the `--republish` socket.
        settings: The options of `chipnode serve`.

    Yields:
        Observers in closing order. Recorders precede the status observer, so that the final status message includes
            their losses.
    """
    if settings.republish:
        from chipnode.recording.observers import RepublishingObserver

        yield (republisher := RepublishingObserver(sockets, Endpoint.parse(settings.republish, binds=True)))
        log.info("republishing chips on %s", republisher.output.address)
    if settings.record:
        from chipnode.recording.observers import RecordingObserver
        from chipnode.recording.writer import RotatingMcapWriter

        yield RecordingObserver(
            node, RotatingMcapWriter(settings.record, settings.record_split_mb, settings.record_cap_mb)
        )
        log.info("recording in %s", settings.record)
    yield WatchdogObserver()
    yield TrackObserver(node, settings.track_expiry_s, settings.settle_looks)
    yield SampleObserver(node.output)
    yield (status_observer := StatusObserver(node, settings.stale_s))
    if settings.http:
        from chipnode.server.observers.metrics import MetricsObserver

        yield (metrics_observer := MetricsObserver(node, status_observer, settings.http, settings.host_name))
        log.info("metrics on %s/metrics", metrics_observer.url)


def _make_inputs(sockets: SocketFactory, settings: NodeSettings) -> Iterator[InputSocket]:
    if settings.keys and (plaintext_addresses := {*settings.imagezmq, *settings.gnuradio} - {*settings.insecure}):
        raise ChipnodeError(
            f"--keys is set, but the sender at {min(plaintext_addresses)} does not support CURVE; "
            f"pass --insecure {min(plaintext_addresses)}"
        )
    socket_type = zmq.PULL if settings.pull else zmq.SUB
    has_explicit_input = settings.listen or settings.connect or settings.imagezmq or settings.gnuradio
    listen_addresses = settings.listen if has_explicit_input else (DEFAULT_LISTEN_ENDPOINT,)
    for addresses, binds in ((listen_addresses, True), (settings.connect, False)):
        for address in dict.fromkeys(addresses):
            yield InputSocket(
                sockets, Endpoint.parse(address, binds), socket_type, settings.sensor, lossless=settings.pull
            )
    for address in dict.fromkeys(settings.imagezmq):
        from chipnode.transport.adapters.imagezmq import ImagezmqInput

        yield ImagezmqInput(sockets, Endpoint.parse(address, binds=True), lossless=settings.pull)
    for address in dict.fromkeys(settings.gnuradio):
        from chipnode.transport.adapters.gnuradio import GnuRadioInput

        endpoint = Endpoint.parse(address, binds=False)
        yield GnuRadioInput(sockets, endpoint, settings.gnuradio_shape, settings.gnuradio_dtype, lossless=settings.pull)
