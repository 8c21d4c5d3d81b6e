from contextlib import closing
from http.client import HTTPConnection

import pytest

from chipnode.server.node import Node
from chipnode.server.observers.metrics import MetricsObserver
from chipnode.server.observers.status import StatusObserver
from chipnode.server.router import ModelRouter
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.transport.sockets import Endpoint, SocketFactory
from tests.harness import EPHEMERAL_ENDPOINT, PROJECT_ROOT, TIMEOUT_S


@pytest.mark.parametrize(
    ("host_names", "expected_statuses"),
    [
        ([], {"localhost": 200, "127.0.0.1:9555": 200, "node:9555": 400, "foreign.example": 400}),
        (["node"], {"localhost": 200, "node:9555": 200, "foreign.example": 400}),
    ],
)
def test_metrics_server_validates_host_header(host_names, expected_statuses):
    router = ModelRouter.load([PROJECT_ROOT / "tests/stored/bundle-v1.chipnode"])
    with closing(SocketFactory()) as sockets:
        node = Node(
            "node",
            router,
            [],
            PublisherSocket(sockets, Endpoint.parse(EPHEMERAL_ENDPOINT, True)),
            50,
            clock=lambda: 0.0,
        )
        with closing(MetricsObserver(node, StatusObserver(node, 5), "0", host_names)) as metrics:
            for host, expected_status in expected_statuses.items():
                for path in ("/metrics", "/healthz"):
                    with closing(HTTPConnection(metrics.url.removeprefix("http://"), timeout=TIMEOUT_S)) as client:
                        client.request("GET", path, headers={"Host": host})
                        assert client.getresponse().status == expected_status, (host, path)
