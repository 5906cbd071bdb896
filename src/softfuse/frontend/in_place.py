"""Writes a few entries straight into an argument, such as a cache. The traced graph would copy all of it twice."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from softfuse import compat
from softfuse.frontend.seeds import op_name

aten = torch.ops.aten


def _write_slice(x: Tensor, new: Tensor, *where: Any) -> Tensor:
    aten.slice(x, *where).copy_(new)
    return x


def _write_selection(x: Tensor, new: Tensor, *where: Any) -> Tensor:
    aten.select(x, *where).copy_(new)
    return x


_OPS = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.slice_scatter.default: _write_slice,
    aten.select_scatter.default: _write_selection,
}


def in_place(argument: Any, new: Any) -> Any:
    """The op that makes `new` of the argument, if nothing else reads its old entries.

    It must bear repeating, since eager runs the whole graph again if an index turns out to be out of range.
    """
    readers = [node for node in argument.users if node.target is not aten.copy_.default and node.users]
    is_sole = [node for node in readers if not op_name(node).startswith("sym_")] == [new]
    if not is_sole or compat.tree_leaves(new.args).count(argument) != 1 or new.args[0] is not argument:
        return None
    accumulates = new.target is aten.index_put.default and any(new.args[3:])
    return None if accumulates else _OPS.get(new.target)
