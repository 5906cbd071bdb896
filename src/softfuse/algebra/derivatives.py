"""Reverse-mode differentiation. The gradient of a program is another program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.algebra.factors import as_matrix_product, factors, multiplied, split, stored_dtypes, widened
from softfuse.algebra.float16 import has_mild_factors
from softfuse.ir.affine import factors_of
from softfuse.ir.axes import Axis, Dim, flatten, hinted_extent
from softfuse.ir.nodes import (
    FLOAT,
    HALVES,
    Buffer,
    Label,
    Node,
    RowFunction,
    cast,
    labelled,
    make,
    narrow,
    reduce,
    scan,
    scatter,
    sum_over,
)
from softfuse.ir.ops import OPS
from softfuse.ir.program import Output
from softfuse.ir.transform import substitute, walk

_NO_GRADIENT = ("detach", "pivot", "centre")


class Cotangent(NamedTuple):
    """The sum of `value` over `over`, not yet taken."""

    value: Node
    over: frozenset[Axis]


class Gradient(NamedTuple):
    """One of the terms that add up to the gradient of `of`."""

    of: Buffer
    output: Output


@dataclass(frozen=True)
class _PullBack:
    """The cotangent of one argument of a PyTorch function, given all of them and then the result's."""

    function: Callable[..., Tensor]
    at: int

    def __call__(self, *args: Tensor) -> Tensor:
        before, own, after = args[: self.at], args[self.at], args[self.at + 1 : -1]
        return torch.func.vjp(lambda x: self.function(*before, x, *after), own)[1](args[-1])[0]


def differentiable(roots: Iterable[Node], wanted: Container[Buffer]) -> set[Node]:
    """The nodes through which a gradient reaches a wanted buffer."""
    found: set[Node] = set()
    for node in walk(roots):
        if node.dtype.is_floating_point and node.op not in _NO_GRADIENT:
            values = node.args[1:] if node.op == "where" else node.args
            if node.attr in wanted if node.op == "load" else not found.isdisjoint(values):
                found.add(node)
    return found


def differentiate(
    seeds: Iterable[tuple[Output, Buffer]], wanted: Container[Buffer], multiplies_halves: bool = False
) -> list[Gradient]:
    """Gradients of the wanted buffers, given a buffer with the cotangent of each output."""
    pending: dict[Node, list[Cotangent]] = defaultdict(list)
    for output, given in seeds:
        pending[output.value].append(Cotangent(output.read(given), frozenset(output.axes) - output.value.axes))
    active = differentiable(list(pending), wanted)
    gradients = []
    for node in reversed(walk(list(pending))):
        for cotangent in _combined(node, pending.pop(node, []) if node in active else []):
            if node.op == "load":
                gradients.append(Gradient(node.attr, _gradient_of_load(node, cotangent)))
                continue
            g = _rounded_as_in_eager(node, cotangent.value) if multiplies_halves else cotangent.value
            for arg, share in _recipients(node, g):
                if share is not None and arg in active:
                    over = cotangent.over | ((node.axes | node.over) - arg.axes - _bins(node))
                    pending[arg].append(_passed_to(arg, Cotangent(share, over)))
    return gradients


def _rounded_as_in_eager(node: Node, g: Node) -> Node:
    """The cotangent of a product of halves is half too, or else the backward pass would multiply in float32.

    It is rounded ahead of the factors that have left the sum, so that `rowsum(dO * O)` has the same dO.
    """
    products = (as_matrix_product(x) for x in factors(node) if node.dtype == FLOAT and not node.is_large)
    if (product := next(filter(None, products), None)) is None:
        return g
    own, given = (split(x, lambda y: product.feature not in y.axes).kept for x in (node, g))
    stored = stored_dtypes(product.right, product.feature)
    if as_matrix_product(own) != product or len(stored) != 1 or (dtype := stored.pop()) not in HALVES:
        return g
    if dtype == torch.float16 and not has_mild_factors(node, own):  # it is rounded once it has passed the others
        return g
    return g if narrow(given, dtype) is given or not given.axes else narrow(g, dtype)


def _bins(node: Node) -> frozenset[Axis]:
    return frozenset(node.attr.targets if node.op == "scatter" else ())


def _passed_to(node: Node, cotangent: Cotangent) -> Cotangent:
    """A large bias that is shared by a batch takes its sum last, with the one that makes it small.

    Weights that no product has made look like such a bias, but their sum is a matrix product, and is taken at once.
    """
    total = sum_over(*cotangent)
    is_bias = cotangent.value.is_large and node.is_large and not node.inexact
    is_product = any(as_matrix_product(x) for x in factors(total) if x.args[:1] == (cotangent.value,))
    return cotangent if is_bias and not is_product else Cotangent(total, frozenset())


def _combined(node: Node, cotangents: list[Cotangent]) -> Iterator[Cotangent]:
    totals: dict[frozenset[Axis], Node] = {}
    for value, over in cotangents:
        if not node.is_elementwise:  # a postponed axis could be captured by the node's own
            value, over = sum_over(value, over), frozenset()
        totals[over] = totals[over] + value if over in totals else value
    for over, total in totals.items():
        label = node.label and Label(node.label.name and f"d_{node.label.name}", *node.label[1:])
        yield Cotangent(total if total.op == "load" else labelled(total, label), over)


def _recipients(node: Node, g: Node) -> Iterator[tuple[Node, Node | None]]:
    """The divisors that have left a sum are multiplied together. Their product's cotangent may be out of range."""
    if node.op == "div" and not node.args[1].is_large and node.args[1].inexact and node.args[1].op == "mul":
        yield node.args[0], g / node.args[1]
        yield from ((x, -(g * node) / x) for x in multiplied(node.args[1]))
    else:
        yield from zip(node.args, _shares(node, g), strict=False)


def _shares(node: Node, g: Node) -> tuple[Node | None, ...]:
    if node.op in OPS:
        derivative = OPS[node.op].derivative
        return derivative(g, node, *node.args) if derivative else ()
    x, *others = node.args
    match node.op:
        case "cast":
            return (cast(g, x.dtype),)
        case "sum" if (product := as_matrix_product(node)) and not node.is_large:
            is_half = stored_dtypes(product.right, product.feature) <= {*HALVES}
            return (g if is_half else widened(g, product.feature),)
        case "narrow" | "sum":
            return (g,)
        case "scan" if node.attr.in_logs:
            # sum(g * exp(x - y)), with the two signs of g apart so that each can be summed in logarithms.
            logs = ((part > 0).where((part > 0).where(part, 1).apply("log") - node, -torch.inf) for part in (g, -g))
            up, down = ((scan(y, node.attr.axis, not node.attr.reverse, True) + x).apply("exp") for y in logs)
            return (up - down + g * 0,)  # the last term passes a NaN on
        case "scan":
            return (scan(g, node.attr.axis, not node.attr.reverse),)
        case "rowwise":
            pulled = (RowFunction(node.attr.axis, _PullBack(node.attr.function, at)) for at in range(len(node.args)))
            return tuple(make("rowwise", (*node.args, g), node.dtype, attr) for attr in pulled)
        case "foreign":
            return tuple(
                make("foreign", (*node.args, g), node.dtype, _PullBack(node.attr, at)) for at in range(len(node.args))
            )
        case "scatter":
            return (substitute(g, dict(zip(node.attr.targets, others, strict=True))),)
        case "max" if others:
            return (others[0].apply("eq", reduce("argmax", x, node.over, *others)).where(g, 0),)
        case "max":
            tied = x.apply("eq", node)
            spoilt = (node.apply("ne", node) & g.apply("ne", 0)).where(node, 0)  # nothing equals a NaN
            return (tied.where(g / sum_over(cast(tied, x.dtype), node.over), spoilt),)
    raise NotImplementedError(f"the derivative of {node.op}")


def _gradient_of_load(node: Node, cotangent: Cotangent) -> Output:
    """A dimension that is read once and in order keeps its axes; along any other, terms are sorted into bins."""
    buffer: Buffer = node.attr
    dims: list[Dim] = []
    bins: dict[Axis, Node] = {}
    for subscript, size in zip(node.args, buffer.shape, strict=True):
        dim = factors_of(subscript, size)
        if dim is None or not set(dim).isdisjoint(flatten(dims)):
            dim = (Axis(size, size if isinstance(size, int) else hinted_extent(subscript.axes)),)
            bins[dim[0]] = subscript
        dims.append(dim)
    over = cotangent.over | node.axes.difference(flatten(dims))
    value = scatter(cotangent.value, over, bins) if bins else sum_over(cotangent.value, over)
    return Output(Buffer(f"d_{buffer.name}", buffer.shape, buffer.dtype, buffer.order), tuple(dims), value)
