"""Reading the next case while this one is worked on."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from medcss.io.case import Case

Loaded = TypeVar("Loaded")


def read_ahead(cases: Sequence[Case], load: Callable[[Case], Loaded]) -> Iterator[tuple[Case, Future[Loaded]]]:
    """Each case with its loading, whose `result` raises what `load` did."""
    with ThreadPoolExecutor(1) as reader:
        loadings = deque(reader.submit(load, case) for case in cases[:1])
        for n, case in enumerate(cases, start=1):
            loadings.extend(reader.submit(load, following) for following in cases[n : n + 1])
            yield case, loadings.popleft()
