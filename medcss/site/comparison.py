"""`compare`: score any tool's or reader's masks, as `evaluate` scores a site's."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from medcss.config import load_config
from medcss.errors import ConfigError, DataError
from medcss.io.boxes import whole
from medcss.io.case import Annotation, Case, Unreadable
from medcss.io.dataset import files_behind, read_dataset
from medcss.io.names import Selection, Spellings, listed
from medcss.io.outputs.masks import find_masks
from medcss.io.volume import Mask, Volume
from medcss.progress import Progress, silent
from medcss.site.batches import each_image
from medcss.site.scoring import Evaluation, Scorer, ScoringOptions
from medcss.site.site import AnyPath, Names, optional_path

log = logging.getLogger(__name__)


def compare(
    masks: AnyPath,
    data: AnyPath,
    structures: Names = None,
    *,
    values: Names = None,
    config: AnyPath | None = None,
    tolerance_mm: float = 2.0,
    csv: AnyPath | None = None,
    report: AnyPath | None = None,
    reviewed: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """Score masks that are on disk against a data set's labels, with the scorer of `Site.evaluate`.

    Args:
        masks: A folder of results from medcss, nnU-Net or TotalSegmentator, or a second reader's. A case's masks are
            `CASE.nii.gz` or another label file, or `CASE/NAME.nii.gz`, or an RTSTRUCT or SEG that refers to its series.
        data: The labelled data set's folder, or one datalist.
        structures: Names, as a list or with commas between them. By default, all that both sides have.
        values: What the values in the masks' label maps mean, as in "liver=5,spleen=1". By default, what the folder's
            `labels.json` or `dataset.json` says, or else what they mean in `data`.
        config: A TOML file with aliases, for names that the two sides spell differently.
        tolerance_mm, csv, report, reviewed, overwrite, progress: As for `Site.evaluate`.

    Returns:
        Each case's scores, and their means with intervals. A case without masks is listed under `failures`.

    Raises:
        DataError: No case has masks, or the two sides have no structure in common.

    Example:
        >>> from medcss.phantom import write_cohort
        >>> cohort = write_cohort("scans/cohort.json", range(2))
        >>> result = compare("scans/labels", cohort, "liver")
        >>> result.mean_dice, result.structures["liver"].hd95_mm
        (1.0, 0.0)
    """
    folder, path = Path(masks), Path(data)
    options = ScoringOptions(tolerance_mm, optional_path(csv), optional_path(report), overwrite)
    given = Selection.parse(values) if values else Selection((), {})
    if bare := [name for name in given.names if name not in given.values]:
        raise ConfigError(f"--values: '{bare[0]}' has no value. Write liver=5,spleen=1.")
    styles = load_config(None, optional_path(config)).structures
    dataset = read_dataset(path, structures, styles=styles, reviewed=reviewed)
    found, spell = find_masks(folder, dataset.cases, given.values), Spellings(styles, dataset.structures)
    names = _shared_structures(folder, dataset.structures, found, spell, all_wanted=bool(structures))
    cases = [case for case in dataset.cases if case.unreadable or case.annotated.intersection(names)]
    mask_files = [annotation.path for annotations in found.values() for annotation in annotations]
    legends = [folder / "labels.json", folder / "dataset.json"]
    scorer = Scorer(names, options, path, [*files_behind(path, dataset.cases), *mask_files, *legends])
    for case, loading in each_image(cases, Case.load_image, "Comparing", progress):
        with scorer.failing(case):
            if case not in found:
                raise DataError(f"{folder}: has no masks of {case.name}. Add them, or leave the case out of {path}.")
            image = loading.result()
            labels = case.load_labels(image, names)
            drawn = replace(case, annotations=found[case], spell=spell)
            scorer.add(case, image, labels, _read(drawn, image, list(labels.masks)))
    return scorer.finish(f"{folder.resolve().name} on {path.resolve().name}")


def _shared_structures(
    folder: Path,
    labelled: Sequence[str],
    found: Mapping[Case, Sequence[Annotation]],
    spell: Callable[[str], str],
    *,
    all_wanted: bool,
) -> list[str]:
    annotations = [annotation for own in found.values() for annotation in own]
    if all(isinstance(annotation, Unreadable) for annotation in annotations):
        raise DataError(next(a.problem for a in annotations if isinstance(a, Unreadable)))
    drawn = dict.fromkeys(spell(name) for annotation in annotations for name in annotation.names)
    if not drawn:
        raise DataError(f"{folder}: its masks have no names. Give them, as in --values liver=5,spleen=1.")
    missing = [name for name in labelled if name not in drawn]
    if len(missing) == len(labelled) or (missing and all_wanted):
        raise DataError(
            f"{folder}: has no masks of {listed(missing)}. It has: {listed(drawn)}. If they are spelt differently,"
            " give aliases in a --config file."
        )
    if missing:
        log.warning("%s: has no masks of these, so they are not scored: %s", folder, listed(missing))
    return [name for name in labelled if name in drawn]


def _read(drawn: Case, image: Volume, names: Sequence[str]) -> dict[str, Mask]:
    """A structure that the masks have in other cases, but not in this one, was missed."""
    masks = drawn.load_labels(image, names).masks
    if missed := [name for name in names if name not in masks]:
        log.warning("%s: has no mask of these, so they count as empty: %s", drawn.name, listed(missed))
    empty = Mask(image.shape, whole((0, 0, 0)), np.zeros((0, 0, 0), bool))
    return {name: masks.get(name, empty) for name in names}
