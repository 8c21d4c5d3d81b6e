"""A URL or a camera device as a frame source."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path

from chipnode.files.video import DEFAULT_FPS
from chipnode.files.video.reader import DecodedFrame, VideoError, VideoReader
from chipnode.sources.base import SILENCE_TIMEOUT_S, Frame, FrameSource
from chipnode.sources.capture_clock import CaptureClock
from chipnode.sources.health import CameraHealthMonitor
from chipnode.sources.hls import HlsDownloader
from chipnode.sources.video import iter_recorded_frames
from chipnode.utils.urls import REDACTED

OPEN_TIMEOUT_S = 10.0

FRAME_TIMEOUT_S = 13.0
"""The time without a frame after which a connected camera is offline. It allows for the wait for a first keyframe, and
for the pause between two segments of an HTTP stream."""

KEYFRAME_TIMEOUT_S = 60.0
"""The time after which a connection that delivers packets, but no frame, is reopened."""

RECONNECT_DELAY_S = 1.0

POLL_INTERVAL_S = 0.1
"""The minimum time between two requests to a URL that returns one image."""

_STREAM_OPTIONS = {
    # By default FFmpeg reads up to 5 s of a stream, and 20 frames, before it returns the first.
    "analyzeduration": "100000",
    "fpsprobesize": "0",
    # By default an HLS stream starts three segments behind.
    "live_start_index": "-1",
    "rtsp_flags": "prefer_tcp",
    "tls_verify": "1",
}


class CameraSource(FrameSource):
    """A live source that is reopened whenever it fails, unless its first connection proves to be a recording.

    Args:
        name: The redacted address.
        sensor: The sensor name of its frames.
        address: A URL, or the absolute path of a V4L2 device.
        ca_file: The PEM file of the CAs that verify a TLS server.
        fps: The frame rate of a recording that has no timestamps.
    """

    is_live = True
    fps: float

    def __init__(
        self, name: str, sensor: str, address: str, ca_file: Path | None = None, fps: float | None = None
    ) -> None:
        super().__init__(name, sensor)
        self.fps = DEFAULT_FPS
        self._address = address
        self._options = _STREAM_OPTIONS | ({"ca_file": str(ca_file)} if ca_file else {})
        is_hls_over_tls = re.match(r"https://[^?#]*\.m3u8($|[?#])", address, re.IGNORECASE)
        self._hls_downloader = HlsDownloader(ca_file, SILENCE_TIMEOUT_S) if is_hls_over_tls else None
        self._requested_fps = fps
        self._health = CameraHealthMonitor()
        self._has_failed = False
        self._started_at = time.monotonic()
        self._last_frame_at = self._started_at
        self._index = -1

    def get_offline_reasons(self) -> dict[str, str]:
        """Return `{sensor: reason}` if the camera is offline. It works while the reading thread is blocked."""
        timeout_s = SILENCE_TIMEOUT_S if self._has_failed else FRAME_TIMEOUT_S
        reason = "silent" if time.monotonic() - self._last_frame_at > timeout_s else self._health.offline_reason
        return {self.sensor: reason} if reason and self.is_live else {}

    def iter_frames(self) -> Iterator[Frame | None]:
        """Yield each frame, and `None` after each failed connection. Only a recording ends."""
        self._started_at = time.monotonic()
        self._last_frame_at = self._started_at
        while True:
            opened_at = time.monotonic()
            try:
                with closing(self._open_reader()) as reader:
                    frames = reader.iter_frames()
                    # A source that has sent a live frame stays live, whatever a later connection returns.
                    if self._index < 0 and reader.is_finite:
                        first_frames = list(islice(filter(None, frames), 2))
                        frames = chain(first_frames, frames)
                        if len(first_frames) > 1 or not reader.is_image_format:
                            self.is_live = False
                            self.report_problem(None)
                            yield from iter_recorded_frames(self, reader, frames)
                            return
                    yield from self._iter_live_frames(reader, frames)
            except VideoError as error:
                self._report_failure((self._hls_downloader and self._hls_downloader.error) or str(error))
                yield None
                time.sleep(RECONNECT_DELAY_S)
            else:
                time.sleep(max(opened_at + POLL_INTERVAL_S - time.monotonic(), 0))

    def _open_reader(self) -> VideoReader:
        if self._address.startswith("/"):
            # A thermal camera may offer raw counts. No size or rate is requested, so the device keeps its own.
            with suppress(VideoError):
                return VideoReader(self._address, {"input_format": "gray16le"}, "v4l2")
            return VideoReader(self._address, {}, "v4l2")
        read_timeout_s = FRAME_TIMEOUT_S if self._address.startswith("http") else SILENCE_TIMEOUT_S
        timeouts_s = (OPEN_TIMEOUT_S, read_timeout_s)
        if self._hls_downloader:
            options = self._options | {"http_persistent": "0", "http_multiple": "0"}
            return VideoReader(self._address, options, "hls", timeouts_s, io_open=self._hls_downloader.download)
        return VideoReader(self._address, self._options, timeouts_s=timeouts_s, fps=self._requested_fps)

    def _iter_live_frames(self, reader: VideoReader, frames: Iterable[DecodedFrame | None]) -> Iterator[Frame | None]:
        """Yield the `frames` of one connection. Return if it was one image, which is a polled camera's response.

        Raises:
            VideoError: Any other connection ended, or stopped delivering frames.
        """
        self.fps = reader.fps
        clock = CaptureClock()
        opened_at = time.monotonic()
        initial_damaged_count = self.counts["damaged"]
        first_index = None
        frame_count = 0
        for frame in frames:
            now = time.monotonic()
            self.counts["damaged"] = initial_damaged_count + reader.damaged_count
            if frame is None:
                self._check_decoder_progress(now - max(self._last_frame_at, opened_at))
                yield None
                continue
            if first_index is None:
                # The indices skip the frames of an outage.
                has_gap = self._has_failed and self._index >= 0
                missed_count = round((now - self._last_frame_at) * self.fps) if has_gap else 0
                first_index = self._index + 1 + missed_count - frame.index
            self._index = first_index + frame.index
            captured_at, released_at = clock.schedule_frame(now, frame.time_s if reader.has_timestamps else None)
            if released_at > now:
                time.sleep(released_at - now)
            frame_count += 1
            yield self._create_frame(frame, captured_at)
        if not (reader.is_image_format and frame_count == 1):
            raise VideoError(reader.read_error or "it has stopped sending frames")

    def _check_decoder_progress(self, elapsed_s: float) -> None:
        cause = "it sends data, but no keyframe that can be decoded"
        if elapsed_s > KEYFRAME_TIMEOUT_S:
            raise VideoError(cause)
        if elapsed_s > FRAME_TIMEOUT_S:
            self._report_failure(cause)

    def _create_frame(self, frame: DecodedFrame, captured_at: float) -> Frame:
        now = time.monotonic()
        time_ns = time.time_ns() - round((now - captured_at) * 1e9)
        time_s = round(captured_at - self._started_at, 6)
        self._last_frame_at = now
        self._has_failed = False
        self._health.update(frame.pixels, time_s, frame.is_keyframe)
        reason = self._health.offline_reason
        self.report_problem(reason and f"the camera {self.name} is offline: its image is {reason}")
        return Frame(self, self.sensor, self._index, frame.pixels, None, time_ns, time_s)

    def _report_failure(self, cause: str) -> None:
        self._has_failed = True
        hint = "; percent-encode any of #/?@ in its password or query" if REDACTED in self.name else ""
        self.report_problem(f"the camera {self.name} is offline: {cause}{hint}; retrying")
