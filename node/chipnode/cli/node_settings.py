"""A node's settings. Each is an option of `chipnode serve`, and a key of its TOML file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from chipnode.cli.options import POSITIVE_PARAMETER, PositiveFloat, SecurityOptions, StringList
from chipnode.recognition.session import CPU_PROVIDER
from chipnode.tracking.debouncing import MIN_OBSERVATIONS
from chipnode.tracking.store import DEFAULT_TRACK_EXPIRY_S
from chipnode.transport.sockets import DEFAULT_PUBLISH_ENDPOINT
from chipnode.utils.errors import ChipnodeError


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class NodeSettings(SecurityOptions):
    """The options of `chipnode serve`, except `bundles` and `config`."""

    listen: StringList = ()
    """An endpoint to bind, for feeds that connect. Repeatable. If no input is set: tcp://127.0.0.1:5555."""
    connect: StringList = ()
    """The endpoint of a feed that binds. Repeatable."""
    imagezmq: StringList = ()
    """An endpoint to bind, for imagezmq senders. A leading > connects to a sender in PUB mode. Repeatable."""
    gnuradio: StringList = ()
    """The endpoint of a GNU Radio ZMQ PUB Sink. Repeatable."""
    gnuradio_shape: str | None = None
    """The shape of GNU Radio's chips, as HxW."""
    gnuradio_dtype: str | None = None
    """The type of GNU Radio's samples: complex64, float32, int16 or uint8."""
    publish: str = DEFAULT_PUBLISH_ENDPOINT
    """The endpoint to bind for consumers."""
    budget_ms: PositiveFloat = 50.0
    """The maximum time from a chip's arrival to its decision."""
    pull: bool = False
    """Lossless mode for batch processing: PULL inputs, an output that blocks for consumers, and no deadline."""
    name: str | None = None
    """The node name in published messages. Default: the hostname and the --publish port."""
    sensor: StringList = ()
    """Serve only this sensor; a name that ends in * is a prefix. Repeatable."""
    route: StringList = ()
    """SENSOR=MODALITY, or SENSOR=BUNDLE by file name without its suffix. Repeatable."""
    stale_s: PositiveFloat = 5.0
    """Report a sensor as stale after this many seconds without a chip."""
    track_expiry_s: PositiveFloat = DEFAULT_TRACK_EXPIRY_S
    """End a track after this many seconds without an observation."""
    settle_looks: Annotated[int, POSITIVE_PARAMETER] = MIN_OBSERVATIONS
    """The minimum number of observations with evidence before a track is confirmed and can raise an alert."""
    http: str | None = None
    """Serve /metrics and /healthz at HOST:PORT, or on loopback at PORT."""
    host_name: StringList = ()
    """Accept only HTTP requests whose Host header is this name or a loopback name. Repeatable."""
    record: Path | None = None
    """Record every chip, with its decision, in this directory."""
    record_split_mb: PositiveFloat = 256.0
    """Start a new recording file when the current one reaches this size."""
    record_cap_mb: Annotated[float | None, POSITIVE_PARAMETER] = None
    """Delete the oldest recording files to keep the --record directory under this size."""
    republish: str | None = None
    """An endpoint to bind, on which every chip is republished with its decision, for `chipnode record`."""
    threads: Annotated[int, POSITIVE_PARAMETER] = 1
    """The number of cores per batch. Worker processes share a costly batch, and ONNX threads any other."""
    provider: str = CPU_PROVIDER
    """An onnxruntime execution provider."""

    @property
    def routes(self) -> dict[str, str]:
        """The parsed `route` values: a modality or bundle name by sensor."""
        return parse_routes(self.route)


def parse_routes(routes: Sequence[str]) -> dict[str, str]:
    """Parse `--route` values.

    Args:
        routes: Strings of the form SENSOR=MODALITY or SENSOR=BUNDLE.

    Returns:
        The modality or bundle name by sensor.

    Raises:
        ChipnodeError: A route has no `=`.
    """
    if invalid_routes := [route for route in routes if "=" not in route]:
        raise ChipnodeError(f"--route {invalid_routes[0]!r} has no `=`; use SENSOR=MODALITY or SENSOR=BUNDLE")
    return {sensor: target for sensor, _, target in (route.rpartition("=") for route in routes)}
