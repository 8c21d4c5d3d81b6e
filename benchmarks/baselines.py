"""Baseline models and servers. `python -m benchmarks.baselines NAME ...` starts one of the servers."""

import os
import sys

import msgpack
import numpy as np
import onnxruntime
import zmq


def load_predictor(model):
    """Load the ONNX `model` on one thread, and return a function from its input to its first output."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    input_name = runtime.get_inputs()[0].name
    return lambda inputs: runtime.run(None, {input_name: inputs})[0]


def crop_and_scale(chips, side):
    """Return the central `side`×`side` pixels of 8-bit `chips`, scaled to [0, 1]."""
    top = (chips.shape[1] - side) // 2
    return chips[:, top : top + side, top : top + side].astype(np.float32) / 255


def build_baseline_input(chips):
    return crop_and_scale(chips, 64).reshape(len(chips), -1)


def train_baseline_model(chips, labels):
    """Train PCA and a calibrated RBF SVC on `chips` and `labels`, and return them as ONNX from skl2onnx."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import SVC

    model = make_pipeline(PCA(80, random_state=0), CalibratedClassifierCV(SVC(C=32), ensemble=False))
    model.fit(build_baseline_input(chips), labels)
    # ZipMap is disabled because it only adds inference time.
    types = [("input", FloatTensorType([None, 64 * 64]))]
    options = {CalibratedClassifierCV: {"zipmap": False}}
    return convert_sklearn(model, initial_types=types, options=options).SerializeToString()


def serve_mosec(model, port):
    from mosec import Server

    from benchmarks.mosec_worker import BaselineWorker

    os.environ["BASELINE_MODEL"] = model
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", port, "--log-level", "error"]
    server = Server()
    server.append_worker(BaselineWorker, max_batch_size=64, max_wait_time=2)
    server.run()


def serve_imagezmq(model, port):
    import imagezmq

    predict = load_predictor(model)
    hub = imagezmq.ImageHub(f"tcp://127.0.0.1:{port}")
    while True:
        _, chip = hub.recv_image()
        hub.send_reply(str(predict(build_baseline_input(chip[None]))[0]).encode())


def serve_null_model(listen, publish):
    """Publish a full decision for each received chip, without a model, to measure the transport's own cost."""
    context = zmq.Context()
    send = zmq.backend.Socket.send
    chips = context.socket(zmq.SUB)
    decisions = context.socket(zmq.XPUB)
    decisions.sndhwm = 0
    chips.bind(listen)
    decisions.bind(publish)
    chips.subscribe("")
    while decisions.recv() != b"\x01status/":
        pass
    decisions.send_multipart([b"status/", b"\x80"])
    decision = {"v": 1, "outcome": "recognized", "label": "name", "best": "name", "confidence": 1.0, "level": 1}
    decision |= dict.fromkeys(("fused", "reason", "detail", "masses", "time_ns", "track", "meta", "stream"))
    decision |= {"node": "null", "latency_ms": 0.0, "model": "0123456789ab"}
    pack = msgpack.Packer().pack
    while True:
        chips.recv()
        message = msgpack.unpackb(chips.recv(0, False))
        for seq in range(message["seq"], message["seq"] + [1, 1, *message["shape"]][-3]):
            decision["sensor"] = message["sensor"]
            decision["seq"] = seq
            decision["decision_seq"] = seq
            send(decisions, b"decision/bench/", 2)
            send(decisions, pack(decision))


if __name__ == "__main__":
    {"mosec": serve_mosec, "imagezmq": serve_imagezmq, "null": serve_null_model}[sys.argv[1]](*sys.argv[2:])
