"""Reconciling the names of Slicer's segments with a table that names their values."""

import re
from dataclasses import replace

from medcss.errors import DataError
from medcss.io.formats.label_files import SlicerSegments
from medcss.io.formats.nrrd import Segment
from medcss.io.names import ValueTable, fold

DEFAULT_NAME = re.compile(r"Segment[_ ](\d+)")


def has_default_names(file: SlicerSegments) -> bool:
    return all(DEFAULT_NAME.fullmatch(segment.name) for segment in file.segments)


def with_table_names(file: SlicerSegments, table: ValueTable) -> SlicerSegments:
    """The same segments, of which those that nobody named take the name that the table gives their value."""
    taken = {fold(segment.name) for segment in file.segments}
    names = {values: name for name, values in table.items() if fold(name) not in taken}

    def named(segment: Segment) -> Segment:
        if not DEFAULT_NAME.fullmatch(segment.name) or (segment.value,) not in names:
            return segment
        _check_number(file, segment)
        return replace(segment, name=names[segment.value,])

    return replace(file, segments=list(map(named, file.segments)))


def drawn_values(file: SlicerSegments, table: ValueTable) -> ValueTable:
    """The part of the table that the file annotates, if it is read by value. Names that contradict it are refused."""
    folded = {fold(name): values for name, values in table.items()}
    for segment in file.segments:
        _check_number(file, segment)
        values = folded.get(fold(segment.name), (segment.value,))
        if segment.value not in values:
            raise DataError(
                f"{file.path}: its segment '{segment.name}' has the value {segment.value}, not "
                f"{'+'.join(map(str, values))}. To read segments by name, give no values, as in --structures liver."
            )
    begun = {segment.value for segment in file.segments if segment.started}
    waiting = {segment.value for segment in file.segments} - begun
    # Segments that nobody named come from a label map, in which a value that is missing is absent.
    return {
        name: values
        for name, values in table.items()
        if waiting.isdisjoint(values) and (has_default_names(file) or begun.intersection(values))
    }


def _check_number(file: SlicerSegments, segment: Segment) -> None:
    """Slicer gives a segment whatever value is free, so only one that agrees with its number means anything."""
    default = DEFAULT_NAME.fullmatch(segment.name)
    if default and int(default[1]) != segment.value:
        raise DataError(
            f"{file.path}: '{segment.name}' has the value {segment.value}, so it is unclear which structure it is. "
            "Name the segments in Slicer."
        )
