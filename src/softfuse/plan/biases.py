"""Tensors with an element for each score, such as masks, and the way that they take into a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from softfuse.ir.affine import affine, cancels
from softfuse.ir.axes import Dim, long_axes, ordered
from softfuse.ir.nodes import Node

# Each load, with the axes of its descriptor.
Biases: TypeAlias = tuple[tuple[Node, Dim], ...]

TMA_RANK = 5
_WIDEST_ELEMENT = 4


def is_bias(node: Node) -> bool:
    return node.op == "load" and node.is_large


def is_by_offset(node: Node) -> bool:
    """Whether a bias is a strided view with one element for each diagonal."""
    return is_bias(node) and all(cancels(subscript, *long_axes(node.axes)) for subscript in node.args)


def is_dense(node: Node) -> bool:
    """Whether a bias is a strided view with an element for each score."""
    return is_bias(node) and not is_by_offset(node) and all(map(affine, node.args))


def is_narrow(bias: Node) -> bool:
    return bias.attr.dtype.itemsize <= _WIDEST_ELEMENT


def _if_within_rank(bias: Node, axes: Dim) -> Dim:
    return axes if len(axes) <= TMA_RANK else ()


def by_tma(nodes: Iterable[Node], described: Callable[[Node, Dim], Dim] = _if_within_rank) -> Biases:
    """The biases that TMA can load. Either long axis may be the contiguous one.

    `described` gives those of the axes that a descriptor needs, or none if their order does not suit.
    """
    narrow = (x for x in nodes if is_dense(x) and is_narrow(x))
    found = ((x, next(filter(None, (described(x, axes) for axes in _orders(x))), ())) for x in narrow)
    return tuple((bias, axes) for bias, axes in found if axes)


def _orders(bias: Node) -> tuple[Dim, Dim]:
    """First as in a contiguous tensor."""
    lines, elements = dict.fromkeys(axis for subscript in bias.args for axis in long_axes(subscript.axes))
    outer = ordered(bias.axes - {lines, elements})
    return (*outer, lines, elements), (*outer, elements, lines)
