"""The parsing of `detect`'s source arguments: each source's kind and sensor name."""

import logging
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from urllib.parse import quote

from chipnode.files.datasets import list_images
from chipnode.files.directories import walk_files
from chipnode.files.formats.bands import BandNumbers, check_video_bands
from chipnode.files.images import LIST_SUFFIXES, is_chip_file
from chipnode.files.text import path_to_text
from chipnode.files.video import DEFAULT_FPS, is_video_file
from chipnode.sources.base import FrameSource
from chipnode.sources.images import ImageSource, is_frame_sequence, sort_naturally
from chipnode.sources.imagezmq import ImagezmqSource, is_zeromq_source
from chipnode.sources.video import VideoFileSource
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.urls import REDACTED, redact_url

log = logging.getLogger(__name__)

_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*)://(?P<location>.*)", re.IGNORECASE)
_SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtp", "udp")

_MAX_DEFAULT_SENSOR_LENGTH = 200
"""The length to which a sensor name from a URL or a path is cut, to leave room for a suffix in the protocol."""


def open_sources(
    addresses: Sequence[str],
    sensors: Sequence[str],
    fps: float | None,
    insecure: Sequence[str] = (),
    ca_file: Path | None = None,
    bands: BandNumbers = (),
) -> list[FrameSource]:
    """Create a source for each address, and for each video in a directory. No video is opened until it is iterated.

    Args:
        addresses: Paths, URLs, camera devices and imagezmq endpoints.
        sensors: One sensor name for each address. If empty, each is named for its file, device, or host and path.
            A video in a directory is named for its relative path, after the directory's name in `sensors`.
        fps: The frame rate of image directories, and of video files without timestamps. With 0, a directory holds
            unrelated stills; with `None`, its images decide.
        insecure: The values of `--insecure`, for imagezmq endpoints.
        ca_file: PEM certificates that verify cameras, in addition to the system's.
        bands: The bands to read from image files.

    Returns:
        The sources, in order. Videos and cameras have distinct sensor names.

    Raises:
        ChipnodeError: An address, `sensors` or `ca_file` is invalid, or a video or a camera lacks `bands`.
    """
    if sensors and len(sensors) != len(addresses):
        raise ChipnodeError(f"--sensor has {len(sensors)} names for {len(addresses)} sources; pass one for each source")
    if len(set(sensors)) < len(sensors) or not all(sensors):
        raise ChipnodeError(f"--sensor has an empty or repeated name in {list(sensors)}; pass distinct names")
    sources = []
    for address, sensor in zip_longest(addresses, sensors):
        if Path(address).is_dir():
            sources += _create_directory_sources(address, sensor, fps, bands)
        else:
            sources.append(_create_source(address, fps, insecure, ca_file, bands))
            sources[-1].sensor = sensor or sources[-1].sensor
    used_sensors: set[str] = set()
    for index, source in enumerate(sources):
        if not isinstance(source, ImageSource):
            check_video_bands(source.name, bands)
        while source.fps and source.sensor in used_sensors:
            source.sensor += f"-{index + 1}"
        used_sensors.add(source.sensor)
    return sources


def get_sensor_names(sources: Sequence[FrameSource]) -> list[str] | None:
    """Return the distinct sensors of `sources`, or `None` if one is an imagezmq endpoint, whose senders name theirs."""
    if any(isinstance(source, ImagezmqSource) for source in sources):
        return None
    return [*dict.fromkeys(source.sensor for source in sources)]


def _create_source(
    address: str, fps: float | None, insecure: Sequence[str], ca_file: Path | None, bands: BandNumbers
) -> FrameSource:
    if is_zeromq_source(address):
        return ImagezmqSource(address, "", insecure)
    if redacted_url := _URL.match(redact_url(address.replace(" ", "%20"))):
        return _create_url_source(address, redacted_url, fps, ca_file)
    path = Path(address)
    if address.isdecimal() and not path.exists():
        path = Path(f"/dev/video{address}")
    sensor = path_to_text(path.absolute().stem) or "files"
    if path.is_char_device() or str(path).startswith(("/dev/video", "/dev/v4l/")):
        from chipnode.sources.camera import CameraSource

        return CameraSource(address, sensor, str(path.absolute()))
    if not path.exists():
        # It may be a URL whose scheme is missing or mistyped.
        safe_address = redact_url(address) if re.search(r":.*@|\?.*=", address) else address
        raise ChipnodeError(f"{safe_address} does not exist; pass a video, an image, a directory, a URL or a device")
    if path.suffix.lower() in (*LIST_SUFFIXES, ".txt"):
        raise ChipnodeError(
            f"{address} is a list or an annotation file; pass `detect` the videos, images or directories themselves, "
            "or pass the list to `chipnode evaluate` or `chipnode classify`"
        )
    return (
        ImageSource(address, "files", [path], None, bands)
        if is_chip_file(path)
        else VideoFileSource(address, sensor, fps)
    )


def _create_directory_sources(
    address: str, sensor: str | None, fps: float | None, bands: BandNumbers
) -> list[FrameSource]:
    """Return one source for all images under the directory `address`, and one for each video."""
    directory = Path(address)
    videos = sort_naturally([path for path in walk_files(directory) if is_video_file(path)])
    images = sort_naturally(list_images(directory, {*videos}))
    if not (images or videos):
        raise ChipnodeError(f"the directory {address} contains no images or videos; pass another source")
    sources: list[FrameSource] = []
    if images:
        if fps is None and is_frame_sequence(images, bands):
            log.info("reading the images in %s as the frames of one video; pass --fps 0 if they are unrelated", address)
            fps = DEFAULT_FPS
        image_sensor = sensor or path_to_text(directory.absolute().stem) or "files"
        sources.append(ImageSource(address, image_sensor, images, fps or None, bands))
        if fps and videos:
            # They are usually the same video, or a drawing of it.
            log.warning("skipping %d videos among the frames in %s; pass --fps 0 to read them", len(videos), address)
            return sources
    for path in videos:
        name = path_to_text(path.relative_to(directory).with_suffix(""))
        name = f"{sensor}/{name}" if sensor else name
        sources.append(VideoFileSource(str(path), name[-_MAX_DEFAULT_SENSOR_LENGTH:], fps))
    return sources


def _create_url_source(url: str, redacted_url: re.Match[str], fps: float | None, ca_file: Path | None) -> FrameSource:
    # These modules import PyAV and `ssl`, which other sources do not need.
    from chipnode.sources.camera import CameraSource
    from chipnode.sources.tls import prepare_ca_file

    name = redacted_url[0]
    scheme = redacted_url["scheme"].lower()
    location = redacted_url["location"]
    if scheme not in _SCHEMES:
        raise ChipnodeError(f"the URL {name} has an unsupported scheme; expected one of {', '.join(_SCHEMES)}")
    remainder = url[len(scheme) + len("://") :]
    if location == REDACTED:
        if re.search("#.*@", remainder):
            raise ChipnodeError(f"the password in the URL {name} contains a raw #; write it as %23")
    elif not remainder.startswith(location):
        # FFmpeg would end the host at a raw #, / or ? in the password.
        userinfo, separator, rest = remainder.partition("@" + location.partition("/")[0])
        remainder = quote(userinfo, safe="%:!$&'()*+,;=") + separator + rest if separator else remainder
    # The path is part of the name, because the channels of a recorder share its host.
    sensor = location.replace(REDACTED, "").strip("/")[:_MAX_DEFAULT_SENSOR_LENGTH] or scheme
    return CameraSource(name, sensor, f"{scheme}://{remainder}", prepare_ca_file(ca_file), fps)
