"""Where a server listens, who may use it, and what it may hold."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path

from medcss.errors import ConfigError

MB = 10**6
MIN_TOKEN_LENGTH = 20


@dataclass(frozen=True)
class ServerSettings:
    """The options of `medcss serve`.

    Attributes:
        host: The address to listen on. Any but a loopback address needs `token`, `certificate` and `key`.
        port: With 0, the system picks a free one.
        token: The password that every client must give.
        certificate: A PEM file with the server's TLS certificate, and then its chain.
        key: A PEM file with the certificate's private key.
        memory_mb: The most that the held scans and labels may take together, as they were uploaded.
        upload_mb: The size limit of one request.
        hours: How long a submitted label and its scan are held after their last use.

    Raises:
        ConfigError: A value is out of range, or the server would be open to the network.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    key: Path | None = None
    memory_mb: float = 4000
    upload_mb: float = 500
    hours: float = 72

    def __post_init__(self) -> None:
        if not 0 <= self.port < 1 << 16:
            raise ConfigError(f"--port: {self.port} is no port. Give a number from 0 to 65535.")
        for option, value in (("--memory", self.memory_mb), ("--upload", self.upload_mb), ("--hours", self.hours)):
            if not 0 < value < 1e9:
                raise ConfigError(f"{option}: {value:g} is out of range. Give a number above 0.")
        if self.token is not None and not _is_strong(self.token):
            raise ConfigError(
                f"--token-file: a token has at least {MIN_TOKEN_LENGTH} ASCII characters, and no space. "
                "Make one with: openssl rand -hex 16"
            )
        if (self.certificate is None) != (self.key is None):
            raise ConfigError("--certificate and --key go together. Give both, or neither.")
        if not is_loopback(self.host) and not (self.token and self.certificate):
            raise ConfigError(
                f"--host: other machines can reach '{self.host}', so it needs a token and TLS. "
                "Give --token-file, --certificate and --key, or leave --host out."
            )


def is_loopback(host: str) -> bool:
    """Judged from the text alone, since a name may resolve to something else a moment later."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_strong(token: str) -> bool:
    return len(token) >= MIN_TOKEN_LENGTH and all("!" <= character <= "~" for character in token)
