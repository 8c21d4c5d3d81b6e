"""The `chipnode record` command."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

from chipnode.cli.options import DEFAULT_SECURITY, POSITIVE_PARAMETER, PositiveFloat, SecurityOptions, StringList
from chipnode.recording.background_writer import BackgroundWriter
from chipnode.recording.service import EntryInput, RecorderService
from chipnode.recording.writer import RotatingMcapWriter
from chipnode.transport.sockets import Endpoint, SocketFactory
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.signals import handle_stop_signals

log = logging.getLogger(__name__)


def record(
    *,
    out: Path,
    connect: StringList = (),
    listen: StringList = (),
    split_mb: PositiveFloat = 256.0,
    cap_mb: Annotated[float | None, POSITIVE_PARAMETER] = None,
    security: SecurityOptions = DEFAULT_SECURITY,
) -> None:
    """Record a feed, or a node with its decisions, until interrupted.

    Args:
        out: The output directory. An existing recording in it is appended to.
        connect: The endpoint of a feed that binds, or a node's --republish endpoint. Repeatable.
        listen: An endpoint to bind, for feeds that connect. Repeatable.
        split_mb: Start a new file when the current one reaches this size.
        cap_mb: Delete the oldest recording files to keep the directory under this size.
    """
    endpoints = [Endpoint.parse(address, binds=False) for address in connect]
    endpoints += [Endpoint.parse(address, binds=True) for address in listen]
    if not endpoints:
        raise ChipnodeError("no input to record; pass --connect ENDPOINT or --listen ENDPOINT")
    with closing(SocketFactory(security.keys, security.insecure)) as sockets:
        inputs = [EntryInput(sockets, endpoint) for endpoint in dict.fromkeys(endpoints)]
        with closing(BackgroundWriter(RotatingMcapWriter(out, split_mb, cap_mb))) as writer:
            service = RecorderService(inputs, writer)
            handle_stop_signals(lambda: setattr(service, "stopping", True))
            log.info("recording %s in %s", ", ".join(input_socket.address for input_socket in inputs), out)
            service.run()
    log.info(
        "recorded %d chips; unrecorded %d, lost %d, invalid %d",
        writer.recorded_count,
        writer.unrecorded_count,
        service.lost_count,
        service.invalid_count,
    )
    if writer.unrecorded_count:
        raise ChipnodeError(f"{writer.problem}; free disk space, or use another disk")
    if service.lost_count or service.invalid_count:
        raise ChipnodeError(
            f"the recording in {out} is incomplete "
            f"(lost {service.lost_count}, invalid {service.invalid_count}); check the feed"
        )
