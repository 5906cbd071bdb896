"""Attention over a sequence that is sharded across processes. The function itself knows nothing of that.

torchrun --standalone --nproc-per-node 2 examples/long_context.py --length 8192
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import softfuse


@softfuse.fuse(strict=True)
def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = 20 * torch.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / 20)
    at = torch.arange(q.shape[-2], device=q.device)
    return scores.masked_fill(at > at[:, None], -math.inf).softmax(-1) @ v


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=8192)
    length = parser.parse_args().length
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    whole = [torch.randn(1, 4, length, 64, device=device, requires_grad=True) for _ in range(3)]
    shards = [distribute_tensor(x.detach(), mesh, [Shard(2)]).requires_grad_() for x in whole]
    out = attention(*shards)
    out.to_local().square().sum().backward()

    # Only this check needs the whole sequence on one device.
    attention(*whole).square().sum().backward()
    torch.testing.assert_close([x.grad.full_tensor() for x in shards], [x.grad for x in whole], atol=1e-4, rtol=1e-4)
    print(f"Rank {dist.get_rank()} has {out.to_local().shape[2]} of {length} tokens, and agrees with one process.")
    dist.barrier()  # or Gloo's threads may free their last tensors while Python exits, which aborts the process
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
