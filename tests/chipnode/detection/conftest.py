import pytest

from chipnode import Detector


@pytest.fixture(scope="session")
def network_detector(video_bundle):
    return Detector.load(video_bundle)


@pytest.fixture(scope="session", params=["video_bundle", "thermal_bundle"], ids=["network", "prescreener"])
def thermal_detector(request):
    """A detector with a trained network, and one with only the prescreener."""
    return Detector.load(request.getfixturevalue(request.param))
