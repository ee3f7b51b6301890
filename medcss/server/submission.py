"""A label that a person submitted: which structures it annotates, and under which names."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from medcss.errors import DataError
from medcss.io.formats.label_files import Layer, read_layers, slicer_segments
from medcss.io.formats.nrrd import Segment
from medcss.io.formats.segments import DEFAULT_NAME
from medcss.io.guards import unpacking_at_most, without_notices
from medcss.io.names import Spellings, listed
from medcss.io.volume import Volume
from medcss.privacy.screening import screen_names
from medcss.server.uploads import MAX_UNPACKED_BYTES, MemoryFile
from medcss.store.schema import MAX_NAME_LENGTH

NO_STRUCTURES = ("background", "foreground_scribbles", "background_scribbles")
"""Segments that MONAI Label's plug-in keeps for its own tools."""


@dataclass(eq=False)
class Submission:
    file: MemoryFile
    segments: tuple[Segment, ...]
    """What it annotates and no step has learned yet, under the site's spellings."""
    absent: frozenset[str]
    """The names among those that have no voxel."""
    unlabelled: tuple[str, ...]
    """Segments that are empty and say nothing."""
    in_training: bool = False

    @property
    def names(self) -> list[str]:
        return [segment.name for segment in self.segments]

    @property
    def present(self) -> list[str]:
        return [name for name in self.names if name not in self.absent]


def read_submission(
    file: MemoryFile, image: Volume, names: Sequence[str], spell: Spellings, drawn: Set[str]
) -> Submission:
    """Check a label against its scan, so that its author hears of a fault now, and not when someone trains.

    Args:
        file: A label map, or a .seg.nrrd, which names its own segments.
        image: The scan.
        names: Of the values 1, 2, ... of a label map. Slicer numbers the segments in order as it exports them.
        spell: From a segment's name to the structure's.
        drawn: The structures that the server drew in this scan.

    Raises:
        DataError: The label does not fit the scan, its names are unusable, or it annotates nothing.
    """
    with unpacking_at_most(MAX_UNPACKED_BYTES), without_notices():
        layers = read_layers(file.path, image)
        own = slicer_segments(file.path) if file.name.endswith(".seg.nrrd") else None
    numbered = enumerate((name for name in names if name not in NO_STRUCTURES), start=1)
    segments = own.segments if own else [Segment(name, 0, value) for value, name in numbered]
    painted = _painted(file, layers, segments)
    segments = [replace(s, name=spell(s.name), started=True) for s in segments if s.name not in NO_STRUCTURES]
    present = {s.name for s in segments if (s.layer, s.value) in painted}
    absent = _erased({s.name for s in segments} - present, present, drawn)
    annotated = tuple(s for s in segments if s.name in present | absent)
    if not annotated:
        raise DataError(f"{file}: every segment is empty. Draw a structure, and submit it again.")
    _check_names(file, [s.name for s in annotated])
    return Submission(file, annotated, frozenset(absent), tuple(s.name for s in segments if s not in annotated))


def _painted(file: MemoryFile, layers: Sequence[Layer], segments: Sequence[Segment]) -> set[tuple[int, int]]:
    """The layers and values that have voxels in the scan. Each must belong to a segment."""
    found = {(number, value) for number, layer in enumerate(layers) for value in layer.boxes}
    if found and not all(0 <= segment.layer < len(layers) for segment in segments):
        raise DataError(f"{file}: a segment is on a layer that the file lacks. Submit it again.")
    if unnamed := sorted(found - {(segment.layer, segment.value) for segment in segments}):
        raise DataError(
            f"{file}: has {len(segments)} name(s), and none for the value(s) {listed(value for _, value in unnamed)}. "
            "Submit one label map with the values 1, 2, ..., and name them in that order in label_info."
        )
    return {(number, value) for number, value in found if layers[number].mask([value]).voxels}


def _erased(empty: Set[str], present: Set[str], drawn: Set[str]) -> Set[str]:
    """The empty segments that mean absence. Slicer also makes one for each structure that nobody has looked at.

    A label that has only other structures than the server drew was begun afresh, so nothing was erased from it.
    """
    begun_afresh = bool(present) and present.isdisjoint(drawn)
    return set() if begun_afresh else empty & drawn


def _check_names(file: MemoryFile, names: Sequence[str]) -> None:
    for name in names:
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise DataError(f"{file}: a segment's name needs 1 to {MAX_NAME_LENGTH} printable characters. Rename it.")
        if DEFAULT_NAME.fullmatch(name):
            raise DataError(f"{file}: '{name}' does not say which structure it is. Name the segment, or remove it.")
        if names.count(name) > 1:
            raise DataError(f"{file}: two segments are both '{name}'. Merge them, or rename one.")
    screen_names(names, file)
