"""The level kind `onnx`, with classifiers in the forms that other frameworks export."""

import json
import shutil
import subprocess
import sys

import cv2
import msgspec
import numpy as np
import onnx
import onnx.parser
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from chipnode import ChipnodeError, Recognizer
from chipnode.recognition.views.radar import Target
from chipnode.recognition.views.resize import Resize
from chipnode_export.dataset import ChipDataset
from chipnode_export.simulation import radar
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import Recipe
from tests.harness import PROJECT_ROOT, run_cli

VIEW = Target(size=16, binning=4)
LABELS = np.repeat(radar.KNOWN_CLASSES, 30)


def simulate_known_chips(seed):
    return np.concatenate([radar.simulate_chips(label, 30, seed) for label in radar.KNOWN_CLASSES])


MODEL_CHIPS = simulate_known_chips(10)
BUNDLE_CHIPS = simulate_known_chips(11)
TEST_CHIPS = simulate_known_chips(12)


def compute_flat_views(chips):
    return VIEW(chips).reshape(len(chips), -1)


@pytest.fixture
def embed_model(tmp_path):
    """A function that trains a bundle whose only level is `model`, and returns its recognizer."""

    def embed_model(model, rows=slice(None), chips=BUNDLE_CHIPS, **settings):
        """A function that trains a bundle whose only level is `model`, and returns its recognizer."""
        file = tmp_path / "model.onnx"
        if model is not None:
            file.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        level = {"name": "mine", "kind": "onnx", "view": "view", "settings": {"file": str(file), **settings}}
        recipe = {"modality": "sar", "views": {"view": msgspec.to_builtins(VIEW)}, "levels": [level]}
        return Recognizer(train_bundle(ChipDataset(chips[rows], LABELS[rows]), msgspec.convert(recipe, Recipe)))

    return embed_model


def predict_best_classes(recognizer, chips=TEST_CHIPS):
    return [decision.best for decision in recognizer.classify(chips)]


@pytest.fixture(scope="module")
def linear_model():
    return LogisticRegression(max_iter=1000).fit(compute_flat_views(MODEL_CHIPS), LABELS)


def build_network(
    linear_model, source="float[n,256] x", body="y = Gemm(x, w, b)", opset=17, result="float[n,3] y", coefficients=None
):
    """Return a model with the weights of `linear_model`, parsed from ONNX text."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> net ({source}) => ({result}) {{ {body} }}'
    )
    weights = {"w": linear_model.coef_.T if coefficients is None else coefficients, "b": linear_model.intercept_}
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 256]), "one_row"))
    return model


FLATTEN_BODY = "f = Flatten(x) y = Gemm(f, w, b)"
NETWORKS = {
    "logits": {},
    "probabilities": {"body": "z = Gemm(x, w, b) y = Softmax(z)"},
    "log probabilities": {"body": "z = Gemm(x, w, b) y = LogSoftmax(z)"},
    "n,h,w": {"source": "float[n,16,16] x", "body": FLATTEN_BODY},
    "n,1,h,w": {"source": "float[n,1,16,16] x", "body": FLATTEN_BODY},
    "n,h,w,1": {"source": "float[n,16,16,1] x", "body": FLATTEN_BODY},
    "dynamic height and width": {"source": "float[n,1,h,v] x", "body": FLATTEN_BODY},
    "dynamic width": {"source": "float[n,d] x"},
    "declares one chip": {"source": "float[1,256] x", "result": "float[1,3] y"},
    "takes one chip only": {
        "source": "float[1,1,16,16] x",
        "body": "f = Reshape(x, one_row) y = Gemm(f, w, b)",
        "result": "float[1,3] y",
    },
    "double": {"source": "double[n,256] x", "body": "f = Cast<to=1>(x) y = Gemm(f, w, b)"},
    "opset 9": {
        "opset": 9,
        "body": "z = Gemm(x, w, b) u = Unsqueeze<axes=[2]>(z) y = Softmax(u)",
        "result": "float[n,3,1] y",
    },
    "opset 21": {"opset": 21, "body": "z = Gemm(x, w, b) i = Identity(z) y = Cast<to=1>(i)"},
    "label first": {"body": "y = Gemm(x, w, b) l = ArgMax<axis=1>(y)", "result": "int64[n,1] l, float[n,3] y"},
}


@pytest.mark.parametrize("form", NETWORKS)
def test_onnx_level_matches_original_network(embed_model, linear_model, form):
    recognizer = embed_model(build_network(linear_model, **NETWORKS[form]))
    assert predict_best_classes(recognizer) == list(linear_model.predict(compute_flat_views(TEST_CHIPS)))
    assert predict_best_classes(recognizer, TEST_CHIPS[-1:]) == list(
        linear_model.predict(compute_flat_views(TEST_CHIPS[-1:]))
    )


def test_onnx_level_calibrates_logits_and_probabilities_equally(embed_model, linear_model):
    logits, probabilities = (
        [
            decision.confidence
            for decision in embed_model(build_network(linear_model, **NETWORKS[form])).classify(TEST_CHIPS)
        ]
        for form in ("logits", "probabilities")
    )
    assert logits == pytest.approx(probabilities, abs=0.01)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(StandardScaler(), LogisticRegression()),
        RandomForestClassifier(25, max_depth=3, random_state=0),
        MLPClassifier((16,), max_iter=100, random_state=0),
        LinearSVC(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_onnx_level_accepts_skl2onnx_models(embed_model, estimator, batch):
    estimator.fit(compute_flat_views(MODEL_CHIPS), LABELS)
    model = to_onnx(estimator, initial_types=[("x", FloatTensorType([batch, 256]))])
    assert predict_best_classes(embed_model(model)) == list(estimator.predict(compute_flat_views(TEST_CHIPS)))


def test_onnx_level_matches_columns_to_classes(embed_model):
    names = {10: "carrier", 2: "tank", 7: "truck"}
    estimator = LogisticRegression().fit(compute_flat_views(MODEL_CHIPS), np.repeat(list(names), 30))
    expected = [names[number] for number in estimator.predict(compute_flat_views(TEST_CHIPS))]
    assert predict_best_classes(embed_model(to_onnx(estimator, compute_flat_views(TEST_CHIPS)))) == expected


@pytest.mark.parametrize("body", ["y = Gemm(x, w, b)", "z = Gemm(x, w, b) y = Sigmoid(z)"])
def test_onnx_level_accepts_single_column_binary_model(embed_model, body):
    binary_model = LogisticRegression().fit(compute_flat_views(MODEL_CHIPS[:60]), LABELS[:60])
    recognizer = embed_model(build_network(binary_model, body=body, result="float[n,1] y"), slice(60))
    assert predict_best_classes(recognizer, TEST_CHIPS[:60]) == list(
        binary_model.predict(compute_flat_views(TEST_CHIPS[:60]))
    )


def test_onnx_level_applies_scale_and_output_settings(embed_model, linear_model):
    model = build_network(
        linear_model,
        body="e = Relu(x) y = Gemm(x, w, b)",
        result="float[n,256] e, float[n,3] y",
        coefficients=linear_model.coef_.T / 255,
    )
    assert predict_best_classes(embed_model(model, output="y", scale=255)) == list(
        linear_model.predict(compute_flat_views(TEST_CHIPS))
    )


def test_onnx_level_gate_rejects_noise(embed_model, linear_model):
    noise = np.random.default_rng(0).rayleigh(30, (50, 96, 96))
    recognizer = embed_model(build_network(linear_model))
    assert {decision.reason for decision in recognizer.classify(noise)} == {"unfamiliar"}
    assert np.mean([decision.label is not None for decision in recognizer.classify(TEST_CHIPS)]) > 0.8
    ungated = embed_model(build_network(linear_model), familiarity=False)
    assert any(decision.label for decision in ungated.classify(noise))


def test_onnx_level_warns_of_perfect_accuracy(embed_model, caplog):
    forest = RandomForestClassifier(3, bootstrap=False, max_features=1, random_state=0)
    model = to_onnx(forest.fit(compute_flat_views(MODEL_CHIPS), LABELS), compute_flat_views(TEST_CHIPS))
    embed_model(model)
    assert "90 chips" not in caplog.text
    embed_model(model, chips=MODEL_CHIPS)
    assert "90 chips" in caplog.text


def test_onnx_level_warns_of_low_accuracy(embed_model, linear_model, caplog):
    embed_model(build_network(linear_model, coefficients=np.random.default_rng(0).normal(size=(256, 3))))
    assert "`scale`" in caplog.text


@pytest.mark.parametrize(
    ("form", "settings", "expected"),
    [
        ({"source": "float[n,1,8,8] x", "body": FLATTEN_BODY}, {}, r"\[1, 8, 8\].*\[16, 16\]"),
        ({"source": "float[n,256] x, float[n,256] v"}, {}, "2 inputs"),
        ({"body": "z = Gemm(x, w, b) y = ArgMax<axis=1>(z)", "result": "int64[n,1] y"}, {}, "labels"),
        ({"body": "z = Gemm(x, w, b) y = Log(z)"}, {}, "NaN"),
        ({"body": "y = Relu(x)", "result": "float[n,256] y"}, {}, "256 .* 3"),
        ({}, {"output": "logits"}, "'logits'.*`output`.* y$"),
    ],
)
def test_onnx_level_rejects_incompatible_model(embed_model, linear_model, form, settings, expected):
    with pytest.raises(ChipnodeError, match=f"model.onnx .*{expected}"):
        embed_model(build_network(linear_model, **form), **settings)


@pytest.mark.parametrize(("content", "expected"), [(None, "`file`"), (b"\x80\x04 a pickle", "ONNX")])
def test_onnx_level_rejects_missing_or_invalid_file(embed_model, content, expected):
    with pytest.raises(ChipnodeError, match=expected):
        embed_model(content)


def test_own_level_example_trains_and_evaluates(tmp_path, radar_directory):
    example = shutil.copytree(PROJECT_ROOT / "docs/examples/own_level", tmp_path / "example")
    for number, (chip, label) in enumerate(zip(MODEL_CHIPS, LABELS, strict=True)):
        (tmp_path / "first" / label).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / "first" / label / f"{number}.png"), chip)
    subprocess.run([sys.executable, "fit_model.py", "../first", "model.onnx"], cwd=example, check=True)
    run_cli("train", radar_directory, "--recipe", "example/recipe.toml", "--out", "own.chipnode", cwd=tmp_path)

    (example / "model.onnx").unlink()
    metrics = json.loads(run_cli("evaluate", "own.chipnode", "first", "--json", cwd=tmp_path).stdout)
    assert metrics["exits"][0] > 0.2
    assert metrics["accuracy"] > 0.95


def test_onnx_level_accepts_three_channel_network(tmp_path):
    view = Resize(size=224, channels=3, mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))
    pooled = view(MODEL_CHIPS).reshape(-1, 3, 28, 8, 28, 8).mean(axis=(3, 5)).reshape(len(LABELS), -1)
    head = LogisticRegression().fit(pooled, LABELS)
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        network (float[N, 3, 224, 224] image) => (float[N, 3] logits) {
            pooled = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (image)
            flat = Flatten(pooled)
            logits = Gemm(flat, weights, bias)
        }""")
    for name, array in ("weights", head.coef_.T), ("bias", head.intercept_):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    onnx.save(model, tmp_path / "network.onnx")
    level = {"name": "mine", "kind": "onnx", "view": "image", "settings": {"file": str(tmp_path / "network.onnx")}}
    recipe = {"modality": "sar", "views": {"image": msgspec.to_builtins(view)}, "levels": [level]}
    recognizer = Recognizer(train_bundle(ChipDataset(BUNDLE_CHIPS[::3], LABELS[::3]), msgspec.convert(recipe, Recipe)))
    assert [*predict_best_classes(recognizer, MODEL_CHIPS)] == [*head.predict(pooled)]
