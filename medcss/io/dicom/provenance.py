"""What a SEG or RTSTRUCT says of who drew it, when, and of who has checked it."""

import re
from dataclasses import dataclass
from typing import Self

from pydicom import Dataset

from medcss.io.checksum import STAMP
from medcss.io.dicom.frames import nested, raw

MAKER = "medcss"
UNREVIEWED = "medcss, unreviewed"
SUFFIX = f"_{MAKER}"
"""Of an appended ROI whose name is taken. If that is taken too, a number follows."""
BY_HAND = {"MANUAL", "SEMIAUTOMATIC"}
DATED = ("StructureSet", "Content", "InstanceCreation", "Series")
"""The first of these that has a date says when the labels were last changed."""


@dataclass(frozen=True)
class Provenance:
    stamp: str | None
    """The checksum of what medcss drew, if the file still holds it."""
    says_unreviewed: bool
    """Whether its tags are those of a result of medcss. They decide where there is no checksum."""
    is_own_file: bool
    """Whether medcss was the last to write the file."""
    is_appended: bool
    """Whether medcss put these ROIs beside those of an existing structure set."""
    approval: str
    """APPROVED, UNAPPROVED, REJECTED, or nothing."""
    changed: str
    """Its date and time as digits, which sort by age. Empty if it is not known."""

    @classmethod
    def of(cls, dataset: Dataset, appended: str | None = None) -> Self:
        """Of the ROIs that medcss appended with the checksum `appended`, or else of all the others."""
        stamp = stamp_in(dataset, "StructureSetDescription") or stamp_in(dataset, "ContentDescription")
        own = raw(dataset, "Manufacturer") == MAKER or UNREVIEWED in raw(dataset, "SeriesDescription")
        rois = nested([dataset], "StructureSetROI")
        algorithms = {raw(roi, "ROIGenerationAlgorithm") for roi in rois}
        algorithms |= {raw(segment, "SegmentAlgorithmType") for segment in nested([dataset], "Segment")}
        says_unreviewed = own and not algorithms & BY_HAND and not any(map(appended_stamp, rois))
        approval = raw(dataset, "ApprovalStatus").upper()
        return cls(appended or stamp, says_unreviewed, own, bool(appended), approval, _changed(dataset))

    @property
    def approved(self) -> bool:
        return self.approval == "APPROVED"

    @property
    def rank(self) -> tuple[bool, bool, str]:
        """Highest for the approved, and then for the newest."""
        return self.approved, self.approval != "REJECTED", self.changed


def stamp_in(dataset: Dataset, keyword: str) -> str | None:
    found = STAMP.search(raw(dataset, keyword))
    return found[0] if found else None


def appended_stamp(roi: Dataset) -> str | None:
    """The checksum that an ROI shares with the others that medcss appended at the same time."""
    return stamp_in(roi, "ROIGenerationDescription")


def is_own_roi(dataset: Dataset, roi: Dataset) -> bool:
    """Whether medcss made it, whatever has become of its contours since."""
    in_own_set = stamp_in(dataset, "StructureSetDescription") and raw(roi, "ROIGenerationAlgorithm") == "AUTOMATIC"
    return bool(in_own_set or appended_stamp(roi))


def _changed(dataset: Dataset) -> str:
    for name in DATED:
        if date := re.sub(r"\D", "", raw(dataset, f"{name}Date")):
            return date + re.sub(r"\D", "", raw(dataset, f"{name}Time")).ljust(12, "0")
    return ""
