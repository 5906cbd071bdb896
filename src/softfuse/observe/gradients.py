"""Each tensor of a run as a formula, and its gradient too.

No region keeps the gradient of what it recomputes. So the graph is lowered again with a term added to that value,
and differentiated with respect to the term.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import fx

from softfuse.algebra.derivatives import differentiate
from softfuse.algebra.indices import simplified_at, split_concatenation
from softfuse.errors import Unsupported
from softfuse.frontend.lower import lower
from softfuse.frontend.reading import value_of
from softfuse.frontend.values import ONE_ROW, Shapes, Value, without_flat
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import Buffer, clamped, const, index, load, position, scatter, sum_over, take
from softfuse.ir.program import Output, output_of
from softfuse.ir.transform import rewrite, substitute
from softfuse.observe.formulas import Formula, of_run, of_tensor, summed
from softfuse.observe.runs import Run


def formula_of(run: Run, node: fx.Node) -> Formula:
    example = node.meta["val"]
    if node in run.lowered.tracked or node not in run.splicer.copies:
        try:
            return of_run(run, run.lowered, value_of(run.lowered, node), example.device, {})
        except Unsupported:
            pass
    return of_tensor(functools.partial(run.value, node), example)


def gradient_of(run: Run, node: fx.Node) -> Formula | None:
    terms = _through_regions(run, node) if node in run.lowered.computed else []
    if node not in run.lowered.tracked and (kept := run.gradient(node)) is not None:
        terms.append(of_tensor(lambda: kept, kept))
    return summed(terms) if terms else None


def _through_regions(run: Run, node: fx.Node) -> list[Formula]:
    results = (result for site in run.sites if node in site.ops for result in site.results)
    cotangents = {result: found for result in results if (found := run.gradient(result)) is not None}
    example = node.meta["val"]
    if not cotangents or not example.is_floating_point():
        return []
    added = Buffer("added", tuple(example.shape), example.dtype)

    def nudged(value: Value) -> Value:
        return replace(value, expr=value.expr + load(added, map(position, value.dims)))

    lowered = lower(run.captured.module.graph, run.lowered.seeds, Shapes({}, None), {node: nudged})
    if not lowered.tracked.keys() >= cotangents.keys():
        raise NotImplementedError("This gradient is never formed. Inspect that of a value before or after this one.")
    seeds, given = [], {}
    for result, cotangent in cotangents.items():
        value = lowered.shapes.current(lowered.tracked[result].value)
        expr = rewrite([substitute(without_flat(value.expr), {ONE_ROW: const(0)})], split_concatenation)[0]
        output = output_of(expr, "gradient", value.dims, value.dtype)
        seeds.append((output, output.buffer))
        given[output.buffer] = cotangent
    terms = (_unscattered(output, example.dtype) for _, output in differentiate(seeds, {added}))
    return [of_run(run, lowered, _without(term, added), example.device, given) for term in terms]


def _without(value: Value, added: Buffer) -> Value:
    (expr,) = rewrite([value.expr], lambda x: const(0, x.dtype) if x.op == "load" and x.attr is added else None)
    return replace(value, expr=expr)


def _unscattered(output: Output, dtype: torch.dtype) -> Value:
    """The gradient of a slice is a shifted copy, which can be indexed and reduced without being stored."""
    expr, names = output.value, {}
    if expr.op == "scatter":
        (expr, *places), over = expr.args, set(expr.over)
        bins = dict(zip(output.value.attr.targets, places, strict=True))
        for target, place in list(bins.items()):
            form, others = affine(place), frozenset().union(*(x.axes for y, x in bins.items() if y is not target))
            was_long = any(axis.long for axis in place.axes)
            new = names[target] = Axis(target.size, target.hint, was_long)
            if form and not form.steps:
                expr = index(new).apply("eq", place).where(expr, 0)
            elif form and [*form.steps.values()] == [1] and place.axes <= over - others:
                (axis,), at = place.axes, index(new) - form.offset
                inside = (at >= 0) & (at < axis.size)
                expr = inside.where(simplified_at(expr, {axis: clamped(at, axis.size)}), 0)
                over.remove(axis)
            else:
                continue
            del bins[target]
        expr = scatter(expr, over, bins) if bins else sum_over(expr, over)
        for target in bins:
            expr = take(expr, target, index(names[target]))
    return Value(expr, tuple(tuple(names.get(axis, axis) for axis in dim) for dim in output.dims), dtype)
