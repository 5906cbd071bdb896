"""Everything that is asked of `torch.distributed`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from softfuse.distributed.sharding import Layout, Sharding, shard
from softfuse.ir.axes import evaluate
from softfuse.ir.nodes import Buffer


def layout_of(tensor: DTensor) -> Layout:
    mesh = tensor.device_mesh
    return tuple(x.dim if type(x) is Shard and mesh.size(at) > 1 else None for at, x in enumerate(tensor.placements))


def placements(layout: Layout) -> list[Placement]:
    return [Replicate() if dim is None else Shard(dim) for dim in layout]


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


class Mesh:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.shape, self.place = mesh, tuple(mesh.shape), mesh.get_coordinate() or ()

    def joined(self, local: Tensor, buffer: Buffer, sharding: Sharding) -> DTensor:
        like = torch.empty([evaluate(size, sharding.symbols) for size in buffer.shape], device="meta")
        where = placements(sharding.layouts[buffer])
        return DTensor.from_local(local.contiguous(), self.mesh, where, shape=like.shape, stride=like.stride())

    def whole(self, local: Tensor, buffer: Buffer, sharding: Sharding) -> Tensor:
        return self.joined(local, buffer, sharding).full_tensor()

    def summed(self, tensor: Tensor, mesh_dim: int) -> Tensor:
        tensor = tensor.contiguous()
        dist.all_reduce(tensor, group=self.mesh.get_group(mesh_dim))
        return tensor

    def gathered(self, tensor: Tensor, mesh_dim: int) -> list[Tensor]:
        found = [
            torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for _ in range(self.shape[mesh_dim])
        ]
        dist.all_gather(list(map(_as_bytes, found)), _as_bytes(tensor.contiguous()), self.mesh.get_group(mesh_dim))
        return found

    def start(self, moves: Sequence[tuple[Callable, Tensor, int]], mesh_dim: int) -> Callable[[], None]:
        """Each move is `isend` or `irecv`, a tensor and a peer. Returns a function that waits for them all."""
        group = self.mesh.get_group(mesh_dim)
        ops = [dist.P2POp(op, _as_bytes(x.contiguous()), group=group, group_peer=peer) for op, x, peer in moves]
        works = dist.batch_isend_irecv(ops) if ops else []

        def wait() -> None:
            for work in works:
                work.wait()
            works.clear()
            ops.clear()

        return wait

    def require_shard(self, local: Tensor, shape: Sequence[int], layout: Layout) -> None:
        """A kernel would read past the end of a shard that is smaller than its DTensor says."""
        wanted = list(shape)
        for dim, ranks, rank in zip(layout, self.shape, self.place, strict=True):
            if dim is not None:
                wanted[dim] = len(shard(wanted[dim], ranks, rank))
        if list(local.shape) != wanted:
            raise RuntimeError(f"A DTensor of shape {list(shape)} has {list(local.shape)} on this rank, not {wanted}.")

    def agrees(self, claim: Any, device: torch.device) -> bool:
        """Whether every rank makes the same claim."""
        digest = int.from_bytes(hashlib.sha256(repr(claim).encode()).digest()[:7])
        extremes = torch.tensor([digest, -digest], device=device)
        for mesh_dim in range(len(self.shape)):
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self.mesh.get_group(mesh_dim))
        return not extremes.sum()

    def require_agreement(self, claim: Any, device: torch.device) -> None:
        """Messages of unequal sizes would hang one transport, and abort another."""
        if not self.agrees(claim, device):
            raise RuntimeError(
                f"The ranks disagree on the shapes, dtypes or placements of a fused call. Rank {dist.get_rank()} has"
                f" {claim}. For uneven shards, give DTensor.from_local the global `shape` and `stride`."
            )
