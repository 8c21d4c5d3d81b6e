"""The benchmarks' feed and consumer. Like a third-party client, it uses only ZeroMQ, msgpack and the wire format."""

import secrets
import time
from bisect import bisect_right

import msgpack
import zmq

_MORE = int(zmq.SNDMORE)
_NOWAIT = int(zmq.DONTWAIT)
_send = zmq.backend.Socket.send


class Client:
    """A feed socket and a consumer socket, both connected to one node."""

    def __init__(self, listen, publish, **options):
        """Connect to the node's `listen` and `publish` endpoints, with the ZeroMQ `options` on both sockets."""
        self._context = zmq.Context()
        self.feed = self._context.socket(zmq.XPUB)
        self.consumer = self._context.socket(zmq.SUB)
        for socket, endpoint in ((self.feed, listen), (self.consumer, publish)):
            for name, value in ({"sndhwm": 0, "rcvhwm": 0, "rcvtimeo": 60_000} | options).items():
                setattr(socket, name, value)
            socket.connect(endpoint)
        self.consumer.subscribe("decision/")
        self.consumer.subscribe("status/")
        self.feed.recv()
        self.consumer.recv_multipart()
        self.consumer.unsubscribe("status/")

    def close(self):
        self._context.destroy(linger=0)

    def receive(self, flags=0):
        """Return the next decision's msgpack payload. `flags` are ZeroMQ's receive flags."""
        while True:
            topic = self.consumer.recv(flags)
            payload = self.consumer.recv()
            if topic != b"status/":
                return payload

    def send(self, topic, payload):
        _send(self.feed, topic, _MORE)
        _send(self.feed, payload)

    def measure_throughput(self, messages, window=512):
        """Send `messages` as fast as possible, with about `window` chips in flight.

        The client shares the node's cores, so serialization and deserialization are excluded from the timing.

        Returns:
            The throughput in chips per second, and the decisions.
        """
        frames = [(topic, zmq.Frame(payload, copy=True), count) for topic, payload, count in messages]
        decisions = []
        sent_count = 0
        start = time.perf_counter()
        for topic, frame, count in frames:
            self.send(topic, frame)
            sent_count += count
            if sent_count - len(decisions) >= window:
                while sent_count - len(decisions) > window // 2:
                    decisions.append(self.receive())
        while len(decisions) < sent_count:
            decisions.append(self.receive())
        return sent_count / (time.perf_counter() - start), [msgpack.unpackb(payload) for payload in decisions]

    def request_decisions(self, topic, payload, count):
        """Send one message of `count` chips, and return its decisions."""
        self.send(topic, payload)
        return [msgpack.unpackb(self.receive()) for _ in range(count)]

    def send_on_schedule(self, chips, due_s):
        """Send `chips` cyclically at the offsets `due_s`, without waiting for the node.

        As in `measure_throughput`, the pixels are serialized beforehand and the decisions deserialized afterwards.

        Returns:
            The decisions, each with `due_s` and with `delay_ms`, the time from its chip's due time to its arrival.
        """
        stream = secrets.token_hex(4)
        packer = msgpack.Packer()
        messages = [pack_message(chip, 0, time_ns=0, stream=stream) for chip in chips]
        topic = messages[0][0]
        # A payload ends with the entries that change in each message.
        suffix = packer.pack({"seq": 0, "time_ns": 0, "stream": stream})[1:]
        prefixes = [payload.removesuffix(suffix) for _, payload, _ in messages]
        sent_count = 0
        arrivals = []
        start = time.time_ns() + 100_000_000  # Computing the schedule must not delay the first chips.
        due_ns = [start + int(seconds * 1e9) for seconds in due_s]
        while len(arrivals) < len(due_ns) and time.time_ns() < due_ns[-1] + 2e9:
            for seq in range(sent_count, sent_count := bisect_right(due_ns, time.time_ns(), sent_count)):
                suffix = packer.pack({"seq": seq, "time_ns": due_ns[seq], "stream": stream})[1:]
                self.send(topic, prefixes[seq % len(chips)] + suffix)
            try:
                for _ in range(128):
                    arrivals.append((self.receive(_NOWAIT), time.time_ns()))
            except zmq.Again:
                self.consumer.poll(1)
        decisions = []
        for payload, arrival_ns in arrivals:
            decision = msgpack.unpackb(payload)
            decision["delay_ms"] = (arrival_ns - decision["time_ns"]) / 1e6
            decision["due_s"] = due_s[decision["seq"]]
            decisions.append(decision)
        return decisions


def pack_message(pixels, seq, sensor="bench", **fields):
    """Return the topic, the payload and the chip count of a message. `fields` are extra message keys."""
    message = {"v": 1, "sensor": sensor, "shape": pixels.shape, "dtype": pixels.dtype.name, "data": pixels.tobytes()}
    payload = msgpack.packb(message | {"seq": seq} | fields)
    return f"chip/{sensor}/".encode(), payload, len(pixels) if pixels.ndim == 3 + ("bands" in fields) else 1


def pack_stream(chips, per_message=1, sensor_count=1, tracks=False, **fields):
    """Pack `chips` as a new stream, `per_message` in each message, round-robin over `sensor_count` sensors.

    With `tracks`, the messages cycle through 50 track ids. `fields` are extra message keys.
    """
    stream = secrets.token_hex(4)
    messages = []
    for index, start in enumerate(range(0, len(chips), per_message)):
        pixels = chips[start] if per_message == 1 else chips[start : start + per_message]
        fields |= {"track": f"object-{index % 50}"} if tracks else {}
        seq = index // sensor_count * per_message
        sensor = f"bench-{index % sensor_count}"
        messages.append(pack_message(pixels, seq, sensor, stream=stream, **fields))
    return messages
