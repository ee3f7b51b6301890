"""The names of channels, by which a step finds its own among those of a scan."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from medcss.io.volume import Volume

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


def for_step(image: Volume, names: Sequence[str], count: int) -> Volume:
    """The channels of a scan that a step takes, in its order, or else the scan as it is.

    `names` and `count` are the step's. A step of one channel takes the series on whose grid the others were brought.
    """
    if names and set(names) <= set(image.channel_names) and tuple(names) != image.channel_names:
        indices = [image.channel_names.index(name) for name in names]
    elif count == 1 and image.own_channel is not None and image.channel_names:
        indices = [image.own_channel]
    else:
        return image
    taken = tuple(image.channel_names[index] for index in indices)
    array = image.array[indices] if len(indices) > 1 else image.array[indices[0]][None]
    return replace(image, array=array, modality=_modality(taken), channel_names=taken, own_channel=None)


def missing_channels(image: Volume, names: Sequence[str]) -> str | None:
    """Why a step that takes the channels `names` cannot read a scan, if it lacks some. Unnamed ones go by number."""
    if not names or set(names) <= set(image.channel_names):
        return None
    if not image.channel_names and len(image.array) == len(names):
        return None
    has = " and ".join(image.channel_names) or f"{len(image.array)} channel(s)"
    return f"it takes {' and '.join(names)} together, in one frame of reference, and the scan has {has}"


def _modality(names: Iterable[str]) -> str | None:
    """The DICOM code that these channels share, if they share one."""
    modalities = {name if name in ("CT", "PT") else "MR" for name in names}
    return modalities.pop() if len(modalities) == 1 else None
