"""Labels that were drawn on only some slices, and structures that only look so."""

import json

import numpy as np
import pytest

from medcss.io.dataset import read_dataset
from medcss.io.sparse import find_skipped
from medcss.io.volume import Labels, Mask, Volume
from tests.io import export
from tests.io.phantom import numbered, save
from tests.io.test_writers import write

SHAPE = (40, 44, 48)
AFFINE = np.diag([-1.0, -1.1, 2, 1])


def ball(centre, radius):
    return radius >= np.linalg.norm(np.indices(SHAPE).T - np.array(centre), axis=-1).T


def thinned(mask, drawn, axis=2):
    result = np.zeros_like(mask)
    np.moveaxis(result, axis, 0)[list(drawn)] = np.moveaxis(mask, axis, 0)[list(drawn)]
    return result


def scan_of(*masks):
    noise = np.random.default_rng(0).integers(-1000, -960, SHAPE)
    return Volume((noise + 1000 * np.any(masks, axis=0)).astype(np.int16)[None], AFFINE, "CT")


def skipped_in(image, ignored=None, **masks):
    found = find_skipped(Labels({name: Mask.of(mask) for name, mask in masks.items()}, ignored), image)
    return {name: (own.axis, np.flatnonzero(own.unlabelled).tolist()) for name, own in found.items()}


LIVER, NODE = ball((20, 22, 22), 16), ball((4, 4, 20), 2)
COLUMN = np.broadcast_to(ball((20, 22, 0), 6)[..., :1], SHAPE)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("stride", [2, 3, 5, 10])
def test_the_gaps_and_one_more_at_each_end_are_unlabelled(stride, axis):
    drawn = range(12, 33, stride)
    reach = range(drawn[0] - stride + 1, min(drawn[-1] + stride, SHAPE[axis]))
    found = skipped_in(scan_of(LIVER), liver=thinned(LIVER, drawn, axis))
    assert found == {"liver": (axis, [k for k in reach if k not in drawn])}


@pytest.mark.parametrize("drawn", [(8, 11, 12, 17, 24, 26, 35), (*range(7, 24), 26, 29, 32, 35), (17, 27)])
def test_irregular_gaps_a_partly_dense_label_and_two_wide_sections_are_found(drawn):
    _, unlabelled = skipped_in(scan_of(LIVER), liver=thinned(LIVER, drawn))["liver"]
    assert set(unlabelled) > set(range(drawn[0], drawn[-1])) - set(drawn)
    assert not set(unlabelled) & set(drawn)


def test_each_structure_has_its_own_stride_and_a_dense_one_has_none():
    masks = {"a": thinned(LIVER, range(10, 36, 5)), "b": thinned(COLUMN, range(0, 48, 2)), "dense": NODE}
    found = skipped_in(scan_of(LIVER, COLUMN, NODE), **masks)
    assert found == {"a": (2, [k for k in range(6, 40) if k % 5]), "b": (2, list(range(1, 48, 2)))}


def test_a_slanting_vessel_is_found_by_its_even_stride():
    vessel = np.any([ball((k, 10, k), 1.5) for k in range(38)], axis=0)
    assert list(skipped_in(scan_of(vessel), vessel=thinned(vessel, range(1, 38, 6)))) == ["vessel"]


def test_thin_structures_together_show_their_stride():
    head, tail = (thinned(COLUMN, drawn) for drawn in ((10, 20), (30,)))
    assert skipped_in(scan_of(COLUMN), head=head) == {}
    assert skipped_in(scan_of(COLUMN), head=head, tail=tail)["tail"] == (2, [*range(21, 30), *range(31, 40)])


PIECES = {
    "two lesions": ball((10, 10, 10), 4) | ball((10, 10, 30), 3),
    "two thin lesions": thinned(COLUMN, (10, 19)),
    "scattered thin lesions": np.any([thinned(ball((k, k, k), 3), [k]) for k in (5, 14, 20, 28, 36)], axis=0),
    "vertebrae": thinned(COLUMN, [k for k in range(48) if k % 6]),
    "discs": thinned(COLUMN, [k for k in range(48) if k % 8 < 2]),
    "one missed slice": thinned(COLUMN, (20, 22)),
    "two missed slices": thinned(COLUMN, (20, 21, 23, 25, 26, 27)),
    "nothing": np.zeros(SHAPE, bool),
}


@pytest.mark.parametrize("name", PIECES)
def test_pieces_are_not_sparse_whatever_the_image_shows(name):
    assert skipped_in(scan_of(PIECES[name]), it=PIECES[name]) == skipped_in(scan_of(NODE), it=PIECES[name]) == {}


def test_discs_of_one_slice_are_told_from_a_sparse_column_by_the_image():
    discs = thinned(COLUMN, range(3, 48, 6))
    assert skipped_in(scan_of(discs), discs=discs) == {}
    assert list(skipped_in(scan_of(COLUMN), column=discs)) == ["column"]


def test_gaps_under_the_ignore_label_are_known_already():
    image, liver = scan_of(LIVER), thinned(LIVER, range(10, 36, 5))
    ignored = thinned(np.ones(SHAPE, bool), [k for k in range(48) if k % 5])
    assert skipped_in(image, Mask.of(ignored), liver=liver) == {}
    assert list(skipped_in(image, Mask.of(thinned(ignored, range(20))), liver=liver)) == ["liver"]


def test_unknown_voxels_are_the_skipped_slices_and_the_ignored_ones():
    masks = {"liver": Mask.of(thinned(LIVER, range(10, 31, 5), axis=1)), "node": Mask.of(NODE)}
    skipped = find_skipped(Labels(masks), scan_of(LIVER, NODE))
    slices = thinned(np.ones(SHAPE, bool), [j for j in range(6, 35) if j % 5], axis=1)
    assert np.array_equal(Labels(masks, None, skipped).unknown("liver").full(), slices)
    assert Labels(masks, None, skipped).unknown("node") is None
    labels = Labels(masks, masks["node"], skipped)
    assert np.array_equal(labels.unknown("liver").full(), slices | NODE)
    assert np.array_equal(labels.unknown("node").full(), NODE)


@pytest.mark.parametrize("format", ["nifti", "nrrd", "seg", "rtstruct"])
def test_every_format_is_recognised_with_one_notice_also_by_a_structure_not_asked_for(format, tmp_path, caplog):
    image = scan_of(LIVER, NODE)
    masks = {"liver": thinned(LIVER, range(10, 36, 5)), "node": thinned(NODE, [20])}
    for patient in ("a", "b"):
        if format == "rtstruct":
            export.write_export(tmp_path / patient, image, masks, patient_id=patient)
        elif format == "seg":
            write(export.write_export(tmp_path / patient, image, {}, patient_id=patient), masks, format)
        else:
            save(tmp_path / f"images/{patient}.nii", image.array[0], image.affine)
            path = save(
                tmp_path / f"labels/{patient}.{'nii' if format == 'nifti' else format}", numbered(masks), AFFINE
            )
            path.with_name("labels.json").write_text(json.dumps({"liver": 1, "node": 2}))
    for case in read_dataset(tmp_path, "node", reviewed=True).cases:
        [(name, skipped)] = case.load_labels(image, ["node"]).skipped.items()
        assert (name, np.flatnonzero(skipped.unlabelled).tolist()) == ("node", [16, 17, 18, 19, 21, 22, 23, 24])
    assert ["'node' drawn on only some slices" in message for message in caplog.messages] == [True]


def test_an_uneven_series_is_judged_by_the_slices_that_were_acquired(tmp_path):
    slices, depths = export.ct_slices(scan_of(COLUMN))[:20], [0, 1, 2, *range(5, 56, 3)]
    for dataset, k in zip(slices, depths, strict=True):
        dataset.ImagePositionPatient = export.decimals(export.to_patient(AFFINE, (0, 0, k)))
    square = [(17.5, 19.5), (22.5, 19.5), (22.5, 24.5), (17.5, 24.5)]
    contours = [export.to_patient(AFFINE, [(i, j, k) for i, j in square]) for k in (11, 17, 23)]
    export.save(export.save_all(tmp_path, slices) / "RS", export.structure_set(slices, {"cord": contours}))
    [case] = read_dataset(tmp_path).cases
    unlabelled = case.load_labels(case.load_image(), ["cord"]).skipped["cord"].unlabelled
    assert np.flatnonzero(unlabelled).tolist() == [7, 8, 9, 13, 14, 15, 19, 20, 21, 25, 26, 27]


@pytest.mark.parametrize("datalist", ["head_neck/partial.json", "abdomen_mr/test.json", "hippocampus/test.json"])
def test_real_labels_are_dense_and_their_thinned_copies_are_not(datalist, real_data):
    dataset = read_dataset(real_data / datalist)
    for case in dataset.cases:
        labels = case.load_labels(image := case.load_image(), dataset.structures)
        assert not labels.skipped
    masks = {name: thinned(mask.full(), range(0, image.shape[2], 3)) for name, mask in labels.masks.items()}
    assert list(skipped_in(image, **masks)) == list(masks)
