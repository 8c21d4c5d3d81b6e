"""The georeference of a SICD image, from its collection geometry. It needs the extra `sicd`."""

import io
from typing import Any

import lxml.etree
import numpy as np
import sarkit.sicd
import sarkit.wgs84

from chipnode.geometry.georeference import Georeference, build_pixel_grid
from chipnode.imaging.arrays import FloatArray

_CONTROL_GRID_SIDE = 9
"""The number of control points along each side of a drawn copy, as GeoTIFF cannot store radar geometry."""


class SicdGeoreference(Georeference):
    """The projection of a SICD image onto the surface with the ellipsoid height of its scene centre point.

    Args:
        xml_tree: The SICD metadata, as an lxml tree.
    """

    def __init__(self, xml_tree: Any) -> None:
        self._xml: bytes = lxml.etree.tostring(xml_tree)
        self._height_m = float(xml_tree.findtext("{*}GeoData/{*}SCP/{*}LLH/{*}HAE"))
        first_index = [int(xml_tree.findtext(f"{{*}}ImageData/{{*}}{name}")) for name in ("FirstRow", "FirstCol")]
        # SICD's indices refer to pixel centres in the full image, of which the file may be a part.
        self._corner_index = np.array(first_index) - 0.5

    def project_to_wgs84(self, pixels: FloatArray) -> FloatArray:
        tree = self._parse_xml()
        grid_points = sarkit.sicd.rowcol_to_xrowycol(tree, pixels[:, ::-1] + self._corner_index)
        with np.errstate(invalid="ignore"):
            cartesian, _, _ = sarkit.sicd.image_to_constant_hae_surface(tree, grid_points, self._height_m)
            lon_lat: FloatArray = sarkit.wgs84.cartesian_to_geodetic(cartesian)[:, 1::-1]
        return lon_lat

    def project_to_pixels(self, lon_lat: FloatArray) -> FloatArray:
        tree = self._parse_xml()
        geodetic = np.column_stack([lon_lat[:, ::-1], np.full(len(lon_lat), self._height_m)])
        grid_points, _, _ = sarkit.sicd.scene_to_image(tree, sarkit.wgs84.geodetic_to_cartesian(geodetic))
        pixels: FloatArray = (sarkit.sicd.xrowycol_to_rowcol(tree, grid_points) - self._corner_index)[:, ::-1]
        return pixels

    def build_profile(self, size: tuple[int, int], scene_size: tuple[int, int]) -> dict[str, Any]:
        from chipnode.geometry.georeference_raster import WGS84, ControlPointGeoreference

        pixels = build_pixel_grid(scene_size, _CONTROL_GRID_SIDE)
        return ControlPointGeoreference(WGS84, pixels, self.project_to_wgs84(pixels)).build_profile(size, scene_size)

    def _parse_xml(self) -> Any:
        """Return the metadata as a tree, which is not stored because it cannot be pickled."""
        return lxml.etree.parse(io.BytesIO(self._xml))
