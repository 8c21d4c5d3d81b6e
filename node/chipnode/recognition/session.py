"""Inference on one ONNX graph with onnxruntime."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from chipnode.imaging.arrays import FloatArray
from chipnode.utils.errors import ChipnodeError

CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_TENSORRT_PROVIDER = "TensorrtExecutionProvider"
_TENSORRT_MAX_BATCH_SIZE = 256
"""The upper bound of TensorRT's shape profile. A larger batch runs in slices."""


def create_session(
    graph: bytes,
    *,
    threads: int = 1,
    provider: str = CPU_PROVIDER,
    plan_memory: bool = False,
    profile_prefix: str | None = None,
    remedy: str | None = None,
) -> onnxruntime.InferenceSession:
    """Load a level's or a detector's graph.

    Args:
        graph: A serialized ONNX model.
        threads: The number of intra-op threads.
        provider: The name of the execution provider.
        plan_memory: Whether to cache a memory plan for every input shape. The cache has no limit, and where shapes
            vary, planning costs more time than it saves.
        profile_prefix: The start of the path of a profile to record, if any.
        remedy: The end of the error message, which tells the user how to obtain a valid graph.

    Raises:
        ChipnodeError: `provider` is unavailable, or `graph` cannot be loaded.
    """
    _require_provider(provider, onnxruntime.get_available_providers())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_mem_pattern = plan_memory
    # Waking a thread takes longer than most operators do, so the threads spin, but only until each run ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_prefix:
        options.enable_profiling = True
        options.profile_file_prefix = profile_prefix
    try:
        providers = [(provider, _configure_provider(provider, graph))]
        session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no base class.
        message = f"onnxruntime cannot load the graph: {_format_error(error)}"
        raise ChipnodeError(f"{message}; {remedy}" if remedy else message) from None
    _require_provider(provider, session.get_providers())
    return session


class OnnxSession:
    """An inference session for a graph with one input.

    onnxruntime silently falls back to the CPU. With any other provider, the first call is therefore profiled, and fails
    unless that provider executed at least one operator.

    Args:
        graph: A serialized ONNX model.
        threads: The number of intra-op threads.
        provider: The name of the execution provider.

    Raises:
        ChipnodeError: `provider` is unavailable, or `graph` cannot be loaded.
    """

    def __init__(self, graph: bytes, threads: int = 1, provider: str = CPU_PROVIDER) -> None:
        self._provider = provider
        self._profile_directory = None if provider == CPU_PROVIDER else tempfile.TemporaryDirectory()
        profile_prefix = f"{self._profile_directory.name}/profile" if self._profile_directory else None
        self._session = create_session(graph, threads=threads, provider=provider, profile_prefix=profile_prefix)
        if not (inputs := self._session.get_inputs()):
            raise ChipnodeError("onnxruntime cannot load the graph: it has no input")
        self._input_name = inputs[0].name
        self._output_names = [self._session.get_outputs()[0].name]

    def __call__(self, view: FloatArray) -> FloatArray:
        """Run the graph on the batch `view`, and return its first output.

        Raises:
            ChipnodeError: Inference failed, or the provider executed no operator.
        """
        if self._provider == _TENSORRT_PROVIDER and len(view) > _TENSORRT_MAX_BATCH_SIZE:
            starts = range(0, len(view), _TENSORRT_MAX_BATCH_SIZE)
            return np.concatenate([self(view[start : start + _TENSORRT_MAX_BATCH_SIZE]) for start in starts])
        try:
            output: FloatArray = self._session.run(self._output_names, {self._input_name: view})[0]
        except Exception as error:
            raise ChipnodeError(f"onnxruntime cannot run the graph: {_format_error(error)}") from None
        if self._profile_directory:
            with self._profile_directory:
                self._profile_directory = None
                self._check_provider_ran(Path(self._session.end_profiling()))
        return output

    def _check_provider_ran(self, profile_path: Path) -> None:
        if not any(event["args"].get("provider") == self._provider for event in json.loads(profile_path.read_bytes())):
            raise ChipnodeError(
                f"the provider {self._provider} runs no part of the graph, which would fall back to the CPU; "
                f"use another provider, or {CPU_PROVIDER}"
            )


def _configure_provider(provider: str, graph: bytes) -> dict[str, str]:
    """Return the provider options for `graph`. TF32 is disabled, as its 10-bit mantissa changes decisions."""
    if provider == _CUDA_PROVIDER:
        return {"use_tf32": "0"}
    if provider != _TENSORRT_PROVIDER:
        return {}
    # The TensorRT provider has no TF32 option, but TensorRT reads this variable.
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    graph_input = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]).get_inputs()[0]
    item_shape = "".join(f"x{size}" for size in graph_input.shape[1:])
    # onnxruntime's own cache key omits the weights, so a retrained graph would load the old graph's engine.
    cache_key = f"{onnxruntime.__version__}-{hashlib.sha256(graph).hexdigest()}"
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "chipnode/tensorrt", cache_key)
    cache_directory.mkdir(parents=True, exist_ok=True)
    # Without a profile, TensorRT rebuilds its engine for each batch size outside the range seen so far.
    return {
        "trt_profile_min_shapes": f"{graph_input.name}:1{item_shape}",
        "trt_profile_opt_shapes": f"{graph_input.name}:32{item_shape}",
        "trt_profile_max_shapes": f"{graph_input.name}:{_TENSORRT_MAX_BATCH_SIZE}{item_shape}",
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(cache_directory),
    }


def _require_provider(provider: str, available_providers: Sequence[str]) -> None:
    if provider not in available_providers:
        raise ChipnodeError(
            f"the provider {provider} is not available; install an onnxruntime that has it, "
            f"or use one of {', '.join(available_providers)}"
        )


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())
