"""DICOM series, and the scans that are read from them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from pydicom import Dataset
from pydicom.uid import UID, SecondaryCaptureImageStorage

from medcss.errors import DataError
from medcss.io.channel_names import ChannelName, sequence_name
from medcss.io.channels import stack_channels
from medcss.io.dicom.frames import Frame, Reference, numbers, patient_of, raw
from medcss.io.dicom.stack import Stack
from medcss.io.dicom.suv import suv_factor
from medcss.io.hounsfield import may_be_hounsfield
from medcss.io.volume import Volume

DERIVED_TYPES = {"MIP", "PROJECTION IMAGE", "SUBTRACTION"}
NO_AGENT = ("", "NO", "NONE")
SHORT_TR_MS, SHORT_TE_MS, LONG_TR_MS, LONG_TE_MS = 900, 30, 1800, 70
STIR_TI_MS, FLAIR_TI_MS = 300, 1700


@dataclass(eq=False)
class Series:
    """What the files of one SeriesInstanceUID say, gathered while an export is walked."""

    uid: str
    patient: str
    modality: str
    number: str
    frame_of_reference: str
    channel: ChannelName | None
    """What it is among the channels of a scan, if that can be told."""
    is_calibrated_ct: bool
    """Whether its class promises Hounsfield units. Cone-beam CT and secondary captures do not."""
    frames: list[Frame] = field(default_factory=list)

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        """From any one of its files."""
        return cls(
            uid=raw(dataset, "SeriesInstanceUID"),
            patient=patient_of(dataset),
            modality=raw(dataset, "Modality"),
            number=raw(dataset, "SeriesNumber"),
            frame_of_reference=raw(dataset, "FrameOfReferenceUID"),
            channel=_channel(dataset),
            is_calibrated_ct=UID(raw(dataset, "SOPClassUID")).name.endswith("CT Image Storage"),
        )

    @property
    def known_modality(self) -> str | None:
        """None where the files say "other", or nothing."""
        return (
            self.modality if re.fullmatch(r"[A-Z]{2,8}", self.modality) and self.modality not in ("OT", "SC") else None
        )


@dataclass(frozen=True, eq=False)
class DicomScan:
    """One volume of a series, on whose grid other series may join it as channels."""

    series: Series
    frames: Sequence[Frame]
    problems: Sequence[str] = ()
    """Unreadable files that may belong to it."""
    channels: tuple["DicomScan", ...] = ()
    """If there are several: each of them in order, with this volume among them."""
    structure_set: Path | None = None
    """The RTSTRUCT to which its results are appended."""

    @property
    def files(self) -> tuple[Path, ...]:
        paths = [frame.path for scan in (self, *self.channels) for frame in scan.frames]
        return tuple(dict.fromkeys([*paths, self.structure_set] if self.structure_set else paths))

    @cached_property
    def references(self) -> frozenset[Reference]:
        """Every way in which labels may name one of its slices."""
        return frozenset((frame.uid, number) for frame in self.frames for number in (0, frame.index + 1))

    @cached_property
    def series_uids(self) -> frozenset[str]:
        return frozenset(frame.series_uid for frame in self.frames)

    @cached_property
    def stack(self) -> Stack:
        if self.problems:
            more = f" {len(self.problems) - 1} more beside it cannot be read either." if self.problems[1:] else ""
            raise DataError(self.problems[0] + more)
        return Stack.of(self.frames)

    def load(self) -> Volume:
        own = self._load_series()
        if not self.channels:
            return own
        place = [scan.frames is self.frames for scan in self.channels].index(True)
        others = self.channels[:place] + self.channels[place + 1 :]
        volumes = [own, *(scan._load_series() for scan in others)]
        modalities = {volume.modality for volume in volumes}
        folders = [scan.frames[0].path.parent for scan in (self, *others)]
        image = stack_channels(volumes, folders, modalities.pop() if len(modalities) == 1 else None)
        order = [*range(1, place + 1), 0, *range(place + 1, len(volumes))]
        names = tuple(dict.fromkeys(scan.series.channel for scan in self.channels if scan.series.channel))
        return replace(
            image,
            array=image.array[order] if place else image.array,
            channel_names=names if len(names) == len(volumes) else (),
            own_channel=place,
        )

    def _load_series(self) -> Volume:
        stack, modality = self.stack, self.series.known_modality
        array = stack.read(self.series.modality)
        if modality == "PT" and (factor := suv_factor(stack.frames)) != 1:
            array = array.astype("float32", copy=False)
            array *= factor
        image = Volume(array[None], stack.affine, modality, None if stack.even else stack.nearest_frames)
        self._check_intercepts(image)
        return image

    def _check_intercepts(self, image: Volume) -> None:
        """CT must state its intercept. Without one it is read only if its values are Hounsfield units as they are."""
        lacking = [frame for frame in self.frames if not frame.has_intercept]
        if not (lacking and image.modality == "CT" and self.series.is_calibrated_ct):
            return
        if any(frame.intercept for frame in self.frames) or not may_be_hounsfield(image.array[0]):
            raise DataError(
                f"{lacking[0].path}: has no RescaleIntercept, so its values are not Hounsfield units. "
                "Export the original images."
            )


def _channel(dataset: Dataset) -> ChannelName | None:
    modality, kinds = raw(dataset, "Modality"), raw(dataset, "ImageType").split("\\")
    if DERIVED_TYPES.intersection(kinds) or raw(dataset, "SOPClassUID").startswith(SecondaryCaptureImageStorage):
        return None
    if modality == "CT":
        return "CT"
    if modality == "PT":  # PET without attenuation correction is exported beside the one that is read
        corrections = raw(dataset, "CorrectedImage")
        return "PT" if "ATTN" in corrections or not corrections else None
    if modality != "MR":
        return None
    if "ADC" in kinds:
        return "ADC"
    contrast = raw(dataset, "ContrastBolusAgent").upper() not in NO_AGENT
    texts = (raw(dataset, "SeriesDescription"), raw(dataset, "ProtocolName"), raw(dataset, "AcquisitionContrast"))
    return next(filter(None, (sequence_name(text, contrast=contrast) for text in (*texts, _weighting(dataset)))), None)


def _weighting(dataset: Dataset) -> str:
    """What a spin echo's times say of its contrast. Those of other sequences say too little."""
    try:
        [repetition], [echo] = numbers(dataset, "RepetitionTime"), numbers(dataset, "EchoTime")
        inversion = numbers(dataset, "InversionTime").max(initial=0)
    except ValueError:
        return ""
    if not set(raw(dataset, "ScanningSequence").split("\\")) <= {"SE", "IR", ""}:
        return ""
    if inversion:
        return "STIR" if inversion < STIR_TI_MS else "FLAIR" if inversion > FLAIR_TI_MS else "T1"
    if repetition > LONG_TR_MS:
        return "T2" if echo > LONG_TE_MS else "PD"
    return "T1" if repetition < SHORT_TR_MS and echo < SHORT_TE_MS else ""
