"""The `location` of an object: its position on the Earth, or its direction from a camera."""

from typing import Annotated, TypedDict

from msgspec import Meta


class Location(TypedDict, total=False):
    """The location of a box's centre, in degrees.

    A georeferenced scene gives `lat` and `lon`, in WGS 84. A camera with a pose gives `bearing_deg`, clockwise from
    true north, and `elevation_deg`, up from level.
    """

    lat: Annotated[float, Meta(ge=-90, le=90)]
    lon: Annotated[float, Meta(ge=-180, le=180)]
    bearing_deg: Annotated[float, Meta(ge=0, le=360)]
    elevation_deg: Annotated[float, Meta(ge=-90, le=90)]
