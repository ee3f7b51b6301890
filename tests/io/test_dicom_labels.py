"""RTSTRUCT and SEG as other systems write them."""

import highdicom as hd
import numpy as np
import pytest
from pydicom import dcmread
from pydicom.sr.coding import Code

from medcss.errors import DataError
from medcss.io.dataset import read_dataset
from medcss.io.style import Style
from tests.io.export import (
    ct_slices,
    edit,
    make_uid,
    row_contours,
    save,
    save_all,
    structure_set,
    to_patient,
    write_export,
)
from tests.io.phantom import SHAPE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def slices(image, tmp_path):
    save_all(tmp_path / "CT", slices := ct_slices(image))
    return slices


def read_masks(path):
    dataset = read_dataset(path)
    [case] = dataset.cases
    return {name: mask.full() for name, mask in case.load_labels(case.load_image(), dataset.structures).masks.items()}


def square(low, high, k=2):
    return [(low, low, k), (high, low, k), (high, high, k), (low, high, k)]


def draw(folder, slices, image, **polygons):
    contours = {name: [to_patient(image.affine, points) for points in own] for name, own in polygons.items()}
    return save(folder / "RS", structure_set(slices, contours))


def test_rings_islands_and_keyholes_are_filled_even_odd_at_voxel_centres(slices, image, tmp_path):
    outer, hole, island = square(0.9, 11.1), square(3.1, 8.9), square(5.6, 6.4)
    keyhole = [*outer, outer[0], hole[0], *hole[::-1]]
    draw(tmp_path, slices, image, nested=[outer, hole, island], keyhole=[keyhole, island], twice=[island, island])
    expected = np.zeros(SHAPE, bool)
    expected[1:12, 1:12, 2], expected[4:9, 4:9, 2], expected[6, 6, 2] = True, False, True
    masks = read_masks(tmp_path)
    assert np.array_equal(masks["nested"], expected)
    assert np.array_equal(masks["keyhole"], expected)
    assert np.argwhere(masks["twice"]).tolist() == [[6, 6, 2]]


def test_slanted_edges_are_not_rounded_to_pixels(slices, image, tmp_path):
    draw(tmp_path, slices, image, wedge=[[(-3.2, -2.2, 2), (40.3, -2.2, 2), (-3.2, 12.3, 2)]])
    i, j = np.indices(SHAPE[:2])
    assert np.array_equal(read_masks(tmp_path)["wedge"][..., 2], (i + 3.2) / 43.5 + (j + 2.2) / 14.5 < 1)


def test_uids_that_match_nothing_are_matched_by_position(slices, image, masks, tmp_path, caplog):
    save(
        tmp_path / "RS", structure_set(ct_slices(image, series=9), {"ring": row_contours(masks["ring"], image.affine)})
    )
    assert np.array_equal(read_masks(tmp_path)["ring"], masks["ring"])
    assert "matched by frame of reference and position" in caplog.text


def test_labels_go_to_their_own_series_and_are_never_guessed(slices, image, tmp_path, medcss):
    save_all(tmp_path / "later", later := ct_slices(image, series=3))
    draw(tmp_path, later, image, box=[square(1, 5)])
    assert [case.name for case in read_dataset(tmp_path).cases] == ["P001_CT3"]
    draw(tmp_path, ct_slices(image, series=9), image, box=[square(1, 5)])
    assert "fits 2 volumes" in medcss("check", tmp_path, code=1).err


def test_another_patients_labels_are_refused(slices, image, tmp_path, refusal):
    labels = draw(tmp_path, ct_slices(image, patient_id="P2"), image, box=[square(1, 5)])
    assert "was not drawn on this scan" in refusal(tmp_path / "CT", "--labels", labels)


@pytest.mark.parametrize(("k", "message"), [(2.4, "1.0 mm off the nearest slice"), (30, "wholly outside the scan")])
def test_contours_off_the_slices_are_refused(k, message, slices, image, tmp_path, refusal):
    assert message in refusal(tmp_path, "--labels", draw(tmp_path, slices, image, box=[square(1, 5, k)]))


def test_contours_beyond_the_last_slice_are_cut_with_a_notice(slices, image, tmp_path, convert):
    labels = draw(tmp_path, slices, image, box=[square(0.5, 2.5, k) for k in (6, 7)])
    array, _, notices = convert(tmp_path, "--labels", labels)
    assert (array.sum(), "beyond the end" in notices) == (4, True)


def test_spellings_fold_but_sides_are_never_guessed_and_missing_is_not_empty(image, masks, tmp_path):
    ring, organ = masks.values()
    write_export(tmp_path / "1", image, {"Heart": ring, "Parotid_L": organ}, patient_id="1")
    write_export(tmp_path / "2", image, {"HEART": ring, "parotid l": organ, "Parotid": ring}, patient_id="2")
    write_export(tmp_path / "3", image, {"Coeur": ring, "Parotid-L": np.zeros(SHAPE, bool)}, patient_id="3")
    styles = {"heart": Style(aliases=("coeur",)), "left_parotid": Style(aliases=("Parotid_L",))}
    dataset = read_dataset(tmp_path, styles=styles, known=["HeArt"])
    assert dataset.structures == ("HeArt", "left_parotid", "Parotid")
    assert list(dataset.cases[2].load_labels(image, dataset.structures).masks) == ["HeArt"]
    with pytest.raises(DataError, match=r"no structure 'left_parotid'\. Its structures are: Heart, Parotid_L, Parotid"):
        read_dataset(tmp_path, "left_parotid")


def test_a_structure_drawn_twice_is_refused_only_if_it_is_wanted(slices, image, tmp_path, medcss):
    draw(tmp_path, slices, image, Heart=[square(1, 5)], heart=[square(2, 6)], lung=[square(7, 9)])
    assert "annotated more than once" in medcss("check", tmp_path, code=1).err
    medcss("check", tmp_path, "--structures", "lung")


@pytest.mark.parametrize("undefined_lengths", [False, True])
@pytest.mark.parametrize("kept", [0.02, 0.2, 0.5, 0.99])
def test_a_truncated_structure_set_is_refused(kept, undefined_lengths, slices, image, masks, tmp_path, medcss):
    dataset = structure_set(slices, {name: row_contours(mask, image.affine) for name, mask in masks.items()})
    for element in dataset.iterall():
        element.is_undefined_length = undefined_lengths and element.VR == "SQ"
    path = save(tmp_path / "RS", dataset)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    assert f"{path}: truncated" in medcss("check", tmp_path, code=1).err


def write_seg(path, slices, pixels, kind, names, **options):
    tissue = Code("85756007", "SCT", "Tissue")
    segments = [hd.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in enumerate(names, start=1)]
    maker = ("maker", "model", "1", "1")
    hd.seg.Segmentation(slices, pixels, kind, segments, make_uid(1), 5, make_uid(2), 1, *maker, **options).save_as(path)


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize("step", [1, -1])
def test_seg_frames_are_placed_by_position(kind, step, slices, masks, tmp_path):
    masks |= {} if kind == "LABELMAP" else {"both": masks["ring"] | masks["organ"]}
    pixels = np.stack([mask.T for mask in masks.values()], axis=-1)[::step]
    if kind == "FRACTIONAL":
        pixels = np.where(pixels, 0.55, 0.45)
    write_seg(tmp_path / "SEG", slices[::step], pixels, kind, masks)
    read = read_masks(tmp_path)
    assert list(read) == list(masks)
    assert all(np.array_equal(read[name], masks[name]) for name in masks)


def test_a_seg_that_is_cropped_and_flipped_is_aligned(slices, image, masks, tmp_path):
    lps = np.diag([-1.0, -1, 1, 1]) @ image.affine
    whole = hd.Volume(masks["organ"], lps, "PATIENT", frame_of_reference_uid=slices[0].FrameOfReferenceUID)
    write_seg(tmp_path / "SEG", slices, whole[12:, 9:0:-1].permute_spatial_axes([2, 0, 1]), "BINARY", ["organ"])
    assert np.array_equal(read_masks(tmp_path)["organ"], masks["organ"])


def on_slice(*regions):
    """A mask on the third slice, from (low, high, inside) squares that are painted in turn."""
    mask = np.zeros(SHAPE, bool)
    for low, high, inside in regions:
        mask[low : high + 1, low : high + 1, 2] = inside
    return mask


CONTOURS = {
    "through centres": ([square(2, 11)], on_slice((2, 11, 1))),
    "a hole through centres": ([square(2, 11), square(4, 8)], on_slice((2, 11, 1), (5, 7, 0))),
    "a ring of one pixel": (
        [square(2, 4), [(3, 2, 2), (4, 3, 2), (3, 4, 2), (2, 3, 2)]],
        on_slice((2, 4, 1), (3, 3, 0)),
    ),
    "a point and a line": ([[(1, 1, 2)], [(4, 4, 2), (6, 6, 2)]], on_slice(*((n, n, 1) for n in (1, 4, 5, 6)))),
    "crossing": ([square(0.5, 6.5), square(3.5, 9.5)], on_slice((1, 6, 1), (4, 9, 1))),
    "repeated backwards": ([square(0.5, 6.5), square(0.5, 6.5)[::-1]], on_slice((1, 6, 1))),
    "repeated with rounding": ([square(0.5, 6.5), square(0.51, 6.49)], on_slice((1, 6, 1))),
    "a repeated ring": (
        [square(0.5, 9.5), square(3.5, 6.5), square(3.5, 6.5)[::-1], square(0.5, 9.5)[::-1]],
        on_slice((1, 9, 1), (4, 6, 0)),
    ),
    "crossing a ring": (
        [square(0.5, 9.5), square(2.5, 7.5), square(5.5, 12.5)],
        on_slice((1, 9, 1), (3, 7, 0), (6, 12, 1)),
    ),
    "a hole in two that cross": (
        [square(0.5, 8.5), square(3.5, 12.5), square(5.5, 6.5)],
        on_slice((1, 8, 1), (4, 12, 1), (6, 6, 0)),
    ),
}


def test_paths_belong_to_the_roi_and_only_a_contour_inside_another_is_a_hole(slices, image, tmp_path):
    draw(tmp_path, slices, image, **{name: polygons for name, (polygons, _) in CONTOURS.items()})
    masks = read_masks(tmp_path)
    assert [name for name, (_, expected) in CONTOURS.items() if not np.array_equal(masks[name], expected)] == []


def test_each_type_of_contour_is_read_as_it_says_or_named(slices, image, tmp_path, caplog):
    crossing = [square(0.5, 6.5), square(3.5, 9.5)]
    rois = {
        "interpolated": (crossing, ["CLOSED_PLANAR", "INTERPOLATED_PLANAR"]),
        "xor": (crossing, ["CLOSEDPLANAR_XOR"] * 2),
        "closed by its points": ([[*crossing[0], crossing[0][0]]], ["OPEN_PLANAR"]),
        "half open": (crossing, ["CLOSED_PLANAR", "OPEN_PLANAR"]),
        "wire": (crossing[:1], ["OPEN_NONPLANAR"]),
        "marker": ([[(1, 1, 2)]], ["POINT"]),
    }
    dataset = dcmread(draw(tmp_path, slices, image, **{name: polygons for name, (polygons, _) in rois.items()}))
    for roi, (_, kinds) in zip(dataset.ROIContourSequence, rois.values(), strict=True):
        for contour, kind in zip(roi.ContourSequence, kinds, strict=True):
            contour.ContourGeometricType = kind
    save(tmp_path / "RS", dataset)
    caplog.clear()
    voxels = {name: mask.sum() for name, mask in read_masks(tmp_path).items()}
    assert voxels == {"interpolated": 63, "xor": 54, "closed by its points": 36, "half open": 36}
    [message] = caplog.messages
    assert message.endswith("in 'half open' (OPEN_PLANAR), 'wire' (OPEN_NONPLANAR)")


def test_contours_beside_the_scan_are_cut_with_a_notice_or_refused(slices, image, tmp_path, convert, refusal):
    array, _, notices = convert(tmp_path, "--labels", draw(tmp_path, slices, image, box=[square(-4.5, 2.5)]))
    assert (array.sum(), "'box' goes on beyond the side" in notices) == (9, True)
    assert "wholly outside" in refusal(tmp_path, "--labels", draw(tmp_path, slices, image, box=[square(40, 50)]))


def test_a_contour_between_the_centres_is_named(slices, image, tmp_path, convert):
    assert "too small" in convert(tmp_path, "--labels", draw(tmp_path, slices, image, dot=[square(1.2, 1.8)]))[2]


def test_each_roi_goes_to_the_series_in_its_own_frame_of_reference(slices, image, tmp_path, convert, caplog):
    other = ct_slices(image, series=3)
    for dataset in other:
        dataset.FrameOfReferenceUID = make_uid("another frame")
    path = draw(tmp_path, slices, image, liver=[square(1, 5)], tumour=[square(7, 9)])
    edit(
        path,
        lambda rt: rt.StructureSetROISequence[1].update({"ReferencedFrameOfReferenceUID": make_uid("another frame")}),
    )
    assert list(read_masks(tmp_path)) == ["liver"]
    assert "'tumour' left out" in caplog.text
    array, _, notices = convert(tmp_path / "CT", "--labels", path)
    assert (array.sum(), "'tumour' left out" in notices) == (25, True)
    save_all(tmp_path / "other", other)
    assert [case.structures for case in read_dataset(tmp_path).cases] == [("liver",), ("tumour",)]


def test_a_frame_of_reference_that_contradicts_the_series_is_named(slices, image, tmp_path, caplog):
    path = draw(tmp_path, slices, image, liver=[square(1, 5)])
    edit(path, lambda rt: rt.StructureSetROISequence[0].update({"ReferencedFrameOfReferenceUID": make_uid("old")}))
    assert read_masks(tmp_path)["liver"].sum() == 25
    assert "another frame of reference" in caplog.text


def test_a_seg_that_is_wider_than_the_scan_is_cut_with_a_notice(slices, image, masks, tmp_path, caplog):
    lps = np.diag([-1.0, -1, 1, 1]) @ image.affine
    wider = np.pad(masks["organ"], ((0, 2), (0, 0), (0, 0)), mode="edge")
    volume = hd.Volume(wider, lps, "PATIENT", frame_of_reference_uid=slices[0].FrameOfReferenceUID)
    write_seg(tmp_path / "SEG", slices, volume.permute_spatial_axes([2, 1, 0]), "BINARY", ["organ"])
    assert np.array_equal(read_masks(tmp_path)["organ"], masks["organ"])
    assert "beyond the side" in caplog.text
