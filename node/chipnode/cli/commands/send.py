"""The `chipnode send` command."""

import logging
import time
from pathlib import Path
from typing import Annotated

from chipnode.cli.options import DEFAULT_SECURITY, POSITIVE_PARAMETER, BandOption, PositiveFloat, SecurityOptions
from chipnode.files.datasets import list_chips
from chipnode.files.formats.bands import validate_band_numbers
from chipnode.files.text import path_to_text
from chipnode.recognition.bundle import Modality
from chipnode.transport.publisher import Publisher
from chipnode.transport.sockets import DEFAULT_LISTEN_ENDPOINT
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress

log = logging.getLogger(__name__)

_MAX_LAG_S = 0.01
"""The maximum lag behind the `--rate` schedule that is recovered by sending faster."""


def send(
    data: Path,
    /,
    *,
    to: str = DEFAULT_LISTEN_ENDPOINT,
    rate: Annotated[float | None, POSITIVE_PARAMETER] = None,
    sensor: str = "files",
    modality: Modality | None = None,
    band: BandOption = (),
    tracks: bool = False,
    push: bool = False,
    wait_s: PositiveFloat = 10.0,
    nodes: Annotated[int, POSITIVE_PARAMETER] = 1,
    security: SecurityOptions = DEFAULT_SECURITY,
) -> None:
    """Send chip files to a node, in order. Each decision's `meta` has the file's path and label.

    If every file was sent, the sensor is reported as finished, so `alerts` does not take its silence for an outage.

    Args:
        data: A directory, a CSV list, or one file.
        to: The node's input endpoint. A leading @ binds it, for nodes that connect.
        rate: Chips per second. Default: as fast as the node receives them, which may exceed its throughput.
        sensor: The sensor name in each message.
        modality: Selects the bundle on a node that has several.
        tracks: Send each chip's `group` as its track id.
        push: Use a PUSH socket, for a node that runs with --pull.
        wait_s: The timeout for a node to subscribe or, except with --push, to accept more chips.
        nodes: The number of nodes to wait for when binding.
    """
    files = list_chips(data, validate_band_numbers(band))
    sent_count = 0
    with Publisher(to, sensor, wait_s=wait_s, nodes=nodes, push=push, **vars(security)) as publisher:
        next_send_at = time.monotonic()
        for file in iter_with_progress(files, "Sending"):
            try:
                chip = file.read_pixels()
            except ChipnodeError as error:
                log.warning("%s", error)
                continue
            if rate:
                time.sleep(max(next_send_at - time.monotonic(), 0))
            meta = {"path": path_to_text(file.path), "label": file.label or None}
            publisher.send(chip, modality=modality, track=(file.group or None) if tracks else None, meta=meta)
            if rate:
                # Limit the recovered lag, so that a blocked send is not followed by a burst.
                next_send_at = max(next_send_at, time.monotonic() - _MAX_LAG_S) + 1 / rate
            sent_count += 1
        if sent_count == len(files):
            # Another `send` may add a second sensor's chips to the same tracks.
            publisher.finish(keep_tracks=True)
    log.info("sent %d chips", sent_count)
    if sent_count < len(files):
        raise ChipnodeError(
            f"{len(files) - sent_count} files could not be read and were not sent; see the warnings above"
        )
