"""A video reader on PyAV, for files, URLs and camera devices."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import starmap
from pathlib import Path

import av
import av.format
import av.logging
import av.stream
from msgspec import Struct

from chipnode.files.video import DEFAULT_FPS
from chipnode.files.video.deinterlacer import Deinterlacer, is_interlaced
from chipnode.files.video.pixels import FrameConverter
from chipnode.files.video.timeline import Timeline
from chipnode.imaging.arrays import ImageArray
from chipnode.utils.errors import ChipnodeError

# Some errors, such as a resynchronization or a rejected certificate, appear only in FFmpeg's log. So the log is
# captured, but never output: it may quote a URL with its password.
logging.getLogger("libav").propagate = False
logging.getLogger("libav").addHandler(logging.NullHandler())
av.logging.set_level(av.logging.ERROR)
av.logging.set_skip_repeated(False)
# Options are passed before the demuxer is known.
warnings.filterwarnings("ignore", "The demuxer did not use these options")

CERTIFICATE_ERROR = "its TLS certificate is not trusted, or is for another host; pass its CA as --ca-file"

_MAX_FPS = 1000
"""A higher declared frame rate is the container's time base, not a frame rate."""

_MAX_CONSECUTIVE_ERRORS = 1000
"""The number of demuxer errors without a packet at which a stream has ended. Each may skip some damaged bytes."""

_SESSION_FORMATS = {"dash", "hls", "rtsp"}
"""The formats that have no single byte stream, and declare a duration only for a recording."""

type _FramePosition = tuple[int, float, bool]
"""The `index`, `time_s` and `is_keyframe` of a `DecodedFrame`."""

type _LogRecords = list[tuple[int, str, str]]


class VideoError(ChipnodeError):
    """A video cannot be opened or read. The message is only the cause, because an address may contain a password."""


class DecodedFrame(Struct, gc=False):
    """A decoded frame.

    Attributes:
        index: The index from 0. It skips frames lost to damage.
        time_s: The time from the start of the stream.
        is_keyframe: Whether it was encoded without reference to other frames.
        pixels: The grey image, `[height, width]`. It may be a read-only view.
    """

    index: int
    time_s: float
    is_keyframe: bool
    pixels: ImageArray


class VideoReader:
    """An open video stream.

    Args:
        address: A URL, or the absolute path of a file or a device.
        options: FFmpeg's options for the protocol and the demuxer.
        format_name: The demuxer, if it cannot be probed.
        timeouts_s: The timeouts for opening and for reading one packet.
        fps: The frame rate of a stream that has no timestamps, in place of the declared one.
        io_open: A function that opens each URL in place of FFmpeg.

    Attributes:
        fps: The nominal frame rate.
        has_timestamps: `False` for MJPEG and elementary streams, whose timestamps FFmpeg invents.
        is_image_format: Whether the stream consists of images without a container, possibly just one.
        is_finite: Whether the stream has a known end, as a file has.
        read_error: The cause, if `iter_frames` ended on a timeout or an I/O error.

    Raises:
        VideoError: The address cannot be opened, or has no video stream that can be decoded.
    """

    def __init__(
        self,
        address: str,
        options: Mapping[str, str],
        format_name: str | None = None,
        timeouts_s: tuple[float, float] | None = None,
        fps: float | None = None,
        io_open: Callable[[str, int, dict[str, str]], object] | None = None,
    ) -> None:
        with av.logging.Capture() as log_records:
            try:
                self._container = av.open(
                    address, "r", format_name, container_options=options, timeout=timeouts_s, io_open=io_open
                )
            except av.FFmpegError as error:
                raise _translate_error(error, log_records) from None
        # Generating timestamps would delay a live stream by several frames.
        self._container.flags &= ~av.container.Flags.gen_pts.value
        self._stream = self._select_stream()
        self._stream.cctx.thread_count = 1  # Each additional thread delays the output by one frame.
        container_format = self._container.format
        self._format_name = container_format.name
        self.is_image_format = self._format_name.endswith("_pipe") or self._format_name in ("image2", "mjpeg")
        lacks_timestamps = container_format.flags & av.format.Flags.no_timestamps.value
        self.has_timestamps = not (lacks_timestamps or self.is_image_format or self._format_name == "mpjpeg")
        if self._format_name in _SESSION_FORMATS:
            self.is_finite = bool(self._container.duration)
        else:
            self.is_finite = self._format_name != "mpjpeg" and (self._container.size or 0) > 0
        self.fps = fps if fps and not self.has_timestamps else self._read_fps()
        self.read_error: str | None = None
        self._timeline = self._create_timeline()
        # Opening reads the first packets. A container with a frame table reports their errors again when they are read.
        if not self._stream.frames and self._has_demuxer_error(log_records):
            self._timeline.record_error()
        self._has_keyframe = False
        self._invalid_count = 0
        self._frame_format: tuple[int, int, int] | None = None
        self._sample_aspect_ratio = 0.0
        self._field_order = 0
        self._converter: FrameConverter | None = None
        self._deinterlacer: Deinterlacer[_FramePosition] | None = None

    @property
    def damaged_count(self) -> int:
        """The number of frames so far that were lost, or decoded with errors."""
        return self._timeline.lost_count + self._invalid_count

    def iter_frames(self) -> Iterator[DecodedFrame | None]:
        """Yield each frame, continuing past damage. Yield `None` for a packet that completes no frame."""
        for packet in self._iter_packets():
            frames = self._decode_packet(packet)
            if not frames:
                yield None
            for frame in frames:
                try:
                    yield from self._process_frame(frame)
                except av.FFmpegError:  # FFmpeg cannot convert or deinterlace this pixel format or size.
                    self._invalid_count += 1
        yield from self._flush_deinterlacer()
        if self.is_finite:
            self._timeline.finish()

    def close(self) -> None:
        """Close the file, connection or device."""
        self._container.close()

    def _select_stream(self) -> av.VideoStream:
        streams = self._container.streams
        stream = streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.cctx is None:
            self.close()
            raise VideoError("it has no video that FFmpeg can decode")
        for other_stream in streams:
            if other_stream.index != stream.index:
                other_stream.discard = av.stream.Discard.all
        return stream

    def _read_fps(self) -> float:
        rates = [self._stream.average_rate, self._stream.guessed_rate]
        if not self.has_timestamps:
            rates.insert(0, self._stream.cctx.framerate)
        return next((float(rate) for rate in rates if rate and 0 < rate <= _MAX_FPS), DEFAULT_FPS)

    def _create_timeline(self) -> Timeline:
        stream = self._stream
        self._time_base_s = float(stream.time_base)
        start_s = None if stream.start_time is None else stream.start_time * self._time_base_s
        duration_s = None
        if self.is_finite and self.has_timestamps:
            duration_s = (stream.duration or 0) * self._time_base_s or (self._container.duration or 0) / av.time_base
            if self._format_name == "avi":
                # FFmpeg scales the duration of a truncated AVI file down to its size, but not its frame count.
                duration_s = max(duration_s, stream.frames * self._time_base_s)
        return Timeline(self.fps, start_s, duration_s)

    def _has_demuxer_error(self, log_records: _LogRecords) -> bool:
        return any(name == self._format_name for _, name, _ in log_records)

    def _iter_packets(self) -> Iterator[av.Packet[av.VideoStream] | None]:
        """Yield each packet, and finally `None`, which drains the decoder."""
        packets = self._container.demux(self._stream)
        error_count = 0
        while error_count < _MAX_CONSECUTIVE_ERRORS:
            try:
                with av.logging.Capture() as log_records:
                    packet = next(packets, None)
            except av.InvalidDataError, av.BlockingIOError:
                error_count += 1
                self._timeline.record_error()
                packets = self._container.demux(self._stream)
                continue
            except av.FFmpegError as error:
                self.read_error = str(_translate_error(error, log_records))
                self._timeline.record_error()
                break
            if (log_records and self._has_demuxer_error(log_records)) or (packet is not None and packet.is_corrupt):
                self._timeline.record_error()
            if packet is None:
                break
            if packet.size:
                error_count = 0
                yield packet
        yield None

    def _decode_packet(self, packet: av.Packet[av.VideoStream] | None) -> list[av.VideoFrame]:
        # A recording or a connection may start between keyframes, so errors before the first one are not damage.
        self._has_keyframe = self._has_keyframe or (packet is not None and packet.is_keyframe)
        try:
            return self._stream.decode(packet)
        except av.FFmpegError:
            if self._has_keyframe:
                self._timeline.record_error(failed_packet_count=1)
            return []

    def _process_frame(self, frame: av.VideoFrame) -> list[DecodedFrame]:
        timeline = self._timeline
        if frame.is_corrupt and self._has_keyframe:
            self._invalid_count += 1
            timeline.record_error()
        timestamp = frame.best_effort_timestamp if self.has_timestamps else None
        timeline.advance(None if timestamp is None else timestamp * self._time_base_s)
        position = (timeline.index, timeline.time_s, frame.key_frame)
        outputs = []
        if (frame_format := (frame.width, frame.height, int(frame.format))) != self._frame_format:
            outputs = self._flush_deinterlacer()
            # The container describes only the initial format. Later ones are described by the bitstream.
            declaration = self._stream.cctx if self._frame_format else self._stream
            self._sample_aspect_ratio = float(declaration.sample_aspect_ratio or 0)
            self._field_order = self._stream.cctx.field_order
            self._frame_format = frame_format
            self._converter = None
        if self._deinterlacer is None:
            if not is_interlaced(frame, self._field_order):
                return [*outputs, self._convert_frame(frame, position)]
            self._deinterlacer = Deinterlacer(frame, self._field_order)
            self._converter = None  # The filter may change the pixel format.
        return outputs + list(starmap(self._convert_frame, self._deinterlacer.push(frame, position)))

    def _flush_deinterlacer(self) -> list[DecodedFrame]:
        outputs = self._deinterlacer.flush() if self._deinterlacer else ()
        self._deinterlacer = None
        return list(starmap(self._convert_frame, outputs))

    def _convert_frame(self, frame: av.VideoFrame, position: _FramePosition) -> DecodedFrame:
        self._converter = self._converter or FrameConverter(frame, self._sample_aspect_ratio)
        return DecodedFrame(*position, self._converter.convert(frame))


def open_video_file(path: Path, fps: float | None = None) -> VideoReader:
    """Open a video file.

    Args:
        path: The file.
        fps: Its frame rate, if it has no timestamps.

    Raises:
        ChipnodeError: The file is missing or unreadable, or is not a video.
    """
    try:
        # FFmpeg would parse a relative name with a colon as a URL. With `sortdts` it reads an AVI file by its frame
        # table, and so does not skip damaged frames silently.
        return VideoReader(str(path.absolute()), {"fflags": "+sortdts"}, fps=fps)
    except VideoError as error:
        raise ChipnodeError(f"cannot read {path}: {error}") from None


def _translate_error(error: av.FFmpegError, log_records: _LogRecords) -> VideoError:
    """Return an error with the cause of `error`. It quotes neither `log_records` nor the address."""
    if any("certificate" in message.lower() for _, name, message in log_records if name == "tls"):
        return VideoError(CERTIFICATE_ERROR)
    match error:
        case av.HTTPUnauthorizedError() | av.HTTPForbiddenError():
            return VideoError(f"it rejects the user name or password ({error.strerror})")
        case av.ExitError() | av.TimeoutError():
            return VideoError("it timed out")
        case av.InvalidDataError() | av.EOFError():
            return VideoError("it is damaged, or has no video that FFmpeg can decode")
    return VideoError(error.strerror)
