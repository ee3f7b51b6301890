"""The `medcss` command."""

import gc
import logging
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from medcss.errors import MedcssError, out_of_memory_as

from . import benchmark, data, evaluate, predict, privacy, serve, site
from .console import err, say

app = typer.Typer(
    help="Teach a segmenter new structures over time, without keeping old scans and without forgetting.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (site, predict, serve, evaluate, data, privacy, benchmark):
    app.add_typer(module.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"medcss {version('medcss')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}", style="yellow", console=err)


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(100_000)  # At the default of 700, collecting takes a seventh of the time that torch needs to load.
    log, notices = logging.getLogger("medcss"), Notices()
    log.addHandler(notices)
    try:
        with out_of_memory_as(MedcssError("out of memory. Close other programs, or use a larger machine.")):
            app(arguments, prog_name="medcss")
    except (MedcssError, OSError) as error:
        say(f"error: {error}", style="red", console=err)
        sys.exit(1)
    finally:
        log.removeHandler(notices)
