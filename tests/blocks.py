"""A transformer block as people write it."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.inward, self.outward = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
        self.temperature = nn.Parameter(torch.tensor([0.3]))
        self.register_buffer("visible", torch.ones(256, 256).tril().view(1, 1, 256, 256))

    def forward(self, x, *, gain=1.0):
        b, n, width = x.shape
        q, k, v = (t.view(b, n, 2, width // 2).transpose(1, 2) for t in self.inward(self.norm(x)).split(width, 2))
        s = (q @ k.mT * self.temperature).masked_fill(self.visible[:, :, :n, :n] == 0, -torch.inf)
        x = x + gain * self.outward((s.softmax(-1) @ v).transpose(1, 2).contiguous().view(b, n, width))
        return x + self.mlp(x)


def gradients(model, x, **kwargs):
    out = model(x, **kwargs)
    return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))
