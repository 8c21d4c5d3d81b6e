"""The tutorial's commands run, and print what the page shows."""

import re
import shlex
from collections import Counter

from scripts.generate_references import REFERENCE_DIRECTORY
from tests.harness import run_cli

TUTORIAL_PATH = REFERENCE_DIRECTORY.parent / "tutorial" / "first-alert.md"


def count_normalized_lines(text):
    """Count the lines of `text`, ignoring spacing and the ids, times and measurements that vary between runs."""
    masked_text = re.sub(r"\b[0-9a-f]{12}\b|\d+(\.\d+)?", "N", text)
    return Counter(" ".join(line.split()) for line in masked_text.splitlines() if line.strip() not in ("", "..."))


def test_tutorial_commands_print_the_shown_output(tmp_path):
    blocks = re.findall(r"^```(console|toml)\n(.*?)^```", TUTORIAL_PATH.read_text(encoding="utf-8"), re.M | re.S)
    output_by_command = {}
    for language, text in blocks:
        first_line, _, remainder = text.partition("\n")
        if language == "console":
            arguments = shlex.split(first_line.removeprefix("$ chipnode "))
            result = run_cli(*arguments, cwd=tmp_path)
            output = result.stdout + result.stderr
            assert not count_normalized_lines(remainder) - count_normalized_lines(output), output
            output_by_command[arguments[0]] = output
        elif first_line.startswith("# "):
            (tmp_path / first_line.removeprefix("# ")).write_text(text)

    label_counts = Counter(re.findall(r" start +([a-z ]+),", output_by_command["run"]))
    assert 1 <= label_counts.pop("unknown object") <= 3
    assert label_counts == {"airplane": 1, "drone": 1, "helicopter": 1}
