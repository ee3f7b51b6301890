"""Writing a scan, or its labels, exactly as medcss reads them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medcss.errors import DataError
from medcss.io.case import Annotation, Case
from medcss.io.dataset import files_behind, find_scans, select
from medcss.io.formats.files import is_nifti, suffix_of
from medcss.io.formats.label_files import LabelMap, read_layers
from medcss.io.guards import notice, reading
from medcss.io.layouts.legend import Legend, Legends
from medcss.io.names import Selection, Spellings, ValueTable, fold, listed
from medcss.io.outputs.folder import OutputFile, origin_from
from medcss.io.outputs.labels_json import LabelsJson
from medcss.io.outputs.write import write_nifti
from medcss.io.overlap import label_map
from medcss.io.style import Style
from medcss.io.volume import Volume


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote."""

    case: str
    modality: str | None
    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...] | None
    """Two numbers for a 2-D image, and None if the pixel size is unknown."""
    labels: Mapping[str, int]
    """Each structure's value, if labels were written."""
    files: tuple[Path, ...]


def convert(
    source: str | Path,
    output: str | Path,
    *,
    labels: str | Path | None = None,
    structures: str | Sequence[str] | None = None,
    case: str | None = None,
    styles: Mapping[str, Style] = {},
    overwrite: bool = False,
) -> Conversion:
    """Write a scan as NIfTI exactly as medcss reads it or, given `labels`, those on the scan's grid.

    Args:
        source: A scan's file or DICOM folder, or a data set.
        output: The .nii.gz or .nii file to write. Labels get a `labels.json` beside it.
        labels: An RTSTRUCT, a SEG, a .seg.nrrd or a label map, to write in place of the scan.
        structures: Only these of `labels`, as in "liver,spleen", or "liver=1,spleen=2" for a label map.
        case: Which scan, if `source` holds several.
        styles: The config's aliases.
        overwrite: Allow replacing files that medcss did not write, or that were changed since.

    Returns:
        The scan's geometry, the label values and the files.

    Raises:
        DataError: If the scan or the labels cannot be read, or do not fit each other.
        OutputError: If a file is in the way.

    Example:
        >>> from medcss.phantom import write_cohort
        >>> cohort = write_cohort("scans/cohort.json", range(2))
        >>> done = convert(cohort, "out/scan.nii.gz", case="phantom_001")
        >>> done.modality, done.shape, done.spacing_mm
        ('CT', (72, 56, 24), (4.0, 4.0, 6.0))
    """
    output, labels = Path(output), Path(labels) if labels else None
    if not is_nifti(output):
        raise DataError(f"{output}: convert writes NIfTI. End the name with .nii.gz or .nii.")
    if structures is not None and labels is None:
        raise DataError("--structures chooses from a file of labels. Name that file with --labels.")
    cases = find_scans(source)
    chosen = _choose(Path(source), cases, case, labels)
    origin = origin_from("conversion", labels or source).model_copy(update={"is_mask": labels is not None})
    inputs = [*files_behind(source, cases), *([labels] if labels else [])]
    target = OutputFile(output, origin, inputs=inputs, overwrite=overwrite)
    legend = LabelsJson(target.folder, unrelated=[output, *chosen.scan.files])
    image = chosen.load_image()
    values: dict[str, int] = {}
    unreviewed = False
    if labels is None:
        array = image.array[0] if len(image.array) == 1 else np.moveaxis(image.array, 0, -1)
    else:
        selection = Selection.parse(structures)
        array, values, unreviewed = _label_map(chosen, image, labels, selection, Spellings(styles), legend.in_use())
        legend.require(values)
    with target.writing():
        if labels:
            if legend.clash(values):  # The earlier label map must not outlive its names.
                target.folder.discard(output, origin.kind)
            legend.write(values)
        write_nifti(output, array, image.affine, chosen, unreviewed=unreviewed)
    files = (output, legend.path) if labels else (output,)
    return Conversion(chosen.name, image.modality, image.shape, image.spacing_mm, values, files)


def _choose(source: Path, cases: Sequence[Case], name: str | None, labels: Path | None) -> Case:
    fitting = [case for case in cases if name in (None, case.name)]
    if len(fitting) > 1 and labels and not suffix_of(labels):
        fitting = [case for case, _ in _drawn_on(fitting, labels)]
    if len(fitting) != 1:
        problem = f"has no case '{name}'" if name else f"holds {len(cases)} scans"
        raise DataError(f"{source}: {problem}. Choose one with --case: {listed(case.name for case in cases)}.")
    return fitting[0]


def _label_map(
    case: Case, image: Volume, path: Path, selection: Selection, spell: Spellings, in_use: ValueTable
) -> tuple[np.ndarray, dict[str, int], bool]:
    """The label map, each structure's value in it, and whether the labels are medcss's own and unreviewed."""
    annotation = _file_annotation(path, image, selection) if suffix_of(path) else _drawn_on([case], path)[0][1]
    dataset = select(path, [replace(case, annotations=(annotation,))], selection, spell)
    masks = dataset.cases[0].load_labels(image, dataset.structures).masks
    values = _numbered(list(masks), in_use)
    if isinstance(annotation, LabelMap):
        own = {spell(name): numbers for name, numbers in annotation.values.items()}
        if len({own[name] for name in masks if len(own[name]) == 1}) == len(masks):
            values = {name: own[name][0] for name in masks}  # a label map keeps its numbers
    array = label_map(masks, values, image.shape)
    if np.count_nonzero(array) < sum(mask.voxels for mask in masks.values()):
        notice(f"{path}: structures overlap, and in the label map the smaller one wins; choose one to see it whole")
    return array, values, annotation.is_unreviewed()


def _numbered(names: Sequence[str], in_use: ValueTable) -> dict[str, int]:
    """The values that the folder's other label maps have, and free ones for new structures."""
    known = {fold(name): own[0] for name, own in in_use.items()}
    free = itertools.count(1 + max((value for own in in_use.values() for value in own), default=0))
    return {name: known.get(fold(name)) or next(free) for name in names}


def _file_annotation(path: Path, image: Volume, selection: Selection) -> Annotation:
    # The labels.json beside a file may be from the conversion of another, so it is used only where a name needs it.
    unnumbered = len(selection.names) > len(selection.values)
    legend = (
        Legends(path.parent, selection.values).of(path.parent) if unnumbered else Legend(path, {}, selection.values)
    )
    annotation = legend.annotation(path)
    if annotation.names or not isinstance(annotation, LabelMap):
        return annotation
    found = read_layers(path, image)[0].boxes
    return LabelMap(path, {f"label_{value}": (value,) for value in found or [1]})


def _drawn_on(cases: Sequence[Case], path: Path) -> list[tuple[Case, Annotation]]:
    """The cases that an RTSTRUCT or SEG fits, each with its labels."""
    from medcss.io.dicom.drawings import LABEL_CLASSES, read_drawings
    from medcss.io.dicom.export import SCANS
    from medcss.io.dicom.frames import open_dataset, raw

    with reading(path, "RTSTRUCT or SEG"):
        if raw(dataset := open_dataset(path), "SOPClassUID") not in LABEL_CLASSES:
            raise DataError(f"{path}: holds no labels. Give an RTSTRUCT, a SEG, or a label map such as NIfTI.")
        drawings = read_drawings(path, dataset)
    scans = {case.scan: case for case in cases if isinstance(case.scan, SCANS)}
    matches = {drawing: drawing.candidates(list(scans)) for drawing in drawings}
    if not drawings:
        raise DataError(f"{path}: has no closed contour. Give a structure set in which something is drawn.")
    if not any(matches.values()):
        raise DataError(f"{path}: was not drawn on this scan. Give the DICOM series that it refers to.")
    for drawing in drawings:
        if not matches[drawing]:
            drawing.mention_unmatched()
    return [(scans[scan], drawing.on(scan)) for drawing, candidates in matches.items() for scan in candidates]
