"""PET in standardised uptake values, by body weight: activity per ml, over the decayed dose per gram."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from pydicom import Dataset
from pydicom.valuerep import DA, DT, TM

from medcss.io.dicom.frames import Frame, macro, nested, open_dataset, raw
from medcss.io.guards import notice, reading

DAY_S = 86_400
SHORT_HALF_LIFE_S = 4 * 3600
"""Such a tracer is imaged within a day, so dates, which anonymisers shift unevenly, are not needed."""
MOST_MEGABECQUERELS, MOST_KILOGRAMS = 10_000, 1000
"""A smaller dose is in MBq, and a larger weight is in grams."""
EARLIEST_S = -3600
"""A dynamic scan starts before its injection."""
PHILIPS_SUV_FACTOR = 0x70531000


class UnusableTagError(ValueError):
    """Its text completes "not in SUV, since"."""


def suv_factor(frames: Sequence[Frame]) -> float:
    """What turns the rescaled values of a PET volume into SUV. Where the tags do not allow that: 1, and a notice."""
    path = frames[0].path
    with reading(path, "DICOM"):
        try:
            return _factor(open_dataset(path), frames)
        except UnusableTagError as reason:
            notice(f"{path.parent}: PET is left in its own units, not SUV, since {reason}")
            return 1.0


def _factor(dataset: Dataset, frames: Sequence[Frame]) -> float:
    units = raw(dataset, "Units") or raw(macro(dataset, 0, "PixelValueTransformationSequence"), "RescaleType")
    if units == "GML":
        return 1.0
    if units == "CNTS" and PHILIPS_SUV_FACTOR in dataset:
        return _positive(dataset[PHILIPS_SUV_FACTOR].value, "SUV scale factor")
    if units != "BQML":
        raise UnusableTagError(f"its Units are '{units[:16]}', not BQML")
    [tracer, *_] = nested([dataset], "RadiopharmaceuticalInformation") or [Dataset()]
    weight = _positive(raw(dataset, "PatientWeight"), "PatientWeight")
    dose = _positive(raw(tracer, "RadionuclideTotalDose"), "RadionuclideTotalDose")
    grams = weight if weight > MOST_KILOGRAMS else weight * 1000
    becquerels = dose if dose > MOST_MEGABECQUERELS else dose * 1e6
    return grams / (becquerels * _share_left(dataset, tracer, frames))


def _positive(value: str | bytes | float, name: str) -> float:
    with suppress(ValueError, TypeError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise UnusableTagError(f"it has no usable {name}")


def _share_left(dataset: Dataset, tracer: Dataset, frames: Sequence[Frame]) -> float:
    """Of the dose, at the moment to which the voxels are corrected for decay."""
    correction = raw(dataset, "DecayCorrection")
    if correction == "ADMIN":
        return 1.0
    if correction != "START" and not raw(dataset, "DecayCorrectionDateTime"):
        raise UnusableTagError("it does not say that it is corrected for decay")
    half_life = _positive(raw(tracer, "RadionuclideHalfLife"), "RadionuclideHalfLife")
    try:
        seconds = _seconds_since_injection(dataset, tracer, frames, by_clock=half_life < SHORT_HALF_LIFE_S)
    except (ValueError, TypeError):
        raise UnusableTagError("the time of the injection or of the scan is missing") from None
    if not EARLIEST_S <= seconds <= 12 * half_life:
        raise UnusableTagError("the times of the injection and of the scan do not fit together")
    return 0.5 ** (seconds / half_life)


def _seconds_since_injection(dataset: Dataset, tracer: Dataset, frames: Sequence[Frame], *, by_clock: bool) -> float:
    def moment(date: str, time: str) -> datetime:
        return datetime.combine(DA(date or "20000101"), TM(time.replace(":", "")))

    day, stated = raw(dataset, "SeriesDate"), raw(tracer, "RadiopharmaceuticalStartDateTime")
    injection = DT(stated) if stated else moment(day, raw(tracer, "RadiopharmaceuticalStartTime"))
    if corrected := raw(dataset, "DecayCorrectionDateTime"):
        starts: list[datetime] = [DT(corrected)]
    else:  # A later reconstruction may change the series' time, so the first acquisition counts if it is earlier.
        times = {*(frame.acquired for frame in frames), (day, raw(dataset, "SeriesTime"))}
        starts = [moment(date or day, time) for date, time in times if time]
    seconds = (min(starts).replace(tzinfo=None) - injection.replace(tzinfo=None)).total_seconds()
    return (seconds - EARLIEST_S) % DAY_S + EARLIEST_S if by_clock else seconds
