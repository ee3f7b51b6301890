"""From a scan to its structures' masks, by every member of the ensemble that can read it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from medcss.inference.confidence import assessed
from medcss.inference.embedding import MaskEmbedder, is_alike
from medcss.inference.impostors import impostors
from medcss.inference.member import EnsembleMember, Inferer, KnownStructure, Probabilities
from medcss.inference.postprocessing import StructurePrediction, candidates, join
from medcss.io.channel_names import for_step
from medcss.io.volume import Volume
from medcss.memory.prototype import Prototype
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import CroppedArray, Grid
from medcss.preprocessing.intensity import mismatch
from medcss.preprocessing.plan import Preprocessing

ROUGH_SLACK = 1.25
"""A search's rough mask may lie this many times as far from a prototype as a finished one, and still be refined."""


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


@dataclass(frozen=True, eq=False)
class Verdict:
    """One structure's part of a `CasePrediction`."""

    found: StructurePrediction
    skipped: str | None = None
    silenced: bool = False
    dropped_ml: tuple[float, ...] = ()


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
        """The prediction of the first so many steps, for each of `counts`. No model is run twice."""
        ensembles = [self.members_after(count) for count in counts]
        if names is not None:
            ensembles = [[member.only(names) for member in members] for members in ensembles]
        by_model: dict[Hashable, EnsembleMember] = {}
        for member in (member for members in ensembles for member in members if member.structures):
            known = by_model.get(member.model, member).structures
            by_model[member.model] = replace(member, structures={**known, **member.structures})
        refusal = cache(partial(mismatch, image=image))
        votes = self._run(image, [member for member in by_model.values() if not refusal(member.preprocessing)])

        @cache
        def combined(name: str, models: tuple[Hashable, ...]) -> Verdict:
            asked = [(by_model[model].structures[name], votes[model]) for model in models if model in votes]
            return _combine(image, name, asked, refusal(by_model[models[0]].preprocessing))

        return [
            _gather({name: combined(name, own) for name, own in _models_of(members).items()}) for members in ensembles
        ]

    def _run(self, image: Volume, members: Sequence[EnsembleMember]) -> dict[Hashable, Votes]:
        @cache
        def embedder(modality: str, channel_names: tuple[str, ...], channels: int) -> MaskEmbedder:
            # A bare file states no modality, and must be embedded as the step's own scans were.
            own = for_step(image, channel_names, channels).with_channels(channels)
            return MaskEmbedder(replace(own, modality=modality), self.frozen())

        groups: dict[Preprocessing, dict[Inferer, list[EnsembleMember]]] = defaultdict(lambda: defaultdict(list))
        for member in members:
            groups[member.preprocessing][member.inferer].append(member)
        votes = {}
        for view, by_inferer in groups.items():
            case, embed = (
                PreprocessedCase.of(image, view),
                partial(embedder, view.modality, view.channel_names, view.channels),
            )
            for inferer, sharing in by_inferer.items():
                by_model = {member.model: member for member in sharing}
                screen = partial(_looks_familiar, by_model, case.grid, embed)
                for member, found in zip(sharing, inferer(case, list(by_model), screen), strict=True):
                    votes[member.model] = reject_out_of_distribution(found, member.structures, case.grid, embed)
        return votes


def reject_out_of_distribution(
    found: Mapping[str, Probabilities],
    structures: Mapping[str, KnownStructure],
    grid: Grid,
    embedder: Callable[[], MaskEmbedder],
    slack: float = 1.0,
) -> Votes:
    """For each structure that was seen, the first candidate whose embedding is near its prototype."""
    votes: Votes = {}
    voxel_ml = math.prod(grid.spacing) / 1000

    def embed(on_scan: CroppedArray) -> Prototype | None:
        return embedder().embed(StructurePrediction.of(on_scan, grid.source_shape).mask)

    for name, known in structures.items():
        for candidate in candidates(
            found[name].probability(),
            grid.spacing,
            single=known.single,
            fixed_place=known.fixed_place,
            impostors=partial(
                impostors, known=known, embed=lambda piece: embed(grid.inverse(piece)), voxel_ml=voxel_ml
            ),
        ):
            probability = grid.inverse(candidate.probability)
            if not known.prototypes or (
                (embedding := embed(probability)) and is_alike(embedding, known.prototypes, slack)
            ):
                dropped = filter(None, (*candidate.dropped, found[name].passed_over))
                votes[name] = Vote(probability, tuple(voxels * voxel_ml for voxels in dropped))
                break
            votes[name] = None
    return votes


def _looks_familiar(
    members: Mapping[Hashable, EnsembleMember],
    grid: Grid,
    embedder: Callable[[], MaskEmbedder],
    model: Hashable,
    name: str,
    rough: Probabilities,
) -> bool | None:
    """With its first three arguments bound, it is a `Screen`."""
    known = members[model].structures.get(name) or members[model].left_out.get(name)
    votes = reject_out_of_distribution({name: rough}, {name: known}, grid, embedder, ROUGH_SLACK) if known else {}
    return votes[name] is not None if votes else None


def _models_of(members: Sequence[EnsembleMember]) -> dict[str, tuple[Hashable, ...]]:
    """Those that know each structure."""
    models: dict[str, tuple[Hashable, ...]] = defaultdict(tuple)
    for member in members:
        for name in member.structures:
            models[name] += (member.model,)
    return models


def _combine(image: Volume, name: str, asked: Sequence[tuple[KnownStructure, Votes]], refusal: str | None) -> Verdict:
    """A structure is the weighted mean of the members that found it."""
    cast = [(vote, known.weight) for known, votes in asked if (vote := votes.get(name))]
    total = sum(weight for _, weight in cast)
    mean = join([vote.probability for vote, _ in cast], [weight / total for _, weight in cast])
    found = StructurePrediction.of(mean, image.shape)
    if not asked:
        return Verdict(found, skipped=refusal)
    dropped = max((vote.dropped_ml for vote, _ in cast), key=sum, default=())
    best_known = max((known for known, _ in asked), key=lambda known: known.weight)
    silenced = not cast and any(name in votes for _, votes in asked)
    return Verdict(assessed(found, best_known, image, dropped=bool(dropped)), silenced=silenced, dropped_ml=dropped)


def _gather(verdicts: Mapping[str, Verdict]) -> CasePrediction:
    return CasePrediction(
        structures={name: verdict.found for name, verdict in verdicts.items()},
        skipped={name: verdict.skipped for name, verdict in verdicts.items() if verdict.skipped},
        silenced=tuple(name for name, verdict in verdicts.items() if verdict.silenced),
        dropped_ml={name: verdict.dropped_ml for name, verdict in verdicts.items() if verdict.dropped_ml},
    )
