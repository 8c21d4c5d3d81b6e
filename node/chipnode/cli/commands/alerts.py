"""The `chipnode alerts` command."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter, validators

from chipnode.alerts.credentials import read_secret
from chipnode.alerts.filters import ObjectFilter
from chipnode.alerts.generator import EVENT_TOPICS
from chipnode.alerts.history.file import DEFAULT_MAX_HISTORY_MEGABYTES
from chipnode.alerts.journal.directory import choose_default_directory, get_named_directory
from chipnode.alerts.journal.journal import DEFAULT_MAX_MEGABYTES, DEFAULT_MAX_PENDING_EVENTS, EventJournal
from chipnode.alerts.journal.registration import parse_reassignments
from chipnode.alerts.service import AlertService
from chipnode.alerts.sink import AlertSink
from chipnode.alerts.stdout import StdoutSink
from chipnode.alerts.webhook import create_webhook_sinks
from chipnode.alerts.zones import check_zone_names
from chipnode.cli.formatting import format_event
from chipnode.cli.options import (
    DEFAULT_SECURITY,
    POSITIVE_PARAMETER,
    ConfigOption,
    JsonFlag,
    SecurityOptions,
    StringList,
)
from chipnode.transport.sockets import DEFAULT_PUBLISH_ENDPOINT
from chipnode.transport.subscriber import Subscriber
from chipnode.utils.errors import ChipnodeError, require_extra
from chipnode.utils.signals import handle_stop_signals
from chipnode.utils.systemd import notify_systemd

log = logging.getLogger(__name__)


def alerts(
    *,
    connect: tuple[str, ...] = (DEFAULT_PUBLISH_ENDPOINT,),
    mqtt: str | None = None,
    webhook: StringList = (),
    json: JsonFlag = False,
    label: StringList = (),
    unknown: bool = False,
    min_duration_s: Annotated[float, Parameter(validator=validators.Number(gte=0, lt=math.inf))] = 0.0,
    moving_only: bool = False,
    zone: StringList = (),
    home_assistant: bool = False,
    mqtt_password_file: Path | None = None,
    webhook_token_file: Path | None = None,
    ca_file: Path | None = None,
    state: Path | None = None,
    max_waiting: Annotated[int, POSITIVE_PARAMETER] = DEFAULT_MAX_PENDING_EVENTS,
    max_state_mb: Annotated[float, Parameter(validator=validators.Number(gte=1, lt=math.inf))] = DEFAULT_MAX_MEGABYTES,
    max_history_mb: Annotated[
        int, Parameter(validator=validators.Number(gte=0, lt=1 << 30))
    ] = DEFAULT_MAX_HISTORY_MEGABYTES,
    reassign_backlog: StringList = (),
    drain_s: Annotated[float, Parameter(validator=validators.Number(gte=0, lt=math.inf))] = 0.0,
    config: ConfigOption = None,
    security: SecurityOptions = DEFAULT_SECURITY,
) -> None:
    """Raise one alert for each tracked object, and for each offline sensor or node, until interrupted.

    Args:
        connect: The output endpoint of a node, or of `chipnode fuse`. Repeatable.
        mqtt: Publish to mqtt[s]://[USER@]HOST[:PORT][/PREFIX]. The topics start with `chipnode` by default.
        webhook: POST each event to this URL. Repeatable.
        label: Alert only on objects with this label. Repeatable.
        unknown: Alert only on unknown objects, and on those with a --label.
        min_duration_s: Alert on an object only once it has been observed for this many seconds.
        moving_only: Alert on a stationary object, such as a parked car, only once it moves.
        zone: Alert on an object only once it enters this zone, which `detect --zone` defines. Repeatable.
        home_assistant: Publish Home Assistant discovery messages through --mqtt.
        mqtt_password_file: A file that contains the MQTT password. Default: $CHIPNODE_MQTT_PASSWORD.
        webhook_token_file: A file that contains a bearer token. Default: $CHIPNODE_WEBHOOK_TOKEN.
        ca_file: PEM certificates to trust, in addition to the system's.
        state: The directory for undelivered events. Default: a subdirectory of ~/.local/state/chipnode.
        max_waiting: The maximum number of undelivered events per destination. Beyond it, the oldest are dropped.
        max_state_mb: The size limit of the journal in --state. Beyond it, the oldest images are dropped, then events.
        max_history_mb: The size limit of the history in --state, which `chipnode console --alerts-state` shows. Beyond
            it, the oldest images and events are deleted. With 0, no history is written.
        reassign_backlog: Deliver the stranded backlog with this id, which the log shows, to a corrected URL. With
            several webhooks or brokers, pass ID=RECEIVER_ID. Repeatable.
        drain_s: After SIGINT or SIGTERM, keep retrying pending events until none has been delivered for this long.
    """
    check_zone_names(zone)
    remote_sinks: list[AlertSink] = []
    if webhook:
        remote_sinks += create_webhook_sinks(
            webhook, read_secret(webhook_token_file, "CHIPNODE_WEBHOOK_TOKEN"), ca_file
        )
    if mqtt:
        require_extra("mqtt", "--mqtt")
        from chipnode.alerts.mqtt import MqttSink

        password = read_secret(mqtt_password_file, "CHIPNODE_MQTT_PASSWORD")
        remote_sinks.append(MqttSink(mqtt, password, ca_file, home_assistant=home_assistant))
    elif home_assistant:
        raise ChipnodeError("--home-assistant requires an MQTT broker; pass its URL with --mqtt")
    sinks = [StdoutSink(msgspec.json.encode if json else lambda event: format_event(event).encode()), *remote_sinks]

    reassignments = parse_reassignments(reassign_backlog, [sink.id for sink in remote_sinks])
    open_journal = partial(
        EventJournal,
        names_by_id={sink.id: sink.name for sink in sinks},
        max_pending_events=max_waiting,
        max_bytes=max_state_mb * 1e6,
        reassignments=reassignments,
        max_history_bytes=max_history_mb * 1e6,
    )

    endpoints = list(dict.fromkeys(connect))
    labels = frozenset((*label, None) if unknown else label)
    object_filter = ObjectFilter(
        labels=labels, min_duration_s=min_duration_s, moving_only=moving_only, zones=frozenset(zone)
    )
    with Subscriber(*endpoints, topics=EVENT_TOPICS, **vars(security)) as subscriber:
        if state:
            journal = open_journal(state)
        elif remote_sinks:
            with choose_default_directory({sink.id: sink.name for sink in remote_sinks}, reassignments) as directory:
                journal = open_journal(directory)
        else:
            filters = [*(f"--label {name}" for name in labels), *(f"--zone {name}" for name in zone)]
            journal = _open_print_only_journal(open_journal, [*endpoints, *filters])
        service = AlertService(subscriber, endpoints, journal, sinks, object_filter)
        handle_stop_signals(lambda: setattr(service, "stopping", True))
        sink_names = ", ".join([StdoutSink.name, *(f"{sink.name} (id {sink.id})" for sink in remote_sinks)])
        log.info("sending alerts to %s; undelivered events are kept in %s", sink_names, journal.directory or "memory")
        notify_systemd("READY=1")
        service.run(drain_s)


def _open_print_only_journal(open_journal: Callable[[Path | None], EventJournal], keys: list[str]) -> EventJournal:
    """Open the default journal for the options `keys`, or one in memory if that is in use or cannot be written.

    Any number of processes may print the same events, and they need no writable home directory.
    """
    try:
        return open_journal(get_named_directory(keys))
    except (ChipnodeError, OSError) as error:
        log.warning("events are kept in memory, so a restart may repeat a start: %s", error)
        return open_journal(None)
