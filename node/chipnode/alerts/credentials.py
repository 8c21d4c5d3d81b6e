"""Handling of the sinks' URLs and secrets, so that no log, error message or id reveals a credential."""

import hashlib
import os
import ssl
from collections.abc import Collection
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from chipnode.utils.errors import ChipnodeError
from chipnode.utils.urls import redact_url


def parse_url(url: str, option: str, schemes: Collection[str]) -> tuple[SplitResult, str]:
    """Parse and validate a sink's URL.

    Args:
        url: The URL, which may contain credentials.
        option: The command-line option to name in an error.
        schemes: The accepted schemes.

    Returns:
        The URL's components, and its origin (scheme, host and port), which is safe to log.

    Raises:
        ChipnodeError: `url` is invalid. The message omits it, because it may contain a secret.
    """
    try:
        parts = urlsplit(url.strip())
        # An unescaped / ? or # in a password terminates the host, so part of the password would parse as the port.
        is_valid = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0 and not parts.fragment
        (parts.hostname or "").encode("idna")
        origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        is_valid &= redact_url(parts.geturl()).startswith(origin)
    except ValueError:
        is_valid = False
    if not is_valid or " " in parts.netloc:
        expected_formats = " or ".join(f"{scheme}://HOST[:PORT]/PATH" for scheme in schemes)
        raise ChipnodeError(
            f"invalid URL for {option}: expected {expected_formats}; "
            "percent-encode @ : / ? and # in the credentials, and @ in the path or query"
        )
    return parts, origin


def read_secret(path: Path | None, variable_name: str) -> str | None:
    """Read a password or token.

    Args:
        path: The file that contains it, or `None` to read the environment.
        variable_name: The environment variable to read if `path` is `None`.

    Returns:
        The secret, or `None` if `path` is `None` and the variable is unset or empty.

    Raises:
        ChipnodeError: The secret is not one non-empty line of printable UTF-8.
        OSError: `path` cannot be read.
    """
    secret = path.read_text("utf-8-sig", "replace").rstrip("\r\n") if path else os.environ.get(variable_name) or None
    if secret is not None and not (secret and secret.isprintable() and "\ufffd" not in secret):
        raise ChipnodeError(f"{path or variable_name} must contain only the secret, as one line of UTF-8 text")
    return secret


def compute_receiver_id(address: str) -> str:
    """Return a short id for the destination `address`. A slow, truncated hash protects any secret in it."""
    return hashlib.scrypt(address.encode(), salt=b"chipnode receiver", n=2**13, r=8, p=1, dklen=4).hex()


def describe_failure(error: Exception) -> str:
    """Return a loggable description of `error`.

    Only an `OSError` is quoted. Other errors are described by their type, because their text may contain a secret.
    """
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = "check the URL's host, and that --ca-file has any private CA"
        return f"certificate verification failed ({error.verify_message}); {hint}"
    return (error.strerror or str(error)) if isinstance(error, OSError) else type(error).__name__
