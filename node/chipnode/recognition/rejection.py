"""Human-readable explanations of rejected chips."""

from chipnode.recognition.cascade import CascadeResults, ResultCode
from chipnode.recognition.evidence import CLASSES
from chipnode.recognition.recognizer import Recognizer

_UNSCORED_EXPLANATIONS: dict[int, str] = {
    ResultCode.UNFAMILIAR: "The chip is blank: all its pixels have one value.",
    ResultCode.NOT_FINITE: "Some of its pixels are NaN or infinite.",
    ResultCode.DECIBELS: "Its values are negative, as decibels are, and the bundle was not trained with --scale db.",
    ResultCode.ONE_BAND: "It has one band, and the bundle takes two.",
    ResultCode.TWO_BANDS: "It has two bands, and the bundle takes one.",
    ResultCode.BUDGET: "Its budget expired before any level could run.",
}


def explain_rejection(recognizer: Recognizer, results: CascadeResults, row: int) -> str | None:
    """Explain why a chip was rejected.

    Args:
        recognizer: The recognizer that produced `results`.
        results: The cascade's results for a batch.
        row: The chip's index in the batch.

    Returns:
        Text with the failing value, its threshold and the cause, or `None` if the chip was accepted.
    """
    code = int(results.code[row])
    level = int(results.level[row])
    if code == ResultCode.SIZE_OUT_OF_RANGE and (side_range := recognizer.manifest.chip_side_range):
        return (
            f"Its longer side is outside the range of {side_range[0]} to {side_range[1]} pixels that the bundle takes."
        )
    if not level:
        return _UNSCORED_EXPLANATIONS[code]
    if code == ResultCode.RECOGNIZED:
        return None
    min_confidence, max_other = recognizer.policy.get_thresholds(level, bool(results.fused[row]))
    budget_suffix = " The remaining budget was too short for the next level." if code == ResultCode.BUDGET else ""
    if results.unfamiliar[row]:
        other_text, limit_text = _format_distinguishably(results.other[row], max_other)
        return (
            f'It is unlike the training chips: "none of these" has mass {other_text}, '
            f"and the limit is {limit_text}.{budget_suffix}"
        )
    if min_confidence == 1:
        return f"Level {level} accepts no chip under this bundle's error limits.{budget_suffix}"
    runner_up, best = (recognizer.classes[index] for index in results.masses[row, CLASSES].argsort()[-2:])
    class_threshold = recognizer.policy.get_class_threshold(int(results.best[row]))
    if class_threshold == 1:
        return f"Its best class is {best}, a label that this bundle's error limits never allow.{budget_suffix}"
    causes: dict[int, str] = {
        ResultCode.UNFAMILIAR: ": its similarity to the training chips is low",
        ResultCode.AMBIGUOUS: f": it could be {best} or {runner_up}",
        ResultCode.CONFLICT: ": the levels disagree",
    }
    confidence_text, threshold_text = _format_distinguishably(
        results.confidence[row], max(min_confidence, class_threshold)
    )
    subject = f"the label {best}" if class_threshold > min_confidence else f"level {level}"
    cause = causes.get(code, "")
    return f"Its confidence is {confidence_text}, and {subject} needs over {threshold_text}{cause}.{budget_suffix}"


def _format_distinguishably(value: float, threshold: float) -> tuple[str, str]:
    """Format `value` and `threshold` with the fewest decimals, from 2 to 8, at which they differ."""
    digits = next((digits for digits in range(2, 9) if round(value, digits) != round(threshold, digits)), 2)
    return f"{value:.{digits}f}", f"{threshold:.{digits}f}"
