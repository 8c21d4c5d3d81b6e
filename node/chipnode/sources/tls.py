"""The certificate authorities (CAs) that verify cameras.

FFmpeg takes one file of them, and its default is a path of the system on which PyAV was built.
"""

import atexit
import ssl
import tempfile
from pathlib import Path

from chipnode.utils.errors import ChipnodeError

_SYSTEM_CA_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/cert.pem", "/etc/ssl/cert.pem")
"""The files of Debian, Fedora and macOS. A standalone Python build may know none of them."""


def prepare_ca_file(extra_ca_file: Path | None) -> Path | None:
    """Return a PEM file with the system's CAs, which `SSL_CERT_FILE` overrides, and those of `extra_ca_file`.

    Returns:
        The system's file, or `None` if it has none. With `extra_ca_file`, a temporary file that is deleted at exit.

    Raises:
        ChipnodeError: `extra_ca_file` cannot be read, or contains no certificate.
    """
    candidates = map(Path, filter(None, (ssl.get_default_verify_paths().cafile, *_SYSTEM_CA_FILES)))
    system_ca_file = next(filter(Path.is_file, candidates), None)
    if extra_ca_file is None:
        return system_ca_file
    try:
        ssl.create_default_context(cafile=extra_ca_file)
    except OSError as error:
        raise ChipnodeError(f"cannot read PEM certificates from --ca-file {extra_ca_file}: {error.strerror}") from None
    with tempfile.NamedTemporaryFile(prefix="chipnode-", suffix=".pem", delete=False) as file:
        file.write(b"\n".join(path.read_bytes() for path in (extra_ca_file, system_ca_file) if path))
    atexit.register(Path(file.name).unlink, missing_ok=True)
    return Path(file.name)
