"""A feed that floods a node with large messages, for the memory test and the soak test. It needs only ZeroMQ."""

import itertools
import math
import re
import secrets
import time
from pathlib import Path

import msgpack
import numpy as np
import zmq

SHAPES = {
    "many chips": ((512, 128, 128), "uint8"),
    "one large chip": ((2048, 2048), "uint16"),
    "most chips": ((4096, 32, 64), "uint8"),
    "small chip": ((64, 64), "uint8"),
}
"""The shape and dtype of each kind of message. All but the last have 8 MiB of pixels."""

MAX_RSS_BYTES = 512_000_000
"""The documented limit on a node's resident memory."""

LARGE_META = {"ballast": "x" * 4000}
"""A `meta` value of nearly the maximum size. The node echoes it in every decision."""


def read_memory_bytes(process, field):
    """Return a field of a child process's /proc status, such as `VmHWM`, its peak resident memory."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.popen.pid}/status").read_text())[1])


def flood_node(endpoint, sensor, kinds, duration_s):
    """Send messages to `endpoint` as `sensor` for `duration_s`, as fast as the node receives them.

    The messages cycle through `kinds`, which are keys of `SHAPES`.

    Returns:
        The number of chips sent.
    """
    rng = np.random.default_rng(0)
    stream = secrets.token_hex(4)
    seq = 0
    data = rng.bytes(8 << 20)
    with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
        socket.sndhwm = 4
        socket.xpub_nodrop = True
        socket.linger = 60_000
        socket.rcvtimeo = 60_000
        socket.sndtimeo = 60_000
        socket.connect(endpoint)
        socket.recv()
        topic = f"chip/{sensor}/".encode()
        deadline = time.monotonic() + duration_s
        header = {"v": 1, "sensor": sensor, "stream": stream}
        for shape, dtype in itertools.cycle([SHAPES[kind] for kind in kinds]):
            pixels = memoryview(data)[: math.prod(shape) * np.dtype(dtype).itemsize]
            message = header | {"seq": seq, "shape": shape, "dtype": dtype, "meta": LARGE_META, "data": pixels}
            socket.send_multipart([topic, msgpack.packb(message)], copy=False)
            seq += shape[0] if len(shape) == 3 else 1
            if time.monotonic() > deadline:
                break
    return seq
