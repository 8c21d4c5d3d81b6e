"""The `chipnode fuse` command."""

import logging
import signal
import socket
from contextlib import closing, suppress
from typing import Annotated

from chipnode.cli.options import DEFAULT_SECURITY, POSITIVE_PARAMETER, ConfigOption, PositiveFloat, SecurityOptions
from chipnode.server.tracks.fusion_service import FUSION_TOPICS, FusionService
from chipnode.tracking.debouncing import MIN_OBSERVATIONS
from chipnode.tracking.store import DEFAULT_TRACK_EXPIRY_S
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.transport.sockets import DEFAULT_PUBLISH_ENDPOINT, Endpoint, SocketFactory
from chipnode.transport.subscriber import Subscriber
from chipnode.utils.systemd import notify_systemd

log = logging.getLogger(__name__)


def fuse(
    *,
    connect: tuple[str, ...] = (DEFAULT_PUBLISH_ENDPOINT,),
    publish: str = "tcp://127.0.0.1:5557",
    name: str | None = None,
    track_expiry_s: PositiveFloat = DEFAULT_TRACK_EXPIRY_S,
    settle_looks: Annotated[int, POSITIVE_PARAMETER] = MIN_OBSERVATIONS,
    config: ConfigOption = None,
    security: SecurityOptions = DEFAULT_SECURITY,
) -> None:
    """Fuse the observations of several nodes into tracks, and publish the tracks, until interrupted.

    Args:
        connect: A node's output endpoint. Repeatable.
        publish: The endpoint to bind for consumers of tracks.
        name: The node name in published messages. Default: fuse@HOSTNAME.
        track_expiry_s: End a track after this many seconds without an observation.
        settle_looks: The minimum number of observations with evidence before a track is confirmed and can raise an
            alert.
    """
    endpoints = list(dict.fromkeys(connect))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        closing(SocketFactory(security.keys, security.insecure)) as sockets,
        Subscriber(*endpoints, topics=FUSION_TOPICS, **vars(security)) as subscriber,
    ):
        output = PublisherSocket(sockets, Endpoint.parse(publish, binds=True))
        name = name or f"fuse@{socket.gethostname()}"
        service = FusionService(name, subscriber, endpoints, output, track_expiry_s, settle_looks)
        log.info("fusing %s; tracks on %s", ", ".join(endpoints), output.address)
        notify_systemd("READY=1")
        service.run()
