"""Binding an ipc endpoint never deletes a file or a socket that is in use."""

import re
from contextlib import closing

import pytest
import zmq

from chipnode import ChipnodeError
from chipnode.transport.sockets import Endpoint, SocketFactory
from tests.harness import TIMEOUT_S


def test_open_rejects_active_ipc_path_and_reuses_stale_one(tmp_path, context):
    endpoint = Endpoint(f"ipc://{tmp_path}/chips", binds=True)
    for _ in range(2):
        with (
            closing(SocketFactory()) as first_factory,
            closing(SocketFactory()) as second_factory,
            context.socket(zmq.PUSH) as feed,
        ):
            socket = first_factory.open(zmq.PULL, endpoint)
            with pytest.raises(ChipnodeError, match=re.escape(endpoint.address)):
                second_factory.open(zmq.PULL, endpoint)
            feed.connect(endpoint.address)
            feed.send(b"chip")
            assert socket.poll(TIMEOUT_S * 1000)
        assert (tmp_path / "chips").is_socket()


@pytest.mark.parametrize("name", ["notes.txt", "@notes", "link", "dangling", "directory"])
def test_open_preserves_non_socket_file_at_ipc_path(tmp_path, monkeypatch, name):
    """ZeroMQ would delete `@notes` too, although it then binds an abstract socket."""
    monkeypatch.chdir(tmp_path)
    for file_name in ("notes.txt", "@notes"):
        (tmp_path / file_name).write_text("content")
    (tmp_path / "link").symlink_to("notes.txt")
    (tmp_path / "dangling").symlink_to("missing")
    (tmp_path / "directory").mkdir()
    original_stat = (tmp_path / name).lstat()
    with closing(SocketFactory()) as sockets, pytest.raises(ChipnodeError, match=f"ipc://{name}"):
        sockets.open(zmq.PULL, Endpoint(f"ipc://{name}", binds=True))
    assert (tmp_path / name).lstat() == original_stat
