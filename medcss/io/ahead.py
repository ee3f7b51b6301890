"""Loading what comes next while this is worked on."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def read_ahead(
    items: Iterable[Item], load: Callable[[Item], Loaded], *, threads: int = 1
) -> Iterator[tuple[Item, Future[Loaded]]]:
    """Each item with its loading, whose `result` raises what `load` did. Each thread is one item ahead."""
    with ThreadPoolExecutor(threads) as readers:
        loadings: deque[tuple[Item, Future[Loaded]]] = deque()
        for item in items:
            loadings.append((item, readers.submit(load, item)))
            if len(loadings) > threads:
                yield loadings.popleft()
        while loadings:
            yield loadings.popleft()
