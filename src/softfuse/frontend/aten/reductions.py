"""ATen ops that reduce: sums, extrema, norms, and softmax and its relatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from softfuse.algebra.bounds import intervals, positions_in_range
from softfuse.algebra.detaching import detached
from softfuse.algebra.distances import norm_from_square
from softfuse.algebra.factors import as_matrix_product, widened
from softfuse.algebra.stabilisers import peaks_at_zero, unshifted
from softfuse.errors import LeftToEager, Unsupported
from softfuse.frontend.aten.moves import one_position
from softfuse.frontend.aten.table import Call, as_dtype, lowers, rounded
from softfuse.frontend.values import Value
from softfuse.ir.axes import Dim, extent, flatten, is_symbolic
from softfuse.ir.nodes import (
    BOOL,
    FLOAT,
    HALVES,
    INT,
    TRUE,
    Node,
    cast,
    compute_dtype,
    const,
    opposite,
    position,
    reduce,
    sum_over,
)


def _along(x: Value, dims: int | Sequence[int] | None, keep: bool) -> tuple[Dim, tuple[Dim, ...]]:
    """The axes to reduce, and the dimensions that are left."""
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.dims))
    chosen = {x.wrapped(dim) for dim in listed if x.dims}
    left = [() if at in chosen else dim for at, dim in enumerate(x.dims) if keep or at not in chosen]
    return flatten(x.dims[dim] for dim in sorted(chosen)), tuple(left)


def as_terms(x: Node, over: Dim, dtype: torch.dtype) -> Node:
    """A matrix product is as precise as its matrices are stored, so they are widened if eager's terms are float32."""
    product = as_matrix_product(sum_over(x, over)) if dtype == torch.float32 else None
    if product is None:
        return x
    left, right = (widened(side, product.feature) for side in product[:2])
    return x if (left, right) == product[:2] else left * right


def _reduction(names: str, formula: Callable[[Node, Dim], Node], adds: bool = False) -> None:
    @lowers("reduction", *names.split())
    def lower(call: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
        over, dims = _along(x, dim, keepdim)
        node = as_dtype(x, call.dtype).expr
        result = formula(as_terms(node, over, x.dtype) if adds else node, over)
        return Value(rounded(result, call.dtype), dims, call.dtype)


def mean_over(x: Node, over: Dim) -> Node:
    return sum_over(x, over) / const(extent(over), x.dtype)


def max_over(x: Node, over: Dim) -> Node:
    return reduce("max", x, x.axes.intersection(over)) if x.axes.intersection(over) else x


def _min_over(x: Node, over: Dim) -> Node:
    return opposite(max_over(opposite(x), over))


def _pivot(x: Node, over: Dim) -> Node:
    return reduce("pivot", x, x.axes.intersection(over)) if x.axes.intersection(over) else detached(x)


def _logsumexp(x: Node, over: Dim) -> Node:
    pivot = _pivot(x, over)
    total = sum_over((x - pivot).apply("exp"), over)
    return pivot.apply("eq", math.inf).where(pivot, pivot + total.apply("log"))


def product_by_sums(x: Node, total: Callable[[Node], Node]) -> Node:
    """A `total` of logarithms, beside counts of zeros and of negative factors."""
    if not x.dtype.is_floating_point:
        raise Unsupported("multiplies integers along an axis")
    zero, most = x.apply("eq", 0), math.log(torch.finfo(x.dtype).max) - 1
    zeros = total(zero.where(x + 1, 0))  # which passes the first zero its gradient
    logs = total(zero.where(1, x.apply("abs")).apply("log"))
    product = zeros.apply("eq", 0).where(logs, logs.apply("at_most", most)).apply("exp")  # beside a zero, no overflow
    low = intervals([x], positions_in_range)[x].low
    if low is None or (low >= 0) is not TRUE:
        halves = total((x < 0).where(const(0.5, x.dtype), 0))
        product = halves.apply("eq", halves.apply("floor")).where(product, -product)
    return product * zeros.apply("eq", 0).where(1, zeros.apply("eq", 1).where(zeros - 1, 0))


_reduction("sum", sum_over, adds=True)
_reduction("mean", mean_over, adds=True)
_reduction("amax max.default", max_over)
_reduction("amin min.default", _min_over)
_reduction("logsumexp", _logsumexp)
_reduction("nansum", lambda x, over: sum_over(x.apply("ne", x).where(0, x), over))
_reduction("prod", lambda x, over: product_by_sums(x, lambda terms: sum_over(terms, over)))
_reduction("any", lambda x, over: max_over(cast(x, BOOL), over))
_reduction("all", lambda x, over: ~max_over(~cast(x, BOOL), over))


@lowers("reduction", "aminmax")
def extremes(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    over, dims = _along(x, dim, keepdim)
    return Value(_min_over(x.expr, over), dims, x.dtype), Value(max_over(x.expr, over), dims, x.dtype)


@lowers("reduction", "count_nonzero")
def count_nonzero(call: Call, x: Value, dim: Any = None) -> Value:
    over, dims = _along(x, dim, False)
    return Value(sum_over(cast(cast(x.expr, BOOL), INT), over), dims, INT)


@lowers("reduction", "dot")
def dot(call: Call, a: Value, b: Value) -> Value:
    (x, y), (over,) = call.shapes.broadcast([a, b])
    return Value(rounded(sum_over(x * y, over), call.dtype), (), call.dtype)


@lowers("reduction", "linalg_cross")
def cross(call: Call, a: Value, b: Value, dim: int = -1) -> Value:
    if a.dtype != b.dtype:
        raise LeftToEager
    exprs, dims = call.shapes.broadcast([a, b])
    along = a.wrapped(dim)
    places = [(position(dims[along]) + step).apply("mod", 3) for step in (1, 2)]
    (x1, x2), (y1, y2) = ([call.shapes.at(Value(x, dims, a.dtype), {along: at}) for at in places] for x in exprs)
    return Value(rounded(x1 * y2 - x2 * y1, a.dtype), dims, a.dtype)


@lowers("reduction", "trace")
def trace(call: Call, x: Value) -> Value:
    shorter = 0 if call.shapes.holds(sympy.Le, *map(extent, x.dims)) else 1
    terms = one_position(call, as_dtype(x, call.dtype), 1 - shorter, position(x.dims[shorter]))
    return Value(rounded(sum_over(terms, x.dims[shorter]), call.dtype), (), call.dtype)


def _extremum(orient: Callable[[Node], Node], with_values: bool) -> Callable[..., Any]:
    def lower(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        over, dims = _along(x, dim, keepdim)
        top, at = orient(x.expr), const(0)
        if over:
            top, at = (reduce(op, top, over, position(over)) for op in ("max", "argmax"))
        return (Value(orient(top), dims, x.dtype), Value(at, dims, INT)) if with_values else Value(at, dims, INT)

    return lower


lowers("reduction", "max.dim")(_extremum(lambda x: x, True))
lowers("reduction", "min.dim")(_extremum(opposite, True))
lowers("reduction", "argmax")(_extremum(lambda x: x, False))
lowers("reduction", "argmin")(_extremum(opposite, False))


def _normaliser(name: str, formula: Callable[[Node, Node], Node]) -> None:
    @lowers("reduction", name)
    def lower(call: Call, x: Value, dim: int, *options: Any) -> Value:
        over = _along(x, dim, True)[0]
        scores = cast(unshifted(x.expr, over), compute_dtype(call.dtype))
        u = scores if peaks_at_zero(scores, over) else scores - _pivot(scores, over)
        return Value(formula(u, sum_over(u.apply("exp"), over)), x.dims, call.dtype)


_normaliser("_softmax", lambda u, total: u.apply("exp") / total)
_normaliser("_log_softmax", lambda u, total: u - total.apply("log"))
_normaliser("_safe_softmax", lambda u, total: u.apply("exp") / total.apply("eq", 0).where(1, total))


def _spread(finish: Callable[[Node], Node], with_mean: bool) -> Callable[..., Any]:
    def lower(call: Call, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
        over, dims = _along(x, dim, keepdim)
        mean = mean_over(x.expr, over)
        count = const(extent(over), mean.dtype) - (1 if correction is None else correction)
        spread = finish(sum_over((x.expr - mean) * (x.expr - mean), over) / count.apply("maximum", 0))
        return (Value(spread, dims, x.dtype), Value(mean, dims, x.dtype)) if with_mean else Value(spread, dims, x.dtype)

    return lower


lowers("reduction", "var.correction")(_spread(lambda x: x, False))
lowers("reduction", "std.correction")(_spread(norm_from_square, False))
lowers("reduction", "var_mean.correction")(_spread(lambda x: x, True))
lowers("reduction", "std_mean.correction")(_spread(norm_from_square, True))


@lowers("reduction", "native_layer_norm")
def layer_norm(call: Call, x: Value, shape: Sequence, weight: Value | None, bias: Value | None, eps: Any) -> tuple:
    dtypes = {term.dtype for term in (weight, bias) if term}
    if not dtypes <= {x.dtype} and (x.dtype not in HALVES or dtypes != {FLOAT}):
        raise Unsupported("normalises with parameters of another dtype", "Convert them first.")
    over = flatten(x.dims[-len(shape) :])
    gap = x.expr - mean_over(x.expr, over)
    y = Value(gap / (mean_over(gap * gap, over) + const(eps, gap.dtype)).apply("sqrt"), x.dims, x.dtype)
    for op, term in (("mul", weight), ("add", bias)):
        if term:
            (a, b), dims = call.shapes.broadcast([y, as_dtype(term, x.dtype)])
            y = Value(a.apply(op, b), dims, x.dtype)
    return y, None, None


@lowers("reduction", "linalg_vector_norm", "norm.ScalarOpt_dim")
def norm(call: Call, x: Value, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    over, dims = _along(x, dim, keepdim)
    y = as_dtype(x, call.dtype).expr
    if is_symbolic(order):
        raise Unsupported("takes a norm whose order changes between calls", "Write it out, with `abs` and `pow`.")
    if order in (2, None):
        result = norm_from_square(sum_over(y * y, over))
    elif order in (1, math.inf):
        result = (sum_over if order == 1 else max_over)(y.apply("abs"), over)
    elif 1 < order < math.inf:
        total = sum_over(y.apply("abs").apply("pow", order), over)
        result = total.apply("eq", 0).where(0, total.apply("eq", 0).where(1, total).apply("pow", 1 / order))
    else:
        raise Unsupported(f"takes a norm of order {order}")
    return Value(result, dims, call.dtype)
