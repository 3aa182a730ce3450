"""Classifiers of 16 px images, each with one habit that people's code has."""

import timm.layers
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torchvision.ops import FrozenBatchNorm2d

WIDTH = 32


class Through(nn.Module):
    """Calls a function with itself, so that the function can use its layers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs=WIDTH, outputs=WIDTH, **more):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **more)


def around(*middle, width=WIDTH, first=None):
    """The layer `0` writes the channels that go through `middle`."""
    rest = conv(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 3)
    return nn.Sequential(first or conv(3, stride=2), *middle, *rest)


def flattened(pool, flatten, features, finish=lambda logits, hidden: logits, head=None):
    def forward(net, x):
        hidden = net.hidden(flatten(x)).relu()
        return finish(net.head(hidden), hidden)

    ending = Through(forward, hidden=nn.Linear(features, 16), head=head or nn.Linear(16, 3))
    return nn.Sequential(conv(3, stride=2), nn.ReLU(), pool, ending)


def pooled(flatten=lambda x: x.flatten(1), **more):
    return flattened(nn.AdaptiveAvgPool2d(1), flatten, WIDTH, **more)


def excited(spread):
    def forward(net, x):
        n, c, _, _ = x.size()
        return x * spread(net.up(net.down(x.mean((2, 3), True).view(n, c)).relu()).sigmoid().view(n, c, 1, 1), x)

    return around(Through(forward, down=nn.Linear(WIDTH, 8), up=nn.Linear(8, WIDTH)))


def parted(part, width=WIDTH // 2):
    def forward(net, x):
        first, second = part(x)
        return torch.cat([second, net.side(first)], 1)

    return around(Through(forward, side=conv(width, width)))


def on_tokens(block):
    def forward(net, x):
        tokens = torch.cat([net.token.expand(len(x), -1, -1), x.flatten(2).transpose(1, 2)], 1) + net.places
        return net.head(net.block(tokens)[:, 0])

    token, places = (nn.Parameter(torch.randn(1, count, WIDTH)) for count in (1, 17))
    body = Through(forward, token=token, places=places, block=block, head=nn.Linear(WIDTH, 3))
    return nn.Sequential(nn.Conv2d(3, WIDTH, 4, 4), body)


def _by_products(net, x):
    n, count, c = x.shape
    query, key, value = net.qkv(x).reshape(n, count, 3, 4, c // 4).permute(2, 0, 3, 1, 4)
    mixed = (query @ key.transpose(-2, -1) * 0.3).softmax(-1) @ value
    return x + net.out(mixed.transpose(1, 2).reshape(n, count, c))


def _by_einsum(net, x):
    query, key, value = (y.unflatten(2, (4, 8)) for y in net.qkv(x).chunk(3, -1))
    weights = torch.einsum("bihd,bjhd->bhij", query, key).softmax(3)
    return x + net.out(torch.einsum("bhij,bjhd->bihd", weights, value).flatten(2))


def _heads_first(net, x):
    query, key, value = net.qkv(x).view(*x.shape[:2], 4, 24).transpose(1, 2).split([8, 8, 8], 3)
    return x + net.out(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


def attending(forward):
    return on_tokens(Through(forward, qkv=nn.Linear(WIDTH, 3 * WIDTH), out=nn.Linear(WIDTH, WIDTH)))


def encoder(**more):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 48, **more), 2)


def _ghost(net, x):
    return torch.cat([x, net.cheap(x)], 1)[:, : 2 * WIDTH] + net.shortcut(x)


def _masked_encoder(net, x):
    ahead, padding = torch.ones(17, 17).triu(3).bool(), (torch.arange(17) > 14).expand(len(x), -1)
    return net.layers(x.transpose(0, 1), ahead, padding).transpose(0, 1)


def _with_weights(net, x):
    return x + net.attend(x, x, x)[0]


def _squeezed_head():
    return Through(lambda _, x: x.squeeze()), nn.Linear(WIDTH, 3)


WRITTEN = {
    "prelu": lambda: around(nn.PReLU(WIDTH)),
    "one_prelu": lambda: around(nn.PReLU()),
    "group_norm": lambda: around(nn.GroupNorm(8, WIDTH)),
    "one_group_norm": lambda: around(nn.GroupNorm(1, WIDTH)),
    "two_group_norm": lambda: around(nn.GroupNorm(2, WIDTH)),
    "instance_norm": lambda: around(nn.InstanceNorm2d(WIDTH, affine=True)),
    "bare_instance_norm": lambda: around(nn.InstanceNorm2d(WIDTH), nn.Softplus()),
    "sync_batch_norm": lambda: around(nn.SyncBatchNorm(WIDTH)),
    "frozen_batch_norm": lambda: around(FrozenBatchNorm2d(WIDTH)),
    "weight_norm": lambda: around(first=parametrizations.weight_norm(conv(3))),
    "spectral_norm": lambda: around(first=parametrizations.spectral_norm(conv(3))),
    "hooked_weight_norm": lambda: around(first=nn.utils.weight_norm(conv(3))),
    "hooked_spectral_norm": lambda: around(first=nn.utils.spectral_norm(conv(3))),
    "masked_weights": lambda: around(first=prune.l1_unstructured(conv(3), "weight", 0.3)),
    "standardised": lambda: around(first=timm.layers.ScaledStdConv2d(3, WIDTH, 3)),
    "standardised_same": lambda: around(first=timm.layers.StdConv2dSame(3, WIDTH, 3, stride=2)),
    "normed_head": lambda: pooled(head=parametrizations.weight_norm(nn.Linear(16, 3))),
    "lazy": lambda: around(nn.LazyBatchNorm2d(), first=nn.LazyConv2d(WIDTH, 3)),
    "lazy_head": lambda: pooled(head=nn.LazyLinear(3)),
    "squeeze": lambda: pooled(lambda x: x.squeeze()),
    "view_by_len": lambda: pooled(lambda x: x.view(len(x), -1)),
    "log_softmax": lambda: pooled(finish=lambda logits, _: functional.log_softmax(logits, dim=1)),
    "tuple": lambda: pooled(finish=lambda logits, hidden: (hidden, logits)),
    "dict": lambda: pooled(finish=lambda logits, hidden: {"features": hidden, "logits": logits}),
    "excite": lambda: excited(lambda gate, x: gate),
    "excite_expanded": lambda: excited(lambda gate, x: gate.expand_as(x)),
    "chunk": lambda: parted(lambda x: x.chunk(2, dim=1)),
    "split": lambda: parted(lambda x: torch.split(x, 16, 1)),
    "uneven_split": lambda: parted(lambda x: x.split([8, 24], dim=1), 8),
    "slices": lambda: parted(lambda x: (x[:, :8], x[:, 8:, ...]), 8),
    "narrow": lambda: parted(lambda x: (x.narrow(1, 24, 8), x[..., :-8, :, :]), 8),
    "gated_halves": lambda: around(Through(lambda _, x: torch.mul(*x.chunk(2, 1))), width=WIDTH // 2),
    "ghost": lambda: around(Through(_ghost, cheap=conv(groups=WIDTH), shortcut=conv(WIDTH, 64)), width=64),
    "flatten": lambda: flattened(nn.MaxPool2d(4), lambda x: x.flatten(1), 4 * WIDTH),
    "spelled_flatten": lambda: flattened(nn.MaxPool2d(4), lambda x: x.view(-1, 4 * WIDTH), 4 * WIDTH),
    "turned_flatten": lambda: flattened(nn.MaxPool2d(4), lambda x: x.permute(0, 2, 3, 1).flatten(1), 4 * WIDTH),
    "wide_flatten": lambda: flattened(nn.Upsample(9), lambda x: x.flatten(1), 81 * WIDTH),
    "uneven_pool": lambda: flattened(nn.AdaptiveAvgPool2d(3), lambda x: x.flatten(1), 9 * WIDTH),
    "uneven_max_pool": lambda: flattened(nn.AdaptiveMaxPool2d((3, None)), lambda x: x.flatten(1), 24 * WIDTH),
    "widening_groups": lambda: around(conv(WIDTH, 96, groups=8), width=96),
    "multiplier": lambda: around(conv(WIDTH, 64, groups=WIDTH), width=64),
    "two_groups": lambda: nn.Sequential(conv(3), *around(first=conv(WIDTH, 64, groups=2), width=64)),
    "products": lambda: attending(_by_products),
    "einsum": lambda: attending(_by_einsum),
    "heads_first": lambda: attending(_heads_first),
    "multihead": lambda: on_tokens(Through(_with_weights, attend=nn.MultiheadAttention(WIDTH, 4, batch_first=True))),
    "squeeze_and_split": lambda: nn.Sequential(*parted(lambda x: x.split(16, 1))[:-2], *_squeezed_head()),
    "encoder": lambda: on_tokens(encoder(batch_first=True)),
    "tokens_first": lambda: on_tokens(Through(_masked_encoder, layers=encoder(norm_first=True))),
}


def build(habit):
    return WRITTEN[habit]()
