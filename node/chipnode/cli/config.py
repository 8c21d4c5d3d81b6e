"""Support for `--config FILE.toml`, which supplies values for any of a command's options."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from cyclopts import App, ArgumentCollection
from cyclopts.config import Dict

from chipnode.utils.errors import ChipnodeError


def read_toml(path: Path) -> dict[str, Any]:
    """Return the top-level table of the TOML file at `path`.

    Raises:
        ChipnodeError: The file is unreadable or is not TOML.
    """
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ChipnodeError(f"cannot read the config file {path}: {error}; correct the path or the file") from None
    except RecursionError:
        raise ChipnodeError(f"{path} is nested too deeply; set each key to a scalar or a flat list") from None


def read_settings(path: Path, arguments: ArgumentCollection) -> dict[str, list[str]]:
    """Read the config file at `path`. `read_toml` and `parse_settings` document the result and the errors."""
    return parse_settings(read_toml(path), arguments, str(path))


def parse_settings(table: Mapping[str, Any], arguments: ArgumentCollection, location: str) -> dict[str, list[str]]:
    """Convert a TOML table to option values.

    Args:
        table: The keys and values of one command.
        arguments: The command's arguments, which define the valid keys.
        location: The file or table to name in an error.

    Returns:
        The values by option name, without `--`. They are strings, so they pass through the same conversion and
            validation as command-line values.

    Raises:
        ChipnodeError: A key is unknown, duplicated or of the wrong type.
    """
    settings: dict[str, list[str]] = {}
    for key, value in table.items():
        name = key.lower().replace("_", "-")
        if not _has_option(arguments, name) or name == "config":
            raise ChipnodeError(f"{location} has the unknown key `{key}`; use the option names that `--help` lists")
        is_repeatable = get_origin(arguments[f"--{name}"].hint) is tuple
        values = value if is_repeatable and isinstance(value, list) else [value]
        if name in ("ignore", "camera-pose") and not all(isinstance(item, str) for item in values):
            raise ChipnodeError(
                f"in {location}, `{key}` is not a string or a list of strings; "
                "put the numbers in quotes, separated by commas"
            )
        if name in settings or any(isinstance(item, (dict, list)) for item in values):
            raise ChipnodeError(
                f"in {location}, `{key}` is duplicated or is a table or list; set it to one plain value"
            )
        settings[name] = [str(item) for item in values]
    return settings


def resolve_paths(
    settings: Mapping[str, list[str]], arguments: ArgumentCollection, base_directory: Path
) -> dict[str, list[str]]:
    """Resolve the relative paths in a command's settings.

    Args:
        settings: The result of `parse_settings`.
        arguments: The command's arguments, which define the options that are paths.
        base_directory: The directory of the config file.

    Returns:
        The settings that have at least one value.
    """
    resolved_settings = {}
    for name, values in settings.items():
        if Path in (hint := arguments[f"--{name}"].hint, *get_args(hint)):
            values = [_resolve_path(value, base_directory) for value in values]
        elif name == "sources":
            values = [_resolve_source(value, base_directory) for value in values]
        elif name in ("zone", "ignore") and _has_option(arguments, "camera-pose"):
            values = [_resolve_polygon(value, base_directory) for value in values]
        if values:
            resolved_settings[name] = values
    return resolved_settings


def apply_config(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Set the options omitted from the command line from the `--config` file. This is a cyclopts config hook.

    Relative paths in the file are resolved against its directory.

    Args:
        app: The application being run.
        commands: The command chain, whose first item is the command name.
        arguments: The parsed arguments, which are updated in place.

    Raises:
        ChipnodeError: The config file is unreadable or invalid.
    """
    if not _has_option(arguments, "config") or not arguments["--config"].tokens:
        return
    path = Path(arguments["--config"].tokens[0].value)
    settings = resolve_paths(read_settings(path, arguments), arguments, path.parent)
    options = {name: values if len(values) > 1 else values[0] for name, values in settings.items()}
    Dict({commands[0]: options}, source=str(path))(app, commands, arguments)


def _resolve_path(value: str, base_directory: Path) -> str:
    # Path.expanduser raises RuntimeError for a name such as ~old.chipnode.
    return str(base_directory / os.path.expanduser(value))  # noqa: PTH111


def _resolve_source(value: str, base_directory: Path) -> str:
    """Resolve a `detect` source against `base_directory`, unless it is a URL, an endpoint or a camera index."""
    is_camera_index = value.isdecimal() and not (base_directory / value).exists()
    return value if "://" in value or is_camera_index else _resolve_path(value, base_directory)


def _resolve_polygon(value: str, base_directory: Path) -> str:
    """Resolve the GeoJSON path, if any, in a value of `detect --zone` or `--ignore` against `base_directory`."""
    # Imported on demand, because they import NumPy, which `--help` does not need.
    from chipnode.geometry.polygons import parse_numbers
    from chipnode.geometry.zones import split_prefix

    prefix, polygon = split_prefix(value, base_directory)
    if parse_numbers(polygon) is not None:
        return value
    return f"{prefix}={_resolve_path(polygon, base_directory)}" if prefix else _resolve_path(polygon, base_directory)


def _has_option(arguments: ArgumentCollection, name: str) -> bool:
    return any(f"--{name}" in argument.names for argument in arguments)
