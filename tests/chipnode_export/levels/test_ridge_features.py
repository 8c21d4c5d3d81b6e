"""The features of the `likeness` level."""

import numpy as np
import pytest

from chipnode_export.levels.feature_ridge.features import LearnedFilterFeature
from chipnode_export.onnx_graph import run_nodes


@pytest.mark.parametrize("pooling", ["grid", "whole"])
def test_signed_filter_feature_is_finite_where_responses_have_one_sign(pooling):
    rng = np.random.default_rng(0)
    feature = LearnedFilterFeature(pooling, signed=True).fit(rng.random((20, 24 * 24), np.float32))
    y, x = np.indices((24, 24)).reshape(2, -1)
    slopes = rng.normal(0, 0.2, (50, 2))
    ramps = (slopes @ [x, y]).astype(np.float32)
    assert np.isfinite(run_nodes(feature.write_nodes, ramps)).all()
