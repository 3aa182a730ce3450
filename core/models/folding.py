import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from slimgate.core.export.bundle import Bundle


def folded_copy(bundle: Bundle, device: torch.device) -> nn.Module:
    """A frozen copy for inference, with each BatchNorm folded into its convolution."""
    model = bundle.working_copy(device).eval()
    layers = dict(model.named_modules())
    for conv_name, norm_name in bundle.structure.folds:
        conv, norm = layers.get(conv_name), layers.get(norm_name)
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            model.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
            model.set_submodule(norm_name, nn.Identity())
    return model.requires_grad_(False)
