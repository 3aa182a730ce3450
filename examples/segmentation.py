"""Compress a live segmentation model, judged by mean IoU. It needs no download: `python examples/segmentation.py`."""

import torch
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from slimgate.core import Task, compress

HEIGHT, WIDTH = 32, 48


class Shapes(Dataset):
    """A disc (class 1) and a square (class 2), in any colour, on noise."""

    def __init__(self, first, count):
        self.seeds = range(first, first + count)

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        rng, mask = torch.Generator().manual_seed(self.seeds[index]), torch.zeros(HEIGHT, WIDTH, dtype=torch.long)
        places = torch.cartesian_prod(torch.arange(HEIGHT), torch.arange(WIDTH)).view(HEIGHT, WIDTH, 2)
        for number, norm in ((1, 2), (2, torch.inf)):
            centre = torch.rand(2, generator=rng) * torch.tensor([HEIGHT, WIDTH])
            mask[(places - centre).norm(norm, dim=2) < 6] = number
        colours = torch.rand(3, 3, generator=rng) + torch.tensor([0, 1, 1])[:, None]
        return colours[mask].permute(2, 0, 1) + 0.1 * torch.randn(3, HEIGHT, WIDTH, generator=rng), mask


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.fine = block(3, width)
        self.coarse = nn.Sequential(block(width, width, 2), block(width, 2 * width, 2), block(2 * width, 2 * width))
        self.head = nn.Sequential(block(3 * width, width), nn.Conv2d(width, 3, 1))

    def forward(self, images):
        fine = self.fine(images)
        return self.head(torch.cat([fine, functional.interpolate(self.coarse(fine), scale_factor=4)], 1))


class Segmentation(Task):
    metric = "mean IoU"

    def decode(self, outputs):
        return outputs.argmax(1).byte()

    def score(self, predictions, targets):
        return 100 * jaccard_score(targets.flatten(), predictions.flatten(), average="macro")

    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs, targets)


def train(steps):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam((model := UNet()).parameters(), 3e-3)
    for images, masks in DataLoader(Shapes(0, 8 * steps), batch_size=8):
        optimizer.zero_grad()
        functional.cross_entropy(model(images), masks).backward()
        optimizer.step()
    return model


def main(steps=300, **options):
    data = {"train": Shapes(0, 400), "test": Shapes(10**6, 100)}
    return compress(train(steps), data, task=Segmentation(), **{"speedup": 2} | options)


if __name__ == "__main__":
    report = main(out="out").report
    print(f"{report.speedup:.2f}× as fast, with a mean IoU of {report.student.score:.1f} of {report.teacher.score:.1f}")
