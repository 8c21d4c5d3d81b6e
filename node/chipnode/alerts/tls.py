"""TLS client contexts that accept the certificates of a private CA, as `mosquitto_pub` does."""

import ipaddress
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

from chipnode.utils.errors import ChipnodeError


def create_tls_context(ca_file: Path | None, host: str) -> ssl.SSLContext:
    """Create a TLS client context that verifies the certificate chain and the host's name or address.

    Args:
        ca_file: PEM certificates to trust in addition to the system's, or `None`.
        host: The server that the context will connect to.

    Raises:
        ChipnodeError: `ca_file` cannot be read, or contains no certificate.
    """
    context = ssl.create_default_context()
    if not ca_file:
        return context
    try:
        context.load_verify_locations(ca_file)
    except OSError as error:
        raise ChipnodeError(f"cannot read PEM certificates from --ca-file {ca_file}: {error.strerror}") from None
    # Strict mode requires extensions that the commands in mosquitto-tls(7) do not add, such as the CA's key usage.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if _parse_address(host):
        context.check_hostname = False
        context.sslsocket_class = _AddressVerifyingSocket
    return context


class _AddressVerifyingSocket(ssl.SSLSocket):
    """A socket that verifies a server's IP address.

    A certificate without alternative names identifies its server by its common name. OpenSSL accepts that for a host
    name, but not for an address.
    """

    def do_handshake(self, block: bool = False) -> None:
        """Verify the chain, and then the address. Raise `ssl.SSLCertVerificationError` if either fails."""
        super().do_handshake(block)
        certificate: dict[str, Any] = self.getpeercert() or {}
        subject = [attribute for name in certificate.get("subject", ()) for attribute in name]
        names = certificate.get("subjectAltName", subject)
        addresses = {_parse_address(value) for key, value in names if key in ("IP Address", "commonName")} - {None}
        if _parse_address(self.server_hostname or "") not in addresses:
            error = ssl.SSLCertVerificationError()
            error.verify_message = f"the certificate is not valid for {self.server_hostname}"
            raise error


def _parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(text.strip())
    return None
