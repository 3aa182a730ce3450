"""Modules, samples and a task as a user writes them."""

import torch
from torch import nn
from torch.nn import functional

from slimgate.core import Task


class Table(nn.Module):
    """Two inputs, of which one is a category, and a dict of outputs."""

    def __init__(self):
        super().__init__()
        self.kinds = nn.Embedding(4, 8)
        self.body = nn.Sequential(nn.Linear(14, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU())
        self.price, self.more = nn.Linear(96, 1), nn.Linear(96, 3)

    def forward(self, numbers, kind, unused=None):
        state = self.body(torch.cat([numbers, self.kinds(kind)], 1))
        return {"price": 1000 * self.price(state).squeeze(), "more": (self.more(state), None)}


class Signal(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 32, 5, 2, 2), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(2))
        self.inner = nn.Conv1d(32, 48, 3, padding="same", dilation=2, padding_mode="reflect")
        self.outer, self.head = nn.Conv1d(48, 32, 1), nn.Linear(32, 3)

    def forward(self, signal):
        x = self.stem(signal)
        return self.head(functional.adaptive_avg_pool1d(x + self.outer(self.inner(x).relu()), 1).flatten(1))


def table():
    torch.manual_seed(1)
    return Table().eval()


def rows(count=200):
    """The prices are nearly those that `table` gives."""
    generator = torch.Generator().manual_seed(0)
    numbers, kind = torch.randn(count, 6, generator=generator), torch.randint(4, (count,), generator=generator)
    with torch.no_grad():
        return numbers, kind, table()(numbers, kind)["price"] + 10 * torch.randn(count, generator=generator)


def fit(outputs, prices):
    return 100 * (1 - (outputs["price"] - prices).square().mean() / prices.var()).item()


class Pricing(Task):
    metric = "fit"

    def score(self, predictions, targets):
        return fit(predictions, targets)

    def loss(self, outputs, targets):
        return functional.mse_loss(outputs["price"], targets) / 1e4
