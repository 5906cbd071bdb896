"""Matrix products."""

from __future__ import annotations

from typing import Any

from softfuse.algebra.factors import has_rows_for_each_score
from softfuse.algebra.terms import without_casts
from softfuse.errors import LeftToEager, Unsupported
from softfuse.frontend.aten.reductions import as_terms, norm
from softfuse.frontend.aten.table import Call, converted, lowers, rounded
from softfuse.frontend.aten.triangular import running_sum
from softfuse.frontend.values import ONE_ROW, Shapes, Value
from softfuse.ir.affine import affine
from softfuse.ir.axes import Dim, hinted_extent, largest, long_axes
from softfuse.ir.nodes import Node, index, load, sum_over
from softfuse.ir.transform import rename
from softfuse.plan.biases import is_by_offset

_FEW_FEATURES = 4


def with_rows(shapes: Shapes, a: Value, b: Value) -> Value:
    """For one row a batch entry: the batch axes of `a` along which `b` is repeated can serve as rows."""
    shapes.unify(a.dims[0], b.dims[0])
    a, b = shapes.current(a), shapes.current(b)
    group = tuple(x for x, y in zip(a.dims[0], b.dims[0], strict=False) if y not in b.expr.axes)
    if group and len(a.dims[0]) == len(b.dims[0]):
        return lengthened(a, group)
    unit = next((at for at, size in enumerate(a.expr.attr.shape) if size == 1), None) if a.expr.op == "load" else None
    if unit is None:
        raise LeftToEager  # one row of scores is no large value
    places = (index(ONE_ROW) if at == unit else place for at, place in enumerate(a.expr.args))
    return Value(load(a.expr.attr, places), a.dims, a.dtype)


def lengthened(value: Value, among: Dim) -> Value:
    """The value with one of these axes long, which makes its product with another such value large."""
    axis = largest(among)
    long = axis.fresh(long=True)
    dims: list[Dim] = [tuple(long if other is axis else other for other in own) for own in value.dims]
    return Value(rename(value.expr, {axis: long}), tuple(dims), value.dtype)


@lowers("product", "mm.default", "bmm.default")
def matmul(call: Call, a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        raise Unsupported("multiplies matrices of integers", "Convert them to a floating dtype first.")
    if a.is_large != b.is_large and (sums := running_sum(call.shapes, *((a, -1, b) if a.is_large else (b, -2, a)))):
        return sums
    # Without long rows or columns, it is a sum of elementwise products, as in `einsum("ij,ij->i", p, s)`.
    if a.is_large and b.is_large and long_axes((*a.dims[-2], *b.dims[-1])):
        raise Unsupported(
            "multiplies two large matrices", "Multiply by the small operand first: `a @ (b @ v)`, not `(a @ b) @ v`."
        )
    *batch, rows, depth = a.dims
    left = Value(without_casts(a.expr), (*batch, rows, (), depth), a.dtype)
    right = Value(without_casts(b.expr), (*b.dims[:-2], (), b.dims[-1], b.dims[-2]), b.dtype)
    (x, y), dims = call.shapes.broadcast([left, right])
    total = sum_over(as_terms(x * y, dims[-1], a.dtype), dims[-1])
    if a.is_large != b.is_large:
        _require_shared_values(*((x, y) if a.is_large else (y, x)))
    return Value(rounded(total, a.dtype), dims[:-1], a.dtype)  # one of depth 1 is exact, like a bias


def _require_shared_values(weights: Node, values: Node) -> None:
    """With a stored vector for each pair, as on a graph's edges, a kernel would find a score again for each feature."""
    is_stored = values.op == "load" and values.is_large and all(map(affine, values.args))
    if is_stored and hinted_extent(values.axes - weights.axes) > _FEW_FEATURES and not is_by_offset(values):
        if hinted_extent(weights.axes) <= 2 * hinted_extent(values.axes):  # storing them costs little more
            raise LeftToEager
        raise Unsupported(
            "multiplies by a stored vector for each pair of positions",
            "If the vectors depend on the distance alone, look them up in their table within the function.",
        )


def require_matrices(root: Node) -> None:
    if has_rows_for_each_score(root):
        raise Unsupported(
            "multiplies by rows of a table that depend on more than the distance of two positions",
            "Multiply by the whole table first, and `gather` the scores from that product.",
        )


@lowers("product", "_cdist_forward", "_euclidean_dist")
def distances(call: Call, a: Value, b: Value, order: float = 2, mode: Any = None) -> Value:
    if a.is_large or b.is_large:
        raise Unsupported("takes distances between rows of a large value")
    left = a.with_dims((*a.dims[:-1], (), a.dims[-1]))
    (x, y), dims = call.shapes.broadcast([left, b.with_dims((*b.dims[:-2], (), *b.dims[-2:]))])
    return norm(call, Value(x - y, dims, a.dtype), order, -1)


@lowers("product", "mv")
def matvec(call: Call, a: Value, b: Value) -> Value:
    product = matmul(call, a, b.with_dims((*b.dims, ())))
    return product.with_dims(product.dims[:-1])


@lowers("product", "addmm.default", "baddbmm.default")
def add_matmul(call: Call, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    product = matmul(call, a, b)
    call.require_shape(bias, product.dims, broadcasts=True)
    scaled = Value(product.expr * converted(alpha, product.expr.dtype), product.dims, product.dtype)
    if beta == 0:  # eager then ignores the bias, NaN and all
        return scaled
    (x, y), dims = call.shapes.broadcast([scaled, bias])
    total = x + y * converted(beta, x.dtype)
    return Value(converted(total, a.dtype) if total.is_large else total, dims, a.dtype)
