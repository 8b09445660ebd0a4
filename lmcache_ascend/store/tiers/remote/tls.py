"""Finds out whether TLS is why a server cannot be reached.

The clients of Valkey and S3 both report a failed handshake as a time-out.
"""

import socket
import ssl


def check_handshake(host: str, port: int, seconds: float, cure_without_tls: str) -> None:
    """Raises only for a fault of TLS. The client's own error describes any other."""
    try:
        with socket.create_connection((host, port), seconds) as connection:
            ssl.create_default_context().wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        raise ConnectionError(
            f"its certificate is refused ({error.verify_message}); "
            "if that is from an authority of your own, set SSL_CERT_FILE"
        ) from None
    except ssl.SSLError as error:
        raise ConnectionError(
            f"TLS failed ({error.reason}); if the server has none, {cure_without_tls}"
        ) from None
    except OSError:
        return
