import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from slimgate.core.models.bundle import Bundle
from slimgate.core.structure.layers import replace_module


def folded_copy(bundle: Bundle, device: torch.device) -> nn.Module:
    """A frozen copy for inference, with each BatchNorm folded into its convolution."""
    model = bundle.working_copy(device).eval()
    layers = dict(model.named_modules())
    for conv_name, norm_name in bundle.structure.folds:
        conv, norm = layers.get(conv_name), layers.get(norm_name)
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            replace_module(model, conv_name, fuse_conv_bn_eval(conv, norm))
            rest = nn.Sequential(norm.drop, norm.act) if isinstance(norm, BatchNormAct2d) else nn.Identity()
            replace_module(model, norm_name, rest)
    return model.requires_grad_(False)
