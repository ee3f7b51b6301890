"""Which ROIs of a planning export are no anatomy."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from medcss.io.case import Case
from medcss.io.dicom.drawings import DrawnLabels
from medcss.io.names import words_of

ORGAN_TYPES = ("ORGAN", "OAR")
ANATOMY_TYPES = (*ORGAN_TYPES, "EXTERNAL", "CAVITY", "GTV", "CTV")
UNTYPED = ("", "NONE", "UNDEFINED", "UNKNOWN", "OTHER")
AIDS = {
    "the couch or a device": r"couch\w*|rails?|bolus|wires?|markers?|fiducials?|bbs?|headrest|art[ie]facts?",
    "a dose line": r"dose|isodose|iso|isocent\w+",
    "a planning aid": r"prv|avoid\w*|tuning|opti?(?! (nerve|nrv|n|chiasm\w*)\b)|help\w*|hilf\w*|ptv\w*",
}
"""Words that mark an ROI whose type does not."""
EVERYDAY_WORDS = re.compile(r"\b(rings?|shells?|table)\b")
"""These mark one only with a number, or in an export from a planning system, which gives its ROIs types."""
TARGET = re.compile(r"[gcip]tv", re.IGNORECASE)
OPTIMISATION_PREFIX = re.compile(r"_|z+[A-Z_ ]")
"""TG-263's mark for a structure on which no dose is evaluated."""
FEWEST_PATIENTS_FOR_RARITY = 4
RARE_SHARE, NEVER_RARE = 0.1, 5


def non_anatomy(cases: Sequence[Case], spell: Callable[[str], str], kept: Collection[str]) -> dict[str, str]:
    """The structures of RTSTRUCTs that are not worth learning, each with the reason. Those in `kept` never are."""
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    patients: dict[str, set[str]] = defaultdict(set)
    elsewhere = set(kept)
    for case in cases:
        for labels in case.annotations:
            if not (isinstance(labels, DrawnLabels) and labels.drawing.is_rtstruct):
                elsewhere.update(map(spell, labels.names))
                continue
            for roi in labels.drawing.rois:
                kinds[spell(roi.name)].update([] if roi.kind in UNTYPED else [roi.kind])
                patients[spell(roi.name)].add(case.patient)
    usual = {
        name: max(own, key=lambda kind: (own[kind], kind in ANATOMY_TYPES), default="") for name, own in kinds.items()
    }
    types = set(usual.values()) - {""}
    reasons = {name: _reason(name, kind, types) for name, kind in usual.items() if name not in elsewhere}
    marked = {name: reason for name, reason in reasons.items() if reason}
    rare = _rare({name: usual[name] for name in reasons if name not in marked}, patients)
    return marked | rare if len(marked) + len(rare) < len(usual) else marked


def _reason(name: str, kind: str, types: set[str]) -> str | None:
    """`kind` is its type, and `types` are all that the export uses."""
    # Some clinics type every organ at risk as AVOIDANCE. It marks an aid only where organs have a type of their own.
    if kind and kind not in ANATOMY_TYPES and (kind != "AVOIDANCE" or types.intersection(ORGAN_TYPES)):
        return f"of type {kind[:16]}"
    if kind in ("GTV", "CTV"):
        return None
    words = " ".join(words_of(name))
    if OPTIMISATION_PREFIX.match(name) or (EVERYDAY_WORDS.search(words) and (types or re.search(r"\d", words))):
        return "a planning aid"
    if re.search(r"\d\s*\[?(%|c?gy\b)", name, re.IGNORECASE) and not TARGET.search(name):
        return "a dose line"
    return next((what for what, pattern in AIDS.items() if re.search(rf"\b({pattern})\b", words)), None)


def _rare(kinds: Mapping[str, str], patients: Mapping[str, set[str]]) -> dict[str, str]:
    """A target is rare in one patient of several. Anything else is only in a cohort that is large enough to tell."""
    total = len(set().union(*patients.values()))
    enough = min(max(2, RARE_SHARE * total), NEVER_RARE)
    rare = {}
    for name, kind in kinds.items():
        can_tell = total >= (2 if TARGET.search(kind + name) else FEWEST_PATIENTS_FOR_RARITY)
        if can_tell and len(patients[name]) < enough:
            rare[name] = f"in {len(patients[name])} of {total} patients"
    return rare
