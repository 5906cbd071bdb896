"""Tables in which each score looks up its own entry.

Every number is a small integer, so a table's gradient is exact in any order, and one lost or doubled score shows.
"""

import torch
from programs import positions


def on_a_grid(table, i, j, kind):
    return table[:, (i // 12 - j // 12).clamp(-3, 3) + 3, (i % 12 - j % 12).abs()]


# Each has its table's shape, from the heads, rows and columns. Positions have one of three kinds, in runs.
LOOKUPS = {
    "grid": (on_a_grid, lambda heads, rows, columns: (heads, 7, 12)),
    "kinds": (lambda table, i, j, kind: table[kind[i], kind[j]], lambda *sizes: (3, 3)),
    "blocks": (lambda table, i, j, kind: table[:, i // 64 % 4, j // 64 % 4], lambda heads, *_: (heads, 4, 4)),
    "scattered": (lambda table, i, j, kind: table[(i * 7 + j * j) % 101], lambda *sizes: (101,)),
    "antidiagonal": (lambda table, i, j, kind: table[i + j], lambda _, rows, columns: (rows + columns - 1,)),
    "for_each_query": (lambda table, i, j, kind: table[:, i, kind[j]], lambda heads, rows, _: (heads, rows, 3)),
    "for_each_key": (lambda table, i, j, kind: table[j, (j - i).clamp(-4, 4) + 4], lambda *sizes: (sizes[2], 9)),
    "for_each_score": (lambda table, i, j, kind: table[i, j, (kind[i] + kind[j]) % 3], lambda _, *pair: (*pair, 3)),
    "skewed": (
        lambda table, i, j, kind: table[i, j - i + i.shape[0] - 1],
        lambda _, rows, columns: (rows, rows + columns - 1),
    ),
}


def looked_up(name, rows=150, columns=200, dim=32, batch=1, dtype=torch.bfloat16):
    lookup, size = LOOKUPS[name]

    def function(q, k, v, kind, table):
        i, j = positions(s := (q @ k.mT).float())
        return (s * lookup(table, i, j, kind)).masked_fill(j > i + 70, 0).to(v.dtype) @ v

    matrices = (torch.randint(-1, 2, (batch, 2, n, dim)).to(dtype) for n in (rows, columns, columns))
    kind = torch.arange(max(rows, columns)) // 37 % 3
    return function, (*matrices, kind, torch.randint(-1, 2, size(2, rows, columns)).float())


def assert_exact(function, args, fused, alone=False):
    """The gradient of the last argument, with those of the others unless `alone`."""
    args = [x.detach().requires_grad_(x is args[-1] or (x.is_floating_point() and not alone)) for x in args]
    cotangent = torch.randint(-1, 2, args[0].shape, device=args[0].device)
    (ours,) = torch.autograd.grad(fused(*args), args[-1], cotangent.to(args[0].dtype))
    wide = [x.double() if x.is_floating_point() else x for x in args]
    (exact,) = torch.autograd.grad(function(*wide), args[-1], cotangent.double())
    assert exact.any() and torch.equal(ours, exact)
