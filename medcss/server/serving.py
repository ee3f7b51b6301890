"""`serve`: listen, answer until told to stop, and say what is lost by stopping."""

import logging
import signal
import socket
import ssl
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from types import FrameType

import uvicorn

from medcss.errors import ConfigError
from medcss.server.routes import make_app
from medcss.server.service import LabelService
from medcss.server.settings import ServerSettings

TALKATIVE_LOGGERS = ("uvicorn", "python_multipart")
"""They quote requests, whose URLs hold the names of patients' files."""
CLOSING_SECONDS = 30

log = logging.getLogger(__name__)


def serve(
    site: str | PathLike[str], settings: ServerSettings | None = None, *, on_ready: Callable[[str], None] = print
) -> None:
    """Serve a site over MONAI Label's protocol, until Ctrl-C or SIGTERM.

    Args:
        site: The site's folder. It may have no steps yet.
        settings: By default, port 8000 on this machine alone.
        on_ready: Called with the server's URL, once the models are loaded and it is listening.

    Raises:
        ConfigError: The address or the certificate cannot be used.
        SiteError: The site is missing or damaged.
    """
    settings = settings or ServerSettings()
    service = LabelService(Path(site), settings)
    for name in TALKATIVE_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if settings.certificate and settings.key:
        _check_certificate(settings.certificate, settings.key)
    with _listen(settings) as listener:
        host, port = listener.getsockname()[:2]
        url = f"{'https' if settings.certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        server = LabelServer(service, lambda: on_ready(url))
        service.segmenter.load()
        server.run([listener])


class LabelServer(uvicorn.Server):
    """Uvicorn, which also keeps the datastore's lifetime, and does not give up submitted labels lightly."""

    def __init__(self, service: LabelService, on_ready: Callable[[], None]) -> None:
        settings = service.settings
        config = uvicorn.Config(
            make_app(service),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_certfile=settings.certificate,
            ssl_keyfile=settings.key,
            timeout_graceful_shutdown=CLOSING_SECONDS,
        )
        super().__init__(config)
        self.service, self.on_ready = service, on_ready
        self._interrupted = False
        self._warned_of = 0
        """How many labels the user was told that stopping would drop."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit
        self._interrupted = True
        self.should_exit |= sig != signal.SIGINT

    async def on_tick(self, counter: int) -> bool:
        self.service.datastore.expire()
        waiting = len(self.service.datastore.labelled)
        if self._interrupted and not self.should_exit:
            self._interrupted = False
            self.should_exit = waiting <= self._warned_of
            if not self.should_exit:
                log.warning("%d submitted label(s) are not trained yet. Ctrl-C again stops, and drops them", waiting)
                self._warned_of = waiting
        self._warned_of = min(self._warned_of, waiting)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if self.service.run:
            await self.service.run.stop()
        if waiting := len(self.service.datastore.labelled):
            log.warning("%d submitted label(s) were dropped untrained. Submit them again to teach them", waiting)


def _check_certificate(certificate: Path, key: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ConfigError(
            f"{certificate} and {key}: no certificate with its unencrypted key ({error.strerror}). Give two PEM files."
        ) from None


def _listen(settings: ServerSettings) -> socket.socket:
    host = "127.0.0.1" if settings.host == "localhost" else settings.host
    try:
        listener = socket.create_server(
            (host, settings.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise ConfigError(
            f"cannot listen on port {settings.port} of {host}: {cause}. Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Else a reply's body waits 40 ms for its headers.
    return listener
