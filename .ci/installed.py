"""Uses an installed softfuse as a newcomer would. packaging.sh runs this outside the checkout."""

import os
import sys
from pathlib import Path

import torch
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (20 * torch.tanh(q @ k.mT / 20)).softmax(-1) @ v


def main() -> None:
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, 200, 16) for _ in range(3))
    expected = attention(q, k, v)

    assert "softfuse" not in sys.modules
    by_name = torch.compile(attention, backend="softfuse", options={"strict": True})
    torch.testing.assert_close(by_name(q, k, v), expected, rtol=1e-4, atol=1e-4)
    assert any(Path(os.environ["SOFTFUSE_CACHE_DIR"]).rglob("*.so")), "the entry point built no kernel"

    import softfuse

    package = Path(softfuse.__file__).parent
    assert package.is_relative_to(sys.prefix), f"softfuse came from {package}, not from the install"
    assert (package / "py.typed").exists(), "the install lacks py.typed"
    torch.compiler.reset()
    torch.testing.assert_close(softfuse.fuse(attention, strict=True)(q, k, v), expected, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    main()
