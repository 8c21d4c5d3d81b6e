"""The page's status bar, which lists the most severe conditions first."""

from collections import Counter
from collections.abc import Iterable, Sequence

from chipnode.web.server import JsonObject

_MAX_LISTED_NAMES = 3
"""The maximum number of names in one item. The tables list the rest."""
_NOUN_BY_KIND = {"node": "node", "upstream": "node", "fuse": "fusion service", "detect": "detector"}


def build_summary(nodes: Sequence[JsonObject], cameras: Sequence[JsonObject], has_history_problem: bool) -> JsonObject:
    """Summarize the state.

    Args:
        nodes: The nodes' cards.
        cameras: The cameras' tiles.
        has_history_problem: Whether events may be missing.

    Returns:
        `level`, which is `ok`, `warning` or `alarm`; and the `items` of the text.
    """
    silent_items = [
        item
        for noun in dict.fromkeys(_NOUN_BY_KIND.values())
        for item in _list_names(
            f"silent {noun}",
            (node["name"] for node in nodes if node["state"] == "silent" and _NOUN_BY_KIND[node["kind"]] == noun),
        )
    ]
    live_nodes = [node for node in nodes if node["state"] == "live"]
    names_by_warning: dict[str | None, set[str]] = {"stale": set(), "failing": set(), "quiet": set()}
    for node in live_nodes:
        for sensor in node["sensors"]:
            names_by_warning.setdefault(sensor["warning"], set()).add(sensor["name"])
    problem_count = sum(len(node["problems"]) for node in live_nodes)
    warnings = [
        *_list_names("stale sensor", names_by_warning["stale"]),
        *_list_names("failing sensor", names_by_warning["failing"]),
        *_list_names("unlabelled camera", (camera["sensor"] for camera in cameras if camera["lacks_labels"])),
        *([_format_count(problem_count, "problem")] if problem_count else ()),
        *(["events may be missing"] if has_history_problem else ()),
    ]
    if silent_items:
        return {"level": "alarm", "items": [*silent_items, *warnings]}
    if not live_nodes:
        return {"level": "warning", "items": ["Connecting…"]}
    live_counts = Counter(_NOUN_BY_KIND[node["kind"]] for node in live_nodes)
    live_text = " and ".join(_format_count(count, noun) for noun, count in live_counts.items())
    # A camera with no object in view sends no chips, so a quiet sensor is listed but does not raise the level.
    items = [f"{live_text} live", *warnings, *_list_names("quiet sensor", names_by_warning["quiet"])]
    return {"level": "warning" if warnings else "ok", "items": items}


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _list_names(noun: str, names: Iterable[str]) -> list[str]:
    """Return one item such as `5 stale sensors: a, b, c and 2 more`, or none if `names` is empty."""
    if not (sorted_names := sorted(names)):
        return []
    omitted_count = len(sorted_names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return [f"{_format_count(len(sorted_names), noun)}: {', '.join(sorted_names[:_MAX_LISTED_NAMES])}{suffix}"]
