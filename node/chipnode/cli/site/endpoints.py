"""Connection of a site's endpoints, and the check that each can be bound."""

import errno
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from chipnode.cli.site.tables import Site, SiteTable
from chipnode.sources.imagezmq import is_zeromq_source
from chipnode.transport.sockets import Endpoint, SocketFactory, parse_host_port
from chipnode.utils.errors import ChipnodeError

NODE_INPUT_OPTIONS = ("listen", "connect", "imagezmq", "gnuradio")

_BINDS_BY_OPTION = {
    "listen": True,
    "imagezmq": True,
    "publish": True,
    "republish": True,
    "sources": True,
    "connect": False,
    "gnuradio": False,
    "to": False,
}
"""The options that take ZeroMQ endpoints, and whether each binds an endpoint that has no prefix."""
_DEFAULT_CONSOLE_PORT = 8080


def reserve_endpoints(site: Site) -> None:
    """Check the endpoints and HTTP addresses that a site file sets, and replace each wildcard port by a free one.

    A restarted process then binds the same port.

    Args:
        site: The tables, which are updated in place.

    Raises:
        ChipnodeError: An address is invalid, is in use, is bound twice, or would be exposed without CURVE.
    """
    with closing(_AddressRegistry()) as registry:
        for table in site.tables:
            for option in [option for option in table.settings if option in (*_BINDS_BY_OPTION, "http")]:
                with table.locate_errors(option):
                    table.settings[option] = list(_reserve_option(table, option, registry))
        if site.console and "http" not in site.console.settings:
            try:
                port = registry.reserve_port("127.0.0.1", _DEFAULT_CONSOLE_PORT, site.console)
            except ChipnodeError:  # Another site's console has the default port.
                port = registry.reserve_port("127.0.0.1", 0, site.console)
            site.console.settings["http"] = [str(port)]


def connect_endpoints(site: Site, runtime_directory: Path) -> None:
    """Set each endpoint that the site file omits, so that the feeds reach the node, and the node the consumers.

    Args:
        site: The tables, which are updated in place.
        runtime_directory: The private directory for ipc sockets. Its permissions protect them instead of CURVE.

    Raises:
        ChipnodeError: The node has no input, or a consumer cannot connect to its output.
    """
    node = site.node
    for feed in site.feeds:
        if "to" not in feed.settings:
            _add_plaintext_endpoint(node, "listen", f"ipc://{runtime_directory}/chips")
            _add_plaintext_endpoint(feed, "to", f"ipc://{runtime_directory}/chips")
    if not node.settings.keys() & {*NODE_INPUT_OPTIONS}:
        raise node.make_error("listen", "the node has no input; add a [detect.NAME] table, or set `listen`")
    if "publish" not in node.settings:
        _add_plaintext_endpoint(node, "publish", f"ipc://{runtime_directory}/decisions")
    if site.alerts and "connect" not in site.alerts.settings:
        _subscribe(site.alerts, node)
    if site.console and "connect" not in site.console.settings:
        _subscribe(site.console, node)
        for index, feed in enumerate(site.feeds):
            if "publish" not in feed.settings:
                _add_plaintext_endpoint(feed, "publish", f"ipc://{runtime_directory}/preview-{index}")
            _subscribe(site.console, feed)


def get_output_address(publisher: SiteTable) -> str:
    """Return the address at which a process on this host reaches the `publish` endpoint of `publisher`.

    Raises:
        ChipnodeError: The endpoint connects, so that nothing can connect to it.
    """
    endpoint = Endpoint.parse(publisher.settings["publish"][0], binds=True)
    if not endpoint.binds:
        raise publisher.make_error("publish", "no consumer can connect to it; remove the `>`, or set their `connect`")
    return re.sub(r"^tcp://(\*|0\.0\.0\.0|\[::\]):", "tcp://127.0.0.1:", endpoint.address)


def get_output_keys(publisher: SiteTable) -> Path | None:
    """Return the key directory that protects the `publish` endpoint of `publisher`, or `None` if it is plaintext."""
    address = Endpoint.parse(publisher.settings["publish"][0], binds=True).address
    insecure_addresses = {Endpoint.parse(text, binds=True).address for text in publisher.get_values("insecure")}
    return None if address in insecure_addresses else publisher.get_path("keys")


def _subscribe(consumer: SiteTable, publisher: SiteTable) -> None:
    address = get_output_address(publisher)
    if not get_output_keys(publisher):
        _add_plaintext_endpoint(consumer, "connect", address)
    elif "keys" in consumer.settings:
        consumer.settings.setdefault("connect", []).append(address)
        with consumer.locate_errors("keys"):
            _check_endpoint(consumer, Endpoint(address, binds=False), consumer.get_path("keys"))
    else:
        raise consumer.make_error("keys", f"it is required, because [{publisher.name}] publishes with CURVE; set it")


def _add_plaintext_endpoint(table: SiteTable, option: str, address: str) -> None:
    for name in (option, "insecure"):
        if address not in table.get_values(name):
            table.settings.setdefault(name, []).append(address)


def _check_endpoint(table: SiteTable, endpoint: Endpoint, keys: Path | None) -> None:
    with closing(SocketFactory(keys, table.get_values("insecure"))) as sockets:
        sockets.check_endpoint(endpoint)


def _reserve_option(table: SiteTable, option: str, registry: _AddressRegistry) -> Iterator[str]:
    """Yield each value of `option`, with a wildcard port replaced."""
    for text in dict.fromkeys(table.settings[option]):
        if option == "http":
            host, port = parse_host_port(text)
            yield "".join((*text.rpartition(":")[:2], str(registry.reserve_port(host, port, table))))
        elif option == "sources" and not is_zeromq_source(text):
            yield text
        else:
            endpoint = Endpoint.parse(text, _BINDS_BY_OPTION[option])
            _check_endpoint(table, endpoint, None if option == "sources" else table.get_path("keys"))
            if endpoint.binds and endpoint.address.startswith("tcp://"):
                host, _, port_text = endpoint.address.removeprefix("tcp://").rpartition(":")
                port = registry.reserve_port(host.strip("[]"), 0 if port_text == "*" else int(port_text), table)
                bound_text = f"{text.rpartition(':')[0]}:{port}"
                if text in table.get_values("insecure") and bound_text != text:
                    table.settings["insecure"].append(bound_text)
                text = bound_text
            elif endpoint.binds:
                registry.claim_address(endpoint.address, table)
            yield text


class _AddressRegistry:
    """The addresses that a site will bind. A port is bound without listening, so that no peer connects to it."""

    def __init__(self) -> None:
        self._table_by_address: dict[str, str] = {}
        self._sockets = ExitStack()

    def claim_address(self, address: str, table: SiteTable) -> None:
        if other_table := self._table_by_address.get(address):
            raise ChipnodeError(f"{address} is also bound by [{other_table}]; choose another")
        self._table_by_address[address] = table.name

    def reserve_port(self, host: str, port: int, table: SiteTable) -> int:
        """Return `port`, or a free port if it is 0. Raise `ChipnodeError` if it cannot be bound on `host`."""
        probe = self._sockets.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
        # ZeroMQ also accepts `*` and interface names.
        is_interface = host in ("*", *(name for _, name in socket.if_nameindex()))
        try:
            probe.bind(("" if is_interface else host, port))
        except OSError as error:
            remedy = "stop the process that uses it, or " if error.errno == errno.EADDRINUSE else ""
            raise ChipnodeError(f"cannot bind {host}:{port}: {error.strerror}; {remedy}choose another") from None
        bound_host, bound_port = probe.getsockname()[:2]
        self.claim_address(f"{bound_host}:{bound_port}", table)
        return int(bound_port)

    def close(self) -> None:
        self._sockets.close()
