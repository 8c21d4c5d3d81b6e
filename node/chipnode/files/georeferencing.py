"""Reading a scene's georeference, from GeoTIFF tags, GDAL's sidecar files or SICD metadata, and writing it."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from chipnode.files.formats import opencv, sicd, tiff
from chipnode.files.formats.bands import build_orientation_matrix
from chipnode.files.images import read_magic, translate_read_errors
from chipnode.geometry.georeference import Georeference
from chipnode.imaging.arrays import ImageArray
from chipnode.utils.errors import ChipnodeError, require_extra

_GEOTIFF_TAGS = ("ModelTiepointTag", "ModelTransformationTag", "GeoKeyDirectoryTag")
_DRIVER_BY_MAGIC = {opencv.PNG_MAGIC: "PNG", opencv.JPEG_MAGIC: "JPEG"}
"""The formats besides TIFF whose georeference GDAL may keep in `NAME.aux.xml`."""


def read_georeference(path: Path) -> Georeference | None:
    """Read the georeference of the upright image that `read_scene` gives for `path`.

    Returns:
        `None` if the file states none, in which case no optional library is imported.

    Raises:
        ChipnodeError: The file is unreadable; or it states a georeference that is incomplete or invalid, or that needs
            an extra that is not installed.
    """
    if not path.is_file():  # A pipe can be read only once.
        return None
    has_sidecar = path.with_name(f"{path.name}.aux.xml").exists()
    with translate_read_errors(f"the georeference of {path}"), path.open("rb") as file:
        header = read_magic(file)
        if header.startswith(sicd.MAGIC):
            with sicd.parse_sicd(file) as reader:
                from chipnode.geometry.georeference_sicd import SicdGeoreference

                return _check_on_earth(SicdGeoreference(reader.metadata.xmltree), (0, 0))
        if header.startswith(tiff.MAGIC):
            with tiff.parse_tiff(file) as page:
                has_tags = any(name in page.tags for name in _GEOTIFF_TAGS)
                orientation = tiff.get_orientation(page)
            return _read_with_gdal(path, "GTiff", orientation) if has_tags or has_sidecar else None
        driver = next((driver for magic, driver in _DRIVER_BY_MAGIC.items() if header.startswith(magic)), None)
        if not (driver and has_sidecar):
            return None
        return _read_with_gdal(path, driver, opencv.read_orientation(file.read()))


def encode_geotiff(bgr: ImageArray, georeference: Georeference, scene_size: tuple[int, int]) -> bytes:
    """Encode an image of a scene as an RGB GeoTIFF. It needs the extra `geo`.

    Args:
        bgr: A uint8 image `[h, w, 3]` of the whole scene, at any scale.
        georeference: The scene's georeference.
        scene_size: The scene's width and height.

    Returns:
        The file's content.
    """
    from rasterio.io import MemoryFile

    height, width = bgr.shape[:2]
    profile = georeference.build_profile((width, height), scene_size)
    options = {"photometric": "RGB", "tiled": True, "compress": "deflate", "zlevel": 1}
    with MemoryFile() as file:
        with file.open("GTiff", width, height, count=3, dtype="uint8", **profile, **options) as dataset:
            dataset.write(np.moveaxis(bgr[..., ::-1], 2, 0))
        return bytes(file.getbuffer())


def _read_with_gdal(path: Path, driver: str, orientation: int) -> Georeference | None:
    require_extra("geo", "a georeferenced scene")
    import rasterio
    from rasterio._err import CPLE_BaseError

    from chipnode.geometry.georeference_raster import AffineGeoreference, ControlPointGeoreference, apply_matrix

    try:
        # A fixed driver and an absolute path keep GDAL from following a URL or a virtual file's references.
        with warnings.catch_warnings(action="ignore"), rasterio.open(path.absolute(), driver=driver) as dataset:
            crs = dataset.crs
            matrix = np.reshape(tuple(dataset.transform), (3, 3))
            control_points, control_crs = dataset.gcps
            stored_shape = dataset.shape
        # GDAL ignores the orientation tag, so its coordinates refer to the stored pixels.
        to_stored = build_orientation_matrix(stored_shape, orientation)
        to_upright = np.linalg.inv(to_stored)
        stored_center = np.array([stored_shape[::-1]]) / 2
        has_transform = not np.array_equal(np.abs(matrix), np.eye(3))
        georeference: Georeference
        if has_transform and crs:
            if not abs(np.linalg.det(matrix)) > 0:
                raise ChipnodeError("its pixels have no area; correct the transform with `gdal_edit.py -a_ullr`")
            georeference = AffineGeoreference(crs, matrix @ to_stored, apply_matrix(matrix, stored_center).item(0))
        elif control_points and control_crs:
            table = np.array([[point.col, point.row, point.x, point.y] for point in control_points])
            if min(np.linalg.matrix_rank(points - points[0]) for points in (table[:, :2], table[:, 2:])) < 2:
                raise ChipnodeError(f"its {len(table)} control points are collinear; add more with `gdal_edit.py -gcp`")
            georeference = ControlPointGeoreference(control_crs, apply_matrix(to_upright, table[:, :2]), table[:, 2:])
        elif has_transform or control_points:
            raise ChipnodeError("it has no coordinate reference system; assign one with `gdal_edit.py -a_srs`")
        else:
            return None
        return _check_on_earth(georeference, apply_matrix(to_upright, stored_center)[0].tolist())
    except (rasterio.errors.RasterioError, CPLE_BaseError) as error:
        raise ChipnodeError(f"GDAL reports: {error}; check the file with `gdalinfo`") from None


def _check_on_earth(georeference: Georeference, pixel: Sequence[float]) -> Georeference:
    if not np.isfinite(georeference.project_to_wgs84(np.array([pixel], np.float64))).all():
        raise ChipnodeError("its coordinates cannot be converted to WGS 84; check its CRS with `gdalinfo`")
    return georeference
