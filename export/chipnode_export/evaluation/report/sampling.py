"""Selection and encoding of the few images that a report shows."""

import base64
from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.thumbnails import encode_thumbnail

MAX_THUMBNAILS = 24
"""The maximum number of images in one gallery."""
_THUMBNAIL_SIDE = 192
"""The maximum width and height of a thumbnail, in pixels."""


def interleave_by_key[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[T]:
    """Return `items` in round-robin order over their keys: the first with each key, then the second, and so on."""
    key_counts = Counter[Hashable]()

    def compute_rank(item: T) -> int:
        key_counts[key := get_key(item)] += 1
        return key_counts[key]

    return sorted(items, key=compute_rank)


def encode_data_url(image: ImageArray) -> str:
    """Return a contrast-stretched thumbnail of `image`, as a data URL."""
    return f"data:image/png;base64,{base64.b64encode(encode_thumbnail(image, _THUMBNAIL_SIDE)).decode()}"
