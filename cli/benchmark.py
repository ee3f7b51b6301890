"""The papers' experiments: `benchmark`."""

import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from medcss.errors import ConfigError

from .console import AsJson, Overwrite, print_json, print_table, progress_bar, say

if TYPE_CHECKING:
    from medcss.protocols.benchmark import Planned
    from medcss.protocols.results import Results

app = typer.Typer()

PROTOCOL = "Classes by step, as 15-1 or 10-5-5. For medical, structures by step, as liver/left_kidney,spleen."
METHOD = "branch (default), moments, star, pmcd, star-m, finetune, joint, lwf, mib, plop, ssul or dkd."
PRESET = "small (default), for a CPU, or paper, the method's published recipe."
ABLATION = "For star: no-replay, no-br, no-ocfm or no-sad. For pmcd: kd-only or static-prototypes."


@app.command()
def benchmark(
    dataset: Annotated[str, typer.Argument(metavar="voc|ade|medical", help="The kind of data set.")],
    root: Annotated[Path, typer.Argument(metavar="ROOT", help="Its folder.")],
    protocol: Annotated[str, typer.Option(metavar="P", help=PROTOCOL)],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="DIR", help="Where results go.")] = None,
    method: Annotated[str | None, typer.Option(metavar="M", help=METHOD)] = None,
    setting: Annotated[str, typer.Option(metavar="S", help="overlapped or disjoint.")] = "overlapped",
    preset: Annotated[str | None, typer.Option(metavar="NAME", help=PRESET)] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings that override the preset.")] = None,
    ablation: Annotated[str | None, typer.Option(metavar="NAME", help=ABLATION)] = None,
    iterations: Annotated[int | None, typer.Option(metavar="N", min=1, help="Updates a step.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, help="In place of the preset's.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the schedule.")] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Run a method through a class-incremental protocol, and score it after every step. Run it again to resume."""
    from medcss.progress import silent
    from medcss.protocols.benchmark import Benchmark
    from medcss.training.distributed import Ranks

    job = Benchmark(
        dataset,
        root,
        protocol,
        method=method,
        setting=setting,
        preset=preset,
        config=config,
        ablation=ablation,
        iterations=iterations,
        seed=seed,
    )

    def announce(steps: list["Planned"]) -> None:
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            _print_plan(job.recipe(), steps)

    if dry_run:
        (print_json if as_json else announce)(job.plan())
        return
    if output is None:
        raise ConfigError("there is nowhere to put the results. Pass -o DIR, or --dry-run.")
    first = Ranks.current().first
    with progress_bar() if first else nullcontext(silent) as progress:
        results = job.run(output, progress, overwrite=overwrite, announce=announce)
    if first and as_json:
        print_json(results)
    elif first:
        _print_results(results, output)


def _print_plan(recipe: str, steps: list["Planned"]) -> None:
    def brief(names: tuple[str, ...]) -> str:
        return ", ".join(names) if len(names) <= 5 else f"{len(names)}, from {names[0]} to {names[-1]}"

    rows = ((index, step.images, step.updates, brief(step.classes)) for index, step in enumerate(steps))
    print_table(recipe, ("step", "images", "updates", "classes"), rows)


def _print_results(results: "Results", output: Path) -> None:
    from medcss.protocols import table

    header, *rows = table.rows([results])
    print_table(results.task, header, rows)
    if results.published:
        say(table.CAVEAT)
    if reused := sum(step.reused for step in results.steps):
        say(f"{reused} of {len(results.steps)} steps came from a checkpoint. Their seconds are counted.")
    say(f"Wrote results.json, results.md, steps.png and predictions.png to {output}")
