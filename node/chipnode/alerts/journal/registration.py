"""Matching of the configured receivers to those in the journal, so that a backlog stays with its URL."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence

from chipnode.alerts.journal.records import DAMAGED_REASON, JournalHeader, Receiver
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)


def register_receivers(header: JournalHeader, names_by_id: Mapping[str, str], reassignments: Mapping[str, str]) -> None:
    """Update the receivers of `header` for a new run.

    A stored receiver that is not configured keeps its backlog, which is then stranded. That is logged, and reported to
    each receiver that is new in the same run, because it is probably the replacement.

    Args:
        header: The header to modify.
        names_by_id: The configured receivers.
        reassignments: The id of the configured receiver that takes over each stranded backlog, by the backlog's id.
    """
    receivers = header.receivers
    _match_migrated_receivers(receivers, names_by_id, reassignments)
    new_ids = names_by_id.keys() - receivers.keys()
    for receiver_id, name in names_by_id.items():
        receiver = receivers.setdefault(receiver_id, Receiver(name))
        receiver.name = name
        receiver.is_configured = True
        if header.has_unknown_loss:
            receiver.record_loss(DAMAGED_REASON, 0)
    header.has_unknown_loss = False

    for stranded_id, target_id in reassignments.items():
        if stranded_id in receivers:
            _reassign_backlog(receivers.pop(stranded_id), receivers[target_id])
        else:
            log.warning("--reassign-backlog %s matches no stranded backlog, so it can be removed", stranded_id)

    for receiver_id in receivers.keys() - names_by_id.keys():
        receiver = receivers[receiver_id]
        if receiver.backlog:
            log.warning("%s", describe_stranded_backlog(receiver_id, receiver))
            for new_id in new_ids if receiver.is_configured else ():
                receivers[new_id].record_loss("stranded", len(receiver.backlog))
        elif not (receiver.unreported_counts or receiver.notice):
            del receivers[receiver_id]
        receiver.is_configured = False


def describe_stranded_backlog(receiver_id: str, receiver: Receiver) -> str:
    """Return the warning for the backlog of `receiver`, with the option that delivers it elsewhere."""
    return (
        f"{len(receiver.backlog)} events are stranded for a receiver at {receiver.name} that is not configured; "
        f"configure its URL again, or pass --reassign-backlog {receiver_id} to deliver them to a corrected URL"
    )


def parse_reassignments(values: Iterable[str], remote_ids: Sequence[str]) -> dict[str, str]:
    """Parse the values of `--reassign-backlog`.

    Args:
        values: Each is `ID=RECEIVER_ID`, or `ID` if there is one remote receiver.
        remote_ids: The ids of the configured webhooks and broker.

    Returns:
        The id of the new receiver, by the id of the stranded backlog.

    Raises:
        ChipnodeError: A value is malformed, its backlog is not stranded, or its receiver is ambiguous or unknown.
    """
    reassignments = {}
    for value in values:
        if not re.fullmatch("[0-9a-f]{8}(=[0-9a-f]{8})?", value):
            # The value is not quoted, because it may be a URL with a secret.
            raise ChipnodeError("--reassign-backlog takes ID or ID=RECEIVER_ID; copy the 8-digit ids from the log")
        stranded_id, _, target_id = value.partition("=")
        if not target_id and len(remote_ids) == 1:
            target_id = remote_ids[0]
        if stranded_id in remote_ids:
            raise ChipnodeError(
                f"--reassign-backlog {stranded_id} is a configured receiver; pass the id of a stranded backlog"
            )
        if target_id not in remote_ids:
            raise ChipnodeError(
                f"--reassign-backlog {stranded_id} needs a receiver: pass {stranded_id}=RECEIVER_ID, where the ids "
                f"of each --webhook and then --mqtt are: {', '.join(remote_ids) or 'none'}"
            )
        reassignments[stranded_id] = target_id
    return reassignments


def _match_migrated_receivers(
    receivers: dict[str, Receiver], names_by_id: Mapping[str, str], reassignments: Mapping[str, str]
) -> None:
    """Give each receiver of release 0.2.0 the id of the configured receiver with its origin, if that is unambiguous.

    That release numbered the webhooks of one origin by their order, which may have changed since. So they are matched
    only if their count is unchanged and their backlogs are equal.
    """
    ids_by_origin: dict[str, list[str]] = {}
    for receiver_id, receiver in receivers.items():
        if receiver.is_origin_only and receiver_id not in reassignments:
            ids_by_origin.setdefault(_get_origin(receiver.name), []).append(receiver_id)
        receiver.is_origin_only = False
    for origin, stored_ids in ids_by_origin.items():
        configured_ids = [receiver_id for receiver_id, name in names_by_id.items() if _get_origin(name) == origin]
        first_backlog = receivers[stored_ids[0]].backlog
        if len(stored_ids) == len(configured_ids) and all(
            receivers[stored_id].backlog == first_backlog for stored_id in stored_ids
        ):
            for stored_id, configured_id in zip(stored_ids, configured_ids, strict=True):
                receivers[configured_id] = receivers.pop(stored_id)


def _get_origin(name: str) -> str:
    return name.partition(" #")[0]


def _reassign_backlog(stranded: Receiver, target: Receiver) -> None:
    log.info("reassigned %d events from %s to %s", len(stranded.backlog), stranded.name, target.name)
    target.backlog.merge(stranded.backlog)
    target.dropped_count += stranded.dropped_count
    target.unreported_counts.pop("stranded", None)
    for reason, count in stranded.unreported_counts.items():
        target.record_loss(reason, count)
    if stranded.notice:
        target.record_loss(stranded.notice.reason or "", stranded.notice.count or 0)
