"""A case: one scan, and what was annotated on it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

from medcss.errors import DataError
from medcss.io.formats.files import with_data_files
from medcss.io.guards import notice, remembering, without_notices
from medcss.io.names import listed
from medcss.io.sparse import find_skipped, thin_structures
from medcss.io.volume import Labels, Mask, SkippedSlices, Volume
from medcss.io.walk import mention_unread, walk


class Scan(Protocol):
    @property
    def files(self) -> tuple[Path, ...]: ...

    def load(self) -> Volume: ...


class Annotation(Protocol):
    """A file of labels. Its names are known without reading a voxel."""

    @property
    def path(self) -> Path: ...

    @property
    def names(self) -> Sequence[str]: ...

    def read(self, image: Volume, names: Sequence[str]) -> Labels: ...

    def is_unreviewed(self) -> bool:
        """Whether medcss drew it, and nobody has changed or approved it since."""


@dataclass(frozen=True, eq=False)
class Unreadable:
    """A file of labels that cannot even be listed. It spoils its own case, and no other."""

    path: Path
    problem: str
    names: Sequence[str] = ()

    def read(self, image: Volume, names: Sequence[str]) -> Labels:
        raise DataError(self.problem)

    def is_unreviewed(self) -> bool:
        return False


@dataclass(frozen=True)
class Lost:
    """A scan that is known not to load. It spoils its own case, and no other."""

    files: tuple[Path, ...]
    problem: str

    def load(self) -> Volume:
        raise DataError(self.problem)


@dataclass(frozen=True, eq=False)
class Case:
    """It holds paths, never voxels, and may be loaded from any thread."""

    name: str
    """Unique in its data set, and safe as a file name."""
    patient: str = field(repr=False)
    scan: Scan = field(repr=False)
    annotations: tuple[Annotation, ...] = field(default=(), repr=False)
    spell: Callable[[str], str] = field(default=str, repr=False)
    """From a name in a file of labels to the structure's name."""
    known_sparse: set[str] = field(default_factory=set, repr=False)
    """The structures whose skipped slices the user was told of. The cases of a data set share it."""
    stem: str = field(default="", repr=False)
    """Its name as its files give it, whatever other cases there are."""
    said_of_all: set[str] = field(default_factory=set, repr=False)
    """The notices that were given once for a whole data set, whose cases share it."""
    states_absence: bool = field(default=False, repr=False)
    """Whether somebody listed what it annotates, so that an empty label is no oversight."""
    _said: set[str] = field(default_factory=set, repr=False, init=False)

    @cached_property
    def _sources(self) -> Mapping[str, list[tuple[Annotation, str]]]:
        sources: dict[str, list[tuple[Annotation, str]]] = {}
        for annotation in self.annotations:
            for name in annotation.names:
                sources.setdefault(self.spell(name), []).append((annotation, name))
        return sources

    @property
    def structures(self) -> tuple[str, ...]:
        """What is annotated, in the order of the files."""
        return tuple(self._sources)

    @property
    def annotated(self) -> frozenset[str]:
        return frozenset(self._sources)

    @property
    def unreadable(self) -> list[Unreadable]:
        return [annotation for annotation in self.annotations if isinstance(annotation, Unreadable)]

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.scan.files, *with_data_files(annotation.path for annotation in self.annotations))

    @property
    def size_bytes(self) -> int:
        """Of its image files."""
        return sum(path.stat().st_size for path in self.scan.files if path.is_file())

    def load_image(self) -> Volume:
        with remembering(self._said, self.said_of_all):
            return self.scan.load()

    def load_labels(self, image: Volume, names: Sequence[str]) -> Labels:
        """Masks on the grid of `image`, for those of `names` that are annotated in this case."""
        wanted = {name: self._source(name) for name in names if name in self._sources}
        masks: dict[str, Mask] = {}
        ignored = None
        for annotation in self.annotations:
            spellings = {spelt: name for name, (source, spelt) in wanted.items() if source is annotation}
            if spellings or isinstance(annotation, Unreadable):
                with remembering(self._said, self.said_of_all):
                    labels = annotation.read(image, list(spellings))
                masks |= {spellings[spelt]: mask for spelt, mask in labels.masks.items()}
                ignored = labels.ignored or ignored
        masks = {name: masks[name] for name in wanted}
        return Labels(masks, ignored, self._skipped(Labels(masks, ignored), image))

    def _skipped(self, labels: Labels, image: Volume) -> dict[str, SkippedSlices]:
        skipped = find_skipped(labels, image)
        thin = [] if skipped else thin_structures(labels.masks, image)
        # Structures that were not asked for may still show that a thin one's file skips slices.
        for annotation in dict.fromkeys(self._source(name)[0] for name in thin):
            if others := [name for name in annotation.names if self.spell(name) not in labels.masks]:
                with suppress(DataError), without_notices():
                    masks = {**annotation.read(image, others).masks, **labels.masks}
                    found = find_skipped(Labels(masks, labels.ignored), image)
                    skipped |= {name: found[name] for name in thin if name in found}
        if new := [f"'{name}'" for name in skipped if name not in self.known_sparse]:
            self.known_sparse.update(skipped)
            notice(
                f"{self.name}: {listed(new)} drawn on only some slices; "
                "those between are unlabelled, not empty, here and in any such case"
            )
        return skipped

    def _source(self, name: str) -> tuple[Annotation, str]:
        first, *others = sources = self._sources[name]
        if others:
            places = listed(f"'{spelt}' in {annotation.path}" for annotation, spelt in sources)
            raise DataError(
                f"{self.name}: '{name}' is annotated more than once: {places}. Remove or rename all but one."
            )
        return first


def mention_unused(root: Path, folders: Iterable[Path], cases: Iterable[Case]) -> None:
    """Name the files in a data set's folders that none of its cases reads."""
    used = {file for case in cases for file in case.files}
    mention_unread(root, (file for folder in folders for file in walk(folder) if file not in used))
