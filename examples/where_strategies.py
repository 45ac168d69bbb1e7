"""Every way to run `torch.where` on three broadcast operands, priced from the layouts they have."""

import torch

import shardlang as sl

mesh = sl.Mesh((2, 2))
condition = sl.Layout((4, 4, 64, 64), "S0S1RR", mesh, torch.bool)
x = sl.Layout((4, 1, 64, 64), "RRS0R", mesh)
y = sl.Layout((1, 4, 64, 64), "RRRR", mesh)

found = sl.strategies(torch.where, condition, x, y)
print(f"{len(found)} strategies, {sum('S10' not in s.name for s in found)} of them without S10. Cheapest first:")
for strategy in found:
    print(f"  {strategy.name:42} {sum(max(plan.received) for plan in strategy.plans):6} bytes a rank")

print("Eager execution takes", sl.propagate(torch.where, condition, x, y).name)
print("S0S1R on (4, 2, 8) is", sl.recover_broadcast("S0S1R", (4, 2, 8), (4, 1, 8)), "on an operand of (4, 1, 8)")
