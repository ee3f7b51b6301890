"""Where in a grid the body lies, known by its shadows along the three axes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from medcss.io.boxes import Box, bounding_box


def plane_axes(plane: int) -> tuple[int, ...]:
    """A grid's axes as (slice, row, column), if it is sliced across axis `plane`."""
    return (plane, *(axis for axis in range(3) if axis != plane))


@dataclass(frozen=True, eq=False)
class Outline:
    rows: np.ndarray
    columns: np.ndarray
    """(slice, row) and (slice, column): the lines of each slice that it touches."""
    shadow: np.ndarray
    """(row, column): where it lies in any slice."""

    @classmethod
    def of(cls, inside: np.ndarray) -> Self:
        return cls(*(np.asarray(inside.any(axis)) for axis in (2, 1, 0)))

    def turned(self, plane: int) -> Self:
        rows, columns, shadow = self.rows, self.columns, self.shadow
        return type(self)(*((rows, columns, shadow), (rows.T, shadow, columns), (columns.T, shadow.T, rows))[plane])

    @property
    def slices(self) -> np.ndarray:
        """The indices of those that it touches."""
        return np.flatnonzero(self.rows.any(1))

    def within(self, slices: list[int]) -> Box:
        """The rows and columns that hold it in all of these slices."""
        return tuple(bounding_box(lines[slices].max(0))[0] for lines in (self.rows, self.columns))
