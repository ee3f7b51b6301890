"""What a SEG or RTSTRUCT says of who drew it, and of who has checked it."""

from dataclasses import dataclass
from typing import Self

from pydicom import Dataset

from medcss.io.checksum import STAMP
from medcss.io.dicom.frames import raw

MAKER = "medcss"
UNREVIEWED = "medcss, unreviewed"
BY_HAND = {"MANUAL", "SEMIAUTOMATIC"}


@dataclass(frozen=True)
class Provenance:
    stamp: str | None
    """The checksum of what medcss drew, if the file still holds it."""
    says_unreviewed: bool
    """Whether its tags are those of a result of medcss. They decide where there is no checksum."""
    approved: bool

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        stamp = STAMP.search(raw(dataset, "StructureSetDescription") + raw(dataset, "ContentDescription"))
        own = raw(dataset, "Manufacturer") == MAKER or UNREVIEWED in raw(dataset, "SeriesDescription")
        algorithms = {raw(roi, "ROIGenerationAlgorithm") for roi in dataset.get("StructureSetROISequence") or ()}
        algorithms |= {raw(segment, "SegmentAlgorithmType") for segment in dataset.get("SegmentSequence") or ()}
        approved = raw(dataset, "ApprovalStatus") == "APPROVED"
        return cls(stamp[0] if stamp else None, own and not algorithms & BY_HAND, approved)
