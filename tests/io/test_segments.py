"""Slicer's segments in a data set that also names values."""

import json

import nrrd
import pytest

from medcss.errors import DataError
from medcss.io.dataset import read_dataset
from tests.io.phantom import FLIP_XY, numbered, phantom, save

IMAGE, MASKS = phantom()
FIRST, SECOND = (mask.sum() for mask in MASKS.values())
TABLE = {"liver": 1, "spleen": 2, "kidney": 3}


def read(folder, segments, structures=None, *, table=None, statuses=None):
    """The voxels of each structure, from a file with the values 1 and 2 and with these segments."""
    save(folder / "images/a.nrrd", IMAGE.array[0], IMAGE.affine)
    lps = FLIP_XY @ IMAGE.affine
    header = {"space": "left-posterior-superior", "space origin": lps[:3, 3], "space directions": lps[:3, :3].T}
    for n, (name, value) in enumerate(segments.items()):
        tags = f"Segmentation.Status:{(statuses or {}).get(name, 'inprogress')}|TerminologyEntry:x|"
        fields = {"Name": name, "Layer": "0", "LabelValue": str(value), "Tags": tags}
        header |= {f"Segment{n}_{key}": text for key, text in fields.items()}
    (folder / "labels").mkdir()
    nrrd.write(str(folder / "labels/a.seg.nrrd"), numbered(MASKS), header)
    if table:
        (folder / "labels/labels.json").write_text(json.dumps(table))
    dataset = read_dataset(folder, structures)
    labels = dataset.cases[0].load_labels(IMAGE, dataset.structures)
    return {name: mask.voxels for name, mask in (labels.masks | {"ignored": labels.ignored}).items() if mask}


@pytest.mark.parametrize(
    ("segments", "structures", "table", "voxels"),
    [
        ({"Segment_1": 1, "Segment_2": 2}, None, TABLE, {"liver": FIRST, "spleen": SECOND, "kidney": 0}),
        ({"Segment_1": 1, "Segment_2": 2}, None, None, {"Segment_1": FIRST, "Segment_2": SECOND}),
        ({"Segment_1": 1, "tumour": 2}, None, TABLE, {"liver": FIRST, "tumour": SECOND}),
        ({"spleen": 1, "liver": 2}, None, TABLE, {"spleen": FIRST, "liver": SECOND}),
        ({"liver": 1, "tumour": 2}, "liver=1+2,tumour=2", None, {"liver": FIRST + SECOND, "tumour": SECOND}),
        ({"Leber": 1, "Milz": 2}, "liver=1", None, {"liver": FIRST}),
        ({"liver": 1, "ignore": 2}, None, {"liver": 1, "ignore": 2}, {"liver": FIRST, "ignored": SECOND}),
    ],
)
def test_names_come_from_the_segments_or_else_from_their_values(segments, structures, table, voxels, tmp_path):
    assert read(tmp_path, segments, structures, table=table) == voxels


@pytest.mark.parametrize(
    ("segments", "structures", "message"),
    [
        ({"spleen": 1, "Liver": 2}, "liver=1", "'spleen' has the value 1, not 2"),
        ({"Segment_2": 1, "Segment_1": 2}, None, "unclear which structure"),
    ],
)
def test_values_that_contradict_the_names_are_refused(segments, structures, message, tmp_path):
    with pytest.raises(DataError, match=f"a.seg.nrrd: .*{message}"):
        read(tmp_path, segments, structures, table=TABLE)


@pytest.mark.parametrize("default_names", [False, True])
@pytest.mark.parametrize(("status", "kidney"), [("notstarted", {}), ("completed", {"kidney": 0})])
def test_an_empty_segment_is_unknown_only_if_it_was_not_started(status, kidney, default_names, tmp_path):
    segments = {f"Segment_{value}" if default_names else name: value for name, value in TABLE.items()}
    statuses = dict(zip(segments, ["notstarted", "completed", status], strict=True))
    assert read(tmp_path, segments, table=TABLE, statuses=statuses) == {"liver": FIRST, "spleen": SECOND} | kidney
