"""The YOLO detector on small graphs with the layouts of Ultralytics' exports."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from chipnode import Detector
from chipnode.detection.yolo import YoloDetector
from chipnode.recognition.bundle import Bundle
from chipnode.utils.errors import ChipnodeError
from chipnode_export.detection.importing import import_detector

ANCHOR_COUNT = 8 * 12 + 4 * 6 + 2 * 3
"""For an input of 64×96 at strides 8, 16 and 32."""


class RecordingSession(onnxruntime.InferenceSession):
    def run(self, output_names, inputs):
        self.last_input = inputs["images"]
        return super().run(output_names, inputs)


def build_graph(*outputs, input_shape=(1, 3, 64, 96), input_type=TensorProto.FLOAT, **metadata):
    """Return a graph with constant `outputs`."""
    tensors = [numpy_helper.from_array(np.float32(output), f"output{index}") for index, output in enumerate(outputs)]
    graph = helper.make_graph(
        [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in tensors],
        "yolo",
        [helper.make_tensor_value_info("images", input_type, input_shape)],
        [helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, tensor.dims) for tensor in tensors],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, metadata)
    return model.SerializeToString()


def build_raw_output():
    output = np.zeros((1, 6, ANCHOR_COUNT))
    output[0, :, :4] = np.transpose(
        [(20, 30, 10, 8, 0.1, 0.6), (21, 30, 10, 8, 0.5, 0), (90, 40, 20, 10, 0.9, 0), (50, 30, 9, 9, 0.2, 0.1)]
    )
    return output


def build_decoded_output():
    output = np.zeros((1, 300, 6))
    output[0, :3] = [(80, 35, 100, 45, 0.9, 0), (15, 26, 25, 34, 0.6, 1), (15, 26, 25, 34, 0.5, 0)]
    return output


def capture_input(image, **graph_options):
    session = RecordingSession(build_graph(build_raw_output(), **graph_options))
    YoloDetector(session).detect(image)
    return session.last_input


@pytest.mark.parametrize("output", [build_raw_output(), build_decoded_output()], ids=["raw", "decoded"])
def test_yolo_detector_maps_boxes_to_the_image_and_suppresses_duplicates(output):
    # The image is halved to 32×96, below 16 rows of padding.
    boxes = YoloDetector(build_graph(output)).detect(np.zeros((64, 192), np.uint8))
    assert boxes.xywh == pytest.approx(np.array([(160, 38, 32, 20), (30, 20, 20, 16)]))
    assert boxes.scores == pytest.approx([0.9, 0.6])


def test_yolo_detector_returns_no_boxes_below_min_score():
    assert YoloDetector(build_graph(build_raw_output())).detect(np.zeros((9, 9)), 0.95).xywh.shape == (0, 4)


def test_yolo_detector_letterboxes_bgr_as_rgb():
    expected = np.full((1, 3, 64, 96), 114.0)
    expected[0, :, 15:48] = np.reshape((30, 20, 10), (3, 1, 1))
    assert capture_input(np.full((66, 192, 3), (10, 20, 30), np.uint8)) * 255 == pytest.approx(expected, abs=1e-3)


def test_yolo_detector_pads_a_dynamic_input_to_the_stride():
    options = {"input_shape": ("batch", 3, "height", "width"), "imgsz": "[64, 96]", "stride": "32"}
    assert capture_input(np.zeros((50, 192), np.uint8), **options).shape == (1, 3, 32, 96)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float64])
def test_yolo_detector_stretches_raw_counts_for_a_float16_grey_model(dtype):
    image = np.tile(7000 + np.arange(96), (64, 1)).astype(dtype)
    image[0, 0] = np.nan if dtype == np.float64 else 0
    pixels = capture_input(image, input_shape=(2, 1, 64, 96), input_type=TensorProto.FLOAT16)
    assert pixels.dtype == np.float16
    assert pixels[1, 0, 5] == pytest.approx(np.linspace(0, 1, 96), abs=0.005)


@pytest.mark.parametrize(
    ("outputs", "metadata"),
    [
        ([np.zeros((1, 116, ANCHOR_COUNT)), np.zeros((1, 32, 16, 24))], {}),
        ([np.zeros((1, 56, ANCHOR_COUNT))], {"task": "pose"}),
        ([np.full((1, 56, ANCHOR_COUNT), 30)], {}),
        ([np.zeros((1, 7, ANCHOR_COUNT))], {"names": "{0: 'ship', 1: 'car'}"}),
        ([np.zeros((1, 300, 7))], {}),
        ([np.zeros((1, 3 * ANCHOR_COUNT, 85))], {}),
        ([np.zeros((1, 3 * ANCHOR_COUNT, 6))], {}),
        ([np.zeros((1, 300, 6))], {"head": "RTDETRDecoder"}),
        ([np.zeros((1, 1000))], {}),
    ],
    ids=["segment", "pose", "bare pose", "obb", "decoded obb", "v5", "one-class v5", "rt-detr", "classify"],
)
def test_yolo_detector_rejects_an_unknown_layout_with_its_shapes(outputs, metadata):
    with pytest.raises(ChipnodeError) as error:
        YoloDetector(build_graph(*outputs, **metadata))
    assert all(str(list(shape)) in str(error.value) for shape in [(1, 3, 64, 96), *map(np.shape, outputs)])


def test_yolo_detector_rejects_a_file_that_is_not_onnx_and_a_five_band_image():
    with pytest.raises(ChipnodeError, match="format=onnx"):
        YoloDetector(b"PK\x03\x04")
    with pytest.raises(ChipnodeError, match=r"\(8, 8, 5\)"):
        YoloDetector(build_graph(build_raw_output())).detect(np.zeros((8, 8, 5)))


def test_imported_yolo_graph_detects_in_bundle(thermal_bundle, tmp_path):
    (tmp_path / "yolo.onnx").write_bytes(build_graph(build_decoded_output()))
    bundle = import_detector(tmp_path / "yolo.onnx", "thermal").detector.attach_to(Bundle.load(thermal_bundle), 16)
    bundle.save(tmp_path / "yolo.chipnode")
    detector = Detector.load(tmp_path / "yolo.chipnode")
    image = np.random.default_rng(0).integers(7000, 7100, (64, 96), np.uint16)
    expected_boxes = [(80, 35, 16, 10), (15, 26, 10, 8)]
    assert [record.box for record in detector.detect(image)] == expected_boxes
    assert [record.box for record in list(detector.track([image] * 10))[-1]] == expected_boxes


def test_yolo_detector_tiles_large_scene_at_full_resolution():
    output = np.zeros((1, 300, 6))
    output[0, 0] = 43, 27, 53, 37, 0.9, 0
    boxes = YoloDetector(build_graph(output)).detect(np.zeros((64, 4800, 2), np.float32))
    assert boxes.xywh[:, 2:].tolist() == [[10, 10]] * 100
