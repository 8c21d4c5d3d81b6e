"""URL redaction. Only a URL's scheme, host, port and path may appear in any output."""

import logging
import re
import sys
from collections.abc import Iterable

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+]+:/+"
"""A scheme and its separator. `pathlib.Path` collapses the two slashes into one."""

_NO_USERINFO = re.compile(r"([\w-]+(\.[\w-]+)+|\d+(\.\d+){3}:\d+)/|[\w.-]+/[^?#@]*\?\w+=")
"""Prefixes that can only be a host and a path, so that any later @ belongs to the path or the query.

A name and a port are not such a prefix: `admin:12/x?k=v@cam` may be a user, the password `12/x?k=v` and a host.
"""

_USERINFO = re.compile(r"[^:/?#@\[]*:(?!\d*[/?#])[^@=]*@")
"""A prefix that can only be `user:password@`, because no port number follows its colon."""

_PARAMETERS_START = re.compile(r"[?#]|/[^?#=;]*[=;]")
"""The start of a query, a fragment or path parameters. Some cameras take `/user=NAME&password=TEXT` as a path."""

_HOST_AND_PORT = re.compile(r"(\[[^]]*\]|[^:/]+)(:(\d*|\*|PORT\]?))?(/|$)")
"""A valid authority. `PORT` is the placeholder in usage hints."""

_URL_IN_TEXT = re.compile(
    rf"""(?<="){_SCHEME}.*?(?="[].,;:)]*(\s|$))|(?<='){_SCHEME}.*?(?='[].,;:)]*(\s|$))"""
    rf"""|\b{_SCHEME}\S*?(?=["'`]?[.,;:)]?(\s|$))"""
)
"""A URL up to its closing quote or, if it is unquoted, up to whitespace and trailing punctuation."""

REDACTED = "[redacted]"
"""The replacement for a host and path that cannot be distinguished from credentials."""


def redact_url(url: str) -> str:
    """Remove the userinfo, query, fragment and path parameters of a URL.

    Passwords often contain unescaped delimiters, which make a URL ambiguous. So `urlsplit` is not used: text is kept
    only if it follows every @ that may end the userinfo, and precedes every delimiter that may start a query.

    Args:
        url: One URL. Its scheme may be missing.

    Returns:
        The scheme, host, port and path; or the scheme and `REDACTED`, if the host is ambiguous.
    """
    scheme = match[0] if (match := re.match(_SCHEME, url)) else ""
    address = url.removeprefix(scheme)
    if scheme.startswith("ipc:") or not address:
        return url
    has_no_userinfo = _NO_USERINFO.match(address)
    if userinfo := _USERINFO.match(address):
        address = address[userinfo.end() :]
    start = 0 if has_no_userinfo else address.rfind("@") + 1
    end = parameters.end() - 1 if (parameters := _PARAMETERS_START.search(address)) else len(address)
    location = address[start:end]
    return scheme + (location if _HOST_AND_PORT.match(location) else REDACTED)


def redact_urls_in_text(text: str, option_values: Iterable[str] = ()) -> str:
    """Apply `redact_url` to every URL in a log or error message.

    Args:
        text: A message, which may quote command-line arguments.
        option_values: Other values that it may quote, such as those of a config file.

    Returns:
        The message with each URL redacted.
    """
    # The pattern alone would miss a URL that has no scheme, and would end an unquoted one at a space in its password.
    for argument in (*sys.argv, *option_values):
        if address := argument.partition("://")[2].strip("/ "):
            text = text.replace(address, re.sub(r"\s", "%20", address))
        elif re.match(r"[^/:]+:.*@", argument):
            text = text.replace(argument, redact_url(argument))
    return _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), text)


class RedactingFormatter(logging.Formatter):
    """A log formatter that redacts every URL, including those in records from libraries."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the formatted `record`, with `redact_urls_in_text` applied."""
        return redact_urls_in_text(super().format(record))
