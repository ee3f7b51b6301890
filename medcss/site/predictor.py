"""A site's models, kept loaded between scans."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from medcss.errors import ConfigError
from medcss.io.guards import notice
from medcss.io.names import Selection, Spellings, listed
from medcss.io.overlap import label_map
from medcss.io.volume import Segmentation, Volume
from medcss.site.batches import remark, require_steps, within_memory
from medcss.store.folder import Store

if TYPE_CHECKING:
    from medcss.inference.ensemble import CasePrediction, Ensemble

FEWEST_FRAMES = 5
"""Fewer volumes in one file are likelier to be channels, such as PET and CT, or four MR sequences."""


class Predictor:
    """Segments volumes in memory, with the models that a site had when `Site.predictor` returned it.

    It does not follow later changes to the site: ask `Site.predictor` again for those. Several threads may share one.

    Attributes:
        values: Each structure's value in a label map.

    Example:
        >>> from medcss import Site
        >>> from medcss.phantom import patient, write_cohort
        >>> site = Site.create("site")
        >>> step = site.add(write_cohort("scans/cohort.json", range(2)), "liver", iterations=2)
        >>> predictor = site.predictor()
        >>> predictor.values
        {'liver': 1}
        >>> image, _ = patient(seed=7)
        >>> result = predictor.segment(image)
        >>> result.label_map.shape == image.shape, list(result.confidence)
        (True, ['liver'])
        >>> predictor.probabilities(image, "liver").dtype
        dtype('float32')
    """

    def __init__(self, store: Store) -> None:
        require_steps(store)
        self.config, self.steps, self.values = store.config, store.usable_steps, store.values
        self.styles, self.channel_sets = store.styles, store.channel_sets
        self.step_ids = tuple(step.record.id for step in self.steps)

    @cached_property
    def ensemble(self) -> "Ensemble":
        """Loaded on first use, so that a run with nothing to do never imports torch."""
        from medcss.steps.loading import load_ensemble

        return load_ensemble(self.config, self.steps)

    def is_current(self, store: Store) -> bool:
        """Whether the site still has these steps, names and settings."""
        return (self.config, self.steps, self.values) == (store.config, store.usable_steps, store.values)

    def segment(self, image: Volume, structures: str | Sequence[str] | None = None) -> Segmentation:
        """Segment one volume, and write nothing.

        Args:
            image: The scan, with the channels that the site was taught on.
            structures: Names, as a list or with commas between them. By default, all that the site knows.

        Returns:
            The masks and the label map on the grid of `image`, with each structure's confidence and notes.

        Raises:
            ConfigError: The site does not know one of `structures`.
            DataError: No step takes this kind of scan, or it is too large for the memory.
        """
        names = self.select(structures)
        with within_memory("the volume"):
            return self.to_segmentation(image, self.infer(image, names, "the volume"))

    def probabilities(self, image: Volume, structure: str) -> np.ndarray:
        """One structure's probabilities, as (i, j, k) on the grid of `image`. Its mask is where they are above 0.5.

        They are 0 in pieces that were dropped, and far from what was found. It raises what `segment` does.
        """
        [name] = self.select([structure])
        with within_memory("the volume"):
            return self.probability_map(self.infer(image, [name], "the volume"), name)

    def select(self, structures: str | Sequence[str] | None) -> tuple[str, ...]:
        """The site's spellings of these structures, in the order of their values."""
        selection = Selection.parse(structures)
        if selection.values:
            raise ConfigError("--structures: a structure's output value is fixed by the site. Give only its name.")
        wanted = list(map(Spellings(self.config.structures, list(self.values)), selection.names))
        if unknown := [f"'{name}'" for name in wanted if name not in self.values]:
            raise ConfigError(
                f"--structures: the site has not learned {listed(unknown)}. Choose from: {listed(self.values)}."
            )
        return tuple(name for name in self.values if name in wanted or not wanted)

    def frames_of(self, image: Volume, case: str) -> list[Volume]:
        """The image itself, or its frames if it has several volumes that no step takes as channels."""
        taken = {step.record.plan.view.channels for step in self.steps}
        count = len(image.array)
        if not image.may_be_cine or count < FEWEST_FRAMES or count in taken or 1 not in taken:
            return [image]
        notice(f"{case}: its {count} volumes are segmented frame by frame")
        return image.frames()

    def infer(self, image: Volume, names: Sequence[str], case: str) -> "CasePrediction":
        """The ensemble's own result. `case` names the scan in notices and errors."""
        prediction = self.ensemble.predict(image, names if len(names) < len(self.values) else None)
        remark(case, prediction, image)
        return prediction

    @staticmethod
    def probability_map(prediction: "CasePrediction", name: str) -> np.ndarray:
        found = prediction.structures[name]
        array = np.zeros(found.mask.shape, np.float32, order="F")
        array[found.probability.box] = found.probability.values.numpy()
        inside = array[found.mask.box]
        np.maximum(inside, 0.5001, out=inside, where=found.mask.inside)  # Half precision rounds some down to 0.5.
        return array

    def to_segmentation(self, image: Volume, prediction: "CasePrediction") -> Segmentation:
        found = {name: prediction.structures[name] for name in self.values if name in prediction.structures}
        masks = {name: structure.mask for name, structure in found.items()}
        values = {name: self.values[name] for name in found}
        probabilities = {name: structure.mask_probabilities for name, structure in found.items()}
        return Segmentation(
            image,
            masks,
            values,
            label_map(masks, values, image.shape, probabilities),
            confidence={name: s.confidence for name, s in found.items() if s.confidence is not None},
            notes={name: s.notes for name, s in found.items() if s.notes},
        )
