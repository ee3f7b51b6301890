"""The papers' own figures, for the overlapped setting."""

from pathlib import Path

from medcss.protocols.results import Means, Published
from medcss.records import read_toml


def published(dataset: str, protocol: str, title: str) -> tuple[Published, ...]:
    """Those for the method or ablation called `title`, and STAR's as the common yardstick."""
    return tuple(
        Published(method=method, source=source, miou=_means(figures))
        for source, tables in read_toml(Path(__file__).with_suffix(".toml")).items()
        for method, figures in tables.get(f"{dataset} {protocol}", {}).items()
        if method in (title, "star")
    )


def _means(figures: float | list[float]) -> Means:
    return Means(all=figures) if isinstance(figures, float) else Means(old=figures[0], new=figures[1], all=figures[2])
