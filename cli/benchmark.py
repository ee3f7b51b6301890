"""The papers' experiments: `benchmark`."""

import typer

app = typer.Typer()
