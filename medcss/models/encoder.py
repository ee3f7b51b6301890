"""The public encoder: a timm ResNet or vision transformer, known by the hash of its weights."""

import hashlib
import itertools
import re
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models import resnet, vision_transformer
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from medcss.config import Architecture
from medcss.errors import ConfigError
from medcss.models.hub import download_weights

RESNET_REACH_CELLS = 56
"""The default encoder's whole receptive field, and nearly all that counts of a deeper one's."""


class Encoder(nn.Module):
    """Three channels in; feature maps out, finest first."""

    def __init__(self, body: nn.Module, model: Architecture) -> None:
        super().__init__()
        self.body = body
        self.widths: list[int] = body.feature_info.channels()  # type: ignore[operator, union-attr]
        self.digest = digest(body.state_dict(), model.output_stride)
        self.reach_cells = 1 << 16 if _is_transformer(model) else RESNET_REACH_CELLS
        """How far around a cell it looks. A transformer sees the whole picture."""

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        return list(self.body(images))

    def blocks(self) -> list[nn.Module]:
        """The residual blocks, which do nearly all of the work."""
        kinds = (resnet.BasicBlock, resnet.Bottleneck, vision_transformer.Block)
        return [module for module in self.modules() if isinstance(module, kinds)]

    def freeze(self, dtype: torch.dtype) -> None:
        """Make it fast and untrainable."""
        fold_norms(self)
        self.to(dtype)


def fold_norms(module: nn.Module) -> None:
    """Fold each BatchNorm into the convolution before it. The module can then only predict."""
    module.eval().requires_grad_(False)
    for parent in list(module.modules()):
        for (name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


def digest(tensors: dict[str, torch.Tensor], output_stride: int) -> str:
    """A hash of all that decides the encoder's features."""
    sha = hashlib.sha256(str(output_stride).encode())
    for name, tensor in sorted(tensors.items()):
        if tensor.is_floating_point():
            sha.update(name.encode())
            sha.update(tensor.detach().float().contiguous().numpy().data)
    return sha.hexdigest()


def load_encoder(model: Architecture, weights: str) -> Encoder:
    """`weights` is "hub", "random" (the same at every site) or the path of a safetensors file."""
    _check_name(model.encoder)
    if weights == "random":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # torch.manual_seed would also reseed every GPU, for good.
            return Encoder(_create(model), model)
    tensors = _read(download_weights(model.encoder) if weights == "hub" else Path(weights))
    try:
        body = _create(model, pretrained=True, pretrained_cfg_overlay={"state_dict": tensors})
    except RuntimeError:
        raise ConfigError(f"{weights}: these are not the weights of {model.encoder}. Set model.encoder.") from None
    return Encoder(body, model)


def _check_name(name: str) -> None:
    if not re.match(r"vit_|resnet\d|resnext\d", name) or name not in {*timm.list_models(), *timm.list_pretrained()}:
        raise ConfigError(f"model.encoder: '{name}' is no timm ResNet or ViT. Try resnet50.a1_in1k.")


def _is_transformer(model: Architecture) -> bool:
    return model.encoder.startswith("vit_")


def _create(model: Architecture, **options: Any) -> nn.Module:
    if not _is_transformer(model):
        options |= {"out_indices": tuple(range(model.stages)), "output_stride": model.output_stride}
        return timm.create_model(model.encoder, features_only=True, **options)
    # A transformer has one resolution throughout, so its stages are its last blocks, each through the last LayerNorm.
    options |= {"out_indices": model.stages, "dynamic_img_size": True, "dynamic_img_pad": True}
    body = timm.create_model(model.encoder, features_only=True, **options)
    body.norm = True  # type: ignore[assignment]
    return body


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"{path}: no readable safetensors file ({error}). Correct `weights` in config.toml."
        ) from None
