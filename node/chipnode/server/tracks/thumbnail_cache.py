"""The cache of each object's best chips."""

from msgspec import Struct

from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.thumbnails import THUMBNAIL_SIDE, encode_thumbnail
from chipnode.utils.expiring_dict import ExpiringDict

MAX_THUMBNAIL_BYTES = 32 << 20
"""The capacity of the thumbnail cache: 2,000 chips of 128×128 bytes, or 6,000 of their PNGs."""
_THUMBNAIL_OVERHEAD_BYTES = 500
"""Python's memory overhead per cache entry. Counting it also bounds the number of very small images."""


class CachedThumbnail(Struct, gc=False):
    """A chip or its PNG. Encoding is deferred until it is sent, as most chips are replaced before that."""

    score: float
    image: ImageArray | bytes

    @property
    def size_bytes(self) -> int:
        """The memory that this entry uses, including its overhead."""
        return _THUMBNAIL_OVERHEAD_BYTES + (len(self.image) if isinstance(self.image, bytes) else self.image.nbytes)


class ThumbnailCache:
    """An LRU cache of each object's highest-scoring image per label, limited to `max_bytes`.

    Images are stored per label so that an alert for a truck does not show the chip that was classified as a tank.
    They outlive their track, because the messages of ended tracks are resent.
    """

    def __init__(self, max_bytes: int = MAX_THUMBNAIL_BYTES) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._objects = ExpiringDict[str, dict[str | None, CachedThumbnail]]()

    def get_thumbnails(self, object_id: str) -> dict[str | None, CachedThumbnail]:
        """Return the cached thumbnails of `object_id` by label; empty if there are none."""
        return self._objects.get(object_id, {})

    def try_add(self, object_id: str, label: str | None, score: float, image: ImageArray | bytes) -> bool:
        """Cache `image` under `(object_id, label)` if `score` exceeds the cached score. Return `True` if stored."""
        thumbnails = self._objects.touch(object_id)
        if thumbnails and (cached := thumbnails.get(label)) and cached.score >= score:
            return False
        if not isinstance(image, bytes):
            # Without a copy, the view would keep the chip's whole message in memory.
            stride = max(1, max(image.shape) // THUMBNAIL_SIDE)
            image = image[::stride, ::stride].copy()
        self._store_thumbnail(object_id, label, CachedThumbnail(score, image))
        return True

    def get_png(self, object_id: str, label: str | None) -> bytes | None:
        """Return the object's PNG for `label`, or else for any other label, or `None` if it has no image."""
        if not (thumbnails := self.get_thumbnails(object_id)):
            return None
        label = label if label in thumbnails else next(iter(thumbnails))
        cached = thumbnails[label]
        png = cached.image if isinstance(cached.image, bytes) else encode_thumbnail(cached.image)
        self._store_thumbnail(object_id, label, CachedThumbnail(cached.score, png))
        return png

    def discard(self, object_id: str) -> None:
        """Remove the thumbnails of `object_id`, if there are any."""
        self.size_bytes -= sum(cached.size_bytes for cached in (self._objects.pop(object_id) or {}).values())

    def _store_thumbnail(self, object_id: str, label: str | None, entry: CachedThumbnail) -> None:
        if (thumbnails := self._objects.touch(object_id)) is None:
            thumbnails = {}
            self._objects.put(object_id, thumbnails)
        self.size_bytes += entry.size_bytes - (thumbnails[label].size_bytes if label in thumbnails else 0)
        thumbnails[label] = entry
        while self.size_bytes > self._max_bytes:
            self.discard(next(iter(self._objects)))
