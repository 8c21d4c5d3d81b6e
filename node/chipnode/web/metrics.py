"""The read-only endpoints of a service: Prometheus `/metrics`, and `/healthz`, which fails while its loop stalls."""

from collections.abc import Callable, Mapping, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, make_asgi_app
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from chipnode.web.server import HttpServer

STALL_TIMEOUT_S = 5.0
"""`/healthz` returns 503 if the main loop has not ticked for this long. It normally ticks several times a second."""
MAX_CONNECTIONS = 16
"""The limit on open HTTP connections. A scrape or a health check needs one."""


class MetricsServer:
    """An HTTP server in a background thread, which reads the service's counters at each scrape.

    Args:
        collector: Yields the service's metric families.
        get_stall_s: Returns the time since the main loop last ticked.
        address: The `[HOST:]PORT` to listen on.
        host_names: Additional names to accept in the `Host` header.

    Raises:
        ChipnodeError: `address` is invalid or cannot be bound.
    """

    def __init__(
        self, collector: Collector, get_stall_s: Callable[[], float], address: str, host_names: Sequence[str] = ()
    ) -> None:
        self._get_stall_s = get_stall_s
        registry = CollectorRegistry()
        registry.register(collector)
        ProcessCollector(registry=registry)
        server = HttpServer("metrics", address, MAX_CONNECTIONS)
        self.url = server.url
        routes = [Route("/metrics", make_asgi_app(registry), methods=["GET"]), Route("/healthz", self._check_health)]
        self._stop_server = server.start_thread(routes, host_names)

    def close(self) -> None:
        """Stop the server, and block until it has stopped."""
        self._stop_server()

    async def _check_health(self, request: Request) -> Response:
        if self._get_stall_s() > STALL_TIMEOUT_S:
            return PlainTextResponse("stuck\n", 503)
        return PlainTextResponse("ok\n")


def build_counter[K: Sequence[str]](
    name: str, help_text: str, labels: Sequence[str], counts: Mapping[K, int]
) -> Metric:
    """Return the counter family `chipnode_<name>`, with one sample for each key of `counts`: the values of `labels`."""
    family = CounterMetricFamily(f"chipnode_{name}", help_text, labels=labels)
    for label_values, count in counts.items():
        family.add_metric(label_values, count)
    return family
