"""The initial weights of STAR's and DKD's released code."""

from torch import nn


def kaiming_init(*modules: nn.Module) -> None:
    """Draw every convolution's kernel by `kaiming_normal_`, and its bias as torch does by default."""
    for layer in nn.ModuleList(modules).modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
            nn.init.kaiming_normal_(layer.weight)
