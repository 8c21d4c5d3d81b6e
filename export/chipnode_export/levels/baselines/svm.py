"""Two-class SVMs as matrix products, which run many times faster than ONNX's SVMClassifier."""

import numpy as np
from sklearn import clone
from sklearn.svm import SVC

from chipnode.imaging.arrays import FloatArray
from chipnode_export.levels.base import LabelArray
from chipnode_export.onnx_graph import GraphBuilder


class SvmEnsemble:
    """Several SVMs on the same features. In the graph they share their support vectors."""

    def __init__(self, svm: SVC, features: FloatArray, targets: FloatArray) -> None:
        """Fit a clone of `svm` to `features` for each column of `targets`: 1 is positive, −1 negative, 0 unused."""
        self.svm = svm
        self.intercepts = []
        weights = np.zeros(targets.shape)
        for column, target in enumerate(targets.T):
            rows = np.flatnonzero(target)
            fitted = clone(svm).fit(features[rows], target[rows])
            weights[rows[fitted.support_], column] = fitted.dual_coef_[0]
            self.intercepts.append(fitted.intercept_[0])
        is_support_vector = weights.any(axis=1)
        self.vectors = features[is_support_vector]
        self.weights = weights[is_support_vector]

    def write_nodes(self, graph: GraphBuilder, features: str) -> str:
        """Add the nodes that score the tensor `features`. Return the name of the decision values, `[n, svms]`."""
        svm = self.svm
        if svm.kernel == "linear":
            return graph.add_node("Gemm", features, self.vectors.T @ self.weights, self.intercepts)
        if svm.kernel == "rbf":
            kernel = graph.add_rbf_kernel(features, self.vectors, svm.gamma)
        else:
            inner_products = graph.add_node("Gemm", features, svm.gamma * self.vectors.T, [svm.coef0])
            kernel = (
                graph.add_node("Pow", inner_products, float(svm.degree))
                if svm.kernel == "poly"
                else graph.add_node("Tanh", inner_products)
            )
        return graph.add_node("Gemm", kernel, self.weights, self.intercepts)


def encode_one_vs_rest(labels: LabelArray) -> FloatArray:
    """Return the `targets` of one SVM per class of `labels`. Unknown examples are negative for all."""
    return np.where(labels[:, None] == np.arange(labels.max() + 1), 1.0, -1.0)
