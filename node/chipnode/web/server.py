"""The HTTP server of the local pages and of a node's metrics."""

import asyncio
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from chipnode.transport.sockets import parse_host_port
from chipnode.utils.child_process import report_to_parent
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.signals import STOP_SIGNALS
from chipnode.web.host_names import parse_host_names

log = logging.getLogger(__name__)

JsonObject = dict[str, Any]

_POLL_INTERVAL_S = 0.05
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'"
_MAX_PAGE_CONNECTIONS = 256
"""The connection limit of a page's server. One browser keeps up to six connections open."""


class _BoundedListener(socket.socket):
    """A listening socket that evicts its oldest connection at `max_connections`.

    Idle clients can then neither exhaust the process's file descriptors nor block new requests. The limit is
    enforced in `accept`, because asyncio accepts its whole backlog before it creates any protocol object.
    """

    def __init__(self, descriptor: int, max_connections: int) -> None:
        super().__init__(fileno=descriptor)
        self._max_connections = max_connections
        self._connections: list[socket.socket] = []

    def accept(self) -> tuple[socket.socket, Any]:
        self._connections = [connection for connection in self._connections if connection.fileno() != -1]
        if len(self._connections) > self._max_connections:
            raise BlockingIOError  # asyncio retries, and meanwhile closes the evicted connection.
        connection, address = super().accept()
        self._connections.append(connection)
        if len(self._connections) > self._max_connections:
            with suppress(OSError):
                self._connections[0].shutdown(socket.SHUT_RDWR)
        return connection, address


class HttpServer:
    """An HTTP server with a `Host` header check and a connection limit. It binds on construction."""

    def __init__(self, name: str, address: str, max_connections: int) -> None:
        """Bind the listening socket.

        Args:
            name: The server's name in log and error messages.
            address: `HOST:PORT`, or `PORT` for loopback.
            max_connections: The connection count above which the oldest connection is closed.

        Raises:
            ChipnodeError: `address` cannot be bound.
        """
        self._name = name
        self._host, port = parse_host_port(address)
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            listener = socket.create_server((self._host, port), family=family)
        except OSError as error:
            raise ChipnodeError(
                f"cannot serve {name} on {address}: {error.strerror}; choose another address with --http"
            ) from None
        self._listener = _BoundedListener(listener.detach(), max_connections)
        ip_address, port = self._listener.getsockname()[:2]
        self._url_host = f"[{ip_address}]" if ":" in ip_address else ip_address
        self._is_loopback = ipaddress.ip_address(ip_address).is_loopback
        self.url = f"http://{self._url_host}:{port}"

    def start_thread(self, routes: Sequence[BaseRoute], host_names: Sequence[str] = ()) -> Callable[[], None]:
        """Serve `routes` in a background thread.

        Args:
            routes: Their handlers run in that thread.
            host_names: The accepted `Host` values, besides loopback names. If it is empty and the address is not
                loopback, every value is accepted.

        Returns:
            A function that stops the server, and blocks until it has stopped.

        Raises:
            ChipnodeError: An item of `host_names` is invalid.
        """
        server = self._create_server(routes, host_names, [])
        thread = threading.Thread(target=asyncio.run, args=(server.serve([self._listener]),), daemon=True)
        thread.start()

        def stop_server() -> None:
            server.should_exit = True
            thread.join()

        return stop_server

    def _create_server(
        self, routes: Sequence[BaseRoute], host_names: Sequence[str], headers: list[tuple[str, str]]
    ) -> uvicorn.Server:
        # Checking the Host header prevents DNS rebinding, in which a web site resolves its own name to loopback.
        allowed_hosts = [self._url_host, "localhost", "127.0.0.1", "[::1]", self._host, *parse_host_names(host_names)]
        if not self._is_loopback and not host_names:
            allowed_hosts = ["*"]
        application = Starlette(
            routes=routes,
            middleware=[Middleware(TrustedHostMiddleware, allowed_hosts, www_redirect=False)],
            exception_handlers={ChipnodeError: _create_error_response, msgspec.MsgspecError: _create_error_response},
        )
        config = uvicorn.Config(
            application,
            headers=headers,
            log_config=None,
            log_level=logging.ERROR,  # Otherwise each malformed request logs a warning.
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=1,
        )
        config.load()  # Its imports would otherwise hold the GIL while a node serves its first chips.
        report_to_parent("http_listening", url=f"{self.url}/")
        return uvicorn.Server(config)


class PageServer(HttpServer):
    """A web server for one page. Routes and `poll` share one thread, so they need no lock."""

    def __init__(self, name: str, address: str) -> None:
        """Bind the listening socket. `name`, `address` and the errors are those of `HttpServer`."""
        super().__init__(name, address, _MAX_PAGE_CONNECTIONS)

    def run(
        self,
        package: str,
        routes: Sequence[Route],
        *,
        host_names: Sequence[str] = (),
        embeddable: bool = False,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        """Serve a page until SIGINT or SIGTERM.

        Args:
            package: The package whose `static` directory is served, along with that of `chipnode.web`.
            routes: The dynamic routes, which take precedence over static files.
            host_names: The accepted `Host` values, as in `start_thread`.
            embeddable: Whether another site may embed the page in a frame.
            poll: Called every `_POLL_INTERVAL_S`, between requests.
        """
        static_files = StaticFiles(packages=[(package, "static"), ("chipnode.web", "static")], html=True)
        headers = [
            ("Content-Security-Policy", _CONTENT_SECURITY_POLICY + ("" if embeddable else "; frame-ancestors 'none'")),
            ("Cross-Origin-Resource-Policy", "same-origin"),
            ("X-Content-Type-Options", "nosniff"),
            ("Cache-Control", "no-cache"),
        ]
        server = self._create_server([*routes, Mount("/", static_files)], host_names, headers)
        for stop_signal in STOP_SIGNALS:
            signal.signal(stop_signal, server.handle_exit)
        log.info("%s is at %s/", self._name, self.url)
        if not self._is_loopback:
            log.warning("the page has no authentication: any client that can reach %s can view the chips", self.url)
        asyncio.run(self._serve_and_poll(server, poll))

    async def _serve_and_poll(self, server: uvicorn.Server, poll: Callable[[], None]) -> None:
        server_task = asyncio.create_task(server.serve([self._listener]))
        while not server_task.done():
            poll()
            await asyncio.sleep(_POLL_INTERVAL_S)
        await server_task


def parse_query[T](request: Request, query_type: type[T]) -> T:
    """Convert the query parameters of `request` to the struct `query_type`.

    Raises:
        msgspec.ValidationError: A parameter is invalid. The server responds with status 400.
    """
    return msgspec.convert(dict(request.query_params), query_type, strict=False)


def build_json_response(body: JsonObject) -> Response:
    """Return a response that contains `body` as JSON, with any bytes in base64."""
    return Response(msgspec.json.encode(body), media_type="application/json")


async def _create_error_response(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 400)
