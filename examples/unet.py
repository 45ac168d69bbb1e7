"""A training step of an unedited U-Net, on images whose rows are split over 4 ranks."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import shardlang as sl

RANKS, BATCH, SIZE, GROUPS = 4, 2, 128, 2


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(GROUPS, outputs), nn.GELU())


class UNet(nn.Module):
    def __init__(self, width=8, classes=3):
        super().__init__()
        self.down1, self.down2, self.bottom = block(3, width), block(width, 2 * width), block(2 * width, 2 * width)
        self.grow = nn.ConvTranspose2d(2 * width, 2 * width, 2, stride=2)
        self.up2, self.up1, self.head = block(4 * width, width), block(2 * width, width), nn.Conv2d(width, classes, 1)

    def forward(self, x):
        skip1 = self.down1(x)
        skip2 = self.down2(F.max_pool2d(skip1, 2))
        x = self.bottom(F.max_pool2d(skip2, 2))
        x = self.up2(torch.cat([self.grow(x), skip2], 1))
        x = self.up1(torch.cat([F.interpolate(x, scale_factor=2), skip1], 1))
        return self.head(x)


def by_hand(model):
    """The bytes that a middle rank receives in forward and in backward."""
    widths = {model.down1: SIZE, model.down2: SIZE // 2, model.bottom: SIZE // 4, model.up2: SIZE // 2, model.up1: SIZE}
    # A 3 x 3 convolution needs a row from each neighbour. Backward returns their gradients, except the image's.
    halos = [2 * BATCH * layers[0].in_channels * width for layers, width in widths.items()]
    all_reduce = 2 * (RANKS - 1) / RANKS
    statistics = all_reduce * 2 * BATCH * GROUPS * len(widths)
    gradients = all_reduce * sum(p.numel() for p in model.parameters())
    return round(4 * (sum(halos) + statistics)), round(4 * (sum(halos[1:]) + statistics + gradients))


def compare(mesh):
    """Checks one step against one device. Gives the busiest rank's bytes in forward and backward, and those by hand."""
    plain = UNet()
    model = sl.shard_module(copy.deepcopy(plain), {}, mesh)
    images, labels = torch.randn(BATCH, 3, SIZE, SIZE), torch.randint(3, (BATCH, SIZE, SIZE))
    x, y = sl.shard(images, "RRS0R", mesh), sl.shard(labels, "RS0R", mesh)
    with sl.record() as forward:
        logits = model(x)
        loss = F.cross_entropy(logits, y)
    with sl.record() as backward:
        loss.backward()
    assert logits.spec == x.spec
    F.cross_entropy(plain(images), labels).backward()
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad.full(), expected.grad, rtol=1e-3, atol=1e-4)
    return (max(forward.received), max(backward.received)), by_hand(plain)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, found, expected in zip(("forward", "backward"), *compare(sl.Mesh(RANKS)), strict=True):
        print(f"{name}: {found:,} bytes into the busiest rank, by hand {expected:,}")
