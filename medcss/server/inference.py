"""From an uploaded scan to the file of its mask, with the models kept loaded."""

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from medcss.io.formats import nifti, nrrd
from medcss.io.formats.files import is_nifti
from medcss.io.outputs.write import volumes_ml
from medcss.io.style import Style
from medcss.io.volume import Mask, Segmentation, Volume
from medcss.server.uploads import MemoryFile, load_scan
from medcss.site.site import Site

MaskSuffix = Literal[".nii.gz", ".nii", ".nrrd", ".seg.nrrd"]


class MaskReport(BaseModel):
    """The `params` of a reply."""

    label_names: Mapping[str, int]
    volumes_ml: Mapping[str, float]
    """Empty for a 2-D scan."""
    confidence: Mapping[str, float]
    notes: Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class ServedMask:
    content: bytes = field(repr=False)
    report: MaskReport
    drawn: frozenset[str]
    """The structures whose masks are not empty."""


class Segmenter:
    """Segments one scan at a time, with the site as it is then. One thread does it all, so torch's caches stay warm."""

    def __init__(self, site: Path) -> None:
        self._site = Site.open(site)
        self._thread = ThreadPoolExecutor(1)

    def load(self) -> None:
        """Load the models now, and raise what is wrong with them."""
        self._thread.submit(self._load).result()

    def load_soon(self) -> None:
        """Load the models before anyone waits for them. A fault is left for the next request to report."""
        self._thread.submit(self._load)

    async def segment(self, file: MemoryFile, suffix: MaskSuffix, image: Volume | None = None) -> ServedMask:
        """`image` is the file, if it is unpacked already. Cancelling takes a scan that still waits out of the queue."""
        return await asyncio.wrap_future(self._thread.submit(self._segment, file, suffix, image))

    def _load(self) -> None:
        if self._site.status().structures:
            _ = self._site.predictor().ensemble

    def _segment(self, file: MemoryFile, suffix: MaskSuffix, image: Volume | None) -> ServedMask:
        predictor = self._site.predictor()
        result = renumbered(predictor.segment(image or load_scan(file)))
        volumes = volumes_ml(result) if result.image.size_unit == "ml" else {}
        report = MaskReport(
            label_names=result.values, volumes_ml=volumes, confidence=result.confidence, notes=result.notes
        )
        drawn = frozenset(name for name, mask in result.masks.items() if mask.voxels)
        return ServedMask(_encode(result, file, suffix, self._site.store.styles), report, drawn)


def served_values(names: Iterable[str]) -> dict[str, int]:
    """Slicer gives the values 1, 2, ... the names in order. So a gap that a removed structure left must close."""
    return {name: value for value, name in enumerate(names, start=1)}


def renumbered(result: Segmentation) -> Segmentation:
    values = served_values(result.values)
    if values == result.values:
        return result
    table = np.zeros(max(result.values.values()) + 1, np.min_scalar_type(len(values)))
    table[list(result.values.values())] = list(values.values())
    return replace(result, values=values, label_map=table[result.label_map])


def _encode(result: Segmentation, scan: MemoryFile, suffix: MaskSuffix, styles: Mapping[str, Style]) -> bytes:
    if suffix == ".seg.nrrd":
        return nrrd.encode(result, styles)
    if suffix == ".nrrd":
        return nrrd.encode(_without_overlaps(result), styles)
    like = nifti.read_header(scan.path) if is_nifti(scan.path) else None
    return nifti.encode(result.label_map, result.image.affine, like=like, unreviewed=True, deflated=suffix != ".nii")


def _without_overlaps(result: Segmentation) -> Segmentation:
    """The masks as the label map shows them, so that they share one layer."""
    masks = {
        name: Mask(mask.shape, mask.box, result.label_map[mask.box] == result.values[name])
        for name, mask in result.masks.items()
    }
    return replace(result, masks=masks)
