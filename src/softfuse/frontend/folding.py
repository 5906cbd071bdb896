"""Gives `matmul` its choice back. Traced without gradients, it expands a weight that it would not in training."""

from __future__ import annotations

import operator

from torch import fx

from softfuse.frontend.seeds import op_name
from softfuse.frontend.sizes import hinted_shape


def unexpanded_operands(product: fx.Node) -> list[fx.Node] | None:
    """Those of a `bmm` of a batch with one matrix, whose gradient would otherwise be found for each of the batch."""
    if op_name(product) != "bmm" or not product.meta.get("is_recorded"):
        return None
    given = [x for x in product.args if isinstance(x, fx.Node)]
    operands = [_matrix_behind(x, product) or x for x in given]
    return operands if sum(map(operator.is_, given, operands)) == 1 else None


def _matrix_behind(batch: fx.Node, product: fx.Node) -> fx.Node | None:
    """If the call that made the product has expanded it."""
    expanded = batch.all_input_nodes[0] if op_name(batch) in ("view", "_unsafe_view") else batch
    if op_name(expanded) != "expand" or expanded.meta.get("source") is not product.meta.get("source"):
        return None
    matrix = expanded.all_input_nodes[0]
    own, spread = hinted_shape(matrix), hinted_shape(batch)
    return matrix if own[:-2] in ([], [1]) and own[-2:] == spread[1:] and spread[0] != 1 else None
