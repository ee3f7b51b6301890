"""Building an RT Structure Set."""

from collections.abc import Sequence

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from medcss.io.dicom.frames import Frame
from medcss.io.dicom.results import CodedMask, identity, item, read_source, stamp_of
from medcss.io.dicom.stack import Stack
from medcss.io.dicom.tracing import trace

DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"


def build(structures: Sequence[CodedMask], stack: Stack) -> Dataset:
    source = read_source(stack.frames[0].path)
    dataset = hd.SOPClass(
        study_instance_uid=source.StudyInstanceUID,
        sop_class_uid=RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=ImplicitVRLittleEndian,  # an explicit one cuts a contour off at 64 KB
        **identity(),
    )
    dataset.copy_patient_and_study_information(source)
    dataset.update(
        item(
            OperatorsName="",
            FrameOfReferenceUID=source.FrameOfReferenceUID,
            PositionReferenceIndicator=source.get("PositionReferenceIndicator", ""),
            StructureSetLabel="medcss",
            StructureSetDescription=stamp_of(structures),
            StructureSetDate=dataset.InstanceCreationDate,
            StructureSetTime=dataset.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_frame_of_reference(source, stack)],
            StructureSetROISequence=[_roi(structure, source) for structure in structures],
            ROIContourSequence=[_roi_contours(structure, source, stack) for structure in structures],
            RTROIObservationsSequence=list(map(_observation, structures)),
        )
    )
    return dataset


def _reference(frame: Frame, source: Dataset) -> Dataset:
    reference = item(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=frame.uid)
    if "PerFrameFunctionalGroupsSequence" in source:
        reference.ReferencedFrameNumber = frame.index + 1
    return reference


def _frame_of_reference(source: Dataset, stack: Stack) -> Dataset:
    slices: dict[str, list[Dataset]] = {}
    for frame in stack.frames:
        slices.setdefault(frame.series_uid, []).append(_reference(frame, source))
    study = item(
        ReferencedSOPClassUID=DETACHED_STUDY,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[
            item(SeriesInstanceUID=uid, ContourImageSequence=own) for uid, own in slices.items()
        ],
    )
    return item(FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study])


def _roi(structure: CodedMask, source: Dataset) -> Dataset:
    return item(
        ROINumber=structure.value,
        ReferencedFrameOfReferenceUID=source.FrameOfReferenceUID,
        ROIName=structure.label,
        ROIGenerationAlgorithm="AUTOMATIC",
    )


def _roi_contours(structure: CodedMask, source: Dataset, stack: Stack) -> Dataset:
    roi = item(ReferencedROINumber=structure.value, ROIDisplayColor=list(structure.colour))
    corner = [side.start for side in structure.box]
    contours = [
        _contour(polygon + corner, stack.frames[index], source)
        for index, inside in structure.slices.items()
        for polygon in trace(inside)
    ]
    if contours:
        roi.ContourSequence = contours
    return roi


def _contour(polygon: np.ndarray, frame: Frame, source: Dataset) -> Dataset:
    return item(
        ContourImageSequence=[_reference(frame, source)],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(polygon),
        ContourData=(frame.position + polygon @ frame.axes).round(4).ravel().tolist(),
    )


def _observation(structure: CodedMask) -> Dataset:
    observation = item(
        ObservationNumber=structure.value,
        ReferencedROINumber=structure.value,
        RTROIInterpretedType=structure.roi_type,
        ROIInterpreter="",
    )
    if code := structure.code:
        observation.RTROIIdentificationCodeSequence = [hd.sr.CodedConcept(code.value, code.scheme, code.meaning)]
    return observation
