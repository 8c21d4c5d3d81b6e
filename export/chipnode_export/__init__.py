"""The training package of chipnode: recipes, fitting, ONNX export and evaluation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chipnode_export.classifier import ChipClassifier
    from chipnode_export.evaluation.workflow import evaluate
    from chipnode_export.training.workflow import train

__all__ = ["ChipClassifier", "evaluate", "train"]

_MODULES = {"ChipClassifier": "classifier", "evaluate": "evaluation.workflow", "train": "training.workflow"}


def __getattr__(name: str) -> Any:
    # Import lazily, so that `chipnode evaluate` avoids the import time of scikit-learn.
    if name not in _MODULES:
        raise AttributeError(f"module 'chipnode_export' has no attribute {name!r}")
    return getattr(import_module(f"chipnode_export.{_MODULES[name]}"), name)
