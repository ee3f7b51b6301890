"""The images of nibabel, SimpleITK and MONAI, as (i, j, k, ...) voxels with an affine to RAS+ millimetres, and back.

Each library is imported only when it is used.
"""

from typing import TYPE_CHECKING

import numpy as np

from medcss.errors import DataError
from medcss.io.grid import LPS, affine_of, mm_per_unit

if TYPE_CHECKING:
    from monai.data import MetaTensor
    from nibabel import Nifti1Image
    from nibabel.spatialimages import SpatialImage
    from SimpleITK import Image

Voxels = tuple[np.ndarray, np.ndarray | None]


def from_nibabel(image: "SpatialImage") -> Voxels:
    from nibabel import Nifti1Header
    from nibabel.spatialimages import SpatialImage

    _require(image, SpatialImage, "an image of nibabel")
    affine, header = image.affine, image.header
    if affine is not None and isinstance(header, Nifti1Header):
        is_made_up = not (header["sform_code"] or header["qform_code"]) and np.allclose(
            affine, header.get_base_affine()
        )
        scale = mm_per_unit("the image", header.get_xyzt_units()[0].replace("unknown", ""))
        affine = None if is_made_up else np.diag([scale, scale, scale, 1]) @ affine
    return np.asarray(image.dataobj), affine


def to_nibabel(array: np.ndarray, affine: np.ndarray) -> "Nifti1Image":
    from nibabel import Nifti1Image

    array = _storable(array)
    image = Nifti1Image(array[0] if len(array) == 1 else np.moveaxis(array, 0, -1), affine, dtype=array.dtype)
    image.header.set_xyzt_units("mm")
    return image


def from_simpleitk(image: "Image") -> Voxels:
    import SimpleITK as sitk

    _require(image, sitk.Image, "an image of SimpleITK")
    dimensions = image.GetDimension()
    array = sitk.GetArrayFromImage(image)
    array = np.moveaxis(array, range(dimensions), range(dimensions)[::-1])
    steps = (np.reshape(image.GetDirection(), (dimensions, dimensions)) * image.GetSpacing()).T
    affine = LPS @ affine_of(steps[:3, :3], np.array(image.GetOrigin()[:3]))
    return array if dimensions > 2 else np.expand_dims(array, 2), affine


def to_simpleitk(array: np.ndarray, affine: np.ndarray) -> "Image":
    import SimpleITK as sitk

    array, lps = _storable(array), LPS @ affine
    image = sitk.GetImageFromArray(array.T if len(array) > 1 else array[0].T, isVector=len(array) > 1)
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    return image


def from_metatensor(tensor: "MetaTensor") -> Voxels:
    from monai.data import MetaTensor

    _require(tensor, MetaTensor, "a MetaTensor of MONAI")
    if tensor.is_batch or tensor.ndim not in (2, 3, 4):
        raise DataError(f"the image: is a batch, or has {tensor.ndim} axes. Give one scan, with its channels first.")
    values = tensor.as_tensor().detach().cpu()
    array = (values.float() if values.is_floating_point() else values).numpy()
    # MONAI's readers record the file's spatial shape, which tells channels from slices.
    loaded = tuple(map(int, tensor.meta.get("spatial_shape", ())))
    dimensions = len(loaded) if len(loaded) in (2, 3) else min(array.ndim, 3, len(tensor.affine) - 1)
    if array.ndim > dimensions and (array.shape[:-1] != loaded or array.shape[1:] == loaded):
        array = np.moveaxis(array, 0, -1)
    matrix = tensor.affine.cpu().numpy()
    affine = affine_of(matrix[:-1, :dimensions].T, matrix[:-1, -1])
    in_lps = tensor.meta.get("space") == "LPS"
    return array if dimensions > 2 else np.expand_dims(array, 2), LPS @ affine if in_lps else affine


def to_metatensor(array: np.ndarray, affine: np.ndarray) -> "MetaTensor":
    import torch
    from monai.data import MetaTensor

    # torch has few operations for unsigned types of more than a byte.
    dtype = np.promote_types(array.dtype, np.int8) if array.dtype.itemsize > 1 else array.dtype
    return MetaTensor(torch.from_numpy(np.array(array, dtype, order="C")), affine=torch.tensor(affine))


def _storable(array: np.ndarray) -> np.ndarray:
    """Neither NIfTI nor ITK has booleans or half precision."""
    return array.astype({"bool": "uint8", "float16": "float32"}.get(array.dtype.name, array.dtype), copy=False)


def _require(image: object, kind: type, name: str) -> None:
    if not isinstance(image, kind):
        raise DataError(f"the image: is a {type(image).__name__}, not {name}. Load it with that library first.")
