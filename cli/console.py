"""What every command shares: the terminal, common options, and users' text kept as text."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from medcss.errors import DataError, MedcssError

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

SitePath = Annotated[Path, typer.Argument(metavar="SITE", help="The site's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that medcss did not write, or that were changed since.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Answer yes to every question.")]


def plain(text: object) -> str:
    """Text with control characters spelt out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def say(text: object, *, style: str | None = None, console: Console = out) -> None:
    console.print(plain(text), style=style, soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(plain(name), overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    say(title, style="bold")
    # A pipe has no width to fit, and a folded cell cannot be searched for.
    (out if out.is_terminal else Console(markup=False, emoji=False, highlight=False, width=1000)).print(
        table, crop=False
    )


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """One bar for whatever is going on, with the time left for that. A pipe gets none."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left"))
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal, refresh_per_second=2) as bar:
        task = bar.add_task("Starting", total=1)

        def report(activity: str, done: float) -> None:
            if activity != bar.tasks[task].description:
                bar.reset(task, description=activity)
            bar.update(task, completed=done)

        yield report


def print_json(report: object, *, indent: int | None = 2) -> None:
    def encode(value: Any) -> object:
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)

    print(json.dumps(report, indent=indent, default=encode, allow_nan=False), flush=True)


def confirm(question: str, *, yes: bool) -> None:
    """Go on only with the user's consent."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise MedcssError(f"{question} There is no terminal to ask on: pass --yes to agree.")
    typer.confirm(plain(question), abort=True)


def print_dice(title: str, by_step: Mapping[int, Mapping[str, float]]) -> None:
    """Structures down and steps across, since there are more structures than steps."""
    if names := dict.fromkeys(name for row in by_step.values() for name in row):
        rows = [(name, *(number(row.get(name), 3) for row in by_step.values())) for name in names]
        print_table(title, ("structure", *(f"step {step}" for step in by_step)), rows)


def number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def raise_failures(failures: Mapping[str, str]) -> None:
    if failures:
        raise DataError("\n  ".join([f"{len(failures)} case(s) have no result:", *failures.values()]))
