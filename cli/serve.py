"""Serving a site to 3D Slicer."""

from pathlib import Path
from typing import Annotated

import typer

from medcss.server.settings import ServerSettings

from .console import SitePath, say

app = typer.Typer()


@app.command()
def serve(
    site: SitePath,
    host: Annotated[
        str, typer.Option(metavar="H", help="The address to listen on. Any but loopback needs a token and TLS.")
    ] = ServerSettings.host,
    port: Annotated[int, typer.Option(metavar="N", help="0 picks a free one.")] = ServerSettings.port,
    token_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Holds the clients' password.")] = None,
    certificate: Annotated[Path | None, typer.Option(metavar="FILE", help="A TLS certificate, as PEM.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's private key.")] = None,
    memory: Annotated[
        float, typer.Option(metavar="MB", help="The most that held scans and labels may take.")
    ] = ServerSettings.memory_mb,
    upload: Annotated[float, typer.Option(metavar="MB", help="The largest request.")] = ServerSettings.upload_mb,
    hours: Annotated[
        float, typer.Option(metavar="N", help="How long a submitted label waits for Train.")
    ] = ServerSettings.hours,
) -> None:
    """Let 3D Slicer's MONAI Label plug-in segment scans, submit corrections and train."""
    token = token_file.read_text(encoding="utf-8-sig", errors="replace").strip() if token_file else None
    settings = ServerSettings(host, port, token, certificate, key, memory, upload, hours)
    from medcss.server import serving

    def announce(url: str) -> None:
        say(f"Serving {site} at {url}")
        say(f"Scans and labels stay in memory: at most {memory:g} MB, for {hours:g} hours. Ctrl-C stops the server.")

    serving.serve(site, settings, on_ready=announce)
