"""The `chipnode serve` command."""

import gc
import logging
import resource
from contextlib import closing
from functools import partial

from chipnode.cli.node_factory import make_node, make_observers
from chipnode.cli.node_settings import NodeSettings
from chipnode.cli.options import ConfigOption, PathList
from chipnode.server.lossless_node import LosslessNode
from chipnode.server.observers.reload import ReloadObserver
from chipnode.server.router import ModelRouter
from chipnode.transport.sockets import SocketFactory
from chipnode.utils.child_process import report_to_parent
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.reload_requests import handle_reload_requests
from chipnode.utils.signals import handle_stop_signals
from chipnode.utils.systemd import notify_systemd

log = logging.getLogger(__name__)

_DEFAULT_SETTINGS = NodeSettings()


def serve(bundles: PathList = (), *, config: ConfigOption = None, settings: NodeSettings = _DEFAULT_SETTINGS) -> None:
    """Run a node.

    It runs until SIGINT or SIGTERM. SIGHUP reloads the bundles. With --pull, it exits with 1 if a chip
    received no decision, or a decision was not delivered.

    Args:
        bundles: Files from `chipnode train`.
    """
    if not bundles:
        raise ChipnodeError("no bundle to serve: pass at least one, or set `bundles` in the --config file")
    # Each connection uses a file descriptor, and the usual soft limit of 1,024 is too low for many clients.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    load_router = partial(ModelRouter.load, bundles, settings.routes, settings.threads, settings.provider)
    router = load_router()
    with closing(SocketFactory(settings.keys, settings.insecure)) as sockets:
        node = make_node(sockets, router, settings)
        reload_observer = ReloadObserver(node, load_router)
        node.decision_publisher.observers += [reload_observer, *make_observers(node, sockets, settings)]

        handle_reload_requests(reload_observer.reloader)
        handle_stop_signals(lambda: setattr(node, "stopping", True))
        # Exempt the objects created at start-up from garbage collection: scanning them would use most of a budget.
        gc.freeze()
        # Freeing a block this large raises glibc's mmap threshold, so large chips reuse memory instead of mapping it.
        bytes(16 << 20)
        input_addresses = ", ".join(input_socket.address for input_socket in node.inputs)
        log.info("serving %s; chips from %s; decisions on %s", router, input_addresses, node.output.address)
        notify_systemd("READY=1")
        report_to_parent(
            "serving", inputs=[input_socket.address for input_socket in node.inputs], publish=node.output.address
        )
        del router  # Drop this reference, so that a reload frees the old bundles.
        node.run()
    counts = node.counters.get_totals()
    if isinstance(node, LosslessNode):
        counts["undelivered"] = node.output.undelivered_count
    log.info("stopped; %s", ", ".join(f"{name} {count}" for name, count in counts.items()))
    report_to_parent("stopped", lost_count=counts["late"] + counts["lost"] + counts["invalid"])
    if isinstance(node, LosslessNode):
        node.check_complete()
