"""The `chipnode reload` command."""

from typing import Annotated

from cyclopts import Parameter, validators

from chipnode.cli.options import PositiveFloat
from chipnode.utils.reload_requests import request_reload

_Pid = Annotated[int, Parameter(validator=validators.Number(gt=0, lt=1 << 31))]


def reload(pid: _Pid, /, *, wait_s: PositiveFloat = 60.0) -> None:
    """Reload the bundles of a running `serve`, `detect` or `run`, as SIGHUP does.

    The exit status is 1 if the reload fails. Any other process is sent no signal.

    Args:
        pid: The process id.
        wait_s: The timeout for its reply.
    """
    request_reload(pid, wait_s)
