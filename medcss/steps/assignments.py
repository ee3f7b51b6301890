"""Which decoders a step trains: one or two for its new structures, and a copy of each one that it improves."""

from collections.abc import Sequence
from dataclasses import dataclass

from medcss.preprocessing.fingerprint import has_fixed_place, is_single
from medcss.preprocessing.plan import Preprocessing
from medcss.preprocessing.planner import by_scale, decoder_plan, make_plan, with_finer_search
from medcss.steps.cohort import Cohort
from medcss.steps.lineage import CurrentDecoder, current_decoders, most_taught
from medcss.store.schema import DecoderRecord


@dataclass(frozen=True, eq=False)
class Assignment:
    record: DecoderRecord
    parent: CurrentDecoder | None
    """The decoder that it trains on from."""


def assign_decoders(cohort: Cohort, view: Preprocessing) -> list[Assignment]:
    """`view` is the cohort's own. New decoders come first, since they train longest."""
    request, fingerprints = cohort.request, list(cohort.fingerprints.values())

    def can_learn(decoder: DecoderRecord) -> bool:
        """A softmax cannot learn that two of its own structures overlap."""
        outputs = list(filter(None, decoder.outputs))
        overlapping = decoder.plan.exclusive and any(found.only(outputs).overlaps for found in fingerprints)
        return _reads(decoder.plan.view, view) and not overlapping

    able = [current for current in current_decoders(request.earlier) if can_learn(current.record)]
    groups: dict[tuple[CurrentDecoder | None, tuple[str, ...]], list[str]] = {}
    for name in cohort.names:
        parent = most_taught(able, name)
        if request.model_labelled:
            sources = tuple(step.record.id for step in request.earlier if name in step.record.names)
        else:
            sources = parent.lineage if parent else ()
        groups.setdefault((parent, sources), []).append(name)
    assignments: list[Assignment] = []
    for (parent, sources), names in sorted(groups.items(), key=lambda item: item[0][0] is not None):
        for group in [names] if parent else by_scale(fingerprints, names, cohort.config.plan):
            assignments.append(Assignment(_record(cohort, len(assignments), group, parent, sources), parent))
    return assignments


def _record(
    cohort: Cohort, number: int, names: Sequence[str], parent: CurrentDecoder | None, sources: tuple[str, ...]
) -> DecoderRecord:
    fingerprints = [fingerprint.only(names) for fingerprint in cohort.fingerprints.values()]
    choices, device = cohort.config.plan, cohort.models.hardware.device.type
    patients = sum(not labelled.isdisjoint(names) for labelled in cohort.patients.values())
    if not parent:
        plan = decoder_plan(fingerprints, names, choices, device)
        model, taught = cohort.config.model, tuple(names)
        return DecoderRecord(
            number=number, plan=plan, model=model, outputs=taught, taught=taught, sources=sources, patients=patients
        )
    inherited = parent.record.plan
    # Strides count slices, so the new cohort's is derived anew on the decoder's own grid.
    own = make_plan(fingerprints, choices, device, inherited.view)
    organs = all(is_single(fingerprints, name) and has_fixed_place(fingerprints, name) is not False for name in names)
    changes = {
        "number": number,
        "plan": with_finer_search(inherited, own).model_copy(update={"organs": inherited.organs and organs}),
        "taught": tuple(names),
        "sources": sources,
        "patients": parent.record.patients + patients,
    }
    return parent.record.model_copy(update=changes)


def _reads(decoder: Preprocessing, cohort: Preprocessing) -> bool:
    """Whether a decoder takes the kind of scan that a cohort has."""
    modalities = {decoder.modality, cohort.modality} - {"OT"}
    names = {decoder.channel_names, cohort.channel_names} - {()}
    same_scales = (decoder.channels, decoder.hounsfield) == (cohort.channels, cohort.hounsfield)
    return same_scales and len(modalities) < 2 and len(names) < 2
