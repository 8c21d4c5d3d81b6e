"""Reloading of bundles in a running node."""

import logging
from collections.abc import Callable

from chipnode.server.decision_publisher import Observer
from chipnode.server.node import Node
from chipnode.server.router import ModelRouter, ServedModel
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.reloader import Reloader

log = logging.getLogger(__name__)


class ReloadObserver(Observer):
    """An observer that reloads the bundles in a thread, on request. Chips already queued use the old bundles.

    Args:
        node: The node whose router is replaced.
        load_router: Loads the bundles, in the same order as at startup.
    """

    def __init__(self, node: Node, load_router: Callable[[], ModelRouter]) -> None:
        self.reloader = Reloader(self._load_replacements, self._replace_router)
        self._node = node
        self._load_router = load_router
        self._install_router(node.request_receiver.router)

    def tick(self, now: float) -> None:
        """Advance the reload, and list a failed one among the node's problems."""
        self.reloader.tick(now)
        if self.reloader.problem:
            self._node.problems["reload"] = self.reloader.problem

    def close(self) -> None:
        """Stop without waiting for a reload in progress."""
        self.reloader.close()

    def _load_replacements(self) -> ModelRouter:
        """Load the new bundles. A change of modality or band count is an error, as every chip would be rejected."""
        router = self._load_router()
        for old_model, new_model in zip(self._node.request_receiver.router.models, router.models, strict=True):
            if _describe_input(new_model) != _describe_input(old_model):
                raise ChipnodeError(
                    f"{new_model.name} now takes {_describe_input(new_model)}, not {_describe_input(old_model)}; "
                    "restart the node to change its input type"
                )
        return router

    def _replace_router(self, router: ModelRouter) -> None:
        self._install_router(router)
        log.info("reloaded; now serving %s", router)

    def _install_router(self, router: ModelRouter) -> None:
        node = self._node
        node.request_receiver.router = router
        node.problems.pop("reload", None)
        node.problems.pop("budget", None)
        for model in router.models:
            if warning := model.get_policy_warning():
                log.warning("%s", warning)
            if node.budget_ms and (warning := model.get_budget_warning(node.budget_ms)):
                node.problems["budget"] = warning
                log.warning("%s", warning)


def _describe_input(model: ServedModel) -> str:
    band_count = model.recognizer.manifest.bands
    return f"{model.modality} chips" + f" of {band_count} bands" * (band_count > 1)
