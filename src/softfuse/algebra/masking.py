"""Rounds the sum of a score and a mask only where the mask hides it, so that a full tile has plain scores."""

from __future__ import annotations

from collections.abc import Container

from softfuse.algebra.derivatives import differentiable
from softfuse.ir.nodes import LIKELY, MASKING, Buffer, Node, labelled, narrow, rebuild, with_precision
from softfuse.ir.program import Program
from softfuse.ir.transform import walk


def rounded_under_masks(program: Program, wanted: Container[Buffer]) -> dict[Node, Node]:
    """narrow(s + m) = s where m is 0. Each score decides that for itself, since the passes have other tiles."""
    learned = differentiable(program.values, wanted)
    new: dict[Node, Node] = {}
    table: dict[Node, Node] = {}
    for node in walk(program.values):
        new[node] = rebuild(node, (new[x] for x in node.args))
        is_masking = node.op == "narrow" and node.args[0].attr == MASKING
        if is_masking and all(x.inexact or x not in learned for x in node.args[0].args):
            mask, scores = sorted(new[node.args[0]].args, key=lambda x: x.inexact)
            is_idle = with_precision(mask.apply("eq", 0), LIKELY)
            table[node] = new[node] = labelled(is_idle.where(scores, new[node]), node.label)
    return table


def rounded_anyway(node: Node) -> Node | None:
    """where(m == 0, s, narrow(s + m)) = narrow(s + m) if s is rounded already, as after a bias.

    It serves only the tiles that keep their mask, since the choice is what shows the others to be full.
    """
    if node.op != "where" or node.args[0].attr != LIKELY or (masked := node.args[2]).op != "narrow":
        return None
    test, scores, total = *node.args[:2], masked.args[0]
    is_its_sum = total.op == "add" and {*total.args} == {scores, test.args[0]}
    return masked if is_its_sum and narrow(scores, masked.attr) is scores else None
