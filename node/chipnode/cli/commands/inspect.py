"""The `chipnode inspect` command."""

from pathlib import Path

import msgspec

from chipnode.cli.formatting import print_json
from chipnode.cli.options import JsonFlag
from chipnode.cli.summary import format_bundle_summary
from chipnode.recognition.bundle import Bundle


def inspect(bundle: Path, /, *, json: JsonFlag = False) -> None:
    """Show a bundle's contents and its cross-validation metrics.

    Args:
        bundle: A file from `chipnode train`.
    """
    loaded_bundle = Bundle.load(bundle)
    if json:
        print_json({"id": loaded_bundle.id, **msgspec.to_builtins(loaded_bundle.manifest)})
    else:
        print(format_bundle_summary(loaded_bundle))
