"""The adapter for imagezmq, which sends a JSON frame and then raw array bytes or a JPEG."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import zmq
from msgspec import Meta, Struct

from chipnode.files.images import decode_image
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import to_chip
from chipnode.protocol import chips, validation
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.validation import InvalidMessageError
from chipnode.transport.adapters.sequence_allocator import SequenceAllocator
from chipnode.transport.input_socket import InputSocket
from chipnode.transport.sockets import NOWAIT, Endpoint, SocketFactory
from chipnode.utils.errors import TooLargeError

DEFAULT_SENSOR = "imagezmq"
"""The sensor name for an image whose `msg` is not a valid name."""


class _Header(Struct):
    msg: Any = None
    dtype: str | None = None
    shape: tuple[Annotated[int, Meta(ge=0)], ...] = ()


class ImagezmqInput(InputSocket):
    """An input for imagezmq senders.

    Args:
        sockets: The factory that opens and owns the socket.
        endpoint: A bound endpoint serves REQ/REP senders. A connecting endpoint subscribes to a PUB sender.
        lossless: Whether the node may stop reading to apply backpressure.
    """

    def __init__(self, sockets: SocketFactory, endpoint: Endpoint, *, lossless: bool = False) -> None:
        super().__init__(sockets, endpoint, zmq.REP if endpoint.binds else zmq.SUB, lossless=lossless)
        self._must_reply = endpoint.binds
        self._sequence_allocator = SequenceAllocator()

    def decode(self, frames: list[zmq.Frame]) -> Sequence[ChipMessage]:
        """Reply to a REQ/REP sender, and return one chip message with the image in `frames`.

        Raises:
            InvalidMessageError: The header or the image is malformed or too large.
        """
        if self._must_reply:
            # Reply before decoding, which may fail: a sender blocks indefinitely without a reply.
            self.socket.send(b"OK", NOWAIT)
        header = _Header()
        try:
            header = _read_header(frames)
            pixels = _read_pixels(header, frames[1].buffer)
        except (ValueError, TypeError, RecursionError) as error:
            sensor, seq, keys = self._assign_keys(header)
            rejected_message = ChipMessage(1, sensor, seq, **keys)
            if isinstance(error, TooLargeError):
                raise InvalidMessageError("too_large", str(error), rejected_message) from None
            raise InvalidMessageError("malformed", f"not an imagezmq image: {error}", rejected_message) from None
        sensor, seq, keys = self._assign_keys(header)
        return (chips.build_chip_message(pixels, sensor, seq, **keys),)

    def _assign_keys(self, header: _Header) -> tuple[str, int, dict[str, Any]]:
        """Return the sensor name, a newly allocated `seq` and the optional keys for `header`."""
        keys: dict[str, Any] = {"stream": self._sequence_allocator.stream}
        sensor = header.msg
        if not (isinstance(sensor, str) and 0 < len(sensor) <= validation.MAX_NAME_LENGTH):
            # Store it as JSON text, because JSON can hold integers that msgpack cannot.
            sensor = DEFAULT_SENSOR
            keys["meta"] = {"msg": msgspec.json.encode(header.msg).decode()}
        return sensor, self._sequence_allocator.allocate(sensor), keys


def _read_header(frames: list[zmq.Frame]) -> _Header:
    if len(frames) != 2:
        raise ValueError(f"the message has {len(frames)} frames; expected 2")
    if len(frames[0]) > validation.MAX_HEADER_BYTES:
        raise TooLargeError(f"the header has {len(frames[0]):,} bytes; the limit is {validation.MAX_HEADER_BYTES:,}")
    return msgspec.json.decode(frames[0].buffer, type=_Header)


def _read_pixels(header: _Header, content: memoryview) -> ImageArray:
    if header.dtype is None:
        return to_chip(decode_image(content))
    if not re.fullmatch(r"bool|(u?int|float|complex|[<>][uifc])\d+", header.dtype):
        raise ValueError(f"`dtype` is {header.dtype[:40]!r}; expected a numeric NumPy dtype")
    return to_chip(np.frombuffer(content, header.dtype).reshape(header.shape))
