"""A client for the commands that serve a web page."""

import http.client
import json
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from tests.harness import CliProcess

STARTUP_TIMEOUT_S = 1200
"""`review` indexes its recording before it listens, which takes minutes for a million chips."""


@contextmanager
def open_page(*arguments):
    """Start `chipnode` with `arguments` on a free port. Yield the process, and a function that makes a JSON request."""

    def request_json(method, path, body=None):
        connection.request(method, path, body and json.dumps(body))
        content = (response := connection.getresponse()).read()
        assert response.status == 200, content
        return json.loads(content)

    with CliProcess(*arguments, "--http", 0) as server:
        server.timeout_s = STARTUP_TIMEOUT_S
        address = urlsplit(server.wait_for_event("http_listening")["url"]).netloc
        with closing(http.client.HTTPConnection(address)) as connection:
            yield server, request_json
