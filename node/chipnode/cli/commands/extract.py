"""The `chipnode extract` command."""

import logging
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from chipnode.cli.options import POSITIVE_PARAMETER, PathList, StringList
from chipnode.cli.recordings import DEFAULT_SELECTION, RecordingInput, SelectionOptions
from chipnode.files.datasets import list_labelled
from chipnode.recognition.decision import Outcome, Reason
from chipnode.recording import extraction
from chipnode.recording.sampling import DecisionFilter, sample_evenly

log = logging.getLogger(__name__)


def extract(
    recording: Path,
    /,
    *,
    out: Path,
    outcome: Annotated[tuple[Outcome, ...], Parameter(show_default=False)] = (),
    reason: Annotated[tuple[Reason, ...], Parameter(show_default=False)] = (),
    label: StringList = (),
    limit: Annotated[int | None, POSITIVE_PARAMETER] = None,
    include: PathList = (),
    selection: SelectionOptions = DEFAULT_SELECTION,
) -> None:
    """Write recorded chips as lossless files, with a CSV list that `train` reads once its labels are filled in.

    Args:
        recording: A recording file, or a directory of them.
        out: A new or empty directory.
        outcome: Select only chips with this outcome. Repeatable.
        reason: Select only chips rejected for this reason. Repeatable.
        label: Select only chips recognized as this class. Repeatable.
        limit: The maximum number of chips, sampled evenly across tracks.
        include: Labelled chips to add to the list, such as the bundle's training set. Repeatable.
    """
    extraction.require_empty_directory(out)
    source = RecordingInput(recording, selection)
    included_chips = [chip for path in include for chip in list_labelled(path)]
    decision_filter = DecisionFilter(outcome, reason, label)
    chips = decision_filter.filter_chips(source.iter_entries())
    if limit:
        chips = sample_evenly(chips, decision_filter.filter_chips(source.iter_entries()), limit)
    first_chips = list(islice(chips, 1))
    source.require_chips(len(first_chips))
    chip_count = extraction.extract_chips(chain(first_chips, chips), out, included_chips)
    log.info(
        "wrote %d chips; fill in the `label` column of %s, and train on it", chip_count, out / extraction.CHIP_LIST_NAME
    )
    source.check_complete()
