"""Makes the constant scale of a score cost no instruction of its own."""

from __future__ import annotations

from collections import Counter

from softfuse.ir.nodes import FLOAT, FUSED, Node, labelled, rebuild, with_precision
from softfuse.ir.program import Program
from softfuse.ir.transform import walk


def fold_scales(program: Program) -> Program:
    """(x * a) * b = x * (a * b), and x * a + bias is rounded once.

    Nothing else may read x * a, since it could be compared with the result. This is decided before differentiation, so
    that every sweep rounds a score alike.
    """
    nodes = walk(program.values)
    uses = Counter([*program.values, *(arg for node in nodes for arg in node.args)])
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = rebuild(node, map(new.__getitem__, node.args))
        for scaled in (new[arg] for arg in node.args if uses[arg] == 1 and _is_scaled_score(new[arg])):
            if folded := _scaled_again(new[node], scaled) or _with_bias(new[node], scaled):
                new[node] = labelled(folded, node.label)
    return program.with_values(map(new.__getitem__, program.values))


def _scale(node: Node) -> float | None:
    number = node.args[1].number if node.op in ("mul", "div") else None
    if number is None or not 1e-6 < abs(number) < 1e6:
        return None
    return number if node.op == "mul" else 1 / number


def _is_scaled_score(node: Node) -> bool:
    """A finite mask in it could overflow with the scale and not without, or the other way round."""
    is_score = node.dtype == FLOAT and node.is_large and node.inexact
    return is_score and _scale(node) is not None and node.args[0].op in ("sum", "tanh")


def _scaled_again(node: Node, scaled: Node) -> Node | None:
    inner, outer = _scale(scaled), _scale(node)
    return scaled.args[0] * (inner * outer) if inner and outer else None


def _with_bias(node: Node, scaled: Node) -> Node | None:
    biases = [x for x in node.args if not x.inexact] if node.op == "add" else []
    return with_precision(scaled + biases[0], FUSED) if biases else None
