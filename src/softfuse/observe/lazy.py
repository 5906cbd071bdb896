"""A tensor that is computed only as far as it is looked at."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.aten.table import Call, lowering_of
from softfuse.frontend.decompositions import DECOMPOSITIONS
from softfuse.frontend.splice import anywhere
from softfuse.frontend.values import Shapes, Value, without_flat
from softfuse.ir.nodes import BOOL, TRUE
from softfuse.ir.text import dtype_name
from softfuse.observe.formulas import SMALL, Formula, of_tensor
from softfuse.observe.indexing import indexed
from softfuse.observe.plot import heat_map

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_METHODS = (*_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split()), "neg", "abs", "invert")
_METHODS += ("lt", "le", "gt", "ge", "eq", "ne", "bool", "float", "int")


class LazyTensor:
    """Indexing gives an ordinary tensor. So does any other op, unless its result is still large."""

    def __init__(self, formula: Formula, name: str, gradient: Callable[[], LazyTensor] | None = None) -> None:
        self._formula, self._name, self._gradient = formula, name, gradient
        self.shape, self.dtype, self.device = formula.shape, formula.value.dtype, formula.device
        self.ndim = len(self.shape)

    def __repr__(self) -> str:
        return f"LazyTensor({self._name}, shape={list(self.shape)}, dtype={dtype_name(self.dtype)})"

    def __len__(self) -> int:
        return len(self._example())

    def __getitem__(self, index: Any) -> Tensor:
        return indexed(self._formula, compat.tree_map_only(LazyTensor, lambda x: x[...], index))

    @property
    def grad(self) -> LazyTensor:
        """The gradient, once `backward` has been called on something computed from the call's output."""
        if self._gradient is None:
            raise RuntimeError(f"{self._name} is no variable of the call, so it has no gradient.")
        return self._gradient()

    def plot(self, *index: Any, pool: Literal["max", "min", "mean"] = "max", size: int = 512, ax: Any = None) -> Any:
        """Draw the last two dimensions in at most `size` cells a side, and return matplotlib's axes.

        `index` has a number for each dimension before those, by default 0. Two slices after them zoom in.
        """
        return heat_map(self._formula, self._name, index, pool, size, ax)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            edits = "it cannot be edited in place" if name.endswith("_") and name[0] != "_" else "nor has a tensor"
            raise AttributeError(f"A LazyTensor has no attribute {name!r}; {edits}.")
        if name in ("size", "dim", "numel", "element_size"):
            return getattr(self._example(), name)
        if name.startswith("is_"):
            return getattr(torch.empty(0, dtype=self.dtype, device=self.device), name)
        if callable(method := getattr(Tensor, name)):
            return functools.partial(_applied, method, self)
        return _applied(operator.attrgetter(name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return _applied(function, *args, **(kwargs or {}))

    def _example(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: _applied(getattr(Tensor, name), *args)


for _name in _METHODS:
    setattr(LazyTensor, f"__{_name}__", _operator(f"__{_name}__"))


def _applied(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    leaves, structure = compat.tree_flatten((args, kwargs))
    lazy = [x for x in leaves if isinstance(x, LazyTensor)]

    def call(tensors: Any) -> Any:
        given = iter(tensors)
        filled = [next(given) if isinstance(x, LazyTensor | Tensor) else x for x in leaves]
        args, kwargs = compat.tree_unflatten(filled, structure)
        return function(*args, **kwargs)

    tensors = [x for x in leaves if isinstance(x, LazyTensor | Tensor)]
    if any(x._formula.value.is_large for x in lazy):
        name = f"{getattr(function, '__name__', 'view').strip('_')}({lazy[0]._name})"
        try:
            return _fused(call, tensors, name)
        except Unsupported as cause:
            if any(x.shape.numel() > SMALL for x in lazy):
                advice = "Index it first; `[...]` computes all of it."
                why = str(cause) or "cannot be fused with these operands"
                raise NotImplementedError(f"{name} {why}, and {lazy[0]!r} is not stored. {advice}") from None
    return call(x[...] if isinstance(x, LazyTensor) else x for x in tensors)


def _fused(call: Callable[[Any], Any], tensors: list[LazyTensor | Tensor], name: str) -> Any:
    """Traces the call to ATen ops, and gives each its meaning, as the front end does."""
    formulas = [x._formula if isinstance(x, LazyTensor) else of_tensor(x.detach, x) for x in tensors]
    sources = {buffer: source for formula in formulas for buffer, source in formula.sources.items()}
    device, shapes = next(x.device for x in tensors if isinstance(x, LazyTensor)), Shapes({}, None)
    examples = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors]
    returned: list[Any] = []

    def flat(*given: Tensor) -> list[Any]:
        results, structure = compat.tree_flatten(call(given))
        returned.append(structure)
        return results

    try:
        graph = compat.make_fx(flat, DECOMPOSITIONS)(*examples).graph
    except (NotImplementedError, TypeError, RuntimeError) as error:
        if "meta" not in str(error).lower() and "get value" not in str(error):
            raise
        raise Unsupported("needs the data itself") from None
    values: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), (x.value for x in formulas), strict=True))
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        lowering = lowering_of(node.target)
        if node.target is not operator.getitem and (lowering is None or lowering.kind == "random"):
            raise Unsupported("cannot be fused")
        settled = shapes.current if lowering is None or lowering.kind in ("view", "move") else shapes.unsheared
        given: Any = compat.tree_map_only(Value, settled, fx.node.map_arg((node.args, node.kwargs), values.get))
        if lowering is None:
            values[node] = operator.getitem(*given[0])
            continue
        op = Call(shapes, node.target, node.meta["val"])
        values[node] = lowering.function(op, *given[0], **given[1])
        for requirement in (x for x in op.requirements if x is not TRUE):
            if Formula(Value(anywhere(~requirement), (), BOOL), sources, device).computed():
                raise IndexError(f"{name}: an index is out of range, or a divisor is 0")

    def result(node: fx.Node) -> Any:
        value = shapes.current(values[node])
        formula = Formula(replace(value, expr=without_flat(value.expr)), sources, device)
        return LazyTensor(formula, name) if value.is_large else formula.computed()

    return compat.tree_unflatten(fx.node.map_arg(graph.output_node().args[0], result), returned[0])  # type: ignore[arg-type]
