"""Builds the graph that runs: one call for each region, and the rest of the ATen ops around them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from softfuse import compat
from softfuse.algebra.factors import as_matrix_product
from softfuse.frontend.call import RegionCall
from softfuse.frontend.capture import Captured
from softfuse.frontend.checkpoints import checkpoints_of, outline
from softfuse.frontend.closure import closure
from softfuse.frontend.folding import unexpanded_operands
from softfuse.frontend.grids import Flattened, with_whole_axes
from softfuse.frontend.in_place import in_place
from softfuse.frontend.labels import function_name, quoted
from softfuse.frontend.lowered import Lowered, buffer_for
from softfuse.frontend.opaque import STAND_IN
from softfuse.frontend.regions import size_symbols
from softfuse.frontend.seeds import kind, op_name
from softfuse.frontend.values import ONE_ROW, Shapes, Value, without_flat
from softfuse.ir.axes import Size, evaluate, extent, hinted_extent, is_symbolic, ordered
from softfuse.ir.identity import structure
from softfuse.ir.nodes import FALSE, Buffer, Node, reduce, sum_over
from softfuse.ir.program import Output, Program, output_of
from softfuse.ir.transform import rename, walk
from softfuse.options import DEFAULTS, Options
from softfuse.runtime.launch import Setting

aten = torch.ops.aten
# A region's result may have other strides than eager's where eager's is broadcast, and then `view` could fail.
_SAFER: dict[Any, Any] = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
_SMALL_CHECK = 2**16
_SHORT, _NARROW = (4, 8, 16), (128, 256)  # the sizes past which some plan changes


class Site(NamedTuple):
    """One call of a region. It gives `results`, and does the work of `ops`; both are nodes of the ATen graph."""

    region: RegionCall
    call: fx.Node
    results: list[fx.Node]
    ops: list[fx.Node]


def free_symbols(program: Program) -> list[Any]:
    nodes = walk(program.values)
    sizes = [axis.size for node in nodes for axis in node.axes | node.over]
    sizes += [node.attr for node in nodes if node.op == "const"]
    sizes += [size for buffer in (*program.inputs, *(o.buffer for o in program.outputs)) for size in buffer.shape]
    sizes += [axis.size for output in program.outputs for axis in output.axes]
    return sorted({symbol for size in sizes if is_symbolic(size) for symbol in size.free_symbols}, key=str)


def _guard_hints(program: Program, shapes: Shapes) -> None:
    """Plans follow the hinted sizes of features, and of heads or coordinates that are reduced within the scores."""
    for node in walk(program.values):
        if product := as_matrix_product(node):
            shapes.keep_short([product.feature], _NARROW)
        elif node.is_large:
            shapes.keep_short(node.over, _SHORT)


def _size(expr: Any, symbols: tuple, *values: Any) -> Any:
    if compat.is_tracing() and is_symbolic(expr):
        return compat.evaluate_symbolically(expr, dict(zip(symbols, values, strict=True)))
    return _known_size(expr, symbols, values)


@functools.lru_cache(maxsize=1024)
def _known_size(expr: Any, symbols: tuple, values: tuple) -> int:
    return evaluate(expr, dict(zip(symbols, values, strict=True)))


class Splicer:
    """With `edits_last`, arguments keep their values until the graph's last ops."""

    def __init__(
        self,
        captured: Captured,
        lowered: Lowered,
        on_fallback: Callable[[str], None],
        options: Options = DEFAULTS,
        edits_last: bool = False,
    ) -> None:
        self.sites: list[Site] = []
        self.options = options
        self.captured, self.lowered, self.on_fallback = captured, lowered, on_fallback
        self.old, self.new = captured.module.graph, fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}
        self.node_of = {buffer: node for node, buffer in lowered.buffers.items()}
        self.scalar_of = {symbol: node for node, symbol in lowered.scalars.items()}
        self.sizes = size_symbols(self.old)
        self.programs: dict[fx.Node, Program] = {}
        self.regions: dict[Any, RegionCall] = {}
        self.originals: dict[Any, fx.Node] = {}
        self.readers: dict[fx.Node, set[fx.Node]] = defaultdict(set)
        self.edits = {x.args[0]: x.args[1] for x in self.old.find_nodes(op="call_function", target=aten.copy_.default)}
        self.may_save = captured.enables_grad or edits_last
        # A region that makes the edit itself needs the old entries.
        edits = {} if self.may_save else {x: new for x, new in self.edits.items() if new not in lowered.computed}
        self.in_place = {new: op for x, new in edits.items() if (op := in_place(x, new))}

    def module(self) -> fx.GraphModule:
        live = self.live()
        self.add_all([node for node in self.old.nodes if node in live], 0)
        return fx.GraphModule(self.captured.module, self.new)

    def add_all(self, nodes: list[fx.Node], depth: int) -> None:
        for inside, group in itertools.groupby(nodes, lambda node: checkpoints_of(node)[depth : depth + 1]):
            members, before = list(group), len(self.new.nodes)
            if not inside:
                for node in (node for node in members if node not in self.programs):
                    self.add(node)
                continue
            self.add_all(members, depth + 1)
            own = set(members)
            leaving = [self.result(node) for node in members if not own.issuperset(self.readers[node])]
            early = [new for node, new in self.copies.items() if node in self.programs and node not in own]
            moved = outline(self.new, self.captured.module, list(self.new.nodes)[before:], {*leaving, *early})
            self.copies = {node: moved.get(new, new) for node, new in self.copies.items()}

    def add(self, node: fx.Node) -> None:
        if self.is_known_size(node):
            expr = compat.expression(node.meta["val"])
            symbols = tuple(expr.free_symbols) if is_symbolic(expr) else ()
            self.copies[node] = self.call(functools.partial(_size, expr, symbols), *map(self.number, symbols))
        elif node.target is STAND_IN:
            key, *operands = fx.node.map_arg(node.args, self.result)
            self.copies[node] = self.call(self.captured.opaque[key], *operands)  # type: ignore[index]
        elif node.target is aten.copy_.default and node.args[0] in self.originals:
            for result in self.programs:  # or a region that runs later would read the new entries
                self.result(result)
            edit = self.originals[node.args[0]], self.result(node.args[1])  # type: ignore[arg-type]
            self.copies[node] = edit[0] if node.args[1] in self.in_place else self.new.call_function(node.target, edit)
        elif (sides := unexpanded_operands(node)) and all(x in self.copies or x in self.programs for x in sides):
            self.copies[node] = self.new.call_function(torch.matmul, tuple(map(self.result, sides)))
        else:
            self.copies[node] = self.new.node_copy(node, self.returned if node.op == "output" else self.result)
            self.copies[node].target = self.in_place.get(node) or _SAFER.get(node.target, node.target)
            if node in self.edits:
                self.originals[node] = self.copies[node]
            if node in self.edits and self.may_save:  # the edit at the end would spoil the old value for autograd
                self.copies[node] = self.new.call_function(aten.clone.default, (self.copies[node],))

    def returned(self, node: fx.Node) -> fx.Node:
        return self.originals.get(node) or self.result(node)

    def is_known_size(self, node: fx.Node) -> bool:
        """A size that follows from the arguments' does not need its tensor, which may never be stored."""
        if not op_name(node).startswith("sym_") or not isinstance(node.meta.get("val"), torch.SymInt | int):
            return False
        expr = compat.expression(node.meta["val"])
        return not is_symbolic(expr) or expr.free_symbols <= self.sizes.keys()

    def live(self) -> set[fx.Node]:
        live: set[fx.Node] = set()
        for node in reversed(self.old.nodes):
            is_impure = node.is_impure() and node not in self.lowered.tracked
            if node not in live and (node.meta.get("optional") or not (is_impure or node.target is STAND_IN)):
                continue
            live.add(node)
            if node in self.lowered.tracked:
                self.programs[node] = self.program(node)
                needs = self.needs(self.programs[node])
            else:
                needs = [] if self.is_known_size(node) else node.all_input_nodes
            live.update(needs)
            for needed in needs:
                self.readers[needed].add(node)
        return live

    def program(self, node: fx.Node) -> Program:
        """The node's value, and whether any of its requirements fails."""
        tracked, current = self.lowered.tracked[node], self.lowered.shapes.current
        value = current(tracked.value)
        value = replace(value, expr=without_flat(value.expr))
        expr = value.expr.args[0] if value.expr.op == "narrow" and value.expr.attr == value.dtype else value.expr
        dims = value.dims
        if ONE_ROW in expr.axes:
            expr, dims = (expr, ((ONE_ROW, *dims[0]), *dims[1:])) if dims else (sum_over(expr, [ONE_ROW]), dims)
        failures = (anywhere(~current(requirement).expr) for requirement in tracked.requirements)
        failed = functools.reduce(operator.or_, failures, FALSE)
        return Program((Output(buffer_for(node, "out"), dims, expr), output_of(failed, "failed")))

    def needs(self, program: Program) -> list[fx.Node]:
        scalars = [self.scalar_of[symbol] for symbol in free_symbols(program) if symbol in self.scalar_of]
        return [*(self.node_of[buffer] for buffer in program.inputs), *scalars]

    def result(self, node: fx.Node) -> fx.Node:
        """A region runs when a result of it is first needed, and then gives all that it has the inputs for."""
        if node in self.copies:
            return self.copies[node]
        for needed in self.needs(self.programs[node]):
            self.result(needed)
        if node not in self.copies:
            ready = [
                x
                for x, program in self.programs.items()
                if x not in self.copies and self.copies.keys() >= set(self.needs(program))
            ]
            seeds = self.lowered.tracked[node].seeds
            self.add_region([x for x in reversed(ready) if self.lowered.tracked[x].seeds & seeds])
        return self.copies[node]

    def add_region(self, nodes: list[fx.Node]) -> None:
        results, failures = zip(*(self.programs[node].outputs for node in nodes), strict=True)
        failed = functools.reduce(operator.or_, (failure.value for failure in failures))
        program = Program((*results, *([] if failed is FALSE else [output_of(failed, "failed")])))
        inputs = {self.node_of[buffer] for buffer in program.inputs}
        strides = {x: [compat.hint(n) or 0 for n in self.node_of[x].meta["val"].stride()] for x in program.inputs}
        program, flattened = with_whole_axes(program, self.lowered.shapes, strides)
        _guard_hints(program, self.lowered.shapes)
        symbols, seeds = free_symbols(program), self.lowered.tracked[nodes[0]].seeds
        device, place = nodes[0].meta["val"].device, quoted(min(seeds))
        avoided = [size for size in self.avoided(seeds) if not is_symbolic(size) or size.free_symbols <= set(symbols)]
        shares = not seeds.isdisjoint(self.lowered.shared_scores)
        key = structure(program), device, place, shares  # equal layers share their derivation and their plans
        ops = self.ops(nodes, inputs)
        if key not in self.regions:
            name, report = function_name([op for op in ops if op in self.lowered.tracked]), self.on_fallback
            setting = Setting(
                device, name, lambda cause: report(f"softfuse {cause}."), options=self.options, shares_scores=shares
            )
            self.regions[key] = RegionCall(program, symbols, setting, failed is not FALSE, place, avoided)
        self.regions[key].moves |= any(x.meta["val"].device != device for x in inputs)
        tensors = [self.tensor(buffer, flattened) for buffer in program.inputs]
        call = self.call(self.regions[key], tensors, [self.number(symbol) for symbol in symbols])
        for at, node in enumerate(nodes):
            self.copies[node] = self.new.call_function(operator.getitem, (call, at))
        self.sites.append(Site(self.regions[key], call, nodes, ops))

    def tensor(self, buffer: Buffer, flattened: Mapping[Buffer, Flattened]) -> fx.Node:
        if buffer not in flattened:
            return self.copies[self.node_of[buffer]]
        source, *dims = flattened[buffer]
        return self.new.call_function(aten.flatten.using_ints, (self.tensor(source, flattened), *dims))

    def ops(self, results: list[fx.Node], inputs: set[fx.Node]) -> list[fx.Node]:
        return sorted(closure(results, lambda x: self.lowered.computed.intersection(x.all_input_nodes) - inputs))

    def avoided(self, seeds: frozenset[fx.Node]) -> Iterator[Size]:
        for node, tracked in self.lowered.tracked.items():
            is_new = (kind(node) not in ("view", "move") or op_name(node) == "clone") and node not in self.programs
            if is_new and tracked.seeds & seeds and isinstance(tracked.value, Value) and tracked.is_large:
                yield extent(tracked.value.axes) * tracked.value.dtype.itemsize

    def number(self, symbol: Any) -> fx.Node:
        if symbol in self.scalar_of:
            return self.copies[self.scalar_of[symbol]]
        node, dim = self.sizes[symbol]
        return self.copies[node] if dim is None else self.new.call_method("size", (self.copies[node], dim))

    def call(self, function: Any, *args: Any) -> fx.Node:
        def call(*args: Any) -> Any:  # FX prints a call by the function's name, which other callables lack
            return function(*args)

        return self.new.call_function(call, args)


def anywhere(condition: Node) -> Node:
    """A bias is checked before it meets the scores, so its own axes may not yet be known to be long."""
    if not condition.is_large and len(condition.axes) > 1:
        by_length = sorted(ordered(condition.axes), key=lambda axis: (axis.long, axis.hint))
        if hinted_extent(by_length[-2:]) > _SMALL_CHECK or all(is_symbolic(axis.size) for axis in by_length[-2:]):
            condition = rename(condition, {axis: axis.fresh(long=True) for axis in by_length[-2:]})
    return reduce("max", condition, condition.axes) if condition.axes else condition
