"""Checkpoints, with which a consumer acknowledges a lossless node's messages. See docs/reference/wire.md.

A SUB socket can send only subscriptions, so each request is a subscription to `checkpoint/<consumer id>/<step>/`.
"""

from chipnode.protocol.messages import DECISION_TOPIC, TRACK_TOPIC

CHECKPOINT = b"checkpoint/"
DRAIN_STEP = b"drain"
"""The step that pauses the node's output until the consumer disconnects. Any other step acknowledges the last reply."""


def format_checkpoint_topic(consumer_id: bytes, step: bytes) -> bytes:
    """Return the topic that requests checkpoint `step` for `consumer_id`, and that the node replies on."""
    return b"%b%b/%b/" % (CHECKPOINT, consumer_id, step)


def parse_checkpoint_topic(topic: bytes) -> tuple[bytes, bytes]:
    """Return the consumer id and the step of a checkpoint topic."""
    consumer_id, _, step = topic.removeprefix(CHECKPOINT).partition(b"/")
    return consumer_id, step.removesuffix(b"/")


def is_lossless_prefix(prefix: bytes) -> bool:
    """Return whether a subscription to `prefix` matches decisions or tracks, which a lossless node never drops."""
    return any(topic.startswith(prefix[: len(topic)]) for topic in (DECISION_TOPIC, TRACK_TOPIC))
