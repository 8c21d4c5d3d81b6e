"""The bundles that a node serves, and the routing of each chip to one of them."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from chipnode.protocol.chips import ChipMessage
from chipnode.recognition.recognizer import Recognizer
from chipnode.recognition.session import CPU_PROVIDER
from chipnode.server.parallel_recognizer import ParallelRecognizer
from chipnode.server.scheduling.cost_model import Clock, CostModel, get_size_class, measure_level_timings
from chipnode.server.shard_pool import ShardPool
from chipnode.utils.errors import ChipnodeError

_MAX_CACHED_COST_MODELS = 4096
"""The capacity of the cost model cache, which is keyed by sensor, modality, shape and bands."""


class RoutingError(ChipnodeError):
    """A chip matches no bundle, or more than one."""


class ServedModel:
    """A loaded bundle, with a cost model for each size class. Construction benchmarks its levels.

    Args:
        name: The name by which routes refer to the bundle.
        recognizer: The bundle's recognizer.
        clock: A replacement for both the monotonic and the CPU clock in the benchmark.
    """

    def __init__(self, name: str, recognizer: Recognizer, clock: Clock | None = None) -> None:
        self.name = name
        self.recognizer = recognizer
        self.id = recognizer.bundle.id
        self.modality = recognizer.manifest.modality
        self._timings = measure_level_timings(recognizer, clock or time.monotonic, clock or time.thread_time)
        self._cost_models: dict[int, CostModel] = {}

    def get_cost_model(self, pixel_count: int) -> CostModel:
        """Return the cost model for chips of `pixel_count` pixels, creating it on first use."""
        size_class = get_size_class(pixel_count)
        if size_class not in self._cost_models:
            self._cost_models[size_class] = CostModel(self.recognizer, self._timings, size_class)
        return self._cost_models[size_class]

    def accepts_route(self, modality: str | None, route: str | None) -> bool:
        """Return `True` if the bundle matches a chip's `modality` and its sensor's `route`. `None` matches any."""
        if modality is not None and modality.lower() != self.modality:
            return False
        return route in (None, self.name) or str(route).lower() == self.modality

    def decay_costs(self, elapsed_s: float) -> None:
        """Apply `CostModel.decay` for `elapsed_s` to the cost model of every size class."""
        for cost_model in self._cost_models.values():
            cost_model.decay(elapsed_s)

    def get_policy_warning(self) -> str | None:
        """Return a warning if the bundle's thresholds reject every chip, or else `None`."""
        if self.recognizer.manifest.policy.can_accept:
            return None
        return (
            f"the bundle {self.name} can label no chip, as all its exit tests are disabled; "
            "train it on more data, or relax the error limits with `chipnode calibrate`"
        )

    def get_budget_warning(self, budget_ms: float) -> str | None:
        """Return a warning if a single small chip cannot complete every level in `budget_ms`, or else `None`."""
        required_ms = 0.0
        for level, timing in zip(self.recognizer.manifest.levels, self._timings, strict=True):
            required_ms += (timing.fixed_s + timing.per_chip_s) * 1000
            if required_ms > budget_ms:
                return (
                    f"the level {level.name!r} of {self.name} can never fit the budget: a chip needs "
                    f"{required_ms:.2g} ms to complete it, and the budget is {budget_ms:g} ms; raise --budget-ms"
                )
        return None


class ModelRouter:
    """The bundles that a node serves, and the selection of one for each chip.

    Args:
        models: The bundles.
        routes: By sensor name, a modality or a bundle name (its file name without the suffix).

    Raises:
        ChipnodeError: A route matches no bundle, or several bundles share a modality and no route names one.
    """

    def __init__(self, models: Sequence[ServedModel], routes: Mapping[str, str] = {}) -> None:
        self.models = list(models)
        self._routes = routes
        self._selected_models: dict[tuple[str | None, str | None], ServedModel] = {}
        self._cost_models: dict[object, CostModel] = {}
        for sensor, route in routes.items():
            if not any(model.accepts_route(None, route) for model in models):
                raise ChipnodeError(
                    f"the sensor {sensor!r} is routed to {route!r}, which matches no bundle; "
                    f"set --route to the name or modality of one of {self}"
                )
        for modality, bundle_count in Counter(model.modality for model in models).items():
            if bundle_count > 1 and not any(
                model.modality == modality and model.name in routes.values() for model in models
            ):
                raise ChipnodeError(
                    f"{bundle_count} bundles take {modality} chips, and no route selects between them; "
                    "pass only one of them, or set --route SENSOR=BUNDLE"
                )

    @classmethod
    def load(
        cls, paths: Sequence[Path], routes: Mapping[str, str] = {}, threads: int = 1, provider: str = CPU_PROVIDER
    ) -> ModelRouter:
        """Load bundles and return their router.

        Args:
            paths: The bundle files.
            routes: By sensor name, a modality or a bundle name.
            threads: The number of cores per batch. Each but the first gets a worker process, which the bundles share.
            provider: The ONNX Runtime execution provider.

        Raises:
            ChipnodeError: A bundle cannot be loaded, or the routes are invalid.
        """
        recognizer_type = ParallelRecognizer if threads > 1 else Recognizer
        recognizers = [recognizer_type.load(path, threads=threads, provider=provider) for path in paths]
        if parallel_recognizers := [item for item in recognizers if isinstance(item, ParallelRecognizer)]:
            pool = ShardPool(threads - 1, [recognizer.bundle for recognizer in recognizers])
            for recognizer in parallel_recognizers:
                recognizer.pool = pool
        return cls(
            [ServedModel(path.stem, recognizer) for path, recognizer in zip(paths, recognizers, strict=True)], routes
        )

    def __str__(self) -> str:
        return ", ".join(f"{model.name} ({model.modality}, {model.id})" for model in self.models)

    def get_cost_model(self, message: ChipMessage) -> CostModel:
        """Return the cost model for the chip size of `message`, from the bundle that `select_model` returns.

        Raises:
            RoutingError: No bundle matches, or more than one.
        """
        key = message.sensor, message.modality, message.shape, message.bands
        if (cost_model := self._cost_models.get(key)) is None:
            if len(self._cost_models) >= _MAX_CACHED_COST_MODELS:
                self._cost_models.clear()
            height, width = message.chip_shape[:2]
            cost_model = self.select_model(message).get_cost_model(height * width)
            self._cost_models[key] = cost_model
        return cost_model

    def select_model(self, message: ChipMessage) -> ServedModel:
        """Return the bundle that matches the modality of `message` and the route of its sensor.

        Raises:
            RoutingError: No bundle matches, or more than one.
        """
        modality = message.modality
        route = self._routes.get(message.sensor)
        key = modality, route
        if key not in self._selected_models:
            matching_models = [model for model in self.models if model.accepts_route(modality, route)]
            if len(matching_models) != 1:
                criteria = f"modality {modality!r:.40}" + (f" and the route {route!r}" if route else "")
                cause = (
                    "several bundles fit: set `modality`, or --route"
                    if matching_models
                    else f"no bundle fits {criteria}"
                )
                raise RoutingError(f"{cause}; this node serves {self}")
            self._selected_models[key] = matching_models[0]
        return self._selected_models[key]
