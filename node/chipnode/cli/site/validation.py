"""Checks of the bundles, files and receivers that a site file names. None of them connects to anything."""

import os
import ssl
from pathlib import Path

from chipnode.alerts.credentials import read_secret
from chipnode.alerts.journal.directory import lock_journal_directory
from chipnode.alerts.webhook import create_webhook_sinks
from chipnode.alerts.zones import check_zone_names
from chipnode.cli.node_settings import NodeSettings
from chipnode.cli.site.endpoints import NODE_INPUT_OPTIONS
from chipnode.cli.site.tables import Site, SiteTable
from chipnode.geometry.zones import parse_geometry_settings, split_prefix
from chipnode.pipeline.api import Detector
from chipnode.protocol.sensor_filter import SensorFilter
from chipnode.protocol.validation import MAX_NAME_LENGTH
from chipnode.recognition.recognizer import Recognizer
from chipnode.recognition.session import CPU_PROVIDER
from chipnode.server.router import ModelRouter, ServedModel
from chipnode.sources.factory import get_sensor_names, open_sources
from chipnode.sources.imagezmq import is_zeromq_source
from chipnode.sources.video import VideoFileSource
from chipnode.utils.errors import ChipnodeError, require_extra
from chipnode.web.host_names import parse_host_names

_OUTPUT_OPTIONS = ("record", "state", "draw", "coco", "mot", "geojson")


def check_paths(site: Site) -> None:
    """Check that each output of `site` is writable and has one writer, and that each `keys` and `ca_file` is readable.

    Raises:
        ChipnodeError: A path fails its check.
    """
    writer_by_path: dict[Path, str] = {}
    for table in site.tables:
        for option in _OUTPUT_OPTIONS:
            if not (path := table.get_path(option)):
                continue
            existing_path = next(candidate for candidate in (path, *path.parents) if candidate.exists())
            if not os.access(existing_path, os.W_OK) or (existing_path != path and not existing_path.is_dir()):
                raise table.make_error(option, f"cannot write {path}; choose a path in a writable directory")
            # Several feeds may draw into one directory.
            if path.suffix and not path.is_dir() and writer_by_path.setdefault(path, table.name) != table.name:
                raise table.make_error(option, f"[{writer_by_path[path]}] also writes {path}; choose another path")
        if (keys := table.get_path("keys")) and not keys.is_dir():
            raise table.make_error("keys", f"{keys} is not a directory; create it with `chipnode keygen`")
        if ca_file := table.get_path("ca-file"):
            try:
                ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise table.make_error("ca-file", f"cannot read certificates from {ca_file}: {error}") from None


def check_host_names(site: Site) -> None:
    """Raise `ChipnodeError` if a `host_name` of any table of `site` is invalid."""
    for table in site.tables:
        with table.locate_errors("host-name"):
            parse_host_names(table.get_values("host-name"))


def load_router(node: SiteTable, settings: NodeSettings) -> ModelRouter:
    """Load the bundles of the table `node`, whose converted options are `settings`, and return their router.

    Raises:
        ChipnodeError: A bundle, the provider or a route is invalid.
    """
    paths = list(map(Path, node.settings["bundles"]))
    with node.locate_errors("bundles"):
        models = [ServedModel(path.stem, Recognizer.load(path)) for path in paths]
    if settings.provider != CPU_PROVIDER:
        with node.locate_errors("provider"):
            Recognizer.load(paths[0], provider=settings.provider)
    with node.locate_errors("route"):
        return ModelRouter(models, settings.routes)


def check_sensors(site: Site) -> None:
    """Check that each source in `site` has a distinct, valid sensor name that the node serves.

    Raises:
        ChipnodeError: A name fails the check.
    """
    served_sensors = SensorFilter(site.node.get_values("sensor"))
    table_by_sensor: dict[str, str] = {}
    for feed in site.feeds:
        sensors = feed.settings["sensor"]
        sources = feed.settings["sources"]
        if len(sensors) != len(sources):
            raise feed.make_error("sensor", f"it has {len(sensors)} names for {len(sources)} sources; give one each")
        for sensor, source in zip(sensors, sources, strict=True):
            if not 0 < len(sensor) <= MAX_NAME_LENGTH:
                raise feed.make_error("sensor", f"{sensor!r:.40} must have 1 to {MAX_NAME_LENGTH} characters")
            if sensor in table_by_sensor:
                raise feed.make_error("sensor", f"[{table_by_sensor[sensor]}] also has {sensor!r}; rename one")
            table_by_sensor[sensor] = feed.name
            if sensor not in served_sensors and "to" not in feed.settings and not is_zeromq_source(source):
                raise site.node.make_error("sensor", f"it excludes {sensor!r} of [{feed.name}]; add that name")


def check_feed(feed: SiteTable) -> bool:
    """Check the options, sources and regions of a `detect` table whose `model` and `sensor` are set.

    Args:
        feed: The table. The first frame of each of its video files is decoded.

    Returns:
        Whether every source is a local file or directory.

    Raises:
        ChipnodeError: A setting is invalid, or a file is unreadable.
    """
    options = feed.parse_options()
    # An imagezmq source binds when it is created, so `reserve_endpoints` checks it instead.
    sensor_by_address = {
        address: sensor
        for address, sensor in zip(options["sources"], options["sensor"], strict=True)
        if not is_zeromq_source(address)
    }
    has_imagezmq = any(map(is_zeromq_source, options["sources"]))
    with feed.locate_errors("sources"):
        sources = open_sources(list(sensor_by_address), list(sensor_by_address.values()), options["fps"])
        for source in sources:
            if isinstance(source, VideoFileSource) and next(source.iter_frames(), None) is None:
                raise ChipnodeError(source.problem)
    sensors = None if has_imagezmq else get_sensor_names(sources)
    with feed.locate_errors("zone"):
        parse_geometry_settings(zones=options["zone"], sensors=sensors)
    with feed.locate_errors("ignore"):
        parse_geometry_settings(ignored=options["ignore"], sensors=sensors)
    with feed.locate_errors("camera-pose"):
        parse_geometry_settings(poses=options["camera_pose"], sensors=sensors)
    return not (has_imagezmq or any(source.is_live for source in sources))


def check_models(site: Site) -> None:
    """Load the detector of each distinct `model` in `site`.

    Raises:
        ChipnodeError: A bundle or its detector is invalid.
    """
    for path, feed in {feed.settings["model"][0]: feed for feed in site.feeds}.items():
        with feed.locate_errors("model"):
            Detector.load(path)


def check_alert_zones(site: Site, alerts: SiteTable) -> None:
    """Check that a camera of `site` defines each `zone` of its table `alerts`, unless other feeds may connect.

    Raises:
        ChipnodeError: A zone's name is invalid or undefined.
    """
    with alerts.locate_errors("zone"):
        check_zone_names(alerts.get_values("zone"))
    if site.node.settings.keys() & {*NODE_INPUT_OPTIONS} or "connect" in alerts.settings:
        return
    names = {split_prefix(text)[0].rpartition("=")[2] for feed in site.feeds for text in feed.get_values("zone")}
    for name in alerts.get_values("zone"):
        if name not in names:
            raise alerts.make_error(
                "zone", f"no camera has the zone {name!r}; the [detect] tables define {sorted(names) or 'none'}"
            )


def check_alerts(alerts: SiteTable) -> None:
    """Check the receivers, secrets and journal directory of the table `alerts`.

    Raises:
        ChipnodeError: A URL or secret file is invalid, or another process uses the journal.
    """
    options = alerts.parse_options()
    with alerts.locate_errors("webhook-token-file"):
        token = read_secret(options["webhook_token_file"], "CHIPNODE_WEBHOOK_TOKEN")
    with alerts.locate_errors("mqtt-password-file"):
        password = read_secret(options["mqtt_password_file"], "CHIPNODE_MQTT_PASSWORD")
    if options["webhook"]:
        with alerts.locate_errors("webhook"):
            create_webhook_sinks(options["webhook"], token, options["ca_file"])
    if options["mqtt"]:
        with alerts.locate_errors("mqtt"):
            require_extra("mqtt", "MQTT")
            from chipnode.alerts.mqtt import MqttSink

            MqttSink(options["mqtt"], password, options["ca_file"], home_assistant=options["home_assistant"])
    elif options["home_assistant"]:
        raise alerts.make_error("home-assistant", "it requires an MQTT broker; set `mqtt`")
    with alerts.locate_errors("state"):
        os.close(lock_journal_directory(options["state"]))
