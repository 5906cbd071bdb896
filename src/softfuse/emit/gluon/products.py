"""Prints a consumer's matrix products: their operands, their start, and the waits for them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from softfuse.emit.gluon.registers import Registers
from softfuse.emit.triton.spelling import triton_type
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import FLOAT, Node, const
from softfuse.ir.transform import substitute
from softfuse.tile.statements import Product, Store, layout


class Sums(NamedTuple):
    """Products that take the same weights, such as the pieces of one."""

    weights: str
    products: list[Product]

    @property
    def first(self) -> Node:
        """The variable after which what they share is named."""
        return self.products[0].target

    @property
    def limbs(self) -> range:
        return range(self.products[0].limbs)


def _products(groups: Iterable[Sums]) -> list[Product]:
    return [product for sums in groups for product in sums.products]


def instruction_count(groups: Iterable[Sums]) -> int:
    """How many a wait counts for them."""
    return sum(product.limbs for product in _products(groups))


def _limb(weights: str, limb: int) -> str:
    return f"rounded_off({weights})" if limb else weights


class Products(Registers):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        roles = self.roles
        # Sums that multiply the same weights in all kinds of tile are given them once.
        bodies = ([x.left for x in work.rest if isinstance(x, Product)] for work in roles.works)
        lefts = list(zip(*bodies, (x.limbs for x in roles.sums), strict=True))
        self.weights = [self.derived_name(roles.sums[lefts.index(pair)].target, "weights") for pair in lefts]
        self.accumulations, self.additions = (self.sums_over(axis) for axis in (self.columns, self.rows))

    def sums_over(self, depth: Axis) -> list[Sums]:
        found: dict[str, list[Product]] = {}
        for product, weights in zip(self.roles.sums, self.weights, strict=True):
            if product.depth is depth:
                found.setdefault(weights, []).append(product)
        return [Sums(*pair) for pair in found.items()]

    def name_of_limb(self, name: str, limb: int) -> str:
        return self.names.of((name, limb), f"{name}_remainder") if limb else name

    def weights_of(self, product: Product, limb: int, is_selected: bool) -> str:
        """Rounded at once, they free registers early. Late ones must wait for those of the tile before."""
        text = self.masked(product.left, self.scores if self.additions else (self.columns,))
        if is_selected and not self.late and self.whole.issuperset(self.roles.edges):  # at an edge, it would spill
            text = f"untraced({text})"  # or LLVM selects among the rounded halves, which it must unpack for that
        rounded = f"{_limb(text, limb)}.to({triton_type(self.half)})"
        return text if self.late else f"packed({rounded})" if self.is_in_slice else rounded

    def pending(self, target: Node) -> str:
        return self.derived_name(target, "pending")

    def operand(self, sums: Sums, limb: int) -> str:
        return self.name_of_limb(self.derived_name(sums.first, "operand"), limb)

    def operand_layout(self, sums: Sums) -> str:
        return self.layouts.operand(self.layout(layout(sums.first)))

    def matrix(self, variable: Node) -> str:
        return f"{self.shared(variable)}.index({'own' if variable in self.resident else 'slot'})"

    def multiply(self, product: Product, a: str, b: str, limb: int = 0) -> None:
        target = product.target
        start = f"{self.full(layout(target), '0.0', FLOAT)}, use_acc=False"
        if product.keep or limb:  # a limb, or a piece of the scores, goes on from one that is still running
            start = self.pending(target) if target.is_large or limb else self.name(target)
        self.out.cite(product.label)
        self.out.add(f"{self.pending(target)} = warpgroup_mma({a}, {b}, {start}, is_async=True)")

    def wait(self, behind: int, results: dict[str, str]) -> None:
        """For all products but the last `behind`."""
        if results:
            self.out.add(f"{', '.join(results)} = warpgroup_mma_wait({behind}, deps=[{', '.join(results.values())}])")
        if results and self.pipeline.groups == 1:
            self.out.add(f"no_barrier_after({next(iter(results))})")

    def prepare_to_accumulate(self) -> None:
        for sums in self.accumulations:
            for limb in sums.limbs:
                rounded_now = f"{_limb(sums.weights, limb)}.to({triton_type(self.half)})"
                rounded = rounded_now if self.late else self.name_of_limb(sums.weights, limb)
                self.out.add(f"{self.operand(sums, limb)} = gl.convert_layout({rounded}, {self.operand_layout(sums)})")
        for product in _products(self.accumulations):
            if product.factor:
                total, factor = self.name(product.target), self.derived_name(product.target, "factor")
                assert layout(product.factor) in ((), (self.rows,)), "`rescaled` looks at one factor in each line"
                if layout(product.factor):
                    axes = layout(product.target)
                    factor = self.spread(self.vector(factor, self.rows, axes), self.rows, axes)
                self.out.add(f"{total} = rescaled({total}, {factor}, {product.target in self.roles.cleared})")

    def accumulate(self, groups: list[Sums]) -> None:
        for sums in groups:
            for product, limb in itertools.product(sums.products, sums.limbs):
                self.multiply(product, self.operand(sums, limb), self.matrix(product.right), limb)

    def finish_sums(self, groups: list[Sums], behind: int = 0) -> None:
        """A wait must name the operands too, or their registers would be given away while they are read."""
        results = {self.name(x.target): self.pending(x.target) for x in _products(groups)}
        operands = [self.operand(x, limb) for x in groups if x in self.accumulations for limb in x.limbs]
        self.wait(behind, results | {x: x for x in operands})

    def add_fragments(self, store: Store) -> None:
        """To a buffer that `plan/fragments.py` has laid out."""
        place, (lines, features), arguments = store.place, layout(store.value), self.arguments
        _, down = arguments.dimension(place.attr, len(place.args) - 2)
        piece = substitute(place.args[-1], {lines: const(0), features: const(0)}).number
        corner = [*arguments.start(place), f"({self.names.axis(lines)} >> 4).to(tl.int64) * {down}", str(piece)]
        self.note_alignment(place)
        self.signature.aligned.add(down)
        found_anew = f"{down} + (own - GROUP) * 16"  # or a thread's address would be kept, and spill
        given = " + ".join(corner), found_anew, self.name(store.value), arguments.size(features)
        self.out.add(f"add_fragments({', '.join(given)})")
