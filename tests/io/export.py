"""Writes DICOM as a scanner and a planning system would, without any of medcss's own DICOM code."""

import copy

import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmread, uid

from tests.io.phantom import FLIP_XY


def write_export(folder, image, masks, *, patient_id="P001", patient_name="Doe^Jane"):
    """A one-channel `Volume` of whole numbers as a CT series, and boolean arrays by name as its RTSTRUCT."""
    slices = ct_slices(image, patient_id=patient_id, patient_name=patient_name)
    save_all(folder / "CT", slices)
    if masks:
        save(
            folder / "RS.dcm", structure_set(slices, {name: row_contours(m, image.affine) for name, m in masks.items()})
        )
    return folder


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def decimals(values, digits=6):
    return [f"{value:.{digits}f}" for value in np.ravel(values)]


def make_uid(*words):
    return uid.generate_uid(entropy_srcs=list(map(str, words)))


def ct_slices(image, *, patient_id="P001", patient_name="Doe^Jane", series=2):
    lps = FLIP_XY @ image.affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    common = {
        **dict.fromkeys(("ReferringPhysicianName", "AccessionNumber", "PositionReferenceIndicator", "KVP"), ""),
        "SpecificCharacterSet": "ISO_IR 100",
        "SOPClassUID": uid.CTImageStorage,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "Modality": "CT",
        "PatientID": patient_id,
        "PatientName": patient_name,
        "PatientBirthDate": "19570314",
        "PatientSex": "F",
        "StudyID": "1",
        "StudyDate": "20240229",
        "StudyTime": "101500",
        "StudyInstanceUID": make_uid(patient_id, "study"),
        "SeriesInstanceUID": make_uid(patient_id, "series", series),
        "FrameOfReferenceUID": make_uid(patient_id, "frame"),
        "SeriesNumber": series,
        "ImageOrientationPatient": decimals((lps[:3, :2] / spacing[:2]).T, 8),
        "PixelSpacing": decimals(spacing[[1, 0]]),
        "SliceThickness": decimals(spacing[2]),
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    }
    slices = []
    for k in range(image.shape[2]):
        dataset = item(**common, InstanceNumber=k + 1, ImagePositionPatient=decimals(lps[:3, 3] + k * lps[:3, 2]))
        dataset.SOPInstanceUID = make_uid(patient_id, series, "slice", k)
        set_pixels(dataset, (image.array[0, :, :, k].T + 1024).astype(np.int16))
        slices.append(dataset)
    return slices


def set_pixels(dataset, array, photometric="MONOCHROME2"):
    dataset.set_pixel_data(np.ascontiguousarray(array), photometric, 8 * array.itemsize, generate_instance_uid=False)


def enhanced(slices):
    """The same slices as one multi-frame file, with everything about a frame in its functional groups."""
    macros = {
        "PlanePositionSequence": ("ImagePositionPatient",),
        "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept"),
        "PlaneOrientationSequence": ("ImageOrientationPatient",),
        "PixelMeasuresSequence": ("PixelSpacing", "SliceThickness"),
    }

    def groups(source, names):
        return item(**{name: [item(**{key: source.get(key) for key in macros[name]})] for name in names})

    dataset = copy.deepcopy(slices[0])
    dataset.SOPClassUID = uid.EnhancedCTImageStorage
    dataset.PerFrameFunctionalGroupsSequence = [groups(source, list(macros)[:2]) for source in slices]
    dataset.SharedFunctionalGroupsSequence = [groups(slices[0], list(macros)[2:])]
    for keys in macros.values():
        for key in keys:
            delattr(dataset, key)
    set_pixels(dataset, np.stack([source.pixel_array for source in slices]))
    return dataset


def to_patient(affine, points):
    """Voxel indices as LPS+ millimetres."""
    lps = FLIP_XY @ affine
    return np.asarray(points, float) @ lps[:3, :3].T + lps[:3, 3]


def row_contours(mask, affine):
    """One rectangle around each run of voxels: crude, but plainly exact."""
    changes = np.argwhere(np.diff(np.pad(mask.T, ((0, 0), (0, 0), (1, 1))), axis=2))
    return [
        to_patient(affine, [(i - 0.5, j + dj, k) for i, dj in ((first, -0.5), (stop, -0.5), (stop, 0.5), (first, 0.5))])
        for (k, j, first), (_, _, stop) in changes.reshape(-1, 2, 3)
    ]


def structure_set(slices, contours):
    """`contours` gives each name its polygons, in LPS+ millimetres."""
    source = slices[0]
    images = [item(ReferencedSOPClassUID=s.SOPClassUID, ReferencedSOPInstanceUID=s.SOPInstanceUID) for s in slices]
    series = item(SeriesInstanceUID=source.SeriesInstanceUID, ContourImageSequence=images)
    frame = item(
        FrameOfReferenceUID=source.FrameOfReferenceUID,
        RTReferencedStudySequence=[item(RTReferencedSeriesSequence=[series])],
    )

    def contour(points):
        return item(
            ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points), ContourData=decimals(points, 3)
        )

    return item(
        **{key: source.get(key) for key in ("SpecificCharacterSet", "PatientID", "PatientName", "StudyInstanceUID")},
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=make_uid(source.SeriesInstanceUID, *contours),
        SeriesInstanceUID=make_uid(source.SeriesInstanceUID, "structures"),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=[
            item(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=source.FrameOfReferenceUID)
            for n, name in enumerate(contours, start=1)
        ],
        ROIContourSequence=[
            item(ReferencedROINumber=n, ContourSequence=list(map(contour, polygons)))
            for n, polygons in enumerate(contours.values(), start=1)
        ],
    )


def save(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not hasattr(dataset, "file_meta"):
        dataset.file_meta = FileMetaDataset()
    dataset.file_meta.setdefault("TransferSyntaxUID", uid.ExplicitVRLittleEndian)
    dataset.save_as(path, enforce_file_format=True)
    return path


def save_all(folder, slices):
    """Without a suffix, as from a PACS."""
    for n, dataset in enumerate(slices):
        save(folder / f"IM{n:04}", dataset)
    return folder


def edit(path, change):
    dataset = dcmread(path)
    change(dataset)
    dataset.save_as(path)
