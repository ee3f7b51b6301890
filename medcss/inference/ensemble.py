"""From a scan to its structures' masks, by every member of the ensemble that can read it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from medcss.inference.confidence import assessed
from medcss.inference.embedding import MaskEmbedder, is_alike
from medcss.inference.member import EnsembleMember, Inferer, KnownStructure, Probabilities
from medcss.inference.postprocessing import StructurePrediction, candidates, join
from medcss.io.volume import Volume
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import CroppedArray, Grid
from medcss.preprocessing.intensity import mismatch
from medcss.preprocessing.plan import Preprocessing


@dataclass(frozen=True, eq=False)
class CasePrediction:
    structures: Mapping[str, StructurePrediction]
    """Every structure that the ensemble knows. Its mask is empty if it was not found."""
    skipped: Mapping[str, str]
    """Structures that no member may look for in this kind of scan, and why."""
    silenced: tuple[str, ...]
    """Structures for which something was seen, but nothing like their prototypes."""
    dropped_ml: Mapping[str, tuple[float, ...]]
    """For structures that lost pieces as strays, the volume of each such piece."""

    @property
    def unlike(self) -> bool:
        """Whether no member recognises anything in the scan."""
        return not any(found.mask.voxels for found in self.structures.values())


@dataclass(frozen=True, eq=False)
class Vote:
    """One member's probabilities for a structure, on the scan's own grid."""

    probability: CroppedArray
    dropped_ml: tuple[float, ...]


Votes = dict[str, Vote | None]
"""For each structure that a member saw. None if it was rejected as out of distribution."""


class Ensemble:
    """`members_after` gives the members that a site had after so many steps. `frozen` gives the public encoder."""

    def __init__(
        self, steps: int, members_after: Callable[[int], Sequence[EnsembleMember]], frozen: Callable[[], FrozenEncoder]
    ) -> None:
        self.steps, self.members_after, self.frozen = steps, cache(members_after), frozen
        self.members_after(steps)  # A damaged step shows now, and not as the fault of the first scan.

    def predict(self, image: Volume, names: Collection[str] | None = None) -> CasePrediction:
        """Of all structures, or only of `names`. Their masks are the same either way."""
        return self.predict_after(image, [self.steps], names)[0]

    def predict_after(
        self, image: Volume, counts: Sequence[int], names: Collection[str] | None = None
    ) -> list[CasePrediction]:
        """The prediction of the first so many steps, for each of `counts`. No member is run twice."""
        ensembles = [self.members_after(count) for count in counts]
        if names is not None:
            narrowed = cache(partial(EnsembleMember.only, names=frozenset(names)))
            ensembles = [[narrowed(m) for m in members if narrowed(m).structures] for members in ensembles]
        refusals = {member: mismatch(member.preprocessing, image) for members in ensembles for member in members}
        votes = self._run(image, [member for member, refusal in refusals.items() if not refusal])
        return [_combine(image, members, votes, refusals) for members in ensembles]

    def _run(self, image: Volume, members: Sequence[EnsembleMember]) -> dict[EnsembleMember, Votes]:
        # A bare file states no modality, and must be embedded as the step's own scans were.
        embedder = cache(lambda modality: MaskEmbedder(replace(image, modality=modality), self.frozen()))
        groups: dict[Preprocessing, dict[Inferer, list[EnsembleMember]]] = defaultdict(lambda: defaultdict(list))
        for member in members:
            groups[member.preprocessing][member.inferer].append(member)
        votes = {}
        for preprocessing, by_inferer in groups.items():
            case, embed = PreprocessedCase.of(image, preprocessing), partial(embedder, preprocessing.modality)
            for inferer, sharing in by_inferer.items():
                for member, found in zip(sharing, inferer(case, [member.model for member in sharing]), strict=True):
                    votes[member] = reject_out_of_distribution(found, member.structures, case.grid, embed)
        return votes


def reject_out_of_distribution(
    found: Mapping[str, Probabilities],
    structures: Mapping[str, KnownStructure],
    grid: Grid,
    embedder: Callable[[], MaskEmbedder],
) -> Votes:
    """For each structure that was seen, the first candidate whose embedding is near its prototype."""
    votes: Votes = {}
    voxel_ml = math.prod(grid.spacing) / 1000
    for name, known in structures.items():
        for candidate in candidates(found[name].probability(), single=known.single, fixed_place=known.fixed_place):
            probability = grid.inverse(candidate.probability)
            mask = StructurePrediction.of(probability, grid.source_shape).mask
            if known.prototype is None or ((look := embedder().embed(mask)) and is_alike(look, known.prototype)):
                votes[name] = Vote(probability, tuple(voxels * voxel_ml for voxels in candidate.dropped))
                break
            votes[name] = None
    return votes


def _combine(
    image: Volume,
    members: Sequence[EnsembleMember],
    votes: Mapping[EnsembleMember, Votes],
    refusals: Mapping[EnsembleMember, str | None],
) -> CasePrediction:
    """Each structure is the weighted mean of the members that found it."""
    structures, skipped, silenced, dropped = {}, {}, [], {}
    for name in dict.fromkeys(name for member in members for name in member.structures):
        knowing = [member for member in members if name in member.structures]
        asked = [member for member in knowing if member in votes]
        cast = [(vote, member.structures[name].weight) for member in asked if (vote := votes[member].get(name))]
        total = sum(weight for _, weight in cast)
        mean = join([vote.probability for vote, _ in cast], [weight / total for _, weight in cast])
        structures[name] = StructurePrediction.of(mean, image.shape)
        if pieces := max((vote.dropped_ml for vote, _ in cast), key=sum, default=()):
            dropped[name] = pieces
        if asked:
            structures[name] = assessed(structures[name], asked[-1].structures[name], image, dropped=bool(pieces))
        if not asked:
            skipped[name] = str(refusals[knowing[0]])
        elif not cast and any(name in votes[member] for member in asked):
            silenced.append(name)
    return CasePrediction(structures, skipped, tuple(silenced), dropped)
