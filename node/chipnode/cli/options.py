"""Options that several commands share."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators


def _validate_positive(_: Any, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError("It must be a finite number above 0.")


POSITIVE_PARAMETER = Parameter(validator=_validate_positive)
PositiveFloat = Annotated[float, POSITIVE_PARAMETER]
StringList = Annotated[tuple[str, ...], Parameter(show_default=False)]
PathList = Annotated[tuple[Path, ...], Parameter(show_default=False)]
BandOption = Annotated[
    tuple[int, ...],
    Parameter(
        show_default=False,
        help="The band to read from each file, numbered from 1. Repeat it for two polarisations. "
        "A bundle stores the bands that it was trained with, and they are then the default.",
    ),
]
ConfigOption = Annotated[Path | None, Parameter(help="A TOML config file. Command-line options override it.")]
JsonFlag = Annotated[bool, Parameter(help="Print only JSON on standard output.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SecurityOptions:
    """The options of every command that opens a ZeroMQ socket."""

    keys: Path | None = None
    """A key directory from `chipnode keygen`. It enables CURVE on every socket."""
    insecure: StringList = ()
    """An endpoint to exempt from CURVE, even if it is not on loopback. Repeatable."""


DEFAULT_SECURITY = SecurityOptions()


ErrorLimitOption = Annotated[float | None, Parameter(validator=validators.Number(gt=0, lte=1))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class LimitOptions:
    """The options for error limits and unknown samples. An omitted limit is `None`."""

    max_wrong: ErrorLimitOption = None
    """The maximum error rate of each predicted label, on chips of known classes. Default: 0.05. 1 disables it."""
    max_unknown: ErrorLimitOption = None
    """The maximum fraction of unknown objects that may be accepted. Default: 0.3. 1 disables it."""
    unknown: PathList = ()
    """Samples that should be rejected, such as clutter or decoys. They need no labels. Repeatable."""
    accept: ErrorLimitOption = None
    """The fraction of known chips to accept. It disables the defaults of --max-wrong and --max-unknown."""


DEFAULT_LIMITS = LimitOptions()
