"""Formatting of fractions in [0, 1] for tables and reports. `None` is an undefined fraction, such as 0 of 0 chips."""


def format_percent(fraction: float | None, decimals: int = 1) -> str:
    """Format `fraction` as a percentage with `decimals` decimal places, or as "n/a" if it is `None`.

    Only exactly 0 and 1 are formatted as 0% and 100%, so that rounding never implies none or all.
    """
    if fraction is None:
        return "n/a"
    resolution = 10 ** -(decimals + 2)
    return f"{fraction if fraction in (0, 1) else min(max(fraction, resolution), 1 - resolution):.{decimals}%}"


def compute_complement(fraction: float | None) -> float | None:
    """Return `1 − fraction`, such as the error rate for a precision, or `None` if `fraction` is `None`."""
    return None if fraction is None else 1 - fraction
