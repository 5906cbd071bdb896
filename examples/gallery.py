"""Ten attention variants from their papers' equations, in plain PyTorch. Run this file to fuse each of them.

Queries, keys and values are [batch, heads, length, head size].
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import softfuse


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))


def future(s: Tensor) -> Tensor:
    return torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).triu(1)


def softpick(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Softpick: No Attention Sink, No Massive Activations with Rectified Softmax (arXiv:2504.20966)."""
    s = scores(q, k)
    s = s.masked_fill(future(s), 0)
    peak = s.amax(-1, keepdim=True)
    e = torch.exp(s - peak) - torch.exp(-peak)
    return (F.relu(e) / (e.abs().sum(-1, keepdim=True) + 1e-6)) @ v


def scalable_softmax(q: Tensor, k: Tensor, v: Tensor, scale: Tensor) -> Tensor:
    """Scalable-Softmax Is Superior for Attention (arXiv:2501.19399)."""
    s = scores(q, k)
    visible = (~future(s)).sum(-1, keepdim=True).to(s.dtype)
    s = scale[:, None, None] * visible.log() * s
    return s.masked_fill(future(s), -math.inf).softmax(-1) @ v


def laser(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """LASER: Attention with Exponential Transformation (arXiv:2411.03493)."""
    s = scores(q, k)
    peak = v.amax(-2, keepdim=True).detach()
    return torch.log(s.masked_fill(future(s), -math.inf).softmax(-1) @ torch.exp(v - peak)) + peak


def cog(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """More Expressive Attention with Negative Weights (arXiv:2411.07176)."""
    s = scores(q, k)
    return (s.sign() * s.abs().masked_fill(future(s), -math.inf).softmax(-1)) @ v


def adaptive_temperature(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Softmax is not Enough (for Sharp Size Generalisation) (arXiv:2410.01104)."""
    s = scores(q, k)
    p = s.softmax(-1)
    entropy = -(p * torch.log(p + 1e-9)).sum(-1, keepdim=True)
    fit = -0.037 * entropy**4 + 0.481 * entropy**3 - 2.3 * entropy**2 + 4.917 * entropy - 1.791
    return (s * torch.where(entropy > 0.5, fit.clamp(min=1), 1)).softmax(-1) @ v


def sinkformer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Sinkformers: Transformers with Doubly Stochastic Attention (arXiv:2110.11773)."""
    s = scores(q, k)
    for axis in (-1, -2, -1, -2, -1):
        s = s - s.logsumexp(axis, keepdim=True)
    return s.exp() @ v


def mlstm(q: Tensor, k: Tensor, v: Tensor, input_gate: Tensor, forget_gate: Tensor) -> Tensor:
    """xLSTM: Extended Long Short-Term Memory (arXiv:2405.04517), the parallel form of the mLSTM."""
    kept = F.logsigmoid(forget_gate).cumsum(-1)
    log_decay = kept[..., :, None] - kept[..., None, :] + input_gate[..., None, :]
    log_decay = log_decay.masked_fill(future(log_decay), -math.inf)
    peak = log_decay.max(-1, keepdim=True).values
    c = scores(q, k) * torch.exp(log_decay - peak)
    return (c / torch.maximum(c.sum(-1, keepdim=True).abs(), torch.exp(-peak))) @ v


def mamba2(c: Tensor, b: Tensor, x: Tensor, step: Tensor) -> Tensor:
    """Transformers are SSMs (arXiv:2405.21060), the quadratic form with a segment sum."""
    log_decay = -F.softplus(step)[..., None].expand(*step.shape, step.size(-1))
    segments = log_decay.tril(-1).cumsum(-2)
    decay = segments.masked_fill(future(segments), -math.inf).exp()
    return torch.einsum("bhin,bhjn,bhij,bhjp->bhip", c, b, decay, x)


def fire(q: Tensor, k: Tensor, v: Tensor, c: Tensor, threshold: Tensor, w1: Tensor, b1: Tensor, w2: Tensor) -> Tensor:
    """Functional Interpolation for Relative Positions Improves Long Context Transformers (arXiv:2310.04418)."""
    i = torch.arange(q.size(-2), dtype=q.dtype, device=q.device)
    distance = torch.log1p((c * (i[:, None] - i)).abs())
    reach = torch.log1p((c * torch.maximum(i, threshold)).abs())[:, None]
    bias = F.linear(F.relu(F.linear((distance / reach)[..., None], w1, b1)), w2)
    s = scores(q, k) + bias.permute(2, 0, 1)
    return s.masked_fill(future(s), -math.inf).softmax(-1) @ v


def dape(q: Tensor, k: Tensor, v: Tensor, slope: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """DAPE: Data-Adaptive Positional Encoding for Length Extrapolation (arXiv:2405.14722), on an ALiBi bias."""
    s = scores(q, k)
    i = torch.arange(q.size(-2), device=q.device)
    bias = -slope[:, None, None] * (i[:, None] - i).abs()
    features = torch.cat([s, bias.expand_as(s)], dim=1).permute(0, 2, 3, 1)
    s = s + bias + F.linear(F.leaky_relu(F.linear(features, w1)), w2).permute(0, 3, 1, 2)
    return s.masked_fill(future(s), -math.inf).softmax(-1) @ v


BATCH, HEADS, LENGTH, HEAD_SIZE, WIDTH = 2, 2, 100, 16, 4


def qkv() -> tuple[Tensor, ...]:
    return tuple(torch.randn(BATCH, HEADS, LENGTH, HEAD_SIZE) for _ in range(3))


def gate(mean: float) -> Tensor:
    return torch.randn(BATCH, HEADS, LENGTH) + mean


def weight(*size: int) -> Tensor:
    return torch.randn(size) / math.sqrt(size[-1])


# Each variant, with a function that builds its inputs.
GALLERY: dict[Callable[..., Tensor], Callable[[], tuple[Tensor, ...]]] = {
    softpick: qkv,
    scalable_softmax: lambda: (*qkv(), torch.rand(HEADS)),
    laser: qkv,
    cog: qkv,
    adaptive_temperature: qkv,
    sinkformer: qkv,
    mlstm: lambda: (*qkv(), gate(0), gate(3)),
    mamba2: lambda: (*qkv(), gate(-3)),
    fire: lambda: (*qkv(), *map(torch.tensor, (0.1, 32.5)), weight(WIDTH, 1), weight(WIDTH), weight(HEADS, WIDTH)),
    dape: lambda: (*qkv(), torch.rand(HEADS) / 8, weight(WIDTH, 2 * HEADS), weight(HEADS, WIDTH)),
}


def main() -> None:
    torch.manual_seed(0)
    for variant, inputs in GALLERY.items():
        args = inputs()
        eager, fused = variant(*args), softfuse.fuse(variant)(*args)
        print(f"{variant.__name__:22} relative error {(fused - eager).norm() / eager.norm():.1e}")


if __name__ == "__main__":
    main()
