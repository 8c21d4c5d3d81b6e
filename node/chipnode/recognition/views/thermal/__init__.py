"""Views of thermal chips."""

from chipnode.recognition.views.thermal.shape import Portrait, Profile
from chipnode.recognition.views.thermal.thumbnail import Thumbnail

ThermalView = Portrait | Profile | Thumbnail

__all__ = ["Portrait", "Profile", "ThermalView", "Thumbnail"]
