"""A blocking MQTT connection that adapts to the broker's protocol version and limits."""

import math
import ssl
import time
from dataclasses import dataclass

from paho.mqtt import MQTTException
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from chipnode.alerts.credentials import describe_failure
from chipnode.alerts.sink import DELIVERY_TIMEOUT_S, DeliveryError, RejectedError

KEEPALIVE_S = 15
"""The MQTT keep-alive interval. The broker publishes the last will after 1.5 intervals without a packet."""
_MAX_PUBLISH_OVERHEAD_BYTES = 10
"""The size of a PUBLISH packet beyond its topic and payload: header, topic length, packet id and property length."""
_MIN_BYTES_PER_S = 4000
"""The slowest supported link. A message's timeout grows with its size, so that a snapshot can cross such a link."""


@dataclass(frozen=True)
class BrokerSettings:
    """The parameters of a connection. `tls_context` is `None` for plain TCP."""

    host: str
    port: int
    client_id: str
    username: str | None
    password: str | None
    tls_context: ssl.SSLContext | None
    will_topic: str
    will_payload: bytes


class MqttConnection:
    """One connection to a broker. It never reconnects or queues, so that the journal is the only queue.

    Args:
        settings: The broker's address, the credentials and the last will.

    Raises:
        DeliveryError: The broker is unreachable, or rejects the connection.
    """

    def __init__(self, settings: BrokerSettings) -> None:
        # MQTT 5 reports a rejected message in its acknowledgement. MQTT 3.1.1 acknowledges it as a success.
        self.protocol = MQTTProtocolVersion.MQTTv5
        self.qos = 1
        self.can_retain = True
        self._max_packet_bytes = math.inf
        self._reason_code: ReasonCode | None = None
        # A broker states its limits only if it accepts the connection, and rejects a will that exceeds them.
        while (reason_code := self._connect(settings)) is None or reason_code.is_failure:
            self.abort()
            if reason_code == "QoS not supported" and self.qos:
                self.qos = 0
            elif reason_code == "Retain not supported" and self.can_retain:
                self.can_retain = False
            elif self.protocol == MQTTProtocolVersion.MQTTv5 and (
                reason_code is None or reason_code == "Unsupported protocol version"
            ):
                self.protocol = MQTTProtocolVersion.MQTTv311
            elif reason_code is None:
                raise DeliveryError("the broker did not acknowledge the connection")
            else:
                raise DeliveryError(f"the broker rejected the connection: {reason_code}")

    def poll(self, timeout_s: float = 0.0) -> bool:
        """Exchange any pending packets, waiting up to `timeout_s` for one. Return `False` if the connection is lost."""
        try:
            is_connected = self._client.loop(timeout_s) == MQTTErrorCode.MQTT_ERR_SUCCESS
        except MQTTException, ValueError, KeyError:  # paho raises these for a packet that violates the standard.
            is_connected = False
        if not is_connected:
            self.abort()
        return is_connected

    def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> bool:
        """Publish a message, and block until the broker has processed it.

        Args:
            topic: The message's topic.
            payload: Its content.
            retain: Whether the broker should retain it, if it can.

        Returns:
            `False` if the broker reports that the topic has no subscriber.

        Raises:
            RejectedError: The message exceeds the broker's stated limit, or the broker rejects it or disconnects.
            DeliveryError: The broker's quota is exhausted.
        """
        if len(topic.encode()) + len(payload) + _MAX_PUBLISH_OVERHEAD_BYTES > self._max_packet_bytes:
            raise RejectedError(
                f"a message on {topic} exceeds the broker's maximum packet size of {self._max_packet_bytes} bytes",
                is_too_large=True,
            )
        self._reason_code = None
        self._client.publish(topic, payload, qos=self.qos, retain=retain and self.can_retain)
        if not self.qos:
            # QoS 0 has no acknowledgement. A broker handles packets in order, so its reply to the next one is used.
            self._client.unsubscribe(topic)
        reason_code = self._wait_for_reason_code(DELIVERY_TIMEOUT_S + len(payload) / _MIN_BYTES_PER_S)
        if reason_code is None:
            self.abort()
            raise RejectedError(f"the broker did not acknowledge a message on {topic}")
        if reason_code.is_failure:
            error_class = DeliveryError if reason_code == "Quota exceeded" else RejectedError
            raise error_class(f"the broker rejected a message on {topic}: {reason_code}")
        return bool(reason_code != "No matching subscribers")

    def disconnect(self) -> None:
        """Disconnect cleanly, so that the broker discards the will."""
        self._client.disconnect()

    def abort(self) -> None:
        """Close the socket without a DISCONNECT packet, so that the broker publishes the will."""
        if socket := self._client.socket():
            socket.close()

    def _connect(self, settings: BrokerSettings) -> ReasonCode | None:
        """Connect with the current protocol and limits. Return the broker's reason code, or `None` if it sent none."""
        client = Client(
            CallbackAPIVersion.VERSION2, settings.client_id, protocol=self.protocol, reconnect_on_failure=False
        )
        client.connect_timeout = DELIVERY_TIMEOUT_S
        client.on_connect = lambda _client, _data, _flags, reason, properties: self._record_limits(reason, properties)
        client.on_publish = lambda _client, _data, _id, reason, _properties: self._record_reply(reason, qos=1)
        client.on_unsubscribe = lambda *_: self._record_reply(ReasonCode(PacketTypes.PUBACK), qos=0)
        client.will_set(settings.will_topic, settings.will_payload, qos=self.qos, retain=self.can_retain)
        if settings.username:
            client.username_pw_set(settings.username, settings.password)
        if settings.tls_context:
            client.tls_set_context(settings.tls_context)
        self._client = client
        self._reason_code = None
        try:
            client.connect(settings.host, settings.port, KEEPALIVE_S)
        except OSError as error:
            raise DeliveryError(describe_failure(error)) from None
        return self._wait_for_reason_code(DELIVERY_TIMEOUT_S)

    def _record_limits(self, reason_code: ReasonCode, properties: Properties | None) -> None:
        self._reason_code = reason_code
        if not reason_code.is_failure:
            self.qos = min(self.qos, getattr(properties, "MaximumQoS", 1))
            self.can_retain &= bool(getattr(properties, "RetainAvailable", 1))
            self._max_packet_bytes = getattr(properties, "MaximumPacketSize", math.inf)

    def _record_reply(self, reason_code: ReasonCode, qos: int) -> None:
        """Record `reason_code` if it confirms messages at `qos`. At QoS 0, paho reports each write as published."""
        if qos == self.qos:
            self._reason_code = reason_code

    def _wait_for_reason_code(self, timeout_s: float) -> ReasonCode | None:
        deadline = time.monotonic() + timeout_s
        while self._reason_code is None and time.monotonic() < deadline and self.poll(0.1):
            pass
        return self._reason_code
