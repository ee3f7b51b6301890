"""`predict`: segment scans, and write the results where the user says."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from medcss.engine.allowance import Progress
from medcss.errors import DataError
from medcss.io import write
from medcss.io.atomic import sweep_drafts
from medcss.io.dataset import find_scans
from medcss.io.overlap import label_map
from medcss.io.volume import Segmentation, Volume
from medcss.site.batches import each_image, remark, require_outside, require_steps, within_memory
from medcss.site.store import Store

if TYPE_CHECKING:
    from medcss.engine.segmenter import Reading


@dataclass(frozen=True)
class PredictedCase:
    name: str
    files: tuple[Path, ...]
    volumes_ml: Mapping[str, float]
    """Of each structure that was looked for."""
    skipped: Mapping[str, str]
    """Structures whose step does not take this kind of scan, and why."""
    silenced: tuple[str, ...]
    """Structures that were left empty, because what was seen is unlike their prototypes."""
    unlike: bool
    """Whether no step recognised anything in the scan."""


@dataclass(frozen=True)
class Prediction:
    folder: Path
    labels: Mapping[str, int]
    cases: tuple[PredictedCase, ...]
    failures: Mapping[str, str]
    """The cases that have no result, and why."""


def predict(
    store: Store, source: Path, folder: Path, *, format: write.Format, separate: bool, overlay: bool, progress: Progress
) -> Prediction:
    require_steps(store)
    require_outside(store, folder)
    cases, values, styles = find_scans(source), store.values, store.config.structures
    for case in cases:
        write.output_paths(case, values, folder, format=format, separate=separate)

    from medcss.engine.segmenter import Segmenter

    segmenter = Segmenter(store.config, store.usable_steps)
    discard = partial(write.discard_segmentation, structures=values, folder=folder, format=format, separate=separate)
    sweep_drafts(folder)
    write.write_labels_json(values, folder)
    (folder / write.VOLUMES).unlink(missing_ok=True)
    done, failures = [], {}
    for case, loading in each_image(cases, "Predicting", progress):
        discard(case)
        picture = folder / f"{case.name}.png"
        if overlay:
            picture.unlink(missing_ok=True)
        try:
            with within_memory(case.name):
                reading = segmenter.read(image := loading.result())
                remark(case.name, reading)
                result = to_segmentation(image, reading, values)
                files = write.write_segmentation(result, case, folder, format=format, separate=separate, styles=styles)
        except DataError as error:
            failures[case.name] = str(error)
            continue
        if overlay:
            from medcss.io.overlay import draw_overlay

            draw_overlay(image, result.masks, picture, styles=styles, values=values, title=case.name)
            files.append(picture)
        volumes = {name: ml for name, ml in write.volumes_ml(result).items() if name not in reading.skipped}
        done.append(PredictedCase(case.name, tuple(files), volumes, reading.skipped, reading.silenced, reading.unlike))
    write.write_volumes_csv({case.name: case.volumes_ml for case in done}, folder)
    return Prediction(folder, values, tuple(done), failures)


def segment(store: Store, image: Volume) -> Segmentation:
    from medcss.engine.segmenter import Segmenter

    require_steps(store)
    with within_memory("the volume"):
        reading = Segmenter(store.config, store.usable_steps).read(image)
        remark("the volume", reading)
        return to_segmentation(image, reading, store.values)


def to_segmentation(image: Volume, reading: "Reading", values: Mapping[str, int]) -> Segmentation:
    masks = {name: reading.findings[name].mask for name in values}
    confidence = {name: reading.findings[name].confidence for name in values}
    return Segmentation(image, masks, values, label_map(masks, values, image.shape, confidence))
