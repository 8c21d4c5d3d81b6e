"""The MQTT sink: events at QoS 1, and a retained status with a last will."""

import logging
import math
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from msgspec import json
from paho.mqtt.enums import MQTTProtocolVersion

from chipnode.alerts.credentials import compute_receiver_id, parse_url
from chipnode.alerts.events import Event
from chipnode.alerts.home_assistant import build_discovery_message, iter_jpeg_images
from chipnode.alerts.mqtt_connection import KEEPALIVE_S, BrokerSettings, MqttConnection
from chipnode.alerts.sink import AlertSink, AlertStatus, DeliveryError, RejectedError
from chipnode.alerts.tls import create_tls_context
from chipnode.alerts.warning_limiter import WarningLimiter
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.interval_timer import IntervalTimer

log = logging.getLogger(__name__)

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_OFFLINE_PAYLOAD = b'{"online":false}'
_MAX_LISTED_OUTAGES = 50
"""The maximum number of outages in a status message. Home Assistant stores at most 16 kB of attributes."""
_TOPIC_SUSPENSION_S = 60.0
"""How long an auxiliary topic is skipped after a rejection. Some brokers reject a message by disconnecting."""


class MqttSink(AlertSink):
    """A sink that publishes events to an MQTT broker.

    Topics never contain names from the data. The status, image and discovery topics are auxiliary: a rejection on
    one is logged, and does not block events.

    Args:
        url: `mqtt[s]://[USER@]HOST[:PORT][/PREFIX]`. The default topic prefix is `chipnode`.
        password: It overrides any password in `url`.
        ca_file: PEM certificates to trust in addition to the system's, if the scheme is `mqtts`.
        home_assistant: Whether to also publish the discovery message and each object's image, and to keep an event
            pending until its topic has a subscriber.

    Raises:
        ChipnodeError: `url`, its topic prefix or `ca_file` is invalid, or there is a password but no user name.
    """

    def __init__(
        self, url: str, password: str | None = None, ca_file: Path | None = None, *, home_assistant: bool = False
    ) -> None:
        parts, origin = parse_url(url, "--mqtt", _DEFAULT_PORTS)
        self._prefix = prefix = unquote(parts.path).strip("/") or "chipnode"
        if {*prefix} & {*"+#@"} or prefix.startswith("$") or not prefix.isprintable() or parts.query:
            # The path is not quoted in the message, because it may be part of an unescaped password.
            raise ChipnodeError("invalid topic prefix in --mqtt; remove any + # ? @ or leading $ from the URL's path")
        password = password or (parts.password and unquote(parts.password))
        if password and not parts.username:
            raise ChipnodeError(f"--mqtt {origin} has a password but no user name; insert USER@ before the host")
        host = parts.hostname or ""
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        self.name = f"{origin}/{prefix}"
        self.id = compute_receiver_id(f"{parts.scheme}://{host}:{port}/{prefix}")
        self._status_topic = f"{prefix}/status"
        self._settings = BrokerSettings(
            host=host,
            port=port,
            # With a fixed client id, the broker closes a stale connection and publishes its will before it accepts
            # a new one.
            client_id=f"chipnode{uuid.uuid4().hex[:12]}",
            username=parts.username and unquote(parts.username),
            password=password,
            tls_context=create_tls_context(ca_file, host) if parts.scheme == "mqtts" else None,
            will_topic=self._status_topic,
            will_payload=_OFFLINE_PAYLOAD,
        )
        self._home_assistant = home_assistant
        self._connection: MqttConnection | None = None
        self._last_status_payload = b""
        self._last_image_event_id: str | None = None
        self._is_discovery_retained = False
        self._refresh_timer = IntervalTimer(KEEPALIVE_S)
        self._resume_times: dict[str, float] = {}
        """The time until which each rejected auxiliary topic is skipped."""
        self._warning_limiter = WarningLimiter()

    def deliver(self, event: Event) -> None:
        """Publish `event` as JSON on `PREFIX/event/KIND`. Raise `DeliveryError` unless it is acknowledged."""
        if self._home_assistant and event.event in ("start", "update") and event.id != self._last_image_event_id:
            # Published before the event, so that an automation that the event triggers reads the new image.
            self._publish_image(event)
        topic = f"{self._prefix}/event/{event.event}"
        connection = self._ensure_connection()
        if connection.publish(topic, json.encode(event)):
            return
        if not self._home_assistant:
            self._log_warning(f"{topic} has no subscriber, so the broker discards its events")
            return
        if not connection.can_retain:
            self._last_image_event_id = None
        raise RejectedError(f"{topic} has no subscriber; waiting for Home Assistant", is_too_large=False)

    def update_status(self, status: AlertStatus) -> None:
        """Connect if necessary, and publish `status` if it has changed or `KEEPALIVE_S` has elapsed."""
        connection = self._ensure_connection()
        # Republished periodically: after a power failure, the previous run's will may arrive late and overwrite it.
        is_refresh_due = self._refresh_timer.poll(time.monotonic())
        if is_refresh_due and self._home_assistant and not self._is_discovery_retained:
            is_published = self._publish_auxiliary(*build_discovery_message(self._prefix))
            self._is_discovery_retained = is_published and connection.can_retain
        payload = _encode_status(status, _MAX_LISTED_OUTAGES)
        if is_refresh_due or payload != self._last_status_payload:
            # A stale status would hide the outages, so one that is too large lists only the first.
            if not self._publish_auxiliary(self._status_topic, payload) and len(status.outages) > 1:
                self._publish_auxiliary(self._status_topic, _encode_status(status, 1))
            self._last_status_payload = payload

    def close(self) -> None:
        """Publish the offline status, and disconnect."""
        if (connection := self._connection) and connection.poll():
            # The broker discards the will on a clean disconnect, so the offline status is published explicitly.
            with suppress(DeliveryError):
                connection.publish(self._status_topic, _OFFLINE_PAYLOAD, retain=True)
                connection.disconnect()
            connection.abort()

    def _ensure_connection(self) -> MqttConnection:
        """Return the connection, after replacing it if it was lost."""
        if self._connection and self._connection.poll():
            return self._connection
        self._connection = None
        self._connection = connection = MqttConnection(self._settings)
        self._refresh_timer = IntervalTimer(KEEPALIVE_S)
        self._is_discovery_retained = False
        self._last_image_event_id = None
        if connection.protocol != MQTTProtocolVersion.MQTTv5 or not connection.qos:
            limit = "MQTT 3.1.1" if connection.qos else "QoS 0"
            self._log_warning(f"the broker supports only {limit}, so it cannot report rejected or unreceived events")
        if not connection.can_retain:
            self._log_warning(
                f"the broker retains no messages, so a new subscriber waits up to {KEEPALIVE_S} s for the status"
            )
        return connection

    def _publish_image(self, event: Event) -> None:
        topic = f"{self._prefix}/picture"
        if any(self._publish_auxiliary(topic, image) for image in iter_jpeg_images(event)):
            self._last_image_event_id = event.id

    def _publish_auxiliary(self, topic: str, payload: bytes) -> bool:
        """Publish a retained message. Return `False` if it is rejected, or `topic` is suspended."""
        if time.monotonic() < self._resume_times.get(topic, -math.inf):
            return False
        try:
            self._ensure_connection().publish(topic, payload, retain=True)
        except RejectedError as error:
            # This raises if the broker has gone, which is no reason to suspend the topic.
            self._ensure_connection()
            if not error.is_too_large:
                self._resume_times[topic] = time.monotonic() + _TOPIC_SUSPENSION_S
            self._log_warning(f"{error}; events are still published")
            return False
        return True

    def _log_warning(self, message: str) -> None:
        if self._warning_limiter.should_log(message):
            log.warning("%s: %s", self.name, message)


def _encode_status(status: AlertStatus, max_outage_count: int) -> bytes:
    return json.encode(
        {
            "online": True,
            "objects": len(status.active_labels),
            "labels": Counter(label for label in status.active_labels if label is not None),
            "outages": status.outages[:max_outage_count],
            "dropped": status.dropped_count,
        }
    )
