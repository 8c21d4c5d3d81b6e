"""Parsing of `--host-name`."""

import re
from collections.abc import Iterable

from chipnode.utils.errors import ChipnodeError

_HOST_NAME = re.compile(r"(\*|(?:\*\.)?[\w-]+(?:\.[\w-]+)*\.?|\[[0-9a-f:.]+\])(?::\d{1,5})?", re.ASCII | re.IGNORECASE)


def parse_host_names(values: Iterable[str]) -> list[str]:
    """Return the pattern that matches the `Host` header for each of `values`.

    Args:
        values: Each is a name or an address as in a URL, `*.DOMAIN` or `*`. A port is dropped, as it is not checked.

    Raises:
        ChipnodeError: No `Host` header can match a value.
    """
    patterns = []
    for value in values:
        if not (match := _HOST_NAME.fullmatch(value)):
            raise ChipnodeError(
                f"--host-name {value!r} is invalid; pass an ASCII name such as gate.local, a pattern such as "
                "*.example.com, or an address such as 192.0.2.7 or [2001:db8::7]"
            )
        patterns.append(match[1])
    return patterns
