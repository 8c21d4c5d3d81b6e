"""The `chipnode review` command."""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from chipnode.cli.options import StringList
from chipnode.recording.reader import list_recording_files
from chipnode.utils.errors import ChipnodeError
from chipnode.web.review.card_index import CardIndex
from chipnode.web.review.label_store import LabelStore
from chipnode.web.review.routes import create_routes
from chipnode.web.server import PageServer

log = logging.getLogger(__name__)


def review(
    recording: Path,
    /,
    *,
    out: Path,
    http: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8081,
    modality: StringList = (),
) -> None:
    """Serve a local page for labelling the objects in a recording, until interrupted.

    Args:
        recording: A recording file, or a directory of them.
        out: The directory for chips.csv, unknown.csv and their chips. A later review resumes from it.
        http: The port. It is bound on loopback, because the page has no authentication. 0 selects a free port.
        modality: `sar` or `thermal`, for chips whose modality the recording does not state. `SENSOR=MODALITY` applies
            to one sensor, or to a prefix that ends in `*`. Repeatable.
    """
    files = list_recording_files(recording)
    server = PageServer("the review page", f"127.0.0.1:{http}")
    label_store = LabelStore(out)
    log.info("reading %s", recording)
    card_index = CardIndex(files, partial(log.warning, "%s"), label_store.read_keys_by_chip_id(), modality)
    with closing(card_index):
        if not card_index.card_count:
            raise ChipnodeError(f"{recording} holds no chip to label; check the path")
        server.run("chipnode.web.review", create_routes(card_index, label_store))
