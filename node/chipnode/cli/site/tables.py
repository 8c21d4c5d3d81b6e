"""Parsing of a site file into one table of settings for each process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from cyclopts import ArgumentCollection, CycloptsError

from chipnode.cli.app import get_command_arguments, parse_command_options
from chipnode.cli.config import parse_settings, read_toml, resolve_paths
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.urls import redact_urls_in_text

_TABLE_HINT = "use [serve], [detect.NAME], [alerts] and [console]"


@dataclass
class SiteTable:
    """The settings of one command in a site file."""

    site_path: Path
    name: str
    """The text of the table's header, such as `detect.gate`."""
    settings: dict[str, list[str]]
    """The values by option name, without `--`. No list is empty."""

    @property
    def command(self) -> str:
        """The command that the table configures."""
        return self.name.partition(".")[0]

    def get_values(self, option: str) -> list[str]:
        """Return the values of `option`, which are empty if it is not set."""
        return self.settings.get(option, [])

    def get_path(self, option: str) -> Path | None:
        """Return the value of the path option `option`, or `None` if it is not set."""
        return Path(self.settings[option][0]) if option in self.settings else None

    @contextmanager
    def locate_errors(self, option: str) -> Iterator[None]:
        """Convert each user error of the block to a `ChipnodeError` that names the file, the table and `option`."""
        try:
            yield
        except (ChipnodeError, OSError) as error:
            raise self.make_error(option, str(error)) from None

    def make_error(self, option: str, message: str) -> ChipnodeError:
        """Return an error that names the file, the table and `option`, followed by `message` with URLs redacted."""
        message = redact_urls_in_text(message, chain(*self.settings.values()))
        return ChipnodeError(f"{self.site_path}: [{self.name}] `{option.replace('-', '_')}`: {message}")

    def parse_options(self) -> dict[str, Any]:
        """Return the arguments that the command's function would receive, by parameter name.

        Raises:
            ChipnodeError: A value is invalid.
        """
        tokens = [f"--{option}={value}" for option, values in self.settings.items() for value in values]
        try:
            return parse_command_options(self.command, tokens)
        except CycloptsError as error:
            option = error.argument.names[-1].removeprefix("--") if error.argument else "?"
            raise self.make_error(option, str(error)) from None


@dataclass
class Site:
    """The tables of a site file."""

    node: SiteTable
    feeds: list[SiteTable]
    alerts: SiteTable | None
    console: SiteTable | None

    @property
    def consumers(self) -> list[SiteTable]:
        """The `alerts` and `console` tables that the file has."""
        return [table for table in (self.alerts, self.console) if table]

    @property
    def tables(self) -> list[SiteTable]:
        """Every table, in start-up order."""
        return [self.node, *self.consumers, *self.feeds]


def read_site(site_path: Path) -> Site:
    """Read a site file, and resolve its relative paths against its directory.

    Args:
        site_path: The TOML file.

    Returns:
        Its tables. Their values are not validated yet.

    Raises:
        ChipnodeError: The file is unreadable, a table or key is unknown, or a required one is missing.
    """
    base_directory = site_path.absolute().parent
    tables = {
        name: SiteTable(site_path, name, resolve_paths(settings, _get_table_arguments(name), base_directory))
        for name, settings in read_site_settings(site_path).items()
    }
    node = tables.get("serve", SiteTable(site_path, "serve", {}))
    feeds = [table for table in tables.values() if table.command == "detect"]
    for table, option in ((node, "bundles"), *((feed, "sources") for feed in feeds)):
        if option not in table.settings:
            raise table.make_error(option, "it is required; set it to a list with at least one item")
    return Site(node, feeds, tables.get("alerts"), tables.get("console"))


def read_site_settings(site_path: Path) -> dict[str, dict[str, list[str]]]:
    """Return the result of `parse_settings` for each table of the file `site_path`, by table name.

    Raises:
        ChipnodeError: The file is unreadable, or a table or key is unknown.
    """
    raw_tables: dict[str, Mapping[str, Any]] = {}
    for key, value in read_toml(site_path).items():
        command = key.lower()
        if command not in ("serve", "detect", "alerts", "console") or not isinstance(value, dict):
            raise ChipnodeError(f"{site_path} has the unknown table or top-level key `{key}`; {_TABLE_HINT}")
        entries = (
            {f"detect.{name}": entry for name, entry in value.items()} if command == "detect" else {command: value}
        )
        for name, entry in entries.items():
            if not isinstance(entry, dict):
                raise ChipnodeError(
                    f"{site_path}: [detect] `{name.partition('.')[2]}` is not a table; "
                    "give each camera a table of its own, such as [detect.gate]"
                )
            if name in raw_tables:
                raise ChipnodeError(f"{site_path} has the table [{name}] twice; merge them")
            raw_tables[name] = entry
    return {
        name: parse_settings(entry, _get_table_arguments(name), f"{site_path}: [{name}]")
        for name, entry in raw_tables.items()
    }


def _get_table_arguments(table_name: str) -> ArgumentCollection:
    return get_command_arguments(table_name.partition(".")[0])
