"""The size of an annotated image, in the orientation in which it is decoded."""

import io
from pathlib import Path

import imagesize

from chipnode.files.formats import opencv, tiff
from chipnode.files.images import read_magic, read_scene, translate_read_errors
from chipnode.utils.errors import ChipnodeError


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height of the array that `read_scene` decodes, from the header where that is enough.

    Raises:
        ChipnodeError: The file is not a readable image.
    """
    with translate_read_errors(path):
        width, height = _read_header_size(path)
    if min(width, height) < 1:
        height, width = read_scene(path, (1,)).shape[:2]
    return width, height


def check_stated_size(path: Path, width: float, height: float, source: str | Path) -> None:
    """Check that the image size in an annotation file is that of the image.

    A mismatch is not scaled away: either the image was resized after annotation, or only the stated size is wrong.

    Args:
        path: The image file.
        width: The stated width. Annotation tools write 0 for an unknown size, which is not checked.
        height: The stated height.
        source: The annotation file, for the error message.

    Raises:
        ChipnodeError: The sizes differ, or the image is unreadable.
    """
    if not (width > 0 and height > 0) or (actual := read_image_size(path)) == (width, height):
        return
    cause = "rotated, as by an EXIF orientation" if actual == (height, width) else "resized"
    raise ChipnodeError(
        f"{source} states {width:g}×{height:g} pixels for {path}, which has {actual[0]}×{actual[1]}; if the image was "
        f"{cause}, restore the annotated image or transform the boxes, and otherwise correct the stated size"
    )


def _read_header_size(path: Path) -> tuple[int, int]:
    """Return the size in the header, or `(-1, -1)` if the decoded size may differ from it."""
    size: tuple[int, int] = (-1, -1)
    with path.open("rb") as file:
        magic = read_magic(file)
        if magic.startswith(tiff.MAGIC):
            size = imagesize.get(file)
        elif magic.startswith((opencv.JPEG_MAGIC, opencv.PNG_MAGIC)):
            content = file.read()
            # imagesize ignores a PNG's orientation, and a radiometric JPEG's counts have a size of their own.
            if b"eXIf" not in content and b"FLIR\0" not in content:
                size = imagesize.get(io.BytesIO(content))
    return size
