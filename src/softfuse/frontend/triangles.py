"""Reads `s[..., i, j] = number`, for `i, j = triu_indices(...)`, as the mask that those positions make up."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.aten.table import converted
from softfuse.frontend.edits import example
from softfuse.ir.nodes import HALVES

_TRIANGLES = {torch.triu_indices: Tensor.triu, torch.tril_indices: Tensor.tril}


def filled_triangle(
    node: fx.Node, traced: Mapping[fx.Node, Any], edited: Container[Any]
) -> Callable[[Any], None] | None:
    """As `respelling`, for one of Dynamo's nodes. `edited` has the storages that the graph writes to."""
    if node.target is not operator.setitem or not isinstance(node.args[1], tuple) or len(node.args[1]) < 2:
        return None
    (x, _, fill), (*batch, i, j) = _values(node.args, traced), node.args[1]
    is_whole = all(at is ... or at == slice(None) for at in batch) and (... in batch or len(batch) == x.ndim - 2)
    pairs = _listed_by(i, 0)
    if not (is_whole and type(fill) in (bool, int, float) and pairs and pairs is _listed_by(j, 1)):
        return None
    given = dict(zip(("row", "col", "offset"), _values(pairs.args, traced), strict=False)) | _values(
        pairs.kwargs, traced
    )
    sides, offset = (given["row"], given["col"]), given.get("offset", 0)
    if compat.storage(example(pairs)) in edited or not isinstance(offset, int) or tuple(x.shape[-2:]) != sides:
        return None

    def fill_it(_: Any) -> None:
        everywhere = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device)
        # An assignment, unlike `masked_fill`, lets a number overflow half precision.
        number = converted(fill, x.dtype).number if x.dtype in HALVES else fill
        x.masked_fill_(_TRIANGLES[pairs.target](everywhere, offset), number)

    return fill_it


def _values(arguments: Any, traced: Mapping[fx.Node, Any]) -> Any:
    return fx.node.map_arg(arguments, traced.__getitem__)


def _listed_by(index: Any, line: int) -> Any:
    """The call of whose result this is that line."""
    if not isinstance(index, fx.Node) or index.target is not operator.getitem or type(index.args[1]) is not int:
        return None
    pairs: Any = index.args[0]
    pairs = pairs.args[0] if pairs.target == "unbind" and pairs.args[1:] in ((), (0,)) and not pairs.kwargs else pairs
    return pairs if index.args[1] == line and pairs.target in _TRIANGLES else None
