"""The error limits that a user sets, and their defaults. See docs/concepts/error-limits.md."""

from typing import Annotated, Self

from msgspec import Meta, Struct

from chipnode.utils.errors import ChipnodeError

ErrorLimit = Annotated[float, Meta(gt=0, le=1)]

DEFAULT_MAX_WRONG = 0.05
DEFAULT_MAX_UNKNOWN = 0.3
DEFAULT_ACCEPT = 0.97
"""The default of `accept`. Rejecting the 3% of known chips that score lowest also rejects noise and clutter."""


class ErrorLimits(Struct, frozen=True):
    """Constraints on threshold selection.

    Coverage is maximized subject to `max_wrong`, `max_unknown` and `accept`, each in (0, 1]; 1 disables a constraint.
    """

    max_wrong: float = DEFAULT_MAX_WRONG
    """The maximum error rate of each predicted label, on chips of known classes."""
    max_unknown: float = DEFAULT_MAX_UNKNOWN
    """The maximum fraction of unknown samples that get a label."""
    accept: float = DEFAULT_ACCEPT
    """The maximum fraction of known chips that get a label."""

    @classmethod
    def from_options(cls, max_wrong: float | None, max_unknown: float | None, accept: float | None) -> Self:
        """Create limits from a user's options.

        A limit that is `None` takes its default, or is disabled if `accept` is set.

        Raises:
            ChipnodeError: A limit is outside (0, 1].
        """
        for name, value in ("max_wrong", max_wrong), ("max_unknown", max_unknown), ("accept", accept):
            if value is not None and not 0 < value <= 1:
                raise ChipnodeError(f"{name} is {value}; pass a fraction in (0, 1], such as 0.05 for 5%")
        if accept is None:
            return cls(max_wrong or DEFAULT_MAX_WRONG, max_unknown or DEFAULT_MAX_UNKNOWN)
        return cls(max_wrong or 1.0, max_unknown or 1.0, accept)

    def format_options(self) -> str:
        """Format the limits as command-line options of `train` and `calibrate`."""
        error_options = f"--max-wrong {self.max_wrong:g} --max-unknown {self.max_unknown:g}"
        if self.max_wrong == self.max_unknown == 1:
            return f"--accept {self.accept:g}"
        return error_options if self.accept == DEFAULT_ACCEPT else f"{error_options} --accept {self.accept:g}"
