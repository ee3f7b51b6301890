"""The `medcss` command."""

import logging
import sys
from collections.abc import Sequence

import typer

from medcss.errors import MedcssError

from . import data, privacy
from .console import err, say

app = typer.Typer(
    help="Teach a segmenter new structures over time, without keeping old scans and without forgetting.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (data, privacy):
    app.add_typer(module.app)


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}", style="yellow", console=err)


def main(arguments: Sequence[str] | None = None) -> None:
    log, notices = logging.getLogger("medcss"), Notices()
    log.addHandler(notices)
    try:
        app(arguments, prog_name="medcss")
    except (MedcssError, OSError) as error:
        say(f"error: {error}", style="red", console=err)
        sys.exit(1)
    finally:
        log.removeHandler(notices)
