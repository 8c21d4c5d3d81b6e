import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from chipnode.recognition import session
from chipnode.recognition.recognizer import Recognizer, make_probe_chips
from chipnode.utils.errors import ChipnodeError
from tests.harness import EPHEMERAL_ENDPOINT, PROJECT_ROOT, run_cli_expecting_error

ENDPOINT_ARGS = "--listen", EPHEMERAL_ENDPOINT, "--publish", EPHEMERAL_ENDPOINT


@pytest.mark.parametrize("command", [("serve", *ENDPOINT_ARGS), ("bench",)])
def test_command_rejects_missing_provider(sar_bundle, command):
    error_line = run_cli_expecting_error(*command, sar_bundle, "--provider", "NoSuchExecutionProvider")
    assert "NoSuchExecutionProvider" in error_line
    assert error_line.count("error:") == 1
    assert "CPUExecutionProvider" in error_line


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_recognizer_rejects_provider_that_fails_to_load(sar_bundle, monkeypatch):
    """onnxruntime-gpu lists CUDA on a host without the driver, and then falls back to the CPU."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(ChipnodeError, match="CUDAExecutionProvider"):
        Recognizer.load(sar_bundle, provider="CUDAExecutionProvider")


def test_serve_rejects_provider_that_runs_no_operator(sar_bundle, tmp_path):
    """Every official build includes the Azure provider, which supports none of the graph's operators."""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    error_line = run_cli_expecting_error(
        "serve", sar_bundle, *ENDPOINT_ARGS, "--provider", "AzureExecutionProvider", env=environment, cwd=tmp_path
    )
    assert "AzureExecutionProvider" in error_line
    assert not any(tmp_path.iterdir())


def test_recognizer_accepts_provider_that_runs_graph(sar_bundle, radar_chips, monkeypatch):
    """Patching `CPU_PROVIDER` makes the CPU provider go through the check for accelerators."""
    expected = Recognizer.load(sar_bundle).classify(radar_chips)
    monkeypatch.setattr(session, "CPU_PROVIDER", "another name")
    assert Recognizer.load(sar_bundle, provider="CPUExecutionProvider").classify(radar_chips) == expected


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="threads are counted in /proc")
def test_serve_passes_threads_to_onnxruntime(start_command, sar_bundle):
    nodes = [start_command("serve", sar_bundle, "--threads", count) for count in (1, 4)]
    baseline_thread_count, thread_count = (len(list(Path(f"/proc/{node.popen.pid}/task").iterdir())) for node in nodes)
    assert thread_count - baseline_thread_count >= 3


@pytest.fixture
def accelerator_sessions(monkeypatch, tmp_path):
    """A list of fake NVIDIA sessions, which run on the CPU and record their options and input shapes."""
    sessions = []
    provider_names = ["CUDAExecutionProvider", "TensorrtExecutionProvider"]

    class FakeAcceleratorSession(onnxruntime.InferenceSession):
        def __init__(self, graph, options=None, providers=(), **keywords):
            super().__init__(graph, providers=[session.CPU_PROVIDER])
            self.input_shapes = []
            if providers != [session.CPU_PROVIDER]:
                self.requested_options = providers[0][1]
                sessions.append(self)

        def get_providers(self):
            return provider_names

        def run(self, output_names, inputs):
            self.input_shapes += [array.shape for array in inputs.values()]
            return super().run(output_names, inputs)

    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeAcceleratorSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [*provider_names, session.CPU_PROVIDER])
    monkeypatch.setattr(session.OnnxSession, "_check_provider_ran", lambda *_: None)
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    return sessions


def test_session_disables_tf32_for_cuda(accelerator_sessions):
    Recognizer.load(PROJECT_ROOT / "tests/stored/recipes-v1/sar.chipnode", provider="CUDAExecutionProvider")
    assert {runtime.requested_options["use_tf32"] for runtime in accelerator_sessions} == {"0"}


@pytest.mark.parametrize("recipe", ["sar", "thermal", "hpsmcf", "svm-dtw"])
def test_session_keeps_batches_inside_the_tensorrt_profile(accelerator_sessions, tmp_path, recipe):
    path = PROJECT_ROOT / f"tests/stored/recipes-v1/{recipe}.chipnode"
    recognizer = Recognizer.load(path, provider="TensorrtExecutionProvider")
    for level_session, view, runtime in zip(recognizer._sessions, recognizer.views, accelerator_sessions, strict=True):
        views = np.repeat(view(make_probe_chips(1)), 257, axis=0)
        masses = level_session(views)
        np.testing.assert_allclose(masses, np.repeat(level_session(views[:1]), 257, axis=0), atol=1e-3)
        for bound, shape in ("min", min(runtime.input_shapes)), ("max", max(runtime.input_shapes)):
            expected = f"{runtime.get_inputs()[0].name}:{'x'.join(map(str, shape))}"
            assert runtime.requested_options[f"trt_profile_{bound}_shapes"] == expected
    cache_directories = {Path(runtime.requested_options["trt_engine_cache_path"]) for runtime in accelerator_sessions}
    assert cache_directories == set(tmp_path.glob("chipnode/tensorrt/*"))
    assert len(cache_directories) == len(recognizer.views)
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
