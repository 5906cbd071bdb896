"""Cuts each feature whose block is no power of two, as a GPU's tiles must be, into two that are: 96 = 64 + 32."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from softfuse.ir.axes import Axis, ordered
from softfuse.ir.nodes import Node, const, make, var
from softfuse.ir.transform import walk
from softfuse.tile.statements import Kernel, Let, Loop, Product, Statement, Store, Visit, layout


class Piece(NamedTuple):
    axis: Axis
    start: int


# One piece of each axis.
Choice: TypeAlias = Mapping[Axis, Piece]


def in_pieces(kernel: Kernel, features: Iterable[Axis]) -> Kernel:
    blocks, sizes, pieces = dict(kernel.blocks), dict(kernel.sizes), {}
    for axis in [x for x in features if x in sizes and blocks[x].bit_count() > 1]:
        block, size = blocks.pop(axis), sizes.pop(axis)
        cut = 1 << block.bit_length() - 1
        first, second = Axis(cut, cut), Axis(size - cut, size - cut)
        pieces[axis] = Piece(first, 0), Piece(second, cut)
        blocks |= {first: cut, second: block - cut}
        sizes |= {first: cut, second: size - cut}
    return replace(kernel, blocks=blocks, sizes=sizes, body=_Cutter(pieces).body(kernel.body)) if pieces else kernel


class _Cutter:
    def __init__(self, pieces: Mapping[Axis, tuple[Piece, Piece]]) -> None:
        self.pieces = pieces
        self.variables: dict[tuple, Node] = {}

    def body(self, statements: Iterable[Statement]) -> tuple[Statement, ...]:
        return tuple(piece for statement in statements for piece in self.statement(statement))

    def statement(self, x: Statement) -> Iterator[Statement]:
        match x:
            case Let():
                for choice in self.choices(x.target.axes):
                    yield from self.let(x, choice)
            case Product():
                for choice in self.choices(x.target.axes):
                    yield from self.product(x, choice)
            case Store():
                for choice in self.choices(x.value.axes):
                    yield Store(self.node(x.place, choice), self.node(x.value, choice), x.add)
            case Loop():
                yield Loop(x.axis, self.body(x.body))
            case _:
                assert isinstance(x, Visit)
                yield replace(x, partial=self.body(x.partial), full=self.body(x.full))

    def let(self, let: Let, choice: Choice) -> Iterator[Let]:
        target = self.node(let.target, choice)
        values = [self.node(let.value, {**choice, **inner}) for inner in self.choices(let.value.over)]
        if len(values) > 1:
            first, second = parts = [var(target.attr.name, layout(target), target.dtype) for _ in values]
            yield from (Let(part, value, let.label) for part, value in zip(parts, values, strict=True))
            values = [first.apply({"sum": "add", "max": "maximum"}[let.value.op], second)]
        yield Let(target, values[0], let.label)

    def product(self, product: Product, choice: Choice) -> Iterator[Product]:
        target, keep = self.node(product.target, choice), product.keep and self.node(product.keep, choice)
        for inner in self.choices([product.depth]):
            left, right = (self.node(side, {**choice, **inner}) for side in (product.left, product.right))
            yield Product(target, left, right, _axis(product.depth, inner), keep, product.label, product.limbs)
            keep = const(1, target.dtype)

    def choices(self, axes: Iterable[Axis]) -> list[Choice]:
        cut = [axis for axis in ordered(axes) if axis in self.pieces]
        return [dict(zip(cut, own, strict=True)) for own in itertools.product(*map(self.pieces.__getitem__, cut))]

    def node(self, root: Node, choice: Choice) -> Node:
        new: dict[Node, Node] = {}
        for node in walk([root]):
            if node.op == "var" and not node.axes.isdisjoint(choice):
                axes = tuple(_axis(axis, choice) for axis in layout(node))
                new[node] = self.variables.setdefault((node, axes), var(node.attr.name, axes, node.dtype))
            elif node.op == "index" and node.attr in choice:
                axis, start = choice[node.attr]
                new[node] = make("index", (), node.dtype, axis) + start
            else:
                attr = frozenset(_axis(axis, choice) for axis in node.over) if node.over else node.attr
                new[node] = make(node.op, tuple(map(new.__getitem__, node.args)), node.dtype, attr)
        return new[root]


def _axis(axis: Axis, choice: Choice) -> Axis:
    return choice[axis].axis if axis in choice else axis
