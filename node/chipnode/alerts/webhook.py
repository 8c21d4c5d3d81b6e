"""The webhook sink: one HTTP POST of JSON per event."""

import base64
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from string import punctuation
from urllib.parse import quote, unquote_to_bytes

from msgspec import json

from chipnode.alerts.credentials import compute_receiver_id, describe_failure, parse_url
from chipnode.alerts.events import Event
from chipnode.alerts.sink import DELIVERY_TIMEOUT_S, AlertSink, DeliveryError, RejectedError
from chipnode.alerts.tls import create_tls_context
from chipnode.utils.errors import ChipnodeError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_REJECTION_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.CONFLICT,
    HTTPStatus.CONTENT_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_CONTENT,
    HTTPStatus.INTERNAL_SERVER_ERROR,
)
"""The HTTP statuses that an event's content can cause. Any other failure applies to all events."""
_MIN_RESPONSE_TIMEOUT_S = 30.0
"""The initial response timeout. It doubles each time that it expires, up to `_MAX_RESPONSE_TIMEOUT_S`."""
_MAX_RESPONSE_TIMEOUT_S = 300.0
_MAX_RETRY_AFTER_S = 3600.0
"""The longest `Retry-After` delay that is obeyed, so that one wrong header cannot stop delivery indefinitely."""


class WebhookSink(AlertSink):
    """A sink that posts each event to a URL.

    Any 2xx response accepts the event. Redirects are not followed, because they could send the token to another host.

    Args:
        url: An HTTP or HTTPS URL. Credentials in it are sent by basic authentication, unless `token` is set.
        token: A bearer token, or `None`.
        ca_file: PEM certificates to trust in addition to the system's, if the scheme is `https`.

    Raises:
        ChipnodeError: `url` or `ca_file` is invalid.
    """

    def __init__(self, url: str, token: str | None = None, ca_file: Path | None = None) -> None:
        self._url, self.name = parse_url(url, "--webhook", _DEFAULT_PORTS)
        self._host = self.name.partition("://")[2]
        host_name = self._url.hostname or ""
        self._tls_context = create_tls_context(ca_file, host_name) if self._url.scheme == "https" else None
        self._response_timeout_s = _MIN_RESPONSE_TIMEOUT_S
        self._request_target = quote(
            (self._url.path or "/") + "?" * bool(self._url.query) + self._url.query, punctuation
        )
        # The id omits the credentials, so that correcting a password keeps the backlog.
        port = self._url.port or _DEFAULT_PORTS[self._url.scheme]
        self.id = compute_receiver_id(f"{self._url.scheme}://{host_name}:{port}{self._request_target}")
        self._headers = {"Content-Type": b"application/json", "User-Agent": b"chipnode"}
        if token:
            self._headers["Authorization"] = b"Bearer " + token.encode()
        elif self._url.username is not None:
            credentials = unquote_to_bytes(f"{self._url.username}:{self._url.password or ''}")
            self._headers["Authorization"] = b"Basic " + base64.b64encode(credentials)

    def deliver(self, event: Event) -> None:
        """POST `event` as JSON, with its id in the `Idempotency-Key` header.

        Raises:
            RejectedError: The response status is in `_REJECTION_STATUSES`, or the server connects but does not respond.
            DeliveryError: The server is unreachable, requests a delay, or responds with any other status outside 2xx.
        """
        with closing(self._connect()) as connection, self._post_event(connection, event) as response:
            status = response.status
            retry_after_s = _parse_retry_after(response.getheader("Retry-After", ""))
        if 200 <= status < 300:
            return
        hint = "; redirects are not followed, so pass the final URL to --webhook" if 300 <= status < 400 else ""
        message = f"received HTTP {status}{hint}"
        if status in _REJECTION_STATUSES and not retry_after_s:
            raise RejectedError(message, is_too_large=status == HTTPStatus.CONTENT_TOO_LARGE or None)
        raise DeliveryError(message, retry_after_s=retry_after_s)

    def _connect(self) -> HTTPConnection:
        try:
            connection = (
                HTTPSConnection(self._host, timeout=DELIVERY_TIMEOUT_S, context=self._tls_context)
                if self._tls_context
                else HTTPConnection(self._host, timeout=DELIVERY_TIMEOUT_S)
            )
            connection.connect()
        except (OSError, HTTPException) as error:
            raise DeliveryError(describe_failure(error)) from None
        connection.sock.settimeout(self._response_timeout_s)
        return connection

    def _post_event(self, connection: HTTPConnection, event: Event) -> HTTPResponse:
        headers = self._headers | {"Idempotency-Key": quote(event.id).encode()}
        try:
            with suppress(ConnectionError):  # A server may respond, and close, before it has read a large body.
                connection.request("POST", self._request_target, json.encode(event), headers)
            return connection.getresponse()
        except TimeoutError:
            timeout_s = self._response_timeout_s
            self._response_timeout_s = min(2 * timeout_s, _MAX_RESPONSE_TIMEOUT_S)
            raise RejectedError(f"no response within {timeout_s:g} s") from None
        except (OSError, HTTPException) as error:
            raise RejectedError(describe_failure(error)) from None


def _parse_retry_after(value: str) -> float:
    """Convert a `Retry-After` header, in seconds or as a date, to a delay. An invalid or empty `value` gives 0."""
    delay_s = 0.0
    with suppress(ValueError, OverflowError):
        delay_s = mktime_tz(date) - time.time() if (date := parsedate_tz(value)) else float(value)
    return min(delay_s, _MAX_RETRY_AFTER_S) if delay_s > 0 else 0.0


def create_webhook_sinks(
    urls: Sequence[str], token: str | None = None, ca_file: Path | None = None
) -> list[WebhookSink]:
    """Create one sink per distinct URL.

    Args:
        urls: The values of `--webhook`.
        token: A bearer token for all of them, or `None`.
        ca_file: PEM certificates to trust for HTTPS, in addition to the system's.

    Returns:
        Sinks with unique names. A name omits the URL's path, which is often a secret, so duplicates are numbered.

    Raises:
        ChipnodeError: A URL or `ca_file` is invalid, or `token` is set and the URLs have different origins.
    """
    sinks = list({(sink := WebhookSink(url, token, ca_file)).id: sink for url in urls}.values())
    names = [sink.name for sink in sinks]
    if token and len({*names}) > 1:
        raise ChipnodeError(
            f"the webhook token would be sent to several servers ({', '.join(dict.fromkeys(names))}); "
            "put each server's credentials in its --webhook URL instead"
        )
    for index, sink in enumerate(sinks):
        if duplicate_count := names[:index].count(sink.name):
            sink.name += f" #{duplicate_count + 1}"
    return sinks
