"""A plain 3-D residual U-Net, put together from MONAI's parts as its segmentation tutorials do."""

import itertools
import json
import math
from pathlib import Path

import nibabel
import numpy as np
import torch
from interface import DATASET, DEVICE, cpu_bf16, parser, require_finite, shares_spent
from monai import transforms
from monai.data import CacheDataset, DataLoader, set_track_meta
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

KEYS = ("image", "label")
PATCH_VOXELS = 64**3

arguments = parser(__doc__)
arguments.add_argument("--lr", type=float, default=2e-3)
options = arguments.parse_args()

raw = options.folder / "raw" / DATASET
description = json.loads((raw / "dataset.json").read_text())
channels = len(description["channel_names"])


def channel_files(folder: Path, label: str) -> list[Path]:
    return [folder / label.replace(".nii", f"_{number:04}.nii") for number in range(channels)]


cases = [{"image": channel_files(raw / "imagesTr", file.name), "label": file} for file in raw.glob("labelsTr/*")]
headers = [nibabel.load(case["label"]).header for case in cases]
spacing = np.median([header.get_zooms() for header in headers], axis=0)
shape = np.median([header.get_data_shape() for header in headers], axis=0)
# About as many millimetres along each axis, in multiples of the network's stride, and no more than a scan has.
side_mm = (PATCH_VOXELS * spacing.prod()) ** (1 / 3)
patch = [16 * max(1, round(n / 16)) for n in np.minimum(side_mm / spacing, shape)]

is_ct = description["channel_names"]["0"] == "CT"
prepare = [
    transforms.LoadImaged(KEYS, ensure_channel_first=True, allow_missing_keys=True),
    transforms.Orientationd(KEYS, "RAS", labels=None, allow_missing_keys=True),
    transforms.ScaleIntensityRanged("image", -300, 500, 0, 1, clip=True)
    if is_ct
    else transforms.NormalizeIntensityd("image", channel_wise=True),
    transforms.Spacingd(KEYS, spacing.tolist(), mode=("bilinear", "nearest"), allow_missing_keys=True),
    transforms.CropForegroundd(KEYS, "image", lambda image: image > image.min(), allow_missing_keys=True),
    transforms.SpatialPadd(KEYS, patch, allow_missing_keys=True),
]
# A small patch gets a level less: on a map two voxels deep, oneDNN's bf16 gradients are garbage.
widths = (16, 32, 64, 128, 256)[: 5 if patch[0] > 32 else 4]
network = UNet(3, channels, len(description["labels"]), widths, [2] * (len(widths) - 1), num_res_units=2, norm="batch")
network.to(DEVICE, memory_format=torch.channels_last_3d)


def train() -> None:
    set_determinism(0)
    torch.backends.cudnn.benchmark = True
    augment = [
        transforms.FgBgToIndicesd("label"),
        transforms.RandCropByPosNegLabeld(
            KEYS, "label", patch, 2, 1, 2, fg_indices_key="label_fg_indices", bg_indices_key="label_bg_indices"
        ),
        transforms.RandAffined(
            KEYS, patch, 0.3, (0, 0, 0.25), scale_range=(0.15,) * 3, mode=("bilinear", "nearest"), cache_grid=True
        ),
        transforms.RandScaleIntensityd("image", 0.15, prob=0.5),
        transforms.RandShiftIntensityd("image", 0.1, prob=0.5),
    ]
    dataset = CacheDataset(cases, transforms.Compose([*prepare, *augment]), progress=False, copy_cache=False)
    set_track_meta(False)
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(dataset, batch_size=2, shuffle=True)))
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    optimiser, iterations = torch.optim.AdamW(network.parameters(), options.lr, fused=True), 0
    for spent, batch in zip(shares_spent(options.minutes), batches, strict=False):
        optimiser.param_groups[0]["lr"] = options.lr * (1 + math.cos(math.pi * spent)) / 2
        with cpu_bf16():
            logits = network(batch["image"].to(DEVICE))
        loss(logits.float(), batch["label"].to(DEVICE)).backward()
        optimiser.step()
        optimiser.zero_grad()
        iterations += 1
    require_finite(network)
    torch.save(network.state_dict(), options.folder / "weights.pt")
    (options.folder / "training.json").write_text(json.dumps({"iterations": iterations, "batch": 4, "patch": patch}))


@torch.no_grad()
def predict() -> None:
    network.eval().load_state_dict(torch.load(options.folder / "weights.pt"))
    scans, masks = options.predict
    pipeline = transforms.Compose(prepare)
    back = transforms.Invertd("found", pipeline, "image", nearest_interp=False)
    for scan in scans.glob("*_0000.nii.gz"):
        case = pipeline({"image": channel_files(scans, name := scan.name.replace("_0000", ""))})
        with cpu_bf16():
            logits = sliding_window_inference(case["image"][None].to(DEVICE), patch, 4, network, 0.5, "gaussian")
        found = back(case | {"found": logits[0].float().softmax(0).cpu()})["found"].argmax(0, keepdim=True)
        found = transforms.KeepLargestConnectedComponent(is_onehot=False)(found)[0].numpy().astype(np.uint8)
        nibabel.Nifti1Image(found, nibabel.load(scan).affine).to_filename(masks / name)


predict() if options.predict else train()
