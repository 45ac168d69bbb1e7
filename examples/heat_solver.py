"""The heat equation on a grid that is split in both dimensions. A step sends only the edges of each tile."""

import torch
import torch.nn.functional as F

import shardlang as sl

SIZE, STEPS, RATE = 256, 20, 0.2
STENCIL = torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]])


def cold_walls(u):
    return u + RATE * F.conv2d(u, STENCIL, padding=1)


def periodic(u):
    return u + RATE * (u.roll(1, -2) + u.roll(-1, -2) + u.roll(1, -1) + u.roll(-1, -1) - 4 * u)


def solve(step, u):
    for _ in range(STEPS):
        u = step(u)
    return u


start = torch.zeros(1, 1, SIZE, SIZE)
start[..., 100:140, 120:] = 1
mesh, edge = sl.Mesh((2, 2)), SIZE // 2

# Between walls a tile has two inner edges and a corner. On a torus it has four edges.
for step, cells in ((cold_walls, 2 * edge + 1), (periodic, 4 * edge)):
    u = sl.shard(start, "RRS0S1", mesh)
    with sl.record() as graph:
        u = solve(sl.jit(step), u)
    torch.testing.assert_close(u.full(), solve(step, start))
    print(f"{step.__name__}: {max(graph.received) // STEPS:,} bytes a step, by hand {4 * cells:,}; it stays {u.spec}")
