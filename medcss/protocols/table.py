"""Results as a table, with the published figures beside them."""

from collections.abc import Sequence

from medcss.protocols.results import Means, Results

CAVEAT = "Published rows were not measured here. They come from ResNet-101, trained on the full data set."


def rows(runs: Sequence[Results], *, with_published: bool = True) -> list[list[str]]:
    """The header, a row for each run, and one for each published figure."""
    name = runs[0].metric_name
    table = [["method", f"{name} old", f"{name} new", f"{name} all", "forgetting", "memory (KB)", "seconds"]]
    for run in runs:
        memory = (run.stored_bytes.statistics + run.stored_bytes.images) / 1000
        scores = _scores(getattr(run, run.metric))
        table.append([run.title, *scores, _figure(run.forgetting), f"{memory:,.0f}", f"{run.seconds:.0f}"])
    for paper in dict.fromkeys(paper for run in runs for paper in run.published if with_published):
        table.append([f"{paper.method} (published, {paper.source})", *_scores(paper.miou), "-", "-", "-"])
    return table


def markdown(table: Sequence[Sequence[str]]) -> str:
    header, *body = table
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))


def _scores(means: Means) -> list[str]:
    return [_figure(means.old), _figure(means.new), _figure(means.all)]


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:z.1f}"
