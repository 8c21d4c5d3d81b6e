"""The registry of level kinds for recipes. To add one, subclass `Level` and add it to `LEVEL_KINDS`."""

from chipnode_export.levels.base import Level
from chipnode_export.levels.baselines.hpsmcf import LdaSvm, NmfSvm, PcaSvm
from chipnode_export.levels.baselines.svm_dtw import ProfileDtw, ProfileSvm
from chipnode_export.levels.convolutional.level import ConvolutionalLevel
from chipnode_export.levels.estimator import EstimatorLevel
from chipnode_export.levels.feature_ridge.level import FeatureRidge
from chipnode_export.levels.matching.level import PixelMatch, TextureMatch
from chipnode_export.levels.onnx_model import OnnxModelLevel

LEVEL_KINDS: dict[str, type[Level]] = {
    "pixel-match": PixelMatch,
    "texture-match": TextureMatch,
    "likeness": FeatureRidge,
    "convolutional": ConvolutionalLevel,
    "estimator": EstimatorLevel,
    "onnx": OnnxModelLevel,
    "pca-svm": PcaSvm,
    "lda-svm": LdaSvm,
    "nmf-svm": NmfSvm,
    "profile-svm": ProfileSvm,
    "profile-dtw": ProfileDtw,
}
