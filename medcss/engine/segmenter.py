"""From a scan to its structures, by every source that may speak on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from medcss.config import Config
from medcss.data.grid import Grid, Patch
from medcss.data.intensity import mismatch
from medcss.data.scan import Scan
from medcss.engine.backbone import Backbone
from medcss.engine.inference import Evidence, Pass
from medcss.engine.likeness import Describer, is_alike
from medcss.engine.masks import Finding, candidates, join
from medcss.engine.sources import Claim, Source, Sources
from medcss.engine.steps import Step
from medcss.io.volume import Volume


@dataclass(frozen=True, eq=False)
class Reading:
    """What a list of steps makes of one scan."""

    findings: Mapping[str, Finding]
    """Every structure that they know. Its mask is empty if it was not found."""
    skipped: Mapping[str, str]
    """Structures that no step may look for in this kind of scan, and why."""
    silenced: tuple[str, ...]
    """Structures for which something was seen, but nothing like their prototypes."""
    dropped_ml: Mapping[str, tuple[float, ...]]
    """For structures that lost pieces as strays, the volume of each such piece."""

    @property
    def unlike(self) -> bool:
        """Whether no step recognises anything in the scan."""
        return not any(finding.mask.voxels for finding in self.findings.values())


@dataclass(frozen=True, eq=False)
class Belief:
    """One source's probabilities for a structure, on the scan's own grid."""

    probability: Patch
    dropped_ml: tuple[float, ...]


class Segmenter:
    def __init__(self, config: Config, steps: Sequence[Step], backbone: Backbone | None = None) -> None:
        self.steps, self.sources = steps, Sources(config, backbone)
        self._panel = cache(lambda count: self.sources.of(steps[:count]))
        self._panel(len(steps))  # A damaged step shows now, and not as the fault of the first scan.

    def read(self, image: Volume) -> Reading:
        return self.read_after(image, [len(self.steps)])[0]

    def read_after(self, image: Volume, counts: Sequence[int]) -> list[Reading]:
        """The reading by the first so many steps, for each of `counts`. No source looks twice."""
        panels = [self._panel(count) for count in counts]
        sources = dict.fromkeys(source for panel in panels for source in panel)
        refusals = {source: mismatch(source.view, image) for source in sources}
        seen = self._look(image, [source for source in sources if not refusals[source]])
        return [_settle(image, panel, seen, refusals) for panel in panels]

    def _look(self, image: Volume, sources: Sequence[Source]) -> dict[Source, dict[str, Belief | None]]:
        # A bare file states no modality, and must be described as the step's own scans were.
        describer = cache(lambda modality: Describer(replace(image, modality=modality), self.sources.backbone))
        seen = {}
        for view in dict.fromkeys(source.view for source in sources):
            scan = Scan.of(image, view)
            viewers = [source for source in sources if source.view == view]
            for own in dict.fromkeys(source.own_encoder for source in viewers):
                sharing = [source for source in viewers if source.own_encoder == own]
                encode = own or partial(self.sources.backbone.encode, view=view)
                found = Pass(scan, view.zoom, encode, self.sources.hardware).read([s.reader for s in sharing])
                for source, evidence in zip(sharing, found, strict=True):
                    seen[source] = _believe(evidence, source.claims, scan.grid, partial(describer, view.modality))
        return seen


def _believe(
    evidence: Mapping[str, Evidence], claims: Mapping[str, Claim], grid: Grid, describer: Callable[[], Describer]
) -> dict[str, Belief | None]:
    """For each structure that was seen, the first candidate that looks like its prototype, on the scan's own grid."""
    believed: dict[str, Belief | None] = {}
    for name, claim in claims.items():
        for candidate in candidates(evidence[name].probability(), single=claim.single, fixed_place=claim.fixed_place):
            probability = grid.leave(candidate.probability)
            mask = Finding.of(probability, grid.source_shape).mask
            if claim.prototype is None or ((look := describer().describe(mask)) and is_alike(look, claim.prototype)):
                believed[name] = Belief(
                    probability, tuple(n * math.prod(grid.spacing) / 1000 for n in candidate.dropped)
                )
                break
            believed[name] = None
    return believed


def _settle(
    image: Volume,
    panel: Sequence[Source],
    seen: Mapping[Source, Mapping[str, Belief | None]],
    refusals: Mapping[Source, str | None],
) -> Reading:
    """Each structure is the weighted mean of the sources that found it."""
    findings, skipped, silenced, dropped = {}, {}, [], {}
    for name in dict.fromkeys(name for source in panel for name in source.claims):
        knowing = [source for source in panel if name in source.claims]
        asked = [source for source in knowing if source in seen]
        votes = [(belief, source.claims[name].say) for source in asked if (belief := seen[source].get(name))]
        total = sum(say for _, say in votes)
        mean = join([belief.probability for belief, _ in votes], [say / total for _, say in votes])
        findings[name] = Finding.of(mean, image.shape)
        if pieces := max((belief.dropped_ml for belief, _ in votes), key=sum, default=()):
            dropped[name] = pieces
        if not asked:
            skipped[name] = str(refusals[knowing[0]])
        elif not votes and any(name in seen[source] for source in asked):
            silenced.append(name)
    return Reading(findings, skipped, tuple(silenced), dropped)
