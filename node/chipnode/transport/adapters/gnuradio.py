"""The adapter for GNU Radio's ZMQ PUB Sink, which sends an optional key frame and then raw samples."""

import logging
import math
import re
from collections.abc import Sequence

import zmq

from chipnode.imaging.chips import MAX_PIXELS
from chipnode.protocol.chips import DTYPES, ChipMessage
from chipnode.protocol.validation import MAX_CHIPS_PER_MESSAGE, MAX_NAME_LENGTH, InvalidMessageError
from chipnode.transport.adapters.sequence_allocator import SequenceAllocator
from chipnode.transport.input_socket import InputSocket
from chipnode.transport.sockets import Endpoint, SocketFactory
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

DEFAULT_SENSOR = "gnuradio"
"""The sensor name for a GNU Radio sink that sends no key frame."""

_TAG_HEADER = re.compile(rb"\xf0\x5f\x01.{10}\0{6}", re.DOTALL)
"""The header that "pass tags" adds: magic, version, offset and count. Samples can match the magic alone by chance."""


class GnuRadioInput(InputSocket):
    """An input that splits a sink's sample stream into chips of one shape.

    Args:
        sockets: The factory that opens and owns the socket.
        endpoint: The sink's endpoint.
        shape: The height and width of a chip, such as "64x64".
        dtype: The sample type, a key of `DTYPES`.
        lossless: Whether the node may stop reading to apply backpressure.

    Raises:
        ChipnodeError: `shape` or `dtype` is missing or invalid, or `shape` exceeds `MAX_PIXELS`.
    """

    def __init__(
        self,
        sockets: SocketFactory,
        endpoint: Endpoint,
        shape: str | None,
        dtype: str | None,
        *,
        lossless: bool = False,
    ) -> None:
        shape_match = re.fullmatch(r"([1-9]\d{0,7})[x×,]([1-9]\d{0,7})", shape or "")
        if not shape_match or dtype not in DTYPES:
            raise ChipnodeError(
                f"invalid GNU Radio chip format (shape {shape!r}, dtype {dtype!r}); pass --gnuradio-shape HxW, "
                f"such as 64x64, and --gnuradio-dtype, one of {', '.join(DTYPES)}"
            )
        self._shape = tuple(map(int, shape_match.groups()))
        self._dtype = dtype
        if math.prod(self._shape) > MAX_PIXELS:
            raise ChipnodeError(f"--gnuradio-shape {shape} exceeds {MAX_PIXELS:,} pixels; use a smaller shape")
        super().__init__(sockets, endpoint, lossless=lossless)
        self._chip_bytes = math.prod(self._shape) * DTYPES[dtype].itemsize
        self._sequence_allocator = SequenceAllocator()
        self._samples = bytearray()
        """The received bytes of the next, incomplete chip."""
        self._run_index = 0
        self._has_warned = False

    def decode(self, frames: list[zmq.Frame]) -> Sequence[ChipMessage]:
        """Buffer the samples in `frames`, and return messages with all the chips that are now complete.

        Raises:
            InvalidMessageError: The sink has "pass tags" enabled.
        """
        sensor = frames[0].bytes[:MAX_NAME_LENGTH].decode(errors="replace") if len(frames) > 1 else ""
        sensor = sensor or DEFAULT_SENSOR
        samples = frames[-1].buffer
        if _TAG_HEADER.match(samples):
            detail = 'the ZMQ PUB Sink has "pass tags" enabled, which is unsupported; disable it'
            raise InvalidMessageError("unsupported", detail, ChipMessage(1, sensor))
        # A new connection means that the flowgraph restarted, so discard the incomplete chip.
        if self._run_index != (run_index := self.count_connections()):
            self._run_index = run_index
            self._samples = bytearray()
        self._samples += samples
        chip_count = len(self._samples) // self._chip_bytes
        messages = [
            self._pop_chips(sensor, min(chip_count - start, MAX_CHIPS_PER_MESSAGE))
            for start in range(0, chip_count, MAX_CHIPS_PER_MESSAGE)
        ]
        if self._samples and not self._has_warned:
            self._has_warned = True
            log.warning(
                "frames from %s are not aligned to chips, so a late start or a lost frame misaligns all later chips; "
                "to prevent that, give the sink a vector length of %d",
                self.address,
                math.prod(self._shape),
            )
        return messages

    def _pop_chips(self, sensor: str, chip_count: int) -> ChipMessage:
        byte_count = chip_count * self._chip_bytes
        data = memoryview(self._samples[:byte_count])
        del self._samples[:byte_count]
        seq = self._sequence_allocator.allocate(sensor, chip_count)
        return ChipMessage(
            1, sensor, seq, self._sequence_allocator.stream, (chip_count, *self._shape), self._dtype, data
        )
