"""What `predict` reports of each case."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from pydantic import TypeAdapter, ValidationError

from medcss.io.volume import Segmentation, SizeUnit

if TYPE_CHECKING:
    from medcss.inference.ensemble import CasePrediction

SIZE_COLUMNS = {"ml": "volume_ml", "mm2": "area_mm2", "pixels": "pixels"}


@dataclass(frozen=True)
class PredictedCase:
    """Of a cine, it describes the frame with the lowest confidence. `volumes.csv` has them all."""

    name: str
    files: tuple[Path, ...]
    volumes_ml: Mapping[str, float]
    """Of each structure that was looked for. Empty for a 2-D image."""
    skipped: Mapping[str, str]
    """Structures whose step does not take this kind of scan, and why."""
    silenced: tuple[str, ...]
    """Structures that were left empty, because what was seen is unlike their prototypes."""
    unlike: bool
    """Whether no step recognised anything in the scan."""
    sizes: Mapping[str, float]
    """As `volumes_ml`, but in `size_unit`, so a 2-D image has them too."""
    size_unit: SizeUnit
    confidence: Mapping[str, float]
    """An estimate of each mask's Dice. An empty mask has 0."""
    mean_confidence: float | None
    notes: Mapping[str, tuple[str, ...]]
    """Reasons to review a structure's mask."""
    dropped_ml: Mapping[str, tuple[float, ...]]
    """For each structure that lost pieces as strays, the volume of each such piece."""
    frame: int | None
    """Of a cine, counted from 0."""
    source: Path | None = None
    """The scan's file, or its DICOM folder."""
    up_to_date: bool = False
    """Whether an earlier run had left this very result, so that the scan was not segmented again."""

    @classmethod
    def of(cls, name: str, result: Segmentation, prediction: "CasePrediction", frame: int | None = None) -> Self:
        image, in_ml = result.image, result.image.size_unit == "ml"
        sizes = {n: mask.voxels * image.voxel_size for n, mask in result.masks.items() if n not in prediction.skipped}
        return cls(
            name=name,
            files=(),
            volumes_ml=sizes if in_ml else {},
            skipped=prediction.skipped,
            silenced=prediction.silenced,
            unlike=prediction.unlike,
            sizes=sizes,
            size_unit=image.size_unit,
            confidence=result.confidence,
            mean_confidence=round(fmean(result.confidence.values()), 3) if result.confidence else None,
            notes=result.notes,
            dropped_ml=prediction.dropped_ml if in_ml else {},
            frame=frame,
        )

    @classmethod
    def from_json(cls, content: Mapping[str, Any] | None) -> "PredictedCase | None":
        """None if another build of medcss reported other things."""
        try:
            return _JSON.validate_python(content)
        except ValidationError:
            return None

    def to_json(self) -> dict[str, Any]:
        return _JSON.dump_python(self, mode="json")

    @property
    def structures(self) -> list[str]:
        """Those that were looked for, the least confident first."""
        return sorted(self.sizes, key=lambda name: self.confidence.get(name, 1))

    def note(self, structure: str) -> str:
        return "; ".join(self.notes.get(structure, ()))

    def size(self, structure: str) -> str:
        """With its unit."""
        return f"{self.sizes[structure]:.{int(self.size_unit != 'pixels')}f} {self.size_unit.replace('2', '²')}"

    def rows(self) -> list[dict[str, Any]]:
        """Its part of `volumes.csv`."""
        return [
            {
                "structure": name,
                SIZE_COLUMNS[self.size_unit]: round(self.sizes[name], None if self.size_unit == "pixels" else 3),
                "confidence": self.confidence.get(name),
                "note": self.note(name),
            }
            | ({} if self.frame is None else {"frame": self.frame})
            for name in self.structures
        ]


_JSON = TypeAdapter(PredictedCase)


@dataclass(frozen=True)
class Prediction:
    folder: Path
    labels: Mapping[str, int]
    cases: tuple[PredictedCase, ...]
    """In the order of the input."""
    failures: Mapping[str, str]
    """The cases that have no result, and why."""
    worst_first: tuple[str, ...] = ()
    """The cases' names in the order in which to review them, or to label them."""
    report: Path | None = None
    """The folder's `report.html`, if it has one."""


def worst_first(cases: Iterable[PredictedCase]) -> Sequence[PredictedCase]:
    return sorted(cases, key=lambda case: (case.mean_confidence or 0, case.name))
