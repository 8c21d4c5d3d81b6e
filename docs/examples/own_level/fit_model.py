"""Fit a stock scikit-learn classifier and save it as ONNX: python fit_model.py DATA MODEL.onnx"""

import sys
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from chipnode.files.datasets import list_labelled, read_chips
from chipnode.recognition.batch import amplitude
from chipnode.recognition.views.radar import Target

data_path, output_path = sys.argv[1:]
entries = list_labelled(data_path)

# Train the model on the same view that the recipe passes to it.
view = Target(size=32)
views = np.array([view(amplitude(chip)[None]).ravel() for chip in read_chips(entries)])

model = make_pipeline(PCA(30), LogisticRegression()).fit(views, [entry.label for entry in entries])
Path(output_path).write_bytes(to_onnx(model, views[:1]).SerializeToString())
