"""Which files are the channels of one scan, and what that scan is called."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from medcss.io.case import Case, Lost, Scan
from medcss.io.channel_names import ChannelName, channel_names
from medcss.io.formats.scan import FileScan
from medcss.io.guards import notice
from medcss.io.layouts.datalist import by_case
from medcss.io.layouts.naming import NNUNET_FOLDER, Key, NamedFile, key_of
from medcss.io.layouts.schema import modality_of
from medcss.io.names import listed

MANY_SEQUENCES = 3
"""So many files that differ only in their sequence are one scan, even where nothing else says so."""
AUTOPET = ("ctres", "suv")
"""The two of autoPET's four files that lie on the grid of its labels."""
FRAME = re.compile(r"frame\d+|4d")


@dataclass(frozen=True, eq=False)
class FoundScan:
    """A case that has no labels yet, and what its labels may be known by."""

    case: Case
    address: Key
    keys: tuple[Key, ...]
    """Any of these. An empty one means that its folder names it."""
    needs_label: bool = False
    """It is in a folder such as `images`, where a scan without labels is a mistake."""


def group_scans(root: Path, images: Sequence[NamedFile], labels: Sequence[NamedFile]) -> list[FoundScan]:
    """One scan for each file, but for numbered channels and for the sequences of one case."""
    labelled = {(label.address, label.key) for label in labels}
    by_address, by_base = defaultdict(list), defaultdict(list)
    for image in images:
        by_address[image.address].append(image)
    scans = []
    for files in by_address.values():
        if numbered := _numbered(root, files, labelled):
            scans += numbered
        else:
            for file in files:
                by_base[file.address, file.base, "" if file.sequence else file.path].append(file)
    groups = list(by_base.values())
    if _are_channels(root, groups, labels):
        return scans + _joined(root, groups)
    return scans + [_single(root, file) for group in groups for file in group]


def _numbered(root: Path, files: Sequence[NamedFile], labelled: set[tuple[Key, Key]]) -> list[FoundScan]:
    """nnU-Net's `CASE_0000`, `CASE_0001`, unless the numbers may as well count scans."""
    first, groups = files[0], by_case(file.path for file in files)
    if not all(paths[0].name.startswith(f"{name}_0000.") for name, paths in groups.items()):
        return []
    has_label = any((first.address, key_of(name)) in labelled for name in groups)
    in_nnunet = NNUNET_FOLDER.fullmatch(_real_name(first.path.parent))
    if (first.address, first.key) in labelled or not (len(groups) > 1 or has_label or in_nnunet):
        return []
    return [_found(root, first, name, FileScan(tuple(paths)), key_of(name)) for name, paths in groups.items()]


def _are_channels(root: Path, groups: Sequence[Sequence[NamedFile]], labels: Sequence[NamedFile]) -> bool:
    """Sequences are channels in a folder of their own or with one label for all, but not if labels are for one."""
    several = {(group[0].address, group[0].base): group for group in groups if len(group) > 1}
    owners = {(file.address, file.key) for group in several.values() for file in group}
    if any((label.address, label.key[:n]) in owners for label in labels for n in range(1, len(label.key) + 1)):
        return False
    labelled = {
        (label.address, label.key[:n]) for label in labels for n in range(len(label.key) + 1) if n or not label.key
    }
    return any(
        address or base == key_of(_real_name(root)) or (address, base) in labelled or len(group) >= MANY_SEQUENCES
        for (address, base), group in several.items()
    )


def _joined(root: Path, groups: Sequence[Sequence[NamedFile]]) -> list[FoundScan]:
    """Every scan gets the sequences that most have, in one order."""
    sets = Counter(frozenset(file.sequence for file in group) for group in groups if len(group) > 1)
    usual = sorted(max(sets, key=lambda sequences: (sets[sequences], len(sequences))))
    if set(usual) >= set(AUTOPET):
        usual = list(AUTOPET)
    if names := channel_names(usual):
        usual = [sequence for _, sequence in sorted(zip(map(get_args(ChannelName).index, names), usual, strict=True))]
    notice(f"{root}: each case's files are read as the channels {listed(usual)}")
    scans = []
    for group in groups:
        first, own = group[0], {file.sequence: file.path for file in group}
        if not first.sequence:
            scans.append(_single(root, first))
            continue
        scan: Scan
        if len(own) < len(group) or not own.keys() >= set(usual):
            problem = f"has {listed(file.sequence for file in group)}, and other cases have {listed(usual)}"
            scan = Lost(tuple(file.path for file in group), f"{first.path}: its case {problem}. Give it one of each.")
        else:
            paths = tuple(own[sequence] for sequence in usual)
            scan = FileScan(paths, modality_of(usual), len(usual), channel_names(usual))
        name = re.sub(rf"[\s_.-]*{first.sequence}(?!.*{first.sequence}).*", "", first.stem, flags=re.I)
        scans.append(_found(root, first, name if first.base else _folder_name(root, first), scan, first.base))
    return scans


def _single(root: Path, file: NamedFile) -> FoundScan:
    if file.base or not (file.address or (root / "segmentations").is_dir()):
        return _found(root, file, file.stem, FileScan((file.path,)), file.key, file.base)
    scan = FileScan((file.path,), modality_of([file.sequence]))
    return _found(root, file, _folder_name(root, file), scan, file.key, file.base)


def _found(root: Path, file: NamedFile, name: str, scan: Scan, *keys: Key) -> FoundScan:
    return FoundScan(Case(name, _patient(file, keys[-1]), scan), file.address, keys, file.in_image_folder)


def _patient(file: NamedFile, base: Key) -> str:
    """A BIDS subject; or the folder, if the scans are named after it; or else the scan, whichever its frame."""
    if subjects := [part for part in file.address if part.startswith("sub-")]:
        return subjects[0]
    folder = key_of(file.address[-1]) if file.address else ()
    own = () if folder and base[: len(folder)] == folder else [word for word in base if not FRAME.fullmatch(word)]
    return "/".join([*file.address, "_".join(own)])


def _folder_name(root: Path, file: NamedFile) -> str:
    return file.address[-1] if file.address else _real_name(root)


def _real_name(folder: Path) -> str:
    return Path(os.path.realpath(folder)).name  # Path.resolve raises on a loop of links
