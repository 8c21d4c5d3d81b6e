"""SICD files for `make sweep`, with only the metadata that reading and geolocation need."""

import datetime
import warnings

import lxml.etree
import numpy as np
import sarkit.sicd
import sarkit.wgs84

_CENTER_LLH = 52.0, 4.05, 0.0
"""The latitude, the longitude and the height of the scene centre point."""


def write_sicd(path, amplitudes):
    """Write `amplitudes` as complex 16-bit integers, on a 1 m grid that a radar views from the west. Return `path`."""
    height, width = amplitudes.shape
    center = sarkit.wgs84.geodetic_to_cartesian(_CENTER_LLH)
    east, north, up = (direction(_CENTER_LLH) for direction in (sarkit.wgs84.east, sarkit.wgs84.north, sarkit.wgs84.up))
    position = center + 500e3 * (up - east)
    velocity = 7e3 * north
    corners = center + np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) / 2 @ (height * east, width * north)
    root = lxml.etree.Element("{urn:SICD:1.3.0}SICD")
    sarkit.sicd.ElementWrapper(root).update(
        CollectionInfo={"CollectorName": "sweep", "CoreName": "sweep", "CollectType": "MONOSTATIC"},
        ImageData={
            "PixelType": "RE16I_IM16I",
            "NumRows": height,
            "NumCols": width,
            "FirstRow": 0,
            "FirstCol": 0,
            "SCPPixel": (height // 2, width // 2),
        },
        GeoData={
            "SCP": {"ECF": center, "LLH": _CENTER_LLH},
            "ImageCorners": sarkit.wgs84.cartesian_to_geodetic(corners)[:, :2],
        },
        Grid={
            "Type": "PLANE",
            "TimeCOAPoly": [[0.0]],
            "Row": {"UVectECF": east, "SS": 1.0},
            "Col": {"UVectECF": north, "SS": 1.0},
        },
        Timeline={"CollectStart": datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)},
        Position={"ARPPoly": [position, velocity]},
        ImageFormation={"ImageFormAlgo": "OTHER"},
        SCPCOA={"SCPTime": 0.0, "ARPPos": position, "ARPVel": velocity, "SideOfTrack": "R", "GrazeAng": 45.0},
    )
    security = {"security": {"clas": "U"}}
    metadata = sarkit.sicd.NitfMetadata(
        xmltree=root.getroottree(),
        file_header_part={"ostaid": "sweep", **security},
        im_subheader_part={"isorce": "sweep", **security},
        de_subheader_part=security,
    )
    pixels = np.zeros(amplitudes.shape, sarkit.sicd.PIXEL_TYPES["RE16I_IM16I"]["dtype"])
    pixels["real"] = amplitudes
    # The writer warns that the metadata lacks elements that the schema requires.
    with (
        warnings.catch_warnings(action="ignore"),
        path.open("wb") as file,
        sarkit.sicd.NitfWriter(file, metadata) as writer,
    ):
        writer.write_image(pixels)
    return path
