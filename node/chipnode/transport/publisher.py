"""`Publisher`, the client that sends chips to a node."""

import itertools
import math
import secrets
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec import msgpack

from chipnode.imaging.arrays import ImageArray
from chipnode.protocol import chips, validation
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import CHIP_TOPIC, build_topic, encode_message
from chipnode.transport.blocking_socket import BlockingSendSocket
from chipnode.transport.sockets import DEFAULT_LISTEN_ENDPOINT, Endpoint, SocketFactory
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.interval_timer import IntervalTimer

HEARTBEAT_INTERVAL_S = 1.0
"""The interval between the heartbeats of an idle publisher."""
_HEARTBEAT_TIMEOUT_S = 0.001
"""The send timeout of a heartbeat. It is short, because the wait blocks `send`, and heartbeats repeat."""
_FINAL_HEARTBEAT_TIMEOUT_S = 10.0
"""The maximum send timeout of the final heartbeat, which lets the node count trailing losses."""
_MAX_UNSENT_ENDED_TRACKS = 10_000
"""The number of ended tracks retained per sensor while no node is connected. Older ones expire at the node."""
_BYTES_PER_PADDING_MESSAGE = 1 << 20
"""With `push`, a message is followed by one heartbeat per this many bytes.

A lossless node lets its ZeroMQ buffer fill, and the high-water mark counts messages. The padding heartbeats turn it
into a limit in bytes.
"""


class Publisher:
    """A feed that assigns sequence numbers to chips and sends them to a node.

    While idle and on `close`, it sends a heartbeat with the last sequence number, so that the node can count losses.

    Example:
        >>> with Publisher("tcp://127.0.0.1:5555", "mast") as publisher:
        ...     seq = publisher.send(chip, track="boat-1")

    Args:
        endpoint: The node's input endpoint. A leading `@` binds instead of connecting.
        sensor: The default sensor name.
        wait_s: How long `send` and `close` wait for a node to subscribe and to have capacity. With 0, `send` never
            blocks: chips are dropped, and the node counts them as lost.
        nodes: The number of subscribers that the first chip waits for, if the publisher binds.
        push: Whether to use a PUSH socket, for `serve --pull`. `wait_s` then applies only to the first chip.
        heartbeat: Whether a background thread sends heartbeats. If `False`, an idle sensor is reported as alive only
            while the program calls `heartbeat`.
        keys: The CURVE key directory, or `None` for no encryption.
        insecure: The endpoints that are exempt from CURVE.

    Raises:
        ChipnodeError: `endpoint` or `keys` is invalid, or the socket cannot be opened.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_LISTEN_ENDPOINT,
        sensor: str = "feed",
        *,
        wait_s: float = 10.0,
        nodes: int = 1,
        push: bool = False,
        heartbeat: bool = True,
        keys: str | Path | None = None,
        insecure: Sequence[str] = (),
    ) -> None:
        self.sensor = sensor
        self.stream = secrets.token_hex(4)
        self._initial_timeout_s = wait_s
        self._is_push = push
        parsed_endpoint = Endpoint.parse(endpoint, binds=False)
        self._socket = BlockingSendSocket(partial(SocketFactory, keys, insecure), parsed_endpoint, push, nodes)
        # A bound PUSH socket sends to its nodes in turn, so padding could direct every chip to the same one.
        self._is_padded = push and not parsed_endpoint.binds
        self.address = self._socket.address
        self.unsent_counts: Counter[str] = Counter()
        """By sensor, the number of chips that no node was ready for. Heartbeats include them in `dropped_count`."""
        self._next_seq: Counter[str] = Counter()
        self._statuses: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        """By sensor, the keys that each of its heartbeats carries."""
        self._ended_tracks: defaultdict[str, deque[str | int]] = defaultdict(
            partial(deque, maxlen=_MAX_UNSENT_ENDED_TRACKS)
        )
        """By sensor, the ended tracks that no heartbeat has reported yet."""
        self._unreported_seqs: dict[tuple[str, Any], int] = {}
        """The last `seq` of each sensor and stream that no heartbeat has reported yet."""
        self._forwarded_seqs: dict[tuple[str, Any], int] = {}
        """The last `seq` of each sensor and stream that was passed to `forward`."""
        self._idle_timer = IntervalTimer(HEARTBEAT_INTERVAL_S)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        if heartbeat:
            threading.Thread(target=self._send_idle_heartbeats, daemon=True).start()

    def wait_for_nodes(self, timeout_s: float = 10.0) -> Self:
        """Block until a node subscribes, and return `self`. With `wait_s=0`, this prevents dropping the first chips.

        Raises:
            ChipnodeError: No node subscribed within `timeout_s`.
        """
        with self._lock:
            if not self._socket.wait_for_subscriber(build_topic(CHIP_TOPIC, self.sensor), timeout_s):
                raise self._build_timeout_error(self.sensor, timeout_s)
        return self

    def send(self, pixels: ImageArray, *, sensor: str | None = None, **keys: Any) -> int:
        """Send one chip or a batch.

        Args:
            pixels: One chip `[h, w]` or a batch `[n, h, w]`, optionally with two bands on a last axis.
            sensor: Overrides the publisher's sensor name. Each sensor has its own sequence numbers.
            **keys: Optional message keys: `time_ns`, `modality`, `track`, `box`, `moving`, `zones`, `location`,
                `motion`, `budget_ms` and `meta`.

        Returns:
            The `seq` of the first chip.

        Raises:
            ChipnodeError: The message is invalid, or no node accepted it within a non-zero `wait_s`.
        """
        # The round trip converts tuples and NumPy values to the types that the node will decode.
        keys = msgpack.decode(_encode_keys(keys)) if keys else keys
        sensor = sensor or self.sensor
        with self._lock:
            seq = self._next_seq[sensor]
            message = chips.build_chip_message(pixels, sensor, seq, stream=self.stream, **keys)
            self._send_message(message)
            self._next_seq[sensor] = seq + message.chip_count
            return seq

    def forward(self, message: ChipMessage) -> None:
        """Send `message` with its own `sensor`, `stream` and `seq`, as a replay does.

        Raises:
            ChipnodeError: The message is invalid, or no node accepted it within a non-zero `wait_s`.
        """
        with self._lock:
            self._send_message(message)
            self._forwarded_seqs[message.sensor, message.stream] = (message.seq or 0) + message.chip_count - 1

    def heartbeat(self, sensor: str | None = None) -> bool:
        """Report that a sensor is alive, without waiting for a node.

        Args:
            sensor: Overrides the publisher's sensor name.

        Returns:
            Whether the heartbeat was sent.
        """
        sensor = sensor or self.sensor
        with self._lock:
            return self._send_own_heartbeat(sensor, _HEARTBEAT_TIMEOUT_S)

    def report_status(
        self,
        sensor: str | None = None,
        *,
        offline_reason: str | None = None,
        dropped_count: int = 0,
        model: str | None = None,
        zones: Sequence[str] | None = None,
    ) -> bool:
        """Send a heartbeat with a sensor's status, without waiting for a node. Later heartbeats repeat the status.

        Args:
            sensor: Overrides the publisher's sensor name.
            offline_reason: Why the sensor is offline, such as `frozen`; `None` while it works.
            dropped_count: The total number of chips or objects that the program dropped before `send`. The publisher
                adds its own `unsent_counts`.
            model: The id of the bundle that the program uses. A node that serves another one reports a problem.
            zones: The names of all the sensor's zones, with which `chipnode alerts` checks its `--zone`.

        Returns:
            Whether the heartbeat was sent.

        Raises:
            ChipnodeError: `offline_reason`, `model` or `zones` is too long.
        """
        sensor = sensor or self.sensor
        status: dict[str, Any] = {"offline_reason": offline_reason, "dropped_count": dropped_count, "model": model}
        status["zones"] = None if zones is None else list(zones)
        validation.validate_chip_message(ChipMessage(1, sensor, last_seq=-1, **status))
        with self._lock:
            self._statuses[sensor] = status
            return self._send_own_heartbeat(sensor, _HEARTBEAT_TIMEOUT_S)

    def report_interruption(self, sensor: str | None = None) -> bool:
        """Report a gap in a sensor's frames that was too short for an outage. New tracks may then continue its objects.

        Call it before sending the first chips and ended tracks that follow the gap.

        Args:
            sensor: Overrides the publisher's sensor name.

        Returns:
            Whether the heartbeat was sent within `wait_s`. If not, it is discarded.
        """
        with self._lock:
            return self._send_own_heartbeat(sensor or self.sensor, self._timeout_s, interrupted=True)

    def end_tracks(self, tracks: Iterable[str | int], sensor: str | None = None) -> bool:
        """Report that tracks have ended, so that the node need not wait for them to expire.

        A track that ends with fewer chips than the node's `--settle-looks` raises an alert only if it has a label. An
        object in a still image is therefore one chip with a `track`, followed by this call.

        Args:
            tracks: The ids of the tracks, whose chips have all been sent.
            sensor: Overrides the publisher's sensor name.

        Returns:
            Whether they were sent within `wait_s`. If not, the sensor's next heartbeat has them.

        Raises:
            ChipnodeError: A track id is invalid.
        """
        sensor = sensor or self.sensor
        track_ids = msgpack.decode(_encode_keys(list(tracks)))
        for batch in itertools.batched(track_ids, validation.MAX_ENDED_TRACKS, strict=False):
            validation.validate_chip_message(ChipMessage(1, sensor, last_seq=-1, ended_tracks=list(batch)))
        with self._lock:
            self._ended_tracks[sensor].extend(track_ids)
            return self._send_own_heartbeat(sensor, self._timeout_s)

    def send_snapshot(self, jpeg: bytes, track: str | int, sensor: str | None = None) -> bool:
        """Send the image that a track's alerts show. It replaces the track's previous snapshot.

        Send it after the track's first chip, and before `end_tracks`.

        Args:
            jpeg: The whole frame with the track's box, as a JPEG of at most 150,000 bytes.
            track: The id of the track.
            sensor: Overrides the publisher's sensor name.

        Returns:
            Whether it was sent within `wait_s`. If not, it is discarded.

        Raises:
            ChipnodeError: `jpeg` is too large, or `track` is invalid.
        """
        sensor = sensor or self.sensor
        validation.validate_chip_message(ChipMessage(1, sensor, last_seq=-1, track=track, snapshot=jpeg))
        with self._lock:
            return self._send_own_heartbeat(sensor, self._timeout_s, track=track, snapshot=jpeg)

    def finish(self, sensor: str | None = None, *, keep_tracks: bool = False) -> bool:
        """Report that a sensor's job has ended normally. Its tracks end, and its silence is no outage.

        Args:
            sensor: Overrides the publisher's sensor name. Send no more chips for it.
            keep_tracks: Whether its tracks stay open until they expire, so that another job can add chips to them.

        Returns:
            Whether the heartbeat was sent within `wait_s`. If not, `close` tries again.
        """
        sensor = sensor or self.sensor
        with self._lock:
            self._statuses[sensor] |= {"finished": True, "keep_tracks": keep_tracks or None}
            return self._send_own_heartbeat(sensor, self._timeout_s)

    def finish_forwarded(self) -> None:
        """Report that every stream passed to `forward` has ended normally, as `finish` does for a sensor's own."""
        with self._lock:
            for (sensor, stream), last_seq in self._forwarded_seqs.items():
                self._send_heartbeat(sensor, stream, last_seq, self._timeout_s, finished=True)

    def close(self) -> None:
        """Send the final heartbeats, block until the queued messages are sent, and close the socket.

        Raises:
            ChipnodeError: Messages were still queued after a non-zero `wait_s`.
        """
        if not self._close_socket(max(self._timeout_s, 1)) and self._timeout_s:
            raise ChipnodeError(
                f"the node at {self.address} did not receive the last chips within {self._timeout_s:g} s, "
                "so they are lost; check that it is running"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._close_socket(1)
        else:
            self.close()

    @property
    def is_lossy(self) -> bool:
        """Whether `send` drops a chip that no node is ready for, instead of blocking."""
        return not self._timeout_s

    @property
    def _timeout_s(self) -> float:
        return math.inf if self._is_push and self._socket.started else self._initial_timeout_s

    def _send_message(self, message: ChipMessage) -> None:
        validation.validate_chip_message(message)
        stream_key = (message.sensor, message.stream)
        seq = message.seq or 0
        # If a stream restarts, its old `last_seq` would count as a loss. Delete it first, because the send may be
        # interrupted.
        if self._unreported_seqs.get(stream_key, -1) >= seq:
            del self._unreported_seqs[stream_key]
        payload = encode_message(message)
        if not self._socket.send(build_topic(CHIP_TOPIC, message.sensor), payload, self._timeout_s):
            if self._timeout_s:
                raise self._build_timeout_error(message.sensor, self._timeout_s)
            self.unsent_counts[message.sensor] += message.chip_count
        self._unreported_seqs[stream_key] = seq + message.chip_count - 1
        self._idle_timer.restart(time.monotonic())
        if self._is_padded:
            for _ in range(len(payload) // _BYTES_PER_PADDING_MESSAGE):
                self._send_heartbeat(*stream_key, seq + message.chip_count - 1, self._timeout_s)

    def _close_socket(self, timeout_s: float) -> bool:
        with self._lock:
            if self._closed.is_set():
                return True
            self._closed.set()
            self._report_last_seqs(min(timeout_s, _FINAL_HEARTBEAT_TIMEOUT_S))
            return self._socket.close(timeout_s)

    def _send_idle_heartbeats(self) -> None:
        while not self._closed.wait(HEARTBEAT_INTERVAL_S):
            with self._lock:
                # A busy publisher repeats its status too, for a node that has restarted.
                has_status = self._statuses or self._ended_tracks or self.unsent_counts
                if not self._closed.is_set() and (has_status or self._idle_timer.is_due(time.monotonic())):
                    for sensor in {*self._next_seq, *self._statuses}:
                        self._unreported_seqs[sensor, self.stream] = self._next_seq[sensor] - 1
                    self._report_last_seqs(_HEARTBEAT_TIMEOUT_S)

    def _report_last_seqs(self, timeout_s: float) -> None:
        for (sensor, stream), last_seq in list(self._unreported_seqs.items()):
            self._send_heartbeat(sensor, stream, last_seq, timeout_s)

    def _send_own_heartbeat(self, sensor: str, timeout_s: float, **keys: Any) -> bool:
        """Send a heartbeat on this publisher's stream. If that fails, the next periodic or final one retries."""
        last_seq = self._next_seq[sensor] - 1
        self._unreported_seqs[sensor, self.stream] = last_seq
        return self._send_heartbeat(sensor, self.stream, last_seq, timeout_s, **keys)

    def _send_heartbeat(self, sensor: str, stream: Any, last_seq: int, timeout_s: float, **keys: Any) -> bool:
        """Send the sensor's status and ended tracks, in several heartbeats if necessary. The first also has `keys`."""
        socket = self._socket
        topic = build_topic(CHIP_TOPIC, sensor)
        status = self._statuses.get(sensor, {})
        ended_tracks = self._ended_tracks.get(sensor, deque())
        while True:
            message = ChipMessage(1, sensor, stream=stream, last_seq=last_seq, **status, **keys)
            message.dropped_count = (message.dropped_count or 0) + self.unsent_counts[sensor] or None
            message.ended_tracks = list(itertools.islice(ended_tracks, validation.MAX_ENDED_TRACKS)) or None
            if socket.interrupted or not socket.wait_for_subscriber(topic, 0):
                return False
            if not socket.send(topic, encode_message(message), timeout_s):
                return False
            for _ in message.ended_tracks or ():
                ended_tracks.popleft()
            if not ended_tracks:
                break
            keys = {}
        self._ended_tracks.pop(sensor, None)
        self._unreported_seqs.pop((sensor, stream), None)
        return True

    def _build_timeout_error(self, sensor: str, timeout_s: float) -> ChipnodeError:
        return ChipnodeError(
            f"no node at {self.address} was ready for sensor {sensor!r} within {timeout_s:g} s; check that a node "
            "runs there and serves that sensor, that the keys match, and that --push is paired with --pull"
        )


def _convert_numpy_value(value: object) -> object:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    raise ChipnodeError(f"cannot encode a value of type {type(value).__name__}; use numbers, strings, lists and dicts")


_encode_keys = msgpack.Encoder(enc_hook=_convert_numpy_value).encode
