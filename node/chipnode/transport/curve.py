"""CURVE keys. A key directory lets a process bind (as a server), connect (as a client), or both.

server.key_secret, allowed/*.key    to bind: the server's key pair, and the authorized clients' public keys
client.key_secret, remote.key       to connect: the client's key pair, and the server's public key
"""

import logging
import os
import re
import threading
from contextlib import suppress
from pathlib import Path

import zmq
import zmq.auth
from zmq.utils import z85

from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

SERVER_KEY_FILE = "server.key_secret"
ALLOWED_KEYS_DIRECTORY = "allowed"
CLIENT_KEY_FILE = "client.key_secret"
REMOTE_KEY_FILE = "remote.key"


def generate_keys(directory: Path, client: str | None = None) -> Path:
    """Create a key directory, or add a client to one. No key file is ever overwritten.

    Args:
        directory: The server's key directory.
        client: The name of a client to authorize, or `None` to create only the server's keys and a local client's.

    Returns:
        `directory`, or the new client's key directory.

    Raises:
        ChipnodeError: `client` is invalid or already exists, or it is `None` and `directory` already has keys.
    """
    if client is not None and not re.fullmatch(r"\w[\w.-]*", client):
        raise ChipnodeError(f"--client {client!r} is not a valid name; use letters, digits, dots and dashes")
    if not (directory / SERVER_KEY_FILE).exists():
        _write_certificate(directory / SERVER_KEY_FILE, *zmq.curve_keypair())
        if not (directory / CLIENT_KEY_FILE).exists():
            _add_client(directory, directory, "local")
    elif client is None:
        raise ChipnodeError(f"{directory} already has keys; add a client with --client NAME, or use another directory")
    return directory if client is None else _add_client(directory, directory / "clients" / client, client)


def read_key(directory: Path, name: str) -> tuple[bytes, bytes | None]:
    """Read the key file `name` in `directory`.

    Returns:
        The Z85-encoded public key, and the secret key or `None`.

    Raises:
        ChipnodeError: The file is unreadable or malformed.
    """
    try:
        public_key, secret_key = zmq.auth.load_certificate(directory / name)
        if len(public_key) != 40 or (name.endswith("_secret") and len(secret_key or b"") != 40):
            raise ValueError("expected a key of 40 characters")
    except (OSError, ValueError) as error:
        raise ChipnodeError(
            f"cannot read the key {directory / name} ({error}); generate keys with `chipnode keygen`"
        ) from None
    return public_key, secret_key


def _add_client(server_directory: Path, directory: Path, name: str) -> Path:
    if (server_directory / ALLOWED_KEYS_DIRECTORY / f"{name}.key").exists() or (directory / CLIENT_KEY_FILE).exists():
        raise ChipnodeError(f"{server_directory} already has a client named {name}; pass another --client name")
    public_key, secret_key = zmq.curve_keypair()
    _write_certificate(directory / CLIENT_KEY_FILE, public_key, secret_key)
    _write_certificate(directory / REMOTE_KEY_FILE, read_key(server_directory, SERVER_KEY_FILE)[0])
    _write_certificate(server_directory / ALLOWED_KEYS_DIRECTORY / f"{name}.key", public_key)
    return directory


def _write_certificate(path: Path, public_key: bytes, secret_key: bytes | None = None) -> None:
    """Write a ZeroMQ certificate with mode 0600. pyzmq's writer would briefly leave it readable by other users."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(b'metadata\ncurve\n    public-key = "%b"\n' % public_key)
        file.write(b'    secret-key = "%b"\n' % secret_key if secret_key else b"")


HANDSHAKE_TIMEOUT_MS = 5000
"""The time after which a server disconnects an unauthenticated client, and so a rejected client's retry interval."""

_ZAP_SUCCESS = b"200"
"""The ZAP status code for success."""
_ZAP_TEMPORARY_ERROR = b"300"
"""The ZAP status code for a rejected key. After 400 (authentication failure), ZeroMQ would never reconnect."""
_MAX_LOGGED_KEYS = 100


class ZapAuthenticator:
    """The ZAP handler (ZeroMQ RFC 27) of one context. It runs in a thread until the context is terminated.

    It reads `allowed/` at each handshake, so adding a client needs no restart.

    Args:
        context: The context whose CURVE server sockets it authenticates.
        directory: The server's key directory.

    Raises:
        ChipnodeError: `allowed/` contains no key.
    """

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], directory: Path) -> None:
        self._allowed_directory = directory / ALLOWED_KEYS_DIRECTORY
        self._rejected_keys: set[bytes] = set()
        if not any(self._allowed_directory.glob("*.key")):
            raise ChipnodeError(
                f"{self._allowed_directory} contains no .key file; add a client with `chipnode keygen --client NAME`"
            )
        # Not `context.socket`, as `context.destroy` would then close it from another thread.
        self._socket: zmq.Socket[bytes] = zmq.Socket(context, zmq.REP)
        self._socket.linger = 0
        self._socket.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._serve_requests, daemon=True).start()

    def _serve_requests(self) -> None:
        # Without a handler ZeroMQ accepts every client, so only context termination may close this socket.
        with suppress(zmq.ContextTerminated):
            while True:
                version, request_id, *_, key = self._socket.recv_multipart()
                status = _ZAP_SUCCESS if self._is_allowed(z85.encode(key)) else _ZAP_TEMPORARY_ERROR
                self._socket.send_multipart([version, request_id, status, b"", b"", b""])
        self._socket.close()

    def _is_allowed(self, key: bytes) -> bool:
        with suppress(OSError):
            for file in self._allowed_directory.glob("*.key"):
                with suppress(ChipnodeError):
                    if read_key(self._allowed_directory, file.name)[0] == key:
                        return True
        if key not in self._rejected_keys and len(self._rejected_keys) < _MAX_LOGGED_KEYS:
            self._rejected_keys.add(key)
            log.warning("rejected a client whose key is not in %s: %s", self._allowed_directory, key.decode())
        return False
