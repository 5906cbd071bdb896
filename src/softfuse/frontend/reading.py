"""Gives a tensor of the ATen graph an expression: a load if it is stored, or else a formula of those that are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import LeftToEager, Unsupported
from softfuse.frontend.aten.moves import replaced
from softfuse.frontend.aten.table import Call, converted, lowering_of
from softfuse.frontend.aten.triangular import as_triangle
from softfuse.frontend.empties import skipped_parts
from softfuse.frontend.inlining import Inlining
from softfuse.frontend.lowered import Lowered, buffer_for
from softfuse.frontend.seeds import kind, op_name
from softfuse.frontend.sizes import hinted_shape
from softfuse.frontend.values import Value
from softfuse.ir.axes import Dim, extent, is_symbolic
from softfuse.ir.nodes import ALONG_AN_AXIS, BOOL, HALVES, TRUE, Node, labelled, load, position
from softfuse.ir.transform import walk

_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)

Edits: TypeAlias = Mapping[fx.Node, Callable[[Value], Value]]


def value_of(lowered: Lowered, node: fx.Node) -> Value:
    """Any tensor of the graph, in terms of those that are stored."""
    if node in lowered.tracked:
        return lowered.tracked[node].value
    return Reader(replace(lowered, computed=set(), inlined=set()), {}).untracked(node)


class Reader:
    def __init__(self, result: Lowered, edits: Edits) -> None:
        self.result, self.shapes, self.inlining, self.edits = result, result.shapes, Inlining(), edits
        self.tracked = result.tracked
        # Of the op whose operands are being read.
        self.requirements: list[Value] = []
        self.seeds: frozenset[fx.Node] = frozenset()
        self.scores = 0

    def matrix(self, node: fx.Node, is_read_once: bool) -> Value:
        """A product's operand, read from before any broadcast or upcast, so that neither is copied."""
        chain = [node]
        while _is_read_through(chain[-1]) and not (is_returned(chain[-1]) and chain[-1].meta.get("is_recorded")):
            chain.append(chain[-1].all_input_nodes[0])
        if is_read_once and (paged := self.paged(chain)):
            return paged
        for base in reversed(range(1, len(chain))):
            try:
                value = self.read_through(chain[base], chain[:base])
            except Unsupported:
                continue
            if all(len(dim) <= 1 for dim in value.dims[-2:]) and all(x.op != "floordiv" for x in walk([value.expr])):
                return value
        return self.read(node)

    def triangle(self, node: fx.Node) -> Value | None:
        """A product's operand as a formula, if it is a triangle of ones."""
        if self.inlining.stored(node) or len(hinted_shape(node)) < 2:
            return None
        return self.untracked(node) if as_triangle(value_of(self.result, node), -2, -1) else None

    def paged(self, chain: list[fx.Node]) -> Value | None:
        """Views of a look-up in a pool of pages, read through the table and not from a copy."""
        lookup = chain[-1]
        if kind(lookup) != "lookup" or op_name(lookup) == "gather" or not self.tracked.keys().isdisjoint(chain):
            return None
        required = len(self.requirements)
        try:
            value = self.read_through(lookup.all_input_nodes[0], chain)
        except Unsupported:
            del self.requirements[required:]
            return None
        return self.as_one_axis(self.as_one_axis(value, len(value.dims) - 2), len(value.dims) - 1)

    def as_one_axis(self, value: Value, at: int) -> Value:
        """Page and slot, or the sides of a grid, become one position. A running sum needs its own axis."""
        if len(value.dims[at]) < 2 or any(x.op in ALONG_AN_AXIS for x in walk([value.expr])):
            return value
        dim = self.shapes.dim(extent(value.dims[at]))
        return Value(self.shapes.at(value, {at: position(dim)}), replaced(value, at, dim), value.dtype)

    def read_through(self, stored: fx.Node, chain: list[fx.Node]) -> Value:
        """The first op of `chain`. Each acts on the next, and the last on `stored`."""
        value = self.read(stored)
        for node in reversed(chain):
            value = self.apply(node, ((value, *fx.node.map_arg(node.args[1:], self.untracked)), node.kwargs))
        return value

    def untracked(self, node: fx.Node, pair: int | None = None) -> Any:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and compat.hint(value) is not None and not _is_rounded_operand(node):
            size = compat.expression(value)
            if not is_symbolic(size) or all(x.is_integer for x in size.free_symbols):  # unlike `int` of a float
                return size
        if isinstance(value, compat.SYMBOLIC):
            return self.result.scalars.setdefault(node, sympy.Dummy("x", integer=not isinstance(value, torch.SymFloat)))
        if isinstance(value, int | float):
            return value
        if (own := self.tracked.get(node)) and own.seeds <= self.seeds and not own.has_features:  # behind a broadcast
            self.requirements += own.requirements
            return compat.tree_map_only(Value, self.shapes.current, own.value)
        if node not in self.tracked and self.inlining.pays(node, pair, self.scores):
            try:
                self.result.inlined.add(node)
                return self.apply(node, arguments_of(node, lambda x: self.untracked(x, pair)))
            except Unsupported:
                pass
        return self.read(node)

    def read(self, node: fx.Node) -> Value:
        tensor: Any = node.meta.get("val")
        _require_plain(tensor)
        dims = tuple(map(self.shapes.dim, tensor.shape))
        if node.op == "get_attr" and (formula := _as_formula(node, dims)):
            return Value(formula, dims, tensor.dtype)
        if node not in self.result.buffers:
            self.result.buffers[node] = replace(buffer_for(node, "x"), upcast=_upcast_from(node) == torch.bfloat16)
        return Value(load(self.result.buffers[node], map(position, dims)), dims, tensor.dtype)

    def apply(self, node: fx.Node, operands: Any) -> Any:
        value = self.meaning(node, *operands)
        self.result.computed.add(node)
        return self.edits[node](value) if node in self.edits else value

    def meaning(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem:
            if not isinstance(args[0], tuple | list) or args[0][args[1]] is None:
                raise Unsupported("uses a by-product of an op") if node.users else LeftToEager
            return _labelled(args[0][args[1]], node)
        lowering = lowering_of(node.target)
        if lowering is None:
            raise Unsupported(f"uses `{op_name(node)}`, which softfuse cannot fuse")
        result = node.meta["val"]
        _require_plain(result[0] if isinstance(result, tuple | list) else result)
        if op_name(node) == "_to_copy" and result.device != node.all_input_nodes[0].meta["val"].device:
            raise Unsupported("moves a large value to another device", "Move the operands instead.")
        if lowering.kind in ("pointwise", "product", "unknown") or "softmax" in op_name(node):
            _rehearse(node)
        call = Call(self.shapes, node.target, result)
        value = lowering.function(call, *args, **kwargs)
        self.requirements += [Value(x, (), BOOL) for x in call.requirements if x is not TRUE]
        return compat.tree_map_only(Value, lambda x: _labelled(x, node), value)


def arguments_of(node: fx.Node, fetch: Callable[[fx.Node], Any]) -> Any:
    """An empty part of a concatenation or an edit is None."""
    skipped = skipped_parts(node)
    return fx.node.map_arg((node.args, node.kwargs), lambda x: None if x in skipped else fetch(x))


def _is_rounded_operand(number: fx.Node) -> bool:
    """Whether an integer comes from floats, which sympy rounds otherwise than Python, and is the size of nothing."""
    formula = compat.expression(number.meta["val"])
    ops = (x for x in number.users if not isinstance(x.meta.get("val"), compat.SYMBOLIC))
    return is_symbolic(formula) and formula.has(sympy.Float) and all(kind(x) == "pointwise" for x in ops)


def is_returned(node: fx.Node) -> bool:
    """What follows from such a value should read it. The caller may ask for its gradient, or edit it and its views."""
    return any(x.op == "output" or (len(node.users) > 1 and _is_returned_view(x)) for x in node.users)


def _is_returned_view(node: fx.Node) -> bool:
    is_alias = getattr(node.target, "is_view", False)
    return is_alias and any(x.op == "output" or _is_returned_view(x) for x in node.users)


def _as_formula(constant: fx.Node, dims: tuple[Dim, ...]) -> Node | None:
    """A number that the user wrapped in a tensor, or a `range` that serves as an index."""
    tensor = getattr(constant.graph.owning_module, str(constant.target))
    if isinstance(tensor, compat.FakeTensor):
        return None
    if tensor.ndim == 0:
        return converted(tensor.item(), tensor.dtype)
    counts = tensor.ndim == 1 and tensor.dtype == torch.int64 and tensor.tolist() == list(range(len(tensor)))
    return position(dims[0]) if counts else None


def _upcast_from(node: fx.Node) -> torch.dtype | None:
    """The half-precision dtype, if this is such a tensor in float32, or a part of that."""
    while kind(node) == "view" or op_name(node) in ("slice", "select", "split", "split_with_sizes", "unbind"):
        node = node.all_input_nodes[0]
    if op_name(node) != "_to_copy":
        return None
    new, old = (x.meta["val"] for x in (node, node.all_input_nodes[0]))
    return old.dtype if new.dtype == torch.float32 and old.dtype in HALVES and new.device == old.device else None


def _is_read_through(node: fx.Node) -> bool:
    """A view, an upcast or a scale of one. The terms of an upcast's gradient must be added up in float32."""
    if kind(node) == "view":
        return node.target is not operator.getitem
    if op_name(node) in ("mul", "div") and isinstance(node.args[1], int | float) and not node.kwargs:
        scaled = node.all_input_nodes[0]
        return _upcast_from(scaled) is not None or (kind(scaled) != "view" and _is_read_through(scaled))
    return _upcast_from(node) is not None and not node.meta.get("is_recorded", True)


def _require_plain(tensor: Any) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES:
        raise Unsupported(
            f"works on {getattr(tensor, 'dtype', type(tensor).__name__)}, which softfuse cannot fuse",
            "Use a real floating dtype of 16 bits or more; a complex product is two real ones.",
        )
    if 0 in map(compat.hint, tensor.shape):
        raise Unsupported("works on an empty tensor", "Skip that step when it is empty.")


def _labelled(value: Value, node: fx.Node) -> Value:
    if label := node.meta.get("label"):
        new: list[Node] = walk([value.expr], lambda x: x.label is None)
        for inner in new:
            labelled(inner, label if inner is value.expr else label._replace(name=None))
    return value


def _rehearse(node: fx.Node) -> None:
    """Fake tensors skip some of eager's checks of dtypes and scalars, so run the op on single elements."""

    def tiny(arg: fx.Node) -> Any:
        value = arg.meta["val"]
        if isinstance(value, Tensor):
            return torch.ones([1] * len(hinted_shape(arg)), dtype=value.dtype, device="cpu")
        return 1.0 if isinstance(value, torch.SymFloat) else 1

    if op_name(node) != "_to_copy" and not (op_name(node) == "_softmax" and node.args[2]):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), tiny)
        try:
            with compat.unset_fake_temporarily(), torch.autocast("cpu", enabled=False):
                node.target(*args, **kwargs)  # type: ignore[operator]
        except RuntimeError:
            raise LeftToEager from None
