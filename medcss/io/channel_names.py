"""The names of channels, by which a step finds its own among those of a scan."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

ChannelName = Literal["CT", "PT", "T1", "T1c", "T2", "FLAIR", "STIR", "PD", "DWI", "ADC", "SWI"]
"""In the order in which series are stacked. Steps store these, so they are never text from a file."""

ChannelSets = Sequence[Sequence[str]]
"""For each step, the names of its channels or, if they have none, its modality alone."""

SEQUENCES: dict[ChannelName, str] = {
    # The first that fits names an MR sequence: "t2_tirm_dark-fluid" is FLAIR, and "DWI_ADC" is the map.
    "ADC": r"[de]?adc|apparent",
    "DWI": r"dwi?|diff(usion)?|trace|tracew|hbv",
    "SWI": r"swi|swan|t2 star",
    "FLAIR": r"(?<!t1 )(?<!t1w )flair|t2 f|dark fluid",
    "STIR": r"stir",
    "T1c": r"t1 (c|ce|gd|wce)",
    "T1": r"t1|t1w|mp ?rage|bravo|f?spgr|vibe|lava|thrive",
    "PD": r"pdw?",
    "T2": r"t2|t2w|haste|ssfse",
}
CONTRAST = r"post|gd|gad\w*|ce|km|contrast|with c"
NO_CONTRAST = r"pre|native?|plain|(non?|without|wo) (contrast|gd|gad\w*)"


def sequence_name(text: str, *, contrast: bool = False) -> ChannelName | None:
    """The MR sequence that a description such as `t1_mprage_sag_post` names. `contrast`: an agent was given."""
    words = re.sub(r"(?<=[a-z])(?=t[12])|(?<=t[12])(?=[a-vx-z])", " ", text.lower())
    words = words.replace("t2*", "t2 star ").replace("+c", " with c")
    words = " ".join(re.findall(r"[a-z0-9]+", words))

    def has(pattern: str) -> bool:
        return re.search(rf"\b({pattern})\b", words) is not None

    name = next((name for name, pattern in SEQUENCES.items() if has(pattern)), None)
    enhanced = (contrast or has(CONTRAST)) and not has(NO_CONTRAST)
    return "T1c" if name == "T1" and enhanced else name


def channel_names(declared: Iterable[str]) -> tuple[ChannelName, ...]:
    """The names of the channels that a data set declares, if there are several and each is of a kind of its own."""
    modalities: dict[str, ChannelName] = {"ct": "CT", "ctres": "CT", "pt": "PT", "pet": "PT", "suv": "PT"}
    found = [modalities.get(text.strip().lower()) or sequence_name(text) for text in declared]
    names = tuple(dict.fromkeys(name for name in found if name))
    return names if len(names) == len(found) > 1 else ()


def modality_of_channels(names: Iterable[str]) -> str | None:
    """The DICOM code that these channels share, if they share one."""
    modalities = {name if name in ("CT", "PT") else "MR" for name in names}
    return modalities.pop() if len(modalities) == 1 else None
