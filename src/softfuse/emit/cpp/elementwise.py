"""Prints nests: loops over a tile, or the epilogue of a product."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

import torch

from softfuse.emit.arguments import view_of
from softfuse.emit.cpp.frame import Frame
from softfuse.emit.cpp.loops import (
    LONGEST_UNROLLED,
    Nest,
    is_staged,
    statements_of,
)
from softfuse.emit.cpp.spelling import ELEMENT, VECTOR, literal, spell
from softfuse.ir.axes import Dim
from softfuse.ir.nodes import BOOL, FLOAT, INT, Node, const, lowest
from softfuse.plan.sweep import are_few
from softfuse.tile.statements import (
    Let,
    Product,
    Store,
    layout,
    reads,
    writes,
)

_WIDEST_PAIRED = 256  # operands are packed on the stack


class Elementwise(Frame):
    def multiplication(self, product: Product) -> tuple[str, str]:
        """The template's arguments, and the two operands."""
        self.out.cite(product.label)
        lines, lanes = layout(product.target)
        a, b = (product.left, product.right) if lanes in product.right.axes else (product.right, product.left)
        options = [
            self.width(layout(b)),
            self.pitch(layout(b)),
            *[self.pitch(layout(a)), "1"][:: 1 if layout(a)[0] is lines else -1],
        ]
        if self.is_paired(product):
            self.has_pairs = True
            options += (str(self.kernel.blocks[axis]) for axis in (product.depth, lines))
        return ", ".join(options), f"{self.name(a)}, {self.name(b)}"

    def is_paired(self, product: Product) -> bool:
        """Whether a product may take bfloat16 instructions, which add up in another order.

        Every sweep must answer alike for the scores, whichever axis its rows are, or a maximum is not found again.
        """
        small = [x for x in (product.left, product.right) if not x.is_large]
        axes = (product.depth, *layout(product.target))
        fits = all(self.kernel.blocks[x] <= _WIDEST_PAIRED and not (x.long and are_few(x)) for x in axes)
        return fits and bool(small) and self.bfloat16s.issuperset(small)

    def nest(self, nest: Nest, spent: list[Node]) -> None:
        """Nothing reads the `spent` tiles after the nest."""
        lets = [statement for statement in nest.statements if isinstance(statement, Let)]
        here = Counter(x for statement in statements_of(nest) for x in {*reads(statement), *writes(statement)})
        for target in (x for statement in statements_of(nest) for x in writes(statement)):
            if nest.axes and layout(target) == nest.axes and here[target] == self.uses[target]:
                self.in_register.add(target)
            else:
                self.free_slots += map(self.slots.pop, self.overwritten(nest, target, spent)[:1])
                self.declare(target)
        reductions = [let for let in lets if let.value.over]
        along_lanes = [let for let in reductions if nest.axes[-1] in let.value.over]
        for let in reductions:
            if let not in along_lanes:
                start = f"write({self.name(let.target)} + at, {self.identity(let.value)})"
                self.out.add(f"for (int at = 0; at < {self.width(nest.axes)}; at += LANES) {start};")
        places = [x.place if isinstance(x, Store) else x.value for x in nest.statements]
        held = [place for place in dict.fromkeys(places) if self.neighbours(place, nest.axes) == "down"]
        for place in held:
            self.holders[place] = self.names.of((place, len(self.out.lines)), "held")
            self.out.add(f"Held {self.holders[place]}[{self.pitch(nest.axes)} / LANES];")
        with self.epilogue(nest.product, reductions) if nest.product else self.loops(nest, along_lanes):
            for statement in nest.statements:
                if isinstance(statement, Let):
                    self.let(statement, nest)
                else:
                    self.scatter(statement, nest.axes)
        for place in dict.fromkeys(x.place for x in nest.statements if isinstance(x, Store) and x.place in held):
            start = " + ".join(self.arguments.start(place))
            self.out.add(f"for (const Held& rest : {self.holders[place]}) release(rest, splat(-1), {start});")

    def overwritten(self, nest: Nest, target: Node, spent: list[Node]) -> list[Node]:
        """The tiles whose place the target may take, element by element, which keeps both in the cache."""
        at = next((at for at, x in enumerate(nest.statements) if target in writes(x)), None)
        if at is None or target in self.declared or layout(target) != nest.axes:
            return []
        busy = {x for later in (*nest.statements[at + 1 :], *filter(None, [nest.product])) for x in reads(later)}
        alike = (x for x in spent if x in self.slots and (layout(x), x.dtype) == (nest.axes, target.dtype))
        return [x for x in alike if x not in busy]

    def neighbours(self, place: Node, axes: Dim) -> str | None:
        """In which direction a table's elements may repeat: not down the lines, if each line has a row of its own."""
        if place.op != "load" or len(axes) < 2 or place.attr.dtype != FLOAT or not place.axes.issuperset(axes):
            return None
        subscripts = view_of(place).gathered.values()
        if any(x.dtype != torch.int32 for x in subscripts):
            return None
        return "across" if any(self.kernel.tile_axes(x) == {axes[0]} for x in subscripts) else "down"

    def call(self, function: str, place: Node, axes: Dim) -> str:
        """The start of a call to `gather` or `scatter`."""
        direction = self.neighbours(place, axes)
        if direction is None:
            return f"gather<{VECTOR[place.dtype]}>(" if function == "gather" else "scatter("
        return f"{function}_{direction}({f'{self.holders[place]}[at / LANES], ' if direction == 'down' else ''}"

    @contextlib.contextmanager
    def epilogue(self, product: Product, reductions: list[Let]) -> Iterator[None]:
        (options, operands), target = self.multiplication(product), product.target
        counts = f"{self.count(layout(target)[0])}, {self.count(product.depth)}"
        given = self.name(target) if target in self.in_register else self.names.of((target, "sum"), "result")
        function = "[=](int line, int at, const auto& results) LAMBDA {"
        with self.out.block(f"product<{options}>({operands}, {counts}, {function}", "});"):
            for let in reductions:
                self.out.add(f"auto {self.lanes_of(let)} = read({self.address(let.target)});")
            with self.out.block(f"UNROLL for (const vf {given} : results) {{", "}"):
                if target not in self.in_register:
                    self.out.add(f"write({self.address(target)}, {given});")
                yield
                self.out.add("line++;")
            for let in reductions:
                self.out.add(f"write({self.address(let.target)}, {self.lanes_of(let)});")

    @contextlib.contextmanager
    def loops(self, nest: Nest, along_lanes: list[Let]) -> Iterator[None]:
        axes = nest.axes
        if not axes:
            yield
            return
        lines = self.count(axes[0]) if len(axes) == 2 else "1"
        plain = len(axes) == 1 and not along_lanes
        is_short = len(axes) == 2 and nest.cost <= LONGEST_UNROLLED and self.kernel.blocks[axes[1]] <= 64
        with (
            contextlib.nullcontext() if plain else self.out.block(f"for (int line = 0; line < {lines}; line++) {{", "}")
        ):
            for let in along_lanes:
                self.out.add(f"{VECTOR[let.target.dtype]} {self.lanes_of(let)} = {self.identity(let.value)};")
            with self.out.block(f"{'FOUR ' * is_short}for (int at = 0; at < {self.width(axes)}; at += LANES) {{", "}"):
                yield
            for let in along_lanes:
                join = f"[](auto a, auto b) {{ return {_joined(let.value, 'a', 'b')}; }}"
                total, name = f"across({self.lanes_of(let)}, {join})", self.name(let.target)
                self.out.add(f"{name}[line] = {total};" if len(axes) == 2 else f"{name} = splat({total});")

    def lanes_of(self, let: Let) -> str:
        return self.names.of(let, f"{self.name(let.target)}_lanes")

    def identity(self, reduction: Node) -> str:
        start = const(0, reduction.dtype) if reduction.op == "sum" else lowest(reduction.dtype)
        return f"splat({literal(start)})"

    def let(self, let: Let, nest: Nest) -> None:
        self.out.cite(let.label)
        name, value, axes = self.name(let.target), let.value, nest.axes
        text = self.expression(value.args[0] if value.over else value, axes)
        if value.over and axes[-1] in value.over:
            inside = f"where(lt(lane_numbers(), splat({self.count(axes[-1])} - at)), {text}, {self.identity(value)})"
            self.out.add(f"{self.lanes_of(let)} = {_joined(value, inside, self.lanes_of(let))};")
        elif value.over and nest.product:
            self.out.add(f"{self.lanes_of(let)} = {_joined(value, text, self.lanes_of(let))};")
        elif value.over:
            self.out.add(f"write({name} + at, {_joined(value, text, f'read({name} + at)')});")
        elif let.target in self.in_register:
            self.out.add(f"const {VECTOR[let.target.dtype]} {name} = {text};")
        elif axes:
            self.out.add(f"write({self.address(let.target)}, {text});")
        else:
            self.out.add(f"{name} = {text};")

    def scatter(self, store: Store, axes: Dim) -> None:
        value = self.expression(store.value, axes)
        call, count = self.call("scatter", store.place, axes), self.count(axes[-1])
        self.out.add(f"{call}{value}, {count} - at, {self.gathered(store.place, axes)});")

    def gathered(self, place: Node, axes: Dim) -> str:
        subscripts = [
            f"subscript({self.expression(subscript, axes)}, {', '.join(self.arguments.dimension(place.attr, dim))})"
            for dim, subscript in view_of(place).gathered.items()
        ]
        return ", ".join([" + ".join(self.arguments.start(place)), *subscripts])

    def expression(self, node: Node, axes: Dim) -> str:
        element = ELEMENT[node.dtype]
        match node.op:
            case "var" if node in self.in_register or not layout(node):
                return self.name(node)
            case "var":
                along_lanes = layout(node)[-1] is axes[-1]
                return f"read({self.address(node)})" if along_lanes else f"splat({self.name(node)}[line])"
            case "const":
                parameter = self.arguments.constant(node)
                if parameter and node.dtype == BOOL:
                    return f"splat(-i32({parameter} != 0))"
                return f"splat({f'{element}({parameter})' if parameter else literal(node)})"
            case "size":
                return f"splat({element}({self.arguments.size(node.attr)}))"
            case "index" if axes and node.attr is axes[-1]:
                lanes = "as<vl>(lane_numbers())" if node.dtype == INT else "lane_numbers()"
                return f"({lanes} + {element}({self.names.axis(node.attr)} + at))"
            case "index":
                return f"splat({element}({self.names.axis(node.attr)}{' + line' if node.attr in axes else ''}))"
            case "load":
                assert not is_staged(node, self.kernel)
                return f"{self.call('gather', node, axes)}{self.gathered(node, axes)})"
        return spell(node, [self.expression(arg, axes) for arg in node.args])


def _joined(reduction: Node, term: str, total: str) -> str:
    if reduction.dtype == BOOL:
        return f"({term} | {total})"
    # A pivot may ignore a NaN, which reaches the result through its own exponential.
    return f"{ {'sum': 'sum', 'max': 'maximum', 'pivot': 'larger'}[reduction.op] }({term}, {total})"
