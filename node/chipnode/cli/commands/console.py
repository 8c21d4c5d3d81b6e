"""The `chipnode console` command."""

import time
from contextlib import ExitStack, closing
from pathlib import Path

from chipnode.cli.options import DEFAULT_SECURITY, ConfigOption, SecurityOptions, StringList
from chipnode.transport.sockets import DEFAULT_PUBLISH_ENDPOINT, Endpoint
from chipnode.utils.systemd import notify_systemd
from chipnode.web.console.event_history import EventHistory
from chipnode.web.console.routes import build_routes
from chipnode.web.console.state import DashboardState
from chipnode.web.console.subscriber import ConsoleSubscriber
from chipnode.web.host_names import parse_host_names
from chipnode.web.server import PageServer


def console(
    *,
    connect: tuple[str, ...] = (DEFAULT_PUBLISH_ENDPOINT,),
    http: str = "8080",
    host_name: StringList = (),
    alerts_state: Path | None = None,
    config: ConfigOption = None,
    security: SecurityOptions = DEFAULT_SECURITY,
) -> None:
    """Serve a live, read-only dashboard for one or more nodes, until interrupted.

    Args:
        connect: The output endpoint of a node, of `chipnode fuse`, or of `chipnode detect --publish`. Repeatable.
        http: The address to serve on: PORT for loopback, or HOST:PORT. Port 0 selects a free port.
        host_name: Accept only requests whose Host header is this name or a loopback name. Repeatable.
        alerts_state: The --state directory of `chipnode alerts`, whose history of events is shown. Without it, the
            console shows the events of all objects, and keeps them only until it stops.
    """
    host_names = parse_host_names(host_name)
    endpoints = dict.fromkeys(Endpoint.parse(address, binds=False) for address in connect)
    with ExitStack() as stack:
        subscribers = [
            stack.enter_context(ConsoleSubscriber(endpoint, security.keys, security.insecure)) for endpoint in endpoints
        ]
        history = stack.enter_context(closing(EventHistory(alerts_state)))
        dashboard = DashboardState(subscribers, history, time.monotonic())
        server = PageServer("the console", http)
        notify_systemd("READY=1")
        server.run(
            "chipnode.web.console",
            build_routes(dashboard),
            host_names=host_names,
            embeddable=True,
            poll=lambda: dashboard.poll_subscribers(time.monotonic()),
        )
