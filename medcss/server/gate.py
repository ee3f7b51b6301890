"""What stands between the network and the routes: who is let in, and what an error shows."""

import hmac
import logging
import re
import traceback
from collections.abc import Sequence
from fnmatch import fnmatchcase
from http import HTTPStatus

from cryptography import x509
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from medcss.errors import ConfigError, DataError, MedcssError
from medcss.server.errors import RequestError
from medcss.server.settings import ServerSettings, is_loopback

WITHOUT_TOKEN = ("/auth/", "/auth/token")
HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")

log = logging.getLogger(__name__)


class Gate:
    """ASGI middleware. It refuses a request before its body is read, and turns every error into a reply."""

    def __init__(self, app: ASGIApp, token: str | None, hosts: Sequence[str]) -> None:
        self.app, self.token, self.hosts = app, token, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._admit(Headers(scope=scope), scope["path"])
            await self.app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            status, message = _explain(error)
            await JSONResponse({"detail": message}, status)(scope, receive, send)

    def _admit(self, headers: Headers, path: str) -> None:
        # A page whose own name was pointed at this machine (DNS rebinding) still sends that name.
        if not self._is_own(headers.get("host", "")):
            raise RequestError(
                HTTPStatus.MISDIRECTED_REQUEST,
                "the Host header names another server. Use localhost, or a name in the server's certificate.",
            )
        # Browsers add these, and a page cannot take them away. The server has no page of its own.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise RequestError(HTTPStatus.FORBIDDEN, "web pages may not use this server. Use 3D Slicer, or a script.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self.token and path not in WITHOUT_TOKEN:
            require_token(given if scheme.lower() == "bearer" else "", self.token)

    def _is_own(self, header: str) -> bool:
        match = HOST.fullmatch(header.lower())
        if match is None:
            return False
        host = match["ipv6"] or match["name"]
        return is_loopback(host) or any(fnmatchcase(host, pattern) for pattern in self.hosts)


def require_token(given: str, token: str) -> None:
    if not hmac.compare_digest(given.encode(), token.encode()):
        raise RequestError(HTTPStatus.UNAUTHORIZED, "the token is missing or wrong. Log in with it as the password.")


def own_hosts(settings: ServerSettings) -> list[str]:
    """The names and addresses by which clients may call the server, besides loopback: those of its certificate."""
    certificate = settings.certificate
    if certificate is None:
        return []
    extensions = x509.load_pem_x509_certificate(certificate.read_bytes()).extensions
    for extension in extensions:
        if isinstance(names := extension.value, x509.SubjectAlternativeName):
            return [str(name.value).lower() for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]
    raise ConfigError(
        f"{certificate}: has no subjectAltName. Issue one with the name by which clients call the server."
    )


def _explain(error: Exception) -> tuple[HTTPStatus, str]:
    if isinstance(error, RequestError):
        return error.status, str(error)
    if isinstance(error, DataError | ConfigError):
        return HTTPStatus.UNPROCESSABLE_ENTITY, str(error)
    if isinstance(error, MedcssError):
        return HTTPStatus.CONFLICT, str(error)
    # The error's own text may quote the request, so only its type and its place are logged.
    log.error("a request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return HTTPStatus.INTERNAL_SERVER_ERROR, f"the server failed with {type(error).__name__}. Its log says where."
