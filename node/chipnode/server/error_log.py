"""Logging of internal errors: exceptions caused by a bug in the node, not by its input."""

import logging
import traceback

from chipnode.protocol.validation import MAX_DETAIL_LENGTH

log = logging.getLogger(__name__)


class InternalErrorLog:
    """A log of unexpected exceptions, deduplicated by exception type and source line.

    Args:
        problems: The node's status problems. The last logged error is stored under the key `internal_error`.
    """

    def __init__(self, problems: dict[str, str]) -> None:
        self._problems = problems
        self._logged_origins: set[tuple[type, int, str]] = set()

    def log_error(self, error: Exception) -> str:
        """Log `error` unless it is a duplicate, and return a description for a decision's `detail`."""
        description = f"internal error (see the node's log for the traceback): {type(error).__name__}: {error}"
        description = description[:MAX_DETAIL_LENGTH]
        *_, (frame, line_number) = traceback.walk_tb(error.__traceback__)
        if (origin := (type(error), line_number, frame.f_code.co_filename)) not in self._logged_origins:
            self._logged_origins.add(origin)
            self._problems["internal_error"] = description
            log.error("internal error (logged only once); the node continues. Please report it", exc_info=error)
        return description
