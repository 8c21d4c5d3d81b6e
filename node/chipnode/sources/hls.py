"""The requests of an HLS stream over HTTPS. FFmpeg would apply its `ca_file` only to the first of them."""

import base64
import http.client
import io
import ssl
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import unquote, urlsplit

from chipnode.files.video.reader import CERTIFICATE_ERROR

_MAX_RESPONSE_BYTES = 256 << 20


class HlsDownloader:
    """A client for the playlists and segments of one stream.

    Args:
        ca_file: The PEM file of the CAs that verify the server.
        timeout_s: The timeout of each socket operation.

    Attributes:
        error: The cause of the latest request's failure, or `None` if it succeeded. It quotes no URL.
    """

    def __init__(self, ca_file: Path | None, timeout_s: float) -> None:
        context = ssl.create_default_context(cafile=ca_file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # FFmpeg accepts private CAs that lack some extensions.
        # Unlike `build_opener`, this list has no handler with which a playlist could open a local file.
        self._opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.HTTPSHandler(context=context),
            urllib.request.HTTPHandler(),
            urllib.request.UnknownHandler(),
            urllib.request.HTTPCookieProcessor(),
            urllib.request.HTTPRedirectHandler(),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.HTTPDefaultErrorHandler(),
        ):
            self._opener.add_handler(handler)
        self._timeout_s = timeout_s
        self.error: str | None = None

    def download(self, url: str, _flags: int, _options: dict[str, str]) -> io.BytesIO:
        """Return the content of `url`, as PyAV's `io_open`. On failure, set `error` and return no bytes."""
        try:
            with self._opener.open(_build_request(url), timeout=self._timeout_s) as response:
                content = response.read(_MAX_RESPONSE_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.error = _describe_error(error)
            return io.BytesIO()
        self.error = None
        return io.BytesIO(content)


def _build_request(url: str) -> urllib.request.Request:
    parts = urlsplit(url)
    userinfo, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if userinfo:
        credentials = base64.b64encode(unquote(userinfo).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    return request


def _describe_error(error: Exception) -> str:
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        return f"it responds with HTTP status {error.code}"
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return CERTIFICATE_ERROR
    return getattr(cause, "strerror", None) or type(cause).__name__
