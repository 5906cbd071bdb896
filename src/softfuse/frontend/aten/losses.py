"""ATen ops that compare a value with a target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from softfuse.algebra.detaching import detached
from softfuse.errors import Unsupported
from softfuse.frontend.aten.picks import picked
from softfuse.frontend.aten.pointwise import magnitude, operands
from softfuse.frontend.aten.reductions import mean_over, norm
from softfuse.frontend.aten.table import Call, converted, lowers, rounded
from softfuse.frontend.values import Value
from softfuse.ir.axes import flatten
from softfuse.ir.nodes import Node, const, sum_over

_NONE, _MEAN = 0, 1
_LEAST_SPREAD = 1e-12


def _elementwise(call: Call, reduction: int, formula: Callable[..., Node], *args: Any) -> Value:
    if any(x.dtype != call.dtype or not x.dtype.is_floating_point for x in args if isinstance(x, Value)):
        raise Unsupported("takes a loss of tensors with different dtypes", "Convert them first.")
    nodes, dims = operands(call, args, call.dtype, exact_scalars=True)
    loss, over = formula(*nodes), flatten(dims)
    if reduction != _NONE:
        loss, dims = (mean_over if reduction == _MEAN else sum_over)(loss, over), ()
    return Value(rounded(loss, call.dtype), dims, call.dtype)


def _huber(x: Node, target: Node, width: Node) -> Node:
    size = (x - target).apply("abs")
    near = (size < width).where(size, 0)  # or the square of an infinity would spoil its gradient
    return (size < width).where(near * near * 0.5, (size - width * 0.5) * width)


def _smooth_l1(x: Node, target: Node, width: Node) -> Node:
    return width.apply("eq", 0).where((x - target).apply("abs"), _huber(x, target, width) / (width > 0).where(width, 1))


def _of_logits(x: Node, target: Node, weight: Node | None, gain: Node | None) -> Node:
    """With one logarithm for both classes. Neither term cancels."""
    size = magnitude(x)
    common = -size.apply("logsigmoid")
    positive, negative = (x < 0).where(common + size, common), (x < 0).where(common, common + size)
    loss = positive * (target if gain is None else target * gain) + negative * (1 - target)
    return loss if weight is None else loss * weight


def _of_probabilities(x: Node, target: Node, weight: Node | None) -> Node:
    """Eager bounds each logarithm by -100. Near 0 and 1 it bounds the slope too, which is then not the formula's."""

    def formula(p: Node) -> Node:
        positive, negative = (y.apply("at_least", -100) for y in (p.apply("log"), (-p).apply("log1p")))
        return -(positive * target + negative * (1 - target))

    is_extreme, fixed = x * (1 - x) < _LEAST_SPREAD, detached(x)
    line = formula(fixed) + (x - fixed) * ((fixed - detached(target)) / _LEAST_SPREAD)
    loss = is_extreme.where(line, formula(is_extreme.where(0.5, x)))
    return loss if weight is None else loss * weight


@lowers("reduction", "mse_loss")
def mse_loss(call: Call, x: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _elementwise(call, reduction, lambda a, b: (a - b) * (a - b), x, target)


@lowers("reduction", "huber_loss")
def huber_loss(call: Call, x: Value, target: Value, reduction: int = _MEAN, delta: Any = 1.0) -> Value:
    call.requirements.append(converted(delta, x.expr.dtype) > 0)
    return _elementwise(call, reduction, _huber, x, target, delta)


@lowers("reduction", "smooth_l1_loss")
def smooth_l1_loss(call: Call, x: Value, target: Value, reduction: int = _MEAN, beta: Any = 1.0) -> Value:
    call.requirements.append(converted(beta, x.expr.dtype) >= 0)
    return _elementwise(call, reduction, _smooth_l1, x, target, beta)


@lowers("reduction", "soft_margin_loss")
def soft_margin_loss(call: Call, x: Value, target: Value, reduction: int = _MEAN) -> Value:
    call.require_shape(target, x.dims, broadcasts=True)
    return _elementwise(call, reduction, lambda a, b: -(a * b).apply("logsigmoid"), x, target)


@lowers("reduction", "binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    call: Call, x: Value, target: Value, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Value:
    for given in filter(None, (weight, pos_weight)):
        call.require_shape(given, x.dims, broadcasts=True)
    return _elementwise(call, reduction, _of_logits, x, target, weight, pos_weight)


@lowers("reduction", "binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Value, target: Value, weight: Any = None, reduction: int = _MEAN) -> Value:
    call.require_shape(target, x.dims)
    if weight:
        call.require_shape(weight, x.dims, broadcasts=True)
    shares = (converted(share.expr, share.dtype) for share in (x, target))
    call.requirements += [(share >= 0) & (share <= 1) for share in shares]
    return _elementwise(call, reduction, _of_probabilities, x, target, weight)


@lowers("reduction", "dist")
def dist(call: Call, x: Value, y: Value, order: float = 2) -> Value:
    return norm(call, _elementwise(call, _NONE, Node.__sub__, x, y), order)


@lowers("reduction", "nll_loss_forward", "nll_loss2d_forward")
def nll_loss(call: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int) -> tuple:
    classes = min(1, len(x.dims) - 1)
    if weight:
        call.require_shape(weight, [x.dims[classes]])
    target = target.with_dims((*target.dims[:classes], (), *target.dims[classes:]))
    safe = Value(target.expr.apply("eq", ignored).where(0, target.expr), target.dims, target.dtype)
    (value, label), dims = call.shapes.broadcast([picked(call, x, classes, safe), target])
    counted = label.apply("ne", ignored)
    share = call.shapes.at(weight, {0: counted.where(label, 0)}) if weight else const(1, value.dtype)
    loss, total = counted.where(-value * detached(share), 0), sum_over(counted.where(detached(share), 0), flatten(dims))
    if reduction == _NONE:
        return Value(loss, dims[:classes] + dims[classes + 1 :], x.dtype), None
    loss = sum_over(loss, flatten(dims))
    loss = loss / total if reduction == _MEAN else loss
    return Value(loss, (), x.dtype), Value(converted(total, x.dtype), (), x.dtype)
