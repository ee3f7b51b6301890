"""What the names of a file and of its folders say: whether it is a scan or labels, and of which case."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from medcss.io.formats.files import stem_of, suffix_of

LABEL_WORD = re.compile(r"gts?|d?segs?|segm|segmentations?|ma?sks?|labels?|labelmaps?|annotations?|groundtruth", re.I)
IMAGE_WORD = re.compile(r"imgs?|images?|imaging|vol|volumes?|scans?", re.I)
FILLER_WORD = re.compile(r"desc|manual", re.I)
"""Of the names of BIDS derivatives."""
SEQUENCE = re.compile(r"ct|ctres|pe?t|suv|mri?|t[12](w|c|ce|gd|n|f)?|flair|adc|dwi|hbv|pdw?", re.I)
NNUNET_FOLDER = re.compile(r"(images|labels)(Tr|Va|Ts)", re.I)
SPLIT_WORD = re.compile(r"train(ing)?|val(idation)?|test(ing)?", re.I)
SPLITS = {"tr": (), "va": ("validation",), "ts": ("test",)}
BIDS_FOLDERS = ("anat", "ct", "pet")

Key = tuple[str, ...]


def words_of(text: str) -> list[str]:
    """Split at separators, and between a word such as `img` and the number after it."""
    text = re.sub(rf"^({LABEL_WORD.pattern}|{IMAGE_WORD.pattern})(?=\d)", r"\1_", text, flags=re.I)
    return re.findall(r"[^\s_.-]+", re.sub(r"ground[\s_-]truth", "gt", text, flags=re.I))


def own_words(text: str) -> list[str]:
    """Those that tell cases or structures apart."""
    roles = (LABEL_WORD, IMAGE_WORD, FILLER_WORD)
    return [word for word in words_of(text) if not any(role.fullmatch(word) for role in roles)]


def key_of(text: str) -> Key:
    """What `case_07_gt` and `Image-Case-07` have in common."""
    return tuple(word.casefold() for word in own_words(text))


def is_label_folder(name: str) -> bool:
    return _is_role_folder(name, LABEL_WORD)


def is_image_folder(name: str) -> bool:
    return _is_role_folder(name, IMAGE_WORD)


def _is_role_folder(name: str, role: re.Pattern[str]) -> bool:
    words = words_of(match[1] if (match := NNUNET_FOLDER.fullmatch(name)) else name)
    words = [word for word in words if not SPLIT_WORD.fullmatch(word)]
    return len(words) == 1 and bool(role.fullmatch(words[0]))


def address_of(folder: Path, root: Path) -> Key:
    """The folders that lead to a case, without those that only sort its files.

    `train/images`, `labels/train`, `train_masks` and MONAI Label's `train/labels/final` all have `("train",)`.
    """
    parts = list(folder.relative_to(root).parts)
    if parts[:1] == ["derivatives"]:
        del parts[:2]
    address: list[str] = []
    for before, part in zip(["", *parts], parts, strict=False):
        is_tag = part == "final" and is_label_folder(before)
        is_datatype = part in BIDS_FOLDERS and before.startswith(("sub-", "ses-"))
        if match := NNUNET_FOLDER.fullmatch(part):
            address += SPLITS[match[2].lower()]
        elif is_label_folder(part) or is_image_folder(part):
            address += key_of(part)
        elif not (is_tag or is_datatype):
            address.append(part)
    return tuple(address)


@dataclass(frozen=True)
class NamedFile:
    """A volume file or a picture under the root of a data set."""

    path: Path
    address: Key
    key: Key
    in_image_folder: bool
    in_label_folder: bool

    @classmethod
    def of(cls, path: Path, root: Path) -> Self:
        folders = path.parent.relative_to(root).parts
        roles = [part for part in folders if is_label_folder(part) or is_image_folder(part)]
        in_labels = bool(roles) and is_label_folder(roles[-1])
        return cls(path, address_of(path.parent, root), key_of(stem_of(path)), bool(roles) and not in_labels, in_labels)

    @property
    def stem(self) -> str:
        return stem_of(self.path)

    @property
    def label_words(self) -> list[str]:
        return [word.casefold() for word in words_of(self.stem) if LABEL_WORD.fullmatch(word)]

    @property
    def is_slicer_segmentation(self) -> bool:
        return suffix_of(self.path).startswith(".seg")

    @property
    def sequence(self) -> str:
        """The modality or MR sequence that ends its name, or nothing."""
        return self.key[-1] if self.key and SEQUENCE.fullmatch(self.key[-1]) else ""

    @property
    def base(self) -> Key:
        """Its key without the sequence, which is the same for all channels of a scan."""
        return self.key[:-1] if self.sequence else self.key
