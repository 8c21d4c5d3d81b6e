"""A streaming recognition node for radar and thermal image chips."""

import os
from importlib import import_module

# Importing `typing` is slow, and Ctrl-C prints a traceback until the CLI has been imported.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from chipnode.files.images import read_chip as read_chip
    from chipnode.pipeline.api import Detector as Detector
    from chipnode.recognition.decision import Decision as Decision
    from chipnode.recognition.recognizer import Recognizer as Recognizer
    from chipnode.transport.publisher import Publisher as Publisher
    from chipnode.transport.subscriber import Subscriber as Subscriber
    from chipnode.utils.errors import ChipnodeError as ChipnodeError

# Official onnxruntime builds send telemetry unless this variable is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# These names are imported lazily, so that `chipnode --help` does not import onnxruntime.
_MODULE_BY_NAME = {
    "ChipnodeError": "utils.errors",
    "Decision": "recognition.decision",
    "Detector": "pipeline.api",
    "Publisher": "transport.publisher",
    "Recognizer": "recognition.recognizer",
    "Subscriber": "transport.subscriber",
    "read_chip": "files.images",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'chipnode' has no attribute {name!r}")
    return getattr(import_module(f"chipnode.{_MODULE_BY_NAME[name]}"), name)
