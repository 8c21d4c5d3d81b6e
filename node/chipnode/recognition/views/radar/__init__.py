"""Views of radar chips."""

from chipnode.recognition.views.radar.crop import Crop
from chipnode.recognition.views.radar.overview import Overview
from chipnode.recognition.views.radar.target import Target

RadarView = Crop | Overview | Target

__all__ = ["Crop", "Overview", "RadarView", "Target"]
