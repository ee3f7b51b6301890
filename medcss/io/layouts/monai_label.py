"""The index of MONAI Label's store, which names the values of each label map that 3D Slicer submitted."""

from pathlib import Path

from pydantic import Field, ValidationError

from medcss.errors import DataError
from medcss.io.layouts.schema import Lenient, read_json
from medcss.io.names import fold

INDEX = "datastore_v2.json"


class StoredName(Lenient):
    name: str


class StoredInfo(Lenient):
    label_info: list[StoredName] | None = None


class StoredLabel(Lenient):
    ext: str = ""
    info: StoredInfo = StoredInfo()


class StoredImage(Lenient):
    labels: dict[str, StoredLabel] = Field(default_factory=dict)


class StoreIndex(Lenient):
    objects: dict[str, StoredImage] = Field(default_factory=dict)


def names_in_store(root: Path) -> dict[Path, list[str]]:
    """For each final label map, the names of its values from 1 on. Their order counts, as Slicer's `idx` is unsound."""
    if not (path := root / INDEX).is_file():
        return {}
    try:
        index = StoreIndex.model_validate(read_json(path))
    except ValidationError:
        raise DataError(f"{path}: is not an index as MONAI Label writes it. Restore it, or move it away.") from None
    return {
        root / "labels" / "final" / f"{name}{label.ext}": [
            entry.name for entry in label.info.label_info if fold(entry.name) != "background"
        ]
        for name, image in index.objects.items()
        if (label := image.labels.get("final")) and label.info.label_info
    }
