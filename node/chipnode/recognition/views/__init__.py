"""Views: transforms from chips to a level's input. A bundle's manifest lists those that it uses."""

from chipnode.recognition.views.base import View
from chipnode.recognition.views.radar import RadarView
from chipnode.recognition.views.resize import Resize
from chipnode.recognition.views.thermal import ThermalView

AnyView = RadarView | ThermalView | Resize

__all__ = ["AnyView", "View"]
