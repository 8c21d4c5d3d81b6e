"""A rate limit on repeated warnings."""

import time

from chipnode.utils.expiring_dict import ExpiringDict

_WARNING_INTERVAL_S = 600.0


class WarningLimiter:
    """A rate limit that lets each distinct warning be logged once per `_WARNING_INTERVAL_S`."""

    def __init__(self) -> None:
        self._recent_messages = ExpiringDict[str, None](timeout_s=_WARNING_INTERVAL_S)

    def should_log(self, message: str) -> bool:
        """Return `True` if `message` has not been logged within the interval, and record it as logged."""
        now = time.monotonic()
        self._recent_messages.evict(now)
        if is_new := message not in self._recent_messages:
            self._recent_messages.put(message, None, now)
        return is_new
