"""The services of a kit: one per config file, whose name or [serve] table selects the command."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from chipnode.utils.errors import ChipnodeError

_BUNDLE_KEYS = {"serve": "bundles", "run": "bundles", "detect": "model"}
"""The config key for bundle paths, by command name."""
_SERVE_HEADER = re.compile(r"(?im)^[ \t]*\[ *serve *\].*$")
"""The line that identifies a site file."""


def get_command_name(path: Path) -> str:
    """Return the command that the config file `path` is for. `install.sh` selects the unit by the same rule.

    Raises:
        ChipnodeError: The file is for `detect`, but its name has no camera suffix.
        OSError: The file is unreadable.
    """
    if path.is_file() and _SERVE_HEADER.search(path.read_text(encoding="utf-8-sig", errors="replace")):
        return "run"
    if path.stem in ("alerts", "console", "fuse"):
        return path.stem
    if path.stem in ("detect", "detect-"):
        raise ChipnodeError(f"--settings {path} has no camera name; rename it to detect-NAME.toml")
    return "detect" if path.stem.startswith("detect-") else "serve"


class ServiceConfig(NamedTuple):
    """The config file of one service in a kit.

    Attributes:
        path: The file on the build host.
        settings: Its values by option name. For a site file: the node's `bundles`, and every camera's `model`.
    """

    path: Path
    settings: Mapping[str, list[str]]

    def write(self, directory: Path, bundles: Sequence[Path]) -> None:
        """Copy the config file, preserving its comments and mode.

        A `serve` or `detect` file that sets no bundle gets a first line with the kit's bundles. A site file gets that
        line in its [serve] table.

        Args:
            directory: The kit's `settings` directory.
            bundles: The bundle files in the kit.

        Raises:
            ChipnodeError: The file name is duplicated or is not a valid service name, the file refers to a bundle
                outside the kit, or a `detect` file sets no `model` and the kit has several bundles.
        """
        output_path = directory / f"{self.path.stem}.toml"
        if output_path.exists() or not re.fullmatch(r"\w[\w.-]*", self.path.stem, re.ASCII):
            raise ChipnodeError(
                f"--settings {self.path} is not a valid service name; use a unique name of letters, digits and dashes"
            )
        bundle_line = self._format_bundle_setting([f"bundles/{bundle.name}" for bundle in bundles])
        text = self.path.read_text(encoding="utf-8-sig")
        if header := _SERVE_HEADER.search(text):
            text = f"{text[: header.end()]}\n{bundle_line}{text[header.end() + 1 :]}"
        else:
            text = bundle_line + text
        output_path.write_text(text, encoding="utf-8")
        shutil.copymode(self.path, output_path)

    def _format_bundle_setting(self, kit_paths: list[str]) -> str:
        """Return the TOML line that sets the service's bundles to `kit_paths`, or "" if none is needed."""
        key = _BUNDLE_KEYS.get(get_command_name(self.path))
        if not {*self.settings.get("model", ())} <= {*kit_paths}:
            key = "model"
        if key is None or (key in self.settings and {*self.settings[key]} <= {*kit_paths}):
            return ""
        if key in self.settings or (key == "model" and len(kit_paths) > 1):
            raise ChipnodeError(f"the kit's bundles are {kit_paths}; in {self.path}, set `{key}` from that list")
        return f"{key} = {json.dumps(kit_paths[0] if key == 'model' else kit_paths, ensure_ascii=False)}\n"
