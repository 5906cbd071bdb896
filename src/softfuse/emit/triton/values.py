"""Prints the statements that work in registers, which Triton and Gluon spell alike but for layouts."""

from __future__ import annotations

import abc
from collections.abc import Iterable

import torch

from softfuse.emit.arguments import view_of
from softfuse.emit.lines import Lines
from softfuse.emit.triton.signature import Signature
from softfuse.emit.triton.spelling import (
    bare_literal,
    is_negative_zero,
    spell,
    spell_compound_mask,
    takes_bare_literals,
    triton_type,
)
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import BOOL, Node, const, lowest
from softfuse.ir.transform import walk
from softfuse.plan.biases import is_by_offset
from softfuse.tile.chains import Chain
from softfuse.tile.statements import Kernel, Let, Store, every_statement, expressions, layout


class Values(abc.ABC):
    language = "tl"

    def __init__(self, kernel: Kernel, signature: Signature) -> None:
        self.kernel, self.signature, self.arguments = kernel, signature, signature.arguments
        self.names, self.blocks = self.arguments.names, dict(kernel.blocks)
        self.out = Lines("    ", "#", depth=1)
        self.stored_as: dict[Node, torch.dtype] = {}
        self.scalars: dict[Node, str] = {}  # while a chain is printed, the name of each value that it has
        # Tile axes whose current block is known to lie wholly inside.
        self.whole = {axis for axis, size in kernel.sizes.items() if size % kernel.blocks[axis] == 0}
        nodes = walk([x for statement in every_statement(kernel.body) for x in expressions(statement)])
        self.has_compound_mask = any(x.op in ("and", "or") and x.dtype == BOOL and x.is_large for x in nodes)

    @abc.abstractmethod
    def lanes(self, axis: Axis, axes: Dim) -> str:
        """The positions within the axis's block, as a vector that a tile over `axes` can use."""

    @abc.abstractmethod
    def inside(self, axis: Axis, axes: Dim) -> str:
        """Which of those positions lie inside the axis."""

    def positions(self, axis: Axis, axes: Dim) -> str:
        return f"({self.names.axis(axis)} + {self.lanes(axis, axes)})"

    def full(self, axes: Dim, number: str, dtype: torch.dtype) -> str:
        return f"tl.full({self.shape(axes)}, {number}, {triton_type(dtype)})"

    def literal(self, node: Node, axes: Dim = ()) -> str:
        if is_negative_zero(node):
            return f"({self.full(axes, '0.0', node.dtype)} * -1.0)"
        return self.full(axes, bare_literal(node), node.dtype)

    def spread(self, text: str, axis: Axis, axes: Dim) -> str:
        return text if len(axes) < 2 else f"{text}[:, None]" if axis is axes[0] else f"{text}[None, :]"

    def vector(self, text: str, axis: Axis, axes: Dim) -> str:
        """A variable along one axis, in the layout that a tile over `axes` needs."""
        return text

    def mask(self, over: Iterable[Axis], axes: Dim) -> str:
        return " & ".join(self.spread(self.inside(axis, axes), axis, axes) for axis in over if axis not in self.whole)

    def shape(self, axes: Dim) -> str:
        return str([self.blocks[axis] for axis in axes])

    def remaining(self, axes: Dim) -> str:
        """The length of each axis from its block on."""
        return ", ".join(f"{self.arguments.size(x)} - {self.names.axis(x)}" for x in axes)

    # ---- statements -----------------------------------------------------------------------------

    def name(self, variable: Node) -> str:
        return self.names.of(variable, variable.attr.name)

    def let(self, let: Let) -> str:
        value, axes = let.value, layout(let.target)
        if value.op == "load":
            self.stored_as[let.target] = value.attr.dtype
            return self.load(value, axes)
        if value.op == "scan":
            return self.scan(value, axes)
        if value.op == "take":
            (source, at), (axis,) = value.args, value.over
            text = self.expression(source, layout(source))
            return f"tl.gather({text}, {self.name(at)}.to(tl.int32), {layout(source).index(axis)})"
        if value.over:
            return self.reduction(value, axes)
        if value.number is not None:
            return self.literal(value, axes)
        return self.filled(value, axes)

    def assign(self, let: Let) -> None:
        self.out.cite(let.label)
        self.out.add(f"{self.name(let.target)} = {self.let(let)}")

    def chain(self, chain: Chain) -> None:
        """As a function of one score."""
        axes, names = layout(chain.lets[0].target), {x: name for x in chain.inputs if (name := self.parameter(x))}
        given = {name: (self.variable if x.op == "var" else self.expression)(x, axes) for x, name in names.items()}
        results = ", ".join(map(self.name, chain.outputs(self.kernel)))
        outside, self.out = self.out, self.out.beside()
        self.scalars = names | {x.target: self.name(x.target) for x in chain.lets}
        for let in chain.lets:
            self.assign(let)
        self.out.add(f"return {results}")
        definition, self.out, self.scalars = f"({', '.join(given)}):\n{self.out}", outside, {}
        function = self.signature.function(definition)
        self.out.add(f"{results} = {self.language}.map_elementwise({function}, {', '.join(given.values())})")

    def parameter(self, leaf: Node) -> str | None:
        """Its name in a chain, unless it is a literal."""
        match leaf.op:
            case "var":
                return name if (name := self.name(leaf)).isidentifier() else self.names.of(leaf, leaf.attr.name)
            case "index":
                return self.names.axis(leaf.attr)
            case "size":
                return None if leaf.attr in self.kernel.sizes else self.arguments.size(leaf.attr)
        return self.arguments.constant(leaf) and self.names.of(leaf, "given")  # one may serve two dtypes

    def scan(self, value: Node, axes: Dim) -> str:
        text, (axis, reverse, _, in_logs) = self.expression(value.args[0], axes), value.attr
        if mask := self.mask([axis], axes):
            text = f"tl.where({mask}, {text}, {bare_literal(lowest(value.dtype)) if in_logs else 0})"
        if self.kernel.keeps_ties:
            turned = "" if axis is axes[-1] else ".trans()"
            options = f"{'logaddexp' if in_logs else 'plus'}, {reverse}, {self.blocks[axis].bit_length() - 1}"
            return f"scan_in_order({text}{turned}, {options}){turned}"
        if in_logs:
            return f"tl.associative_scan({text}, {axes.index(axis)}, logaddexp, reverse={reverse})"
        return f"tl.cumsum({text}, {axes.index(axis)}, reverse={reverse})"

    def filled(self, value: Node, axes: Dim) -> str:
        text = self.expression(value, axes)
        if value.axes.issuperset(axes):
            return text
        is_scalar = value.axes.isdisjoint(axes)
        return self.full(axes, text, value.dtype) if is_scalar else f"{text}.broadcast_to({self.shape(axes)})"

    def reduction(self, value: Node, kept: Dim) -> str:
        (axis,), x = value.over, value.args[0]
        layouts = (layout(y) for y in walk([x]) if y.op == "var" and len(layout(y)) > len(kept))
        axes = next(layouts, (*kept, axis))
        text, dim = self.terms(value, axes), axes.index(axis)
        if x.dtype == BOOL:
            return f"tl.max({text}.to(tl.int32), {dim}) > 0"
        function = (
            "tl.sum"
            if value.op == "sum"
            else "max_with_nan"
            if value.op == "max" and x.dtype.is_floating_point
            else "tl.max"
        )
        return f"{function}({text}, {dim})"

    def terms(self, reduction: Node, axes: Dim) -> str:
        """Its argument, with the identity past the end of the axis."""
        x = reduction.args[0]
        text, identity = self.filled(x, axes), const(0, x.dtype) if reduction.op == "sum" else lowest(x.dtype)
        mask = self.mask(reduction.over, axes)
        return f"tl.where({mask}, {text}, {self.literal(identity)})" if mask else text

    # ---- memory ---------------------------------------------------------------------------------

    def corner(self, place: Node, axes: Dim) -> str:
        """The address of the tile's first element, in 64 bits."""
        pointer = self.arguments.pointer(place.attr)
        return " + ".join([pointer, *self.with_alignment(self.corner_terms(place, axes), place, axes)])

    def corner_terms(self, place: Node, axes: Dim) -> list[str]:
        steps = [f"tl.cast({self.names.axis(x)}, tl.int64) * {self.arguments.stride(place, x)}" for x in axes]
        return [*self.arguments.start(place)[1:], *steps]

    def with_alignment(self, terms: list[str], place: Node, axes: Dim) -> list[str]:
        """Triton sees only whether a stride is a multiple of 16, and would move rows of 72 element by element."""
        has_odd_features = any(size % 16 for size in self.kernel.sizes.values())
        if not (has_odd_features and len(axes) == 2 and axes[0].long and axes[1] in self.kernel.sizes):
            return terms
        multiple = self.arguments.alignment(place, axes[1], self.blocks[axes[1]])
        return [f"(({' + '.join(terms)}) // {multiple} * {multiple})"]  # Gluon loses a `multiple_of`

    def joined(self, offsets: list[str]) -> str:
        return f"({' + '.join(offsets)})"

    def addresses(self, place: Node, axes: Dim) -> str:
        view = view_of(place)
        if not view.gathered:
            own = tuple(axis for axis in axes if axis in place.axes)
            steps = [f"({self.lanes(x, axes)} * {self.arguments.stride(place, x)})" for x in own]
            steps[:1] = self.with_alignment(steps[:1], place, own)
            offsets = [self.spread(step, x, axes) for step, x in zip(steps, own, strict=True)]
            text = self.corner(place, own) + (f" + {self.joined(offsets)}" if own else "")
            self.signature.aligned |= {self.arguments.stride(place, x) for x in own}
            if len(own) == 2:
                self.note_alignment(place)
            return text
        terms = self.arguments.start(place)
        for axis in (x for x in axes if x in view.axes):  # the features of a row that is looked up
            stride = self.arguments.stride(place, axis)
            terms.append(self.spread(f"(({self.names.axis(axis)} + {self.lanes(axis, axes)}) * {stride})", axis, axes))
            self.signature.aligned |= {
                stride,
                *(self.arguments.dimension(view.buffer, dim)[1] for dim in view.gathered),
            }
            self.note_alignment(place)
        # Those that vary most go last, so that each score adds the fewest. In this order, a clamp is one instruction.
        for dim, at in sorted(view.gathered.items(), key=lambda pair: [x in pair[1].axes for x in reversed(axes)]):
            last, stride = self.arguments.dimension(view.buffer, dim)
            self.signature.aligned |= {stride} if place.is_large and axes[-1] in at.axes else set()  # it may be 1
            terms.append(f"tl.maximum(tl.minimum({self.expression(at, axes)}, {last}), 0).to(tl.int64) * {stride}")
        return " + ".join(terms)

    def note_alignment(self, place: Node) -> None:
        """One term of an address that Triton knows nothing about makes it move a matrix element by element."""
        outer = (axis for axis in self.arguments.outer_axes(place) if axis is not self.kernel.part)
        self.signature.aligned |= {*self.arguments.offset(place), *(self.arguments.stride(place, x) for x in outer)}

    def load(self, place: Node, axes: Dim) -> str:
        mask = "" if view_of(place).axes.isdisjoint(axes) else self.mask(axes, axes)
        return f"tl.load({self.addresses(place, axes)}{f', {mask}, 0' if mask else ''})"

    def store(self, store: Store) -> None:
        self.write(store, self.expression(store.value, layout(store.value)))

    def write(self, store: Store, value: str) -> None:
        place, axes = store.place, layout(store.value)
        view, mask = view_of(place), self.mask(axes, axes) or "None"
        if not store.add:
            self.out.add(
                f"tl.store({self.addresses(place, axes)}, {value}.to({triton_type(view.buffer.dtype)}), {mask})"
            )
        elif is_by_offset(place):
            rest, down, blocks = self.remaining(axes), self.arguments.stride(place, axes[0]), self.shape(axes)[1:-1]
            self.out.add(
                f"add_diagonals({self.corner(place, axes)}, {down}, tl.where({mask}, {value}, 0.0), {rest}, {blocks})"
            )
        else:
            addresses = f"({self.addresses(place, axes)}).broadcast_to({self.shape(axes)})"
            if self.adds_in_runs(store):
                inside = value if mask == "None" else f"tl.where({mask}, {value}, 0)"
                self.out.add(f"add_in_runs({addresses}, {inside})")
            else:
                self.out.add(f'tl.atomic_add({addresses}, {value}, {mask}, sem="relaxed")')

    def adds_in_runs(self, store: Store) -> bool:
        """See `plan/tables.py`."""
        has_fragments = store.value.is_large and all(self.blocks[axis] >= 16 for axis in layout(store.value))
        return store.add and has_fragments and bool(view_of(store.place).gathered)

    # ---- expressions ----------------------------------------------------------------------------

    def variable(self, node: Node, axes: Dim, widening: str = "") -> str:
        text = self.name(node) + widening
        if len(own := layout(node)) == 2:
            return text if own == axes else f"tl.trans({text})"
        return self.spread(self.vector(text, own[0], axes), own[0], axes) if own else text

    def expression(self, node: Node, axes: Dim) -> str:
        widening = "" if self.stored_as.get(node, node.dtype) == node.dtype else f".to({triton_type(node.dtype)})"
        if node in self.scalars:
            return self.scalars[node] + widening
        match node.op:
            case "var":
                return self.variable(node, axes, widening)
            case "const":
                parameter = self.arguments.constant(node)
                return self.full((), parameter, node.dtype) if parameter else self.literal(node)
            case "size":
                return self.full((), self.arguments.size(node.attr), node.dtype)
            case "index" if node.attr in axes:
                text = self.spread(self.positions(node.attr, axes), node.attr, axes)
                return text if node.dtype == torch.int32 else f"{text}.to(tl.int64)"
            case "index":
                return f"tl.cast({self.names.axis(node.attr)}, {triton_type(node.dtype)})"
        bare = takes_bare_literals(node) and any(x.op != "const" for x in node.args)
        literals = {x for x in node.args if bare and x.number is not None and not self.arguments.constant(x)}
        args = [bare_literal(x) if x in literals else self.expression(x, axes) for x in node.args]
        return (spell_compound_mask if self.has_compound_mask and node.is_large else spell)(node, args)
