"""The `chipnode detect` command."""

import logging
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from chipnode.cli.detections import DetectionPrinter, EmptyImageLogger
from chipnode.cli.options import DEFAULT_SECURITY, BandOption, ConfigOption, JsonFlag, SecurityOptions, StringList
from chipnode.detection.frames import FrameFormatError
from chipnode.files.images import is_chip_file
from chipnode.files.outputs import prepare_output
from chipnode.geometry.zones import parse_geometry_settings
from chipnode.pipeline.api import Detector
from chipnode.pipeline.drawing import DrawingSink
from chipnode.pipeline.drop_logger import DropLogger
from chipnode.pipeline.geojson import GeoJsonSink
from chipnode.pipeline.node_sink import NodeSink
from chipnode.pipeline.pipeline import (
    DetectionPipeline,
    DetectionSink,
    FrameDetections,
    PipelineOptions,
    write_to_sinks,
)
from chipnode.pipeline.preview import PreviewSink
from chipnode.pipeline.reload_sink import ReloadSink
from chipnode.pipeline.result_sinks import CocoSink, MotSink
from chipnode.pipeline.watchdog_sink import WatchdogSink
from chipnode.sources.base import Frame, FrameSource, sum_counts
from chipnode.sources.factory import get_sensor_names, open_sources
from chipnode.sources.multiplexer import multiplex_frames
from chipnode.transport.publisher import Publisher
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.transport.sockets import Endpoint, SocketFactory
from chipnode.utils.allocator import keep_freed_memory
from chipnode.utils.child_process import report_to_parent
from chipnode.utils.errors import ChipnodeError, require_extra
from chipnode.utils.reload_requests import handle_reload_requests
from chipnode.utils.systemd import notify_systemd

log = logging.getLogger(__name__)

_NODE_TIMEOUT_S = 10.0
"""How long a job on files waits for a node to subscribe, or to accept more chips."""
_STARTUP_TIMEOUT_S = 2.0
"""How long a live source waits for a node at startup, so that its first chips are not dropped."""

_SignedList = Annotated[StringList, Parameter(allow_leading_hyphen=True)]
"""A repeatable option whose value may start with a negative number."""


def detect(
    sources: StringList = (),
    *,
    model: Path,
    to: str | None = None,
    json: JsonFlag = False,
    draw: Path | None = None,
    coco: Path | None = None,
    mot: Path | None = None,
    geojson: Path | None = None,
    band: BandOption = (),
    recognized_only: bool = False,
    include_empty: bool = False,
    min_score: Annotated[float | None, Parameter(validator=validators.Number(gt=0, lte=1))] = None,
    sensor: StringList = (),
    zone: StringList = (),
    ignore: _SignedList = (),
    camera_pose: _SignedList = (),
    fps: Annotated[float | None, Parameter(validator=validators.Number(gte=0, lte=1000))] = None,
    cluster: str | None = None,
    publish: str | None = None,
    push: bool = False,
    http: str | None = None,
    host_name: StringList = (),
    ca_file: Path | None = None,
    config: ConfigOption = None,
    security: SecurityOptions = DEFAULT_SECURITY,
) -> None:
    """Detect and track the objects in videos, cameras and scenes. Send their chips to a node, or classify them here.

    SIGHUP reloads the bundle.

    Args:
        sources: Video files, URLs such as rtsp://HOST/PATH, camera devices, images, directories of images or
            videos, or tcp://HOST:PORT for imagezmq senders.
        model: A bundle from `chipnode train`. One that was trained on boxes detects best.
        to: A node's input endpoint. Video files then play at their own frame rate.
        draw: Write a video or an image with boxes, tracks and labels. For several, pass a directory. A TIFF keeps
            a scene's georeference.
        coco: Write the detections to this file as COCO results.
        mot: Write the tracks to this file in the MOTChallenge format. With several sources, each gets its own file.
        geojson: Write the detections in georeferenced scenes to this file, as points in WGS 84. It needs the extra geo.
        recognized_only: Report only objects with a label: the track's in a video, and the chip's in a still image.
        include_empty: Also print a line for each frame without detections. In JSON, its `box` is null.
        min_score: The lowest detection score to report in still images. The default is the bundle's threshold.
        sensor: The name of each source, in order. Repeatable.
        zone: NAME=POLYGON: a region whose name is reported with each object in it. POLYGON is X1,Y1,X2,Y2,X3,Y3... in
            pixels, or a GeoJSON file in WGS 84. Prefix SENSOR= to limit it to one source. Repeatable.
        ignore: A POLYGON, or a box X,Y,W,H, in which nothing is reported. Prefix SENSOR= to limit it to one source.
            Repeatable.
        camera_pose: HEADING,TILT,HFOV in degrees: clockwise from true north, up from level, and the horizontal field
            of view. Each object then has a bearing and an elevation. Prefix SENSOR= for one source. Repeatable.
        fps: The frame rate of a directory of images, or 0 if they are unrelated. By default, their similarity decides.
            It also sets the rate of a raw MJPEG or H.264 file, which has no timestamps.
        cluster: Process the files on Dask: a scheduler's address, or `local` for this host's cores. The workers need
            the files at the same paths. Running an interrupted job again resumes it.
        publish: Bind this endpoint, and publish a status and the latest frames for `chipnode console`.
        push: Send to a node that runs with --pull.
        http: Serve /metrics and /healthz at HOST:PORT, or on loopback at PORT.
        host_name: Accept only HTTP requests whose Host header is this name or a loopback name. Repeatable.
        ca_file: A PEM file of the CAs that verify https:// and rtsps:// cameras, in addition to the system's.
    """
    if not sources:
        raise ChipnodeError("no input source: pass at least one SOURCE, or set `sources` in the --config file")
    if cluster is not None and (to or publish or http):
        raise ChipnodeError(
            "--cluster cannot be combined with --to, --publish or --http; write files, or drop --cluster"
        )
    keep_freed_memory()
    detector = Detector.load(model)
    bundle = detector.recognizer.bundle
    # Radar scenes of one location are similar, but are not a video.
    fps = 0 if fps is None and bundle.manifest.modality == "sar" else fps
    frame_sources = open_sources(sources, sensor, fps, security.insecure, ca_file, bundle.manifest.resolve_bands(band))
    geometry = parse_geometry_settings(zone, ignore, camera_pose, get_sensor_names(frame_sources))
    is_live = any(source.is_live for source in frame_sources)
    polygons = [*(polygon for _, polygon in geometry.ignored), *(zone.polygon for _, zone in geometry.zones)]
    inputs = [
        model,
        *(file for source in frame_sources for file in source.files),
        *(polygon.file for polygon in polygons if polygon.file),
    ]
    _prepare_result_files([path for path in (coco, mot, geojson) if path], inputs)
    geojson_sink = GeoJsonSink(geojson, bundle.id, frame_sources) if geojson else None
    rejections = _RejectionLog()
    with ExitStack() as stack:
        job = None
        if cluster is not None:
            require_extra("cluster", "--cluster")
            from chipnode.pipeline.archive.job import open_archive_job

            # This precedes the sinks, so that an unreachable cluster truncates no output file.
            job = stack.enter_context(open_archive_job(cluster, frame_sources, bundle))
        sinks: list[DetectionSink] = [] if include_empty else [EmptyImageLogger()]
        if json or include_empty or not (to or draw or coco or mot or geojson):
            sinks.append(DetectionPrinter(json, bundle.id, include_empty))
        drawing_sink = stack.enter_context(closing(DrawingSink(draw, frame_sources))) if draw else None
        if drawing_sink:
            sinks.append(drawing_sink)
        if coco:
            sinks.append(stack.enter_context(closing(CocoSink(coco, bundle.manifest.classes))))
        if mot:
            sinks.append(stack.enter_context(closing(MotSink(mot, frame_sources))))
        if geojson_sink:
            sinks.append(stack.enter_context(closing(geojson_sink)))
        if publish:
            sockets = stack.enter_context(closing(SocketFactory(security.keys, security.insecure)))
            output = PublisherSocket(sockets, Endpoint.parse(publish, binds=True))
            name = f"detect-{frame_sources[0].sensor or 'imagezmq'}@{socket.gethostname()}"
            sinks.append(PreviewSink(output, name, bundle.id, frame_sources, needs_labels=not to))
            log.info("frames for a console on %s", output.address)
        options = PipelineOptions(
            geometry=geometry,
            min_score=min_score,
            classify=any(sink.needs_labels for sink in sinks),
            recognized_only=recognized_only,
            batched=not (is_live or to),
            repeatable_track_ids=not (is_live or to),
            on_rejected=rejections.record,
        )
        pipeline = DetectionPipeline(detector.recognizer, detector.loaded_detector, options)
        sinks.append(stack.enter_context(closing(DropLogger((job or pipeline).statistics))))
        if http:
            # Imported on demand, because the HTTP libraries add to the start-up time and memory of every camera.
            from chipnode.pipeline.metrics_sink import MetricsSink

            metrics_sink = MetricsSink(http, host_name, frame_sources, pipeline.statistics)
            sinks.append(stack.enter_context(closing(metrics_sink)))
            log.info("metrics on %s/metrics", metrics_sink.url)
        node_sink = None
        if to:
            publisher = stack.enter_context(_create_publisher(to, frame_sources[0].sensor, is_live, push, security))
            node_sink = NodeSink(publisher, bundle, frame_sources, pipeline.statistics, geometry)
            sinks.append(node_sink)
        results: Iterator[FrameDetections | None]
        if job:
            # The workers draw, as only they have the pixels.
            sinks = [sink for sink in sinks if sink is not drawing_sink]
            results = stack.enter_context(closing(job.process(options, drawing_sink)))
        else:
            reload_sink = stack.enter_context(closing(ReloadSink(model, bundle.manifest, pipeline, sinks)))
            handle_reload_requests(reload_sink.reloader)
            sinks = [*sinks, reload_sink]
            frames = stack.enter_context(closing(multiplex_frames(frame_sources, paced=bool(to) and not push)))
            results = pipeline.process(frames)
        notify_systemd("READY=1")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # An interrupt is the normal end of a live source. It makes a job on files fail.
        with suppress(KeyboardInterrupt) if is_live else nullcontext():
            write_to_sinks(results, [*sinks, WatchdogSink()])
            if node_sink:
                node_sink.report_ended_sources()
    if all(source.ended for source in frame_sources):
        report_to_parent("finished")
    log.info("%s", ", ".join(f"{key} {count}" for key, count in sum_counts(frame_sources).items()))
    rejections.raise_first()
    _check_sources_complete(frame_sources)
    if geojson_sink:
        geojson_sink.check_complete()


class _RejectionLog:
    """The errors for inputs that are not in the bundle's format. The other inputs are still processed."""

    def __init__(self) -> None:
        self._errors: dict[object, FrameFormatError] = {}

    def record(self, frame: Frame, error: FrameFormatError) -> None:
        """Log `error`, once for each still image or video."""
        key = frame.sensor if frame.source.fps else frame.file
        if self._errors.setdefault(key, error) is error:
            log.warning("%s", error)

    def raise_first(self) -> None:
        """Raise the first error, if there is one."""
        for error in self._errors.values():
            raise FrameFormatError(
                f"{len(self._errors)} input(s) were skipped because --model takes another format; the first: {error}"
            )


def _prepare_result_files(paths: Sequence[Path], inputs: Sequence[Path]) -> None:
    for path in paths:
        if sum(path.resolve() == other_path.resolve() for other_path in paths) > 1:
            raise ChipnodeError(f"two of --coco, --mot and --geojson are both {path}; pass different files")
        if path.exists() and is_chip_file(path):
            raise ChipnodeError(f"{path} is an image, and would be overwritten; choose another output path")
        prepare_output(path, *inputs)


def _create_publisher(to: str, sensor: str, is_live: bool, push: bool, security: SecurityOptions) -> Publisher:
    """Connect to the node at `to`. With `is_live` and without `push`, chips are dropped while there is no node."""
    is_lossy = is_live and not push
    timeout_s = 0 if is_lossy else _NODE_TIMEOUT_S
    # A camera's heartbeats come from the main loop, so that a stall is an outage. In a job on files, a thread sends
    # them too, as one large scene may take minutes.
    publisher = Publisher(
        to, sensor or "imagezmq", wait_s=timeout_s, push=push, heartbeat=not is_live, **vars(security)
    )
    try:
        publisher.wait_for_nodes(_STARTUP_TIMEOUT_S if is_lossy else _NODE_TIMEOUT_S)
    except ChipnodeError:
        if not is_lossy:
            publisher.close()
            raise
        log.warning("no node is connected at %s yet, and chips are dropped until one is", to)
    return publisher


def _check_sources_complete(sources: Sequence[FrameSource]) -> None:
    if failed_sources := [source for source in sources if source.problem and not source.is_live]:
        raise ChipnodeError(
            f"{len(failed_sources)} of {len(sources)} sources could not be read completely; "
            f"the first: {failed_sources[0].problem}"
        )
    if not all(source.is_live or source.ended for source in sources):
        raise KeyboardInterrupt  # It was suppressed for a live source, but it also left a file partly read.
