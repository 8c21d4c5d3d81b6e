"""The baseline model as a mosec worker. mosec imports this module in a separate process."""

import os

import numpy as np
from mosec import Worker

from benchmarks.baselines import build_baseline_input, load_predictor


class BaselineWorker(Worker):
    def __init__(self):
        super().__init__()
        self.predict = load_predictor(os.environ["BASELINE_MODEL"])

    def deserialize(self, data):
        return np.frombuffer(data, np.uint8).reshape(128, 128)

    def forward(self, chips):
        return self.predict(build_baseline_input(np.stack(chips)))

    def serialize(self, label):
        return str(label).encode()
