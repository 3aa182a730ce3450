"""Modules as users write them."""

import torch
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    """`middle` names what happens to the 16 channels between two convolutions."""

    def __init__(self, middle="nothing", ending=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.first = nn.Conv2d(16, 16, 3, padding="same", padding_mode="reflect")
        self.second = nn.Conv2d(16, 32, 3, padding=1)
        self.head = nn.Sequential(nn.Linear(32, 24), nn.BatchNorm1d(24), nn.GELU(), nn.Dropout(), nn.Linear(24, 3))
        self.norm, self.multiplier = nn.GroupNorm(4, 16), nn.Conv2d(16, 32, 1, groups=16)
        self.side, self.other = nn.Conv2d(16, 13, 1), nn.Conv2d(16, 1, 1)
        self.gamma = nn.Parameter(torch.ones(16))
        self.middle, self.ending = middle, ending

    def forward(self, images):
        x = MIDDLES[self.middle](self, self.first(self.stem(images)))
        x = functional.adaptive_avg_pool2d(self.second(x).relu(), 1)
        logits = self.head(x.view(x.size(0), -1))
        return ENDINGS[self.ending](logits) if self.ending else logits


def _assign(_, x):
    x[:, :4] = 0
    return x


MIDDLES = {
    "nothing": lambda _, x: x,
    "swish": lambda _, x: x * x.sigmoid(),
    "scale": lambda net, x: x * net.gamma.view(1, -1, 1, 1),
    "spatial_attention": lambda net, x: x * net.other(x).sigmoid(),
    "crop": lambda _, x: functional.pad(x[..., 1:, 1:], (1, 0, 1, 0)),
    "channels_last": lambda _, x: x.permute(0, 2, 3, 1).tanh().permute(0, 3, 1, 2),
    "beside_a_constant": lambda net, x: torch.cat([torch.ones(len(x), 3, 16, 16), net.side(x)], 1),
    "softmax": lambda _, x: x.softmax(1),
    "group_norm": lambda net, x: net.norm(x),
    "shuffle": lambda _, x: x.view(-1, 2, 8, 16, 16).transpose(1, 2).flatten(1, 2),
    "fixed_view": lambda _, x: x.view(-1, 16, 16, 16),
    "mean": lambda _, x: x - x.mean(1, keepdim=True),
    "swap": lambda _, x: x.transpose(1, 2),
    "chunk": lambda _, x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "assignment": _assign,
    "constant": lambda _, x: x * torch.arange(16.0).view(-1, 1, 1),
    "shared_scale": lambda net, x: x * net.gamma.view(-1, 1, 1) + net.gamma.sum(),
    "twice": lambda net, x: net.first(x),
    "multiplier": lambda net, x: net.multiplier(x)[:, :16],
    "fourier": lambda _, x: torch.fft.fft2(x).abs(),
}
ENDINGS = {"softmax": lambda y: y.softmax(1), "sigmoid": torch.sigmoid, "dict": lambda y: {"logits": y}}


def unprunable():
    return nn.Sequential(nn.Conv2d(3, 8, 32), nn.Softmax(1), nn.Flatten(), nn.Linear(8, 3))


class Wrapped(nn.Module):
    """Holds layers under two names, ties two weights, and flattens a feature map with `view`."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 32, 3, 2, 1)
        self.features = nn.Sequential(self.conv, nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU())
        self.reduce = nn.Sequential(nn.Conv2d(32, 4, 3, 2, 1), nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
        self.reduce[3].weight = self.reduce[1].weight
        self.head = nn.Linear(64, 3)

    def forward(self, images):
        x = self.reduce(self.features(images))
        return self.head(x.view(x.size(0), -1))
