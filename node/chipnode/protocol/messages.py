"""The messages that a node publishes, and their topics. See docs/reference/wire.md."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from msgspec import UNSET, MsgspecError, Struct, UnsetType, msgpack

from chipnode.geometry.location import Location
from chipnode.geometry.polygons import Ring
from chipnode.recognition.decision import Decision

CHIP_TOPIC = b"chip/"
DECISION_TOPIC = b"decision/"
TRACK_TOPIC = b"track/"
STATUS_TOPIC = b"status/"

# The following topics are published only while a consumer subscribes to them explicitly.
HEALTH_TOPIC = b"health/"
SAMPLE_TOPIC = b"sample/"
FRAME_TOPIC = b"frame/"
CONFIRMED_TRACK_TOPIC = b"sighting/"
THUMBNAIL_TOPIC = b"picture/"
SAMPLE_TRACK_TOPIC = b"sample-track/"
FEED_REPORT_TOPIC = b"feed/"

WireBox = Sequence[int | float]
"""A chip's position in its frame, as serialized: `[x, y, w, h]` in pixels.

Unlike `geometry.boxes.Box`, it may hold floats. Integers and floats are echoed unchanged.
"""

encode_message = msgpack.Encoder().encode


@lru_cache(4096, typed=True)
def build_topic(prefix: bytes, name: Hashable) -> bytes:
    """Return the topic for one sensor or track, such as `decision/mast/`.

    Args:
        prefix: One of the `*_TOPIC` constants.
        name: The sensor name or track id. It is percent-encoded.
    """
    return b"%b%b/" % (prefix, quote(str(name), safe="").encode())


class DecisionMessage(Decision, gc=False):
    """A published decision: a `Decision` with the keys of its chip message and the name of the node."""

    v: int = 1
    """The version of the wire format."""
    sensor: str | None = None
    """The chip's sensor; `None` if it was unreadable."""
    seq: int | None = None
    """The chip's sequence number in its stream."""
    stream: Any = None
    """The id of the feed's run, if the chip had one."""
    time_ns: Any = None
    """The capture time in Unix nanoseconds, if the chip had one."""
    track: Any = None
    """The chip's track id, if it had one."""
    meta: Any = None
    """The chip's `meta` map, if it had one."""
    box: WireBox | None = None
    """The chip's `[x, y, w, h]` in its frame, if it had one."""
    node: str = ""
    """The node's name."""
    decision_seq: int = 0
    """A sequence number for each topic. A gap means that this consumer lost decisions."""
    latency_ms: float = 0.0
    """The time from the chip's arrival to its decision."""
    model: str | None = None
    """The bundle's id; `None` if the chip reached no bundle."""
    moving: bool | UnsetType = UNSET
    """Whether the object is moving; unset if the chip did not say."""
    zones: list[str] | UnsetType = UNSET
    """The zones that contain the object; unset if the chip had none."""
    location: Location | UnsetType = UNSET
    """The object's position or bearing; unset if the chip had none."""


class TrackMessage(Struct, kw_only=True):
    """A track's current fused estimate. One is published for each observation, on the topic `track/`."""

    v: int = 1
    """The version of the wire format."""
    track: str | int
    """The track's id."""
    outcome: str
    """`recognized` or `cannot_recognize`."""
    label: str | None
    """The class if the track is recognized, or else `None`."""
    best: str | None
    """The highest-scoring class, even if the track is rejected."""
    confidence: float
    """The confidence of the fused masses, from 0 to 1."""
    conflict: float
    """The disagreement between the sensors, from 0 to 1."""
    looks: int
    """The number of observations so far."""
    sensors: list[str]
    """The sensors that made the observations."""
    reason: str | None = None
    """Why the track has no label: `unfamiliar`, `ambiguous`, `conflict` or `budget`."""
    box: WireBox | None = None
    """The latest observation's `[x, y, w, h]`, in pixels."""
    node: str = ""
    """The name of the node or `fuse` process that fused the observations."""
    zones: list[str] | UnsetType = UNSET
    """The latest observation's zones, if it had any."""
    location: Location | UnsetType = UNSET
    """The latest observation's position or bearing, if it had one."""


class ConfirmedTrackMessage(Struct, kw_only=True):
    """The complete state of a confirmed track, on the topic `sighting/`. Duplicates and gaps are harmless."""

    v: int = 1
    """The version of the wire format."""
    id: str
    """The object's unique id: the sender's run id, a hyphen and a number. Unlike `track`, it is never reused."""
    track: str | int
    """The feed's track id."""
    label: str | None
    """The confirmed label; `None` for an unknown object."""
    confidence: float
    """The track's confidence, from 0 to 1."""
    looks: int
    """The number of observations so far."""
    sensors: list[str]
    """The sensors that observe the object."""
    box: WireBox | None
    """The latest observation's `[x, y, w, h]`, in pixels."""
    time_ns: int
    """The capture time of the latest observation."""
    silent_s: float = 0.0
    """The time between the latest observation and the sending of this message."""
    ended: bool = False
    """Whether the object has ended."""
    picture: bytes | None = None
    """A PNG thumbnail of the highest-scoring observation."""
    node: str = ""
    """The name of the node or `fuse` process."""
    model: str | None = None
    """The id of the bundle that classified the latest observation."""
    first_time_ns: int | None = None
    """The capture time of the first observation."""
    duration_s: float = 0.0
    """The capture time from the first observation to the latest, excluding clock steps."""
    moving: bool | None = None
    """Whether any observation had `moving` set to true; `None` if none had the key."""
    snapshot: bytes | None = None
    """The feed's latest JPEG of the whole frame. A periodic repeat has it only if it has changed."""
    stream: Any = None
    """The `stream` of the latest observation, which tells a continued track from a restarted feed's equal id."""
    in_view_at_start: bool = False
    """Whether the object appeared as soon as this run received its sensor, so an earlier run may have had it."""
    end_seq: int | None = None
    """For an ended track, the number of confirmed tracks that ended before it in this run. A gap is a loss."""
    zones: list[str] | UnsetType = UNSET
    """The zones that the object has entered and not yet left."""
    location: Location | UnsetType = UNSET
    """The position or bearing of the latest observation that had one."""


class ThumbnailMessage(Struct, kw_only=True):
    """A track's highest-scoring observation so far with one `label`, for `chipnode fuse`."""

    v: int = 1
    track: str
    label: str | None
    score: float
    picture: bytes
    """The observation's thumbnail, as a PNG."""
    sensor: str = ""


class FeedReport(Struct, kw_only=True):
    """The part of a feed's heartbeat that concerns its tracks. A node forwards it to `chipnode fuse`.

    Any report without `offline` also shows that the sensor is working.
    """

    v: int = 1
    sensor: str
    ended_tracks: list[str] = []
    finished: bool = False
    """Whether every track of `stream` has ended."""
    stream: Any = None
    offline: bool = False
    """Whether the sensor is offline, so that its objects may still be present."""
    track: str = ""
    snapshot: bytes | None = None
    """A JPEG of the whole frame, with the box of `track`."""


class DropTotal(Struct, kw_only=True):
    """The number of chips or objects that one run of a node has dropped for one reason."""

    id: str
    """Unique to the run and the reason."""
    node: str
    reason: str
    count: int
    sensors: list[str]
    """The most recently affected sensors."""
    age_s: float
    """The time since `count` last increased."""


class Outage(Struct, frozen=True):
    """A node, or one of its sensors, that is delivering no usable data."""

    source: str
    """The node's endpoint; or its name, if it connects to an endpoint that several nodes may share."""
    node: str
    sensor: str | None
    reason: str


class StatusMessage(Struct, kw_only=True):
    """A summary of a node, published once a second on the topic `status/`."""

    v: int = 1
    """The version of the wire format."""
    node: str
    """The node's name."""
    models: list[str]
    """The ids of its bundles."""
    counts: dict[str, int]
    """Totals since start: `received`, the four outcomes, and `lost`."""
    unrecorded: int = 0
    """The number of chips that the recorder dropped."""
    stale: list[str] = []
    """The first 16 sensors that have timed out."""
    problems: list[str] = []
    """Human-readable descriptions of conditions that need an operator's attention."""
    uptime_s: float = 0.0
    """The time of `counts` on the sender's monotonic clock, so that rates do not depend on delivery delay."""
    outages: list[Outage] | None = None
    """From `chipnode fuse`: the outages among its nodes, or nil until it has run long enough to detect them."""
    sensors: dict[str, list[str]] = {}
    """From `chipnode fuse`: the known sensors, keyed by the endpoint or name of their node."""
    finished_sensors: dict[str, list[str]] = {}
    """From `chipnode fuse`: those of `sensors` whose feeds have finished."""
    drops: list[DropTotal] = []
    """The total number of dropped chips or objects, for each reason."""
    run: str | None = None
    """The run id in the ids of confirmed tracks; nil while they are not collected."""
    ended_count: int | None = None
    """The number of ended tracks that this run has sent or discarded; nil while they are being resent."""
    nodes: dict[str, str] = {}
    """From `chipnode fuse`: the name of each of its nodes by `Outage.source`, which stands in for an unknown name."""
    cameras: dict[str, str | None] = {}
    """From `chipnode detect`: each sensor, with the reason that it is offline, or `finished`, or else nil."""


class SensorHealth(Struct):
    """One sensor's part of a `HealthMessage`."""

    counts: dict[str, int]
    silent_s: float
    stale: bool
    idle_s: float = 0.0
    """Time since its last chip. `silent_s` is since its last message, which may have been a heartbeat."""
    offline_reason: str | None = None
    """The reason that a feed reports; or `silent` if one of several feeds with this sensor name has timed out."""
    finished: bool = False
    """Whether all of its feeds have finished. It is then never `stale`."""
    zones: list[str] | None = None
    """The names of its zones; nil if a feed does not report them."""


class HealthMessage(Struct, kw_only=True):
    """Detailed statistics of a node. Every count is a total since `started_ns`."""

    v: int = 1
    node: str
    started_ns: int
    budget_ms: float | None
    waiting: int
    sensors: dict[str, SensorHealth]
    exits: dict[str, list[int]]
    """The number of chips that exited at each level, keyed by bundle id."""
    latency_edges_ms: list[float]
    latency_counts: list[int]
    """A histogram: one bin per upper bound in `latency_edges_ms`, and a final overflow bin."""
    refused_latency_counts: list[int] = []
    """The part of `latency_counts` that was `late` or `invalid`."""
    classes: list[str] = []
    """Every label that the node's bundles can predict."""
    over_budget_count: int | None = None
    """The number of chips that were classified, but whose decision was published after their budget."""


class SampleMessage(Struct, kw_only=True):
    """A sampled chip and its decision, for display."""

    v: int = 1
    decision: DecisionMessage
    thumbnail: bytes | None
    """A PNG; nil for a message with no readable pixels."""
    levels: list[tuple[str, dict[str, float]]]
    """The name and masses of each level that ran."""
    fused_masses: dict[str, float] | None = None
    """The masses of `levels` after fusion, if the decision is based on them."""
    why: str | None = None
    """A one-sentence explanation of why the chip was not recognized."""


class FrameBox(Struct):
    """A detection in a `FrameMessage`."""

    box: WireBox
    track: str | None
    label: str | None = None


class FrameZone(Struct):
    """A zone's polygon in a `FrameMessage`."""

    name: str
    rings: list[Ring]


class FrameMessage(Struct, kw_only=True):
    """A camera's latest frame, from `chipnode detect`, for display."""

    v: int = 1
    sensor: str
    time_ns: int
    width: int
    height: int
    """`width`, `height` and `boxes` are in pixels of the original frame. `picture` may be downscaled."""
    picture: bytes
    """The frame, as a JPEG."""
    boxes: list[FrameBox]
    zones: list[FrameZone] = []
    ignored: list[list[Ring]] = []
    """The rings of each ignored polygon. Rings are in pixels of the original frame, and are filled even-odd."""
    has_labels: bool = False
    """Whether `boxes` have the labels of `detect` itself. If it sends its chips to a node, that node labels them."""


Message = (
    DecisionMessage
    | TrackMessage
    | ConfirmedTrackMessage
    | ThumbnailMessage
    | StatusMessage
    | HealthMessage
    | SampleMessage
    | FrameMessage
    | FeedReport
)

MESSAGE_TYPE_BY_TOPIC: dict[bytes, type[Message]] = {
    DECISION_TOPIC: DecisionMessage,
    TRACK_TOPIC: TrackMessage,
    SAMPLE_TRACK_TOPIC: TrackMessage,
    CONFIRMED_TRACK_TOPIC: ConfirmedTrackMessage,
    THUMBNAIL_TOPIC: ThumbnailMessage,
    STATUS_TOPIC: StatusMessage,
    HEALTH_TOPIC: HealthMessage,
    SAMPLE_TOPIC: SampleMessage,
    FRAME_TOPIC: FrameMessage,
    FEED_REPORT_TOPIC: FeedReport,
}
_DECODERS = {topic: msgpack.Decoder(message_type) for topic, message_type in MESSAGE_TYPE_BY_TOPIC.items()}


def decode_message(frames: Sequence[bytes]) -> Message | None:
    """Decode a published message.

    Args:
        frames: The topic frame and the payload frame.

    Returns:
        The message, or `None` if this version has no message type for the topic.

    Raises:
        ValueError: The frames are malformed.
    """
    topic, payload = frames
    decoder = _DECODERS.get(topic[: topic.index(b"/") + 1])
    try:
        return decoder.decode(payload) if decoder else None
    except (RecursionError, MsgspecError) as error:
        raise ValueError(error) from None
