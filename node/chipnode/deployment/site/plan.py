"""The description of a site's processes, from which the supervisor starts them."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProcessPlan:
    """One command of a site."""

    name: str
    """The name of its table, such as `detect.gate`."""
    command: str
    settings: dict[str, list[str]]
    """The values by option name. Paths are absolute."""
    reads_only_files: bool = False
    """Whether it is a `detect` whose sources are all local files. A restart would repeat its events."""

    def format_config(self) -> str:
        """Return `settings` as the text of a `--config` file."""
        # A JSON string or list of strings is also TOML.
        return "".join(
            f"{name} = {json.dumps(values if len(values) > 1 else values[0], ensure_ascii=False)}\n"
            for name, values in self.settings.items()
        )


@dataclass(frozen=True)
class NodeConnection:
    """The arguments of a `Subscriber` to the site's node."""

    endpoint: str
    keys: Path | None


@dataclass(frozen=True)
class SitePlan:
    """The processes of a site, with their endpoints connected."""

    node: ProcessPlan
    consumers: list[ProcessPlan]
    feeds: list[ProcessPlan]
    lossless_connection: NodeConnection | None = None
    """Set if the node runs with `--pull`, and therefore needs a consumer of its decisions."""

    @property
    def console_http(self) -> str | None:
        """The `http` setting of the console, or `None` if the site has no console."""
        return next((plan.settings["http"][0] for plan in self.consumers if plan.command == "console"), None)
