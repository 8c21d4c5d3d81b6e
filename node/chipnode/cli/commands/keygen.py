"""The `chipnode keygen` command."""

from pathlib import Path

from chipnode.transport.curve import generate_keys


def keygen(directory: Path, /, *, client: str | None = None) -> None:
    """Generate CURVE keys that only the current user can read.

    Args:
        directory: The key directory. Pass it as --keys to any command on this host.
        client: Also authorize a client with this name, and write a key directory to copy to its host.
    """
    key_directory = generate_keys(directory, client)
    if client is None:
        print(
            f"Wrote keys to {key_directory}. Use them with --keys {key_directory}; add another host with --client NAME."
        )
    else:
        print(f"Authorized {client}. Move {key_directory} to its host, and pass it as --keys there.")
