"""Home Assistant's MQTT discovery: one retained message that defines a device and its entities, and their image."""

import zlib
from collections.abc import Iterator
from typing import get_args

import cv2
import numpy as np
from msgspec import json

from chipnode.alerts.events import Event, EventKind

_EVENT_ATTRIBUTES = (
    *("id", "object", "track", "label", "sensors", "box", "confidence"),
    *("node", "reason", "count", "model", "first_time_ns", "zones", "location"),
)
"""The event keys that Home Assistant stores. The images are excluded, because they would bloat its database."""


def iter_jpeg_images(event: Event) -> Iterator[bytes]:
    """Yield the images of `event` for the image entity, best first: its snapshot, and then its thumbnail.

    An entity has one content type, so the thumbnail is converted from PNG.
    """
    if isinstance(event.snapshot, bytes):
        yield event.snapshot
    if (
        event.picture
        and (pixels := cv2.imdecode(np.frombuffer(event.picture, np.uint8), cv2.IMREAD_ANYCOLOR)) is not None
    ):
        yield cv2.imencode(".jpg", pixels)[1].tobytes()


def build_discovery_message(prefix: str) -> tuple[str, bytes]:
    """Build the discovery message for the topics that `MqttSink` publishes.

    Args:
        prefix: The topic prefix. It also determines the device's name and id.

    Returns:
        The discovery topic and its JSON payload.
    """
    device_id = f"chipnode_{zlib.crc32(prefix.encode()):08x}"
    status_topic = f"{prefix}/status"
    attribute_template = "".join(f", '{key}': value_json.get('{key}')" for key in _EVENT_ATTRIBUTES)
    availability = {
        "availability_topic": status_topic,
        "availability_template": "{{ 'online' if value_json.online else 'offline' }}",
    }
    entities: dict[str, dict[str, object]] = {
        "Alert": {
            "platform": "event",
            "state_topic": f"{prefix}/event/+",
            "event_types": get_args(EventKind),
            "value_template": "{{ {'event_type': value_json.event" + attribute_template + "} | tojson }}",
        },
        "Picture": {"platform": "image", "image_topic": f"{prefix}/picture", "content_type": "image/jpeg"},
        "Objects": {
            "platform": "sensor",
            "state_topic": status_topic,
            "value_template": "{{ value_json.get('objects') }}",
            "state_class": "measurement",
            **availability,
        },
        # No availability topic, so that the state becomes ON, not unavailable, when `chipnode alerts` exits.
        "Problem": {
            "platform": "binary_sensor",
            "device_class": "problem",
            "state_topic": status_topic,
            "value_template": "{{ 'OFF' if value_json.online and not value_json.outages else 'ON' }}",
            "json_attributes_topic": status_topic,
            "json_attributes_template": "{{ {'outages': value_json.get('outages')} | tojson }}",
        },
    }
    return f"homeassistant/device/{device_id}/config", json.encode(
        {
            "device": {"identifiers": [device_id], "name": prefix},
            "origin": {"name": "chipnode"},
            "qos": 1,
            "components": {
                name.lower(): {"name": name, "unique_id": f"{device_id}_{name.lower()}", **entity}
                for name, entity in entities.items()
            },
        }
    )
